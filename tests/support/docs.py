"""Runs the Python blocks of a page of the manual, as a reader who pasted them would."""

import contextlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.wheels import HAS_VISION, NO_VISION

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


def blocks_of(page, *, run=True):
    return [code for skipped, code in _BLOCK.findall(page.read_text()) if bool(skipped) != run]


def runnable_pages(*, heavy):
    return [
        page
        for page in PAGES
        if blocks_of(page) and ("<!-- heavy -->" in page.read_text()) == heavy
    ]


def write_training_set(folder):
    with contextlib.chdir(folder):
        runpy.run_path(ROOT / "examples" / "make_training_set.py")


def run_page(page, folder):
    if not HAS_VISION and any("import vision" in code for code in blocks_of(page)):
        pytest.skip(NO_VISION)
    write_training_set(folder)
    script = _RUNNER.format(blocks=blocks_of(page), name=page.name)
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
