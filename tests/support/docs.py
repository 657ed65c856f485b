"""Runs the Python blocks of a page of the manual, as a reader who pasted them would."""

import io
import re
import subprocess
import sys
from pathlib import Path

from PIL import Image

import aioloader as al

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(r"(<!-- not run -->\n)?```python\n(.*?)```", re.DOTALL)
_RUNNER = """
import ast, asyncio, inspect
loop = asyncio.new_event_loop()
for _block in {blocks!r}:
    _code = compile(_block, {name!r}, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(_result := eval(_code)):
        loop.run_until_complete(_result)
"""


def blocks_of(page):
    return [code for skipped, code in _BLOCK.findall(page.read_text()) if not skipped]


def runnable_pages(*, heavy):
    return [
        page
        for page in PAGES
        if blocks_of(page) and ("<!-- heavy -->" in page.read_text()) == heavy
    ]


def write_training_set(folder):
    schema = {"image": {"type": "bytes"}, "label": {"type": "int32"}, "id": {"type": "int32"}}
    with al.MindRecordWriter(folder / "train.mindrecord", schema, shards=2) as writer:
        for row in range(64):
            Image.new("RGB", (32, 32), (row, 0, 0)).save(image := io.BytesIO(), "JPEG")
            writer.write({"image": image.getvalue(), "label": row % 10, "id": row})


def run_page(page, folder):
    write_training_set(folder)
    script = _RUNNER.format(blocks=blocks_of(page), name=page.name)
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
