import argparse
import inspect
import json
import subprocess
import sys
import textwrap

import pytest

from tests.support import docs


@pytest.mark.parametrize("page", docs.runnable_pages(heavy=True), ids=lambda page: page.name)
def test_a_pages_snippets_run(page, tmp_path):
    docs.run_page(page, tmp_path)


def test_the_readmes_language_model_job_runs(tmp_path):
    for name, module in {"web": argparse, "code": textwrap}.items():
        (tmp_path / name).mkdir()
        texts = inspect.getsource(module).split("\n\n")
        lines = [json.dumps({"text": text}) for text in texts]
        (tmp_path / name / "0.jsonl").write_text("\n".join(lines))
    (code,) = docs.blocks_of(docs.PAGES[0], run=False)
    (tmp_path / "job.py").write_text(code)
    done = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1].startswith("99 (8, 1024)")
