"""A write or an append that does not finish leaves the earlier files whole."""

import asyncio
import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from aioloader._formats.mindrecord import MindRecordWriter, SetWriter
from tests.support.mindrecord import read_all

GOLDEN = Path(__file__).parents[1] / "golden" / "mindrecord-journal-v1.json"
SMALL = {"shards": 2, "header_size": 16 << 10, "page_size": 32 << 10}

# Writes ids 10 to 13, and dies at the given rename of its commit.
KILLED = """
import itertools, os, signal, sys
from aioloader._formats.mindrecord import SetWriter

path, mode, fatal = sys.argv[1:]
calls, replace = itertools.count(), os.replace
def dying(*arguments):
    if next(calls) == int(fatal):
        os.kill(os.getpid(), signal.SIGKILL)
    replace(*arguments)
os.replace = dying
writer = SetWriter.append(path + "0") if mode == "append" else SetWriter.create(
    path, shards=2, overwrite=True
)
for row in range(10, 14):
    writer.write({"id": row})
writer.commit()
"""


def fill(writer, ids):
    for row in ids:
        writer.write({"id": row})
    return writer


def ids_in(files):
    return sorted(sample["id"] for sample in read_all(files))


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def earlier(tmp_path):
    fill(SetWriter.create(tmp_path / "set", **SMALL), range(4)).commit()
    return contents(tmp_path)


def test_nothing_is_overwritten_unless_asked(earlier, tmp_path):
    with pytest.raises(FileExistsError, match=r"set0 exists.*overwrite=True"):
        MindRecordWriter(tmp_path / "set", shards=2).__enter__()
    assert contents(tmp_path) == earlier
    with MindRecordWriter(tmp_path / "set", shards=2, overwrite=True) as writer:
        writer.write({"id": 9})
        assert ids_in(tmp_path / "set0") == [0, 1, 2, 3]
    assert ids_in(tmp_path / "set0") == [9]


def test_a_file_that_appears_during_the_write_is_not_overwritten(tmp_path):
    writer = fill(SetWriter.create(tmp_path / "set"), [1])
    (tmp_path / "set").write_bytes(b"precious")
    with pytest.raises(FileExistsError):
        writer.commit()
    assert contents(tmp_path) == {"set": b"precious"}


def test_a_second_writer_of_one_set_is_refused(earlier, tmp_path):
    first = fill(SetWriter.append(tmp_path / "set0"), [4])
    with pytest.raises(FileExistsError, match="Another writer"):
        SetWriter.append(tmp_path / "set1")
    first.commit()
    assert ids_in(tmp_path / "set0") == [0, 1, 2, 3, 4]


def test_an_error_in_the_block_or_a_dropped_writer_publishes_nothing(earlier, tmp_path):
    def interrupted():
        with MindRecordWriter(tmp_path / "set", shards=2, overwrite=True) as writer:
            fill(writer, [9])
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert contents(tmp_path) == earlier
    fill(SetWriter.append(tmp_path / "set0"), [9]).flush()
    assert contents(tmp_path) == earlier


async def test_a_cancelled_task_publishes_nothing(tmp_path):
    started = asyncio.Event()

    async def write_for_ever():
        async with MindRecordWriter(tmp_path / "set") as writer:
            for row in itertools.count():
                await writer.awrite({"data": bytes(500_000)})
                if row == 12:
                    started.set()

    task = asyncio.create_task(write_for_ever())
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("failing", range(5))
@pytest.mark.parametrize("mode", ["append", "overwrite", "new"])
def test_a_failure_while_publishing_is_undone(mode, failing, links, earlier, tmp_path, monkeypatch):
    if mode == "append":
        writer = SetWriter.append(tmp_path / "set0")
    else:
        writer = SetWriter.create(
            tmp_path / ("new" if mode == "new" else "set"), overwrite=True, **SMALL
        )
    calls, replace = itertools.count(), os.replace

    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(
        os, "replace", lambda *a: (refuse if next(calls) == failing else replace)(*a)
    )
    if not links:
        monkeypatch.setattr(os, "link", refuse)
    with pytest.raises(OSError, match="No space"):
        fill(writer, [8, 9]).commit()
    assert contents(tmp_path) == earlier


@pytest.mark.parametrize(("mode", "fatal"), [("append", 0), ("append", 4), ("overwrite", 4)])
def test_the_next_writer_undoes_a_killed_one(mode, fatal, earlier, tmp_path):
    command = [sys.executable, "-c", KILLED, tmp_path / "set", mode, str(fatal)]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    if mode == "append":
        assert ids_in(tmp_path / "set0")[:4] == [0, 1, 2, 3]
    else:
        with pytest.raises(FileNotFoundError, match="'set0' is missing"):
            read_all(tmp_path / "set1")

    SetWriter.append(tmp_path / "set1").abort()
    assert contents(tmp_path) == earlier


def test_a_journal_of_version_1_is_undone(earlier, tmp_path):
    staging = tmp_path / ".set0.writing"
    (staging / "earlier").mkdir(parents=True)
    (tmp_path / "set0").rename(staging / "earlier" / "set0")
    shutil.copy(GOLDEN, staging / "journal.v1")
    SetWriter.append(tmp_path / "set1").abort()
    assert contents(tmp_path) == earlier
