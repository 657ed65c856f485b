import argparse
import inspect
import subprocess
import sys
import textwrap

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import docs


@pytest.mark.parametrize("page", docs.runnable_pages(heavy=True), ids=lambda page: page.name)
def test_a_pages_snippets_run(page, tmp_path):
    docs.run_page(page, tmp_path)


def test_the_readmes_language_model_job_runs(tmp_path):
    for name, module in {"web": argparse, "code": textwrap}.items():
        (tmp_path / name).mkdir()
        texts = inspect.getsource(module).split("\n\n")
        pq.write_table(pa.table({"text": texts}), tmp_path / name / "0.parquet")
    (code,) = docs.blocks_of(docs.PAGES[0], run=False)
    (tmp_path / "job.py").write_text(code)
    done = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1].startswith("99 (8, 1024)")
