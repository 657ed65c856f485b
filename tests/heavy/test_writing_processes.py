"""``write`` in other processes: real kills, a disk that takes no more, and spawned workers."""

import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest

import aioloader as al
from tests.writing import jobs
from tests.writing.jobs import parts, read_back

ROOT = Path(__file__).parents[2]
ROWS = jobs.tokens_in(map(jobs.document, range(3000)))

SCRIPT = """
import os, resource, signal, sys
import aioloader as al
from tests.writing import jobs

folder, format, rank, world_size, last_row, most_bytes = *sys.argv[1:3], *map(int, sys.argv[3:])
os.setsid()
if most_bytes:
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))

def store(batch):
    if batch[-1]["n"] >= last_row:
        os.killpg(0, signal.SIGKILL)
    return list(map(jobs.for_tar, batch)) if format == "tar" else batch

options = {"rank": rank, "world_size": world_size, "num_workers": 0 if most_bytes else 1}
options |= {"fn": store, "collate_fn": list, "batch_size": 50}
al.write(jobs.indexed(3000), folder, format=format, **options)
"""


def start(*arguments):
    command = [sys.executable, "-B", "-c", SCRIPT, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)


def ended(process):
    _, errors = process.communicate()
    return process.returncode, errors


def test_killed_ranks_are_finished_by_others_at_once_and_leave_no_draft(tmp_path):
    killed = [start(tmp_path, "tokens", rank, 2, 2000, 0) for rank in range(2)]
    assert [ended(process)[0] for process in killed] == [-signal.SIGKILL] * 2
    with pytest.raises(al.DataError, match=r"is unfinished.*Run the same write"):
        len(al.read_tokens(tmp_path))
    assert 0 < len(al.read_tokens(tmp_path / "*.bin")) < 3000

    others = [start(tmp_path, "tokens", rank, 3, 3000, 0) for rank in range(3)]
    assert [ended(process) for process in others] == [(0, "")] * 3
    assert read_back(tmp_path, "tokens") == ROWS
    assert list(tmp_path.rglob("*.draft")) == []


@pytest.mark.parametrize("format", ["parquet", "tar"])
def test_a_disk_that_takes_no_more_is_named_and_the_job_goes_on_later(format, tmp_path):
    code, errors = ended(start(tmp_path, format, 0, 1, 3000, 2000))
    assert code == 1
    assert errors.splitlines()[-1].endswith(f"File too large: '{tmp_path}'")
    assert "Exception ignored" not in errors
    assert parts(tmp_path) == list(tmp_path.rglob("*.draft")) == []

    assert ended(start(tmp_path, format, 0, 1, 3000, 0)) == (0, "")
    assert read_back(tmp_path, format) == ROWS


def test_workers_in_other_interpreters_encode_the_parts(tmp_path):
    data = jobs.indexed(200).flat_map(jobs.repeated).map(jobs.only_tokens)
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        al.write(data, tmp_path, format="tokens", executor=executor)
    rows = [one for n in range(200) for one in jobs.repeated(jobs.document(n))]
    assert read_back(tmp_path, "tokens") == jobs.tokens_in(rows)
