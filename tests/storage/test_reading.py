"""Every kind of file set returns the same bytes, and the same errors."""

import os
import pickle

import numpy as np
import psutil
import pytest

from aioloader._base.context import update_io_context
from aioloader._base.errors import DataError, StorageFailure
from aioloader._storage.cache.api import Cache
from aioloader._storage.local import fileset
from aioloader._storage.protocol import Spans
from aioloader._storage.remote import blocks as remote_blocks
from aioloader._storage.storage import Storage
from tests.storage.helpers import MIB, put, spans

SIZES = [70_000, 0, 150_001, 40_000]


@pytest.fixture(params=["local", "mapped", "partly mapped", "remote", "uncached", "mixed"])
async def opened(request, server, tmp_path, monkeypatch):
    kind = request.param
    monkeypatch.setattr(remote_blocks, "BLOCK_BYTES", 30_000)
    if kind == "partly mapped":
        monkeypatch.setattr(fileset, "MAX_MAPS", 1)
    contents = [put(server.root, str(n), size) for n, size in enumerate(SIZES)]
    remote = {"remote": range(4), "uncached": range(4), "mixed": (0, 3)}.get(kind, ())
    storage = Storage(Cache(tmp_path / "cache", 1 if kind == "uncached" else MIB))
    files = await storage.find(
        [server.url(n) if n in remote else server.root / str(n) for n in range(4)]
    )
    files[0] = files[0].restricted([(100, 5), (20_000, 45_000)])
    return pickle.loads(pickle.dumps(storage.fileset(files))), contents, "mapped" in kind


@pytest.mark.parametrize("width", [1, 300, 35_000])
async def test_ranges_hold_the_files_bytes(opened, width):
    files, contents, mmap_allowed = opened
    update_io_context(mmap_allowed=mmap_allowed)
    rng = np.random.default_rng(width)
    file = rng.choice([0, 2, 3], 100)
    room = np.array(SIZES)[file] - width
    start = np.concatenate([[0], room[1:3], rng.integers(0, room[3:])])
    wanted = Spans(file, start, rng.integers(0, width + 1, 100))
    expected = [contents[f][a : a + n] for f, a, n in zip(*wanted, strict=True)]
    async with files.hold(wanted):
        assert files.read(wanted) == expected
        assert files.join(wanted).tobytes() == b"".join(expected)
    out = np.empty((100, width), np.uint8)
    files.gather(file, start, out)
    assert list(map(bytes, out)) == [
        contents[f][a : a + width] for f, a, _ in zip(*wanted, strict=True)
    ]


async def test_whole_files_and_empty_requests_read_too(opened):
    files, contents, mmap_allowed = opened
    update_io_context(mmap_allowed=mmap_allowed)
    for file, content in zip(files.files, contents, strict=True):
        assert b"".join([chunk async for chunk in file.chunks()]) == content
        assert await file.aread(0, file.size) == content
    assert files.read(spans()) == []
    assert files.read(spans((1, 0, 0), (3, SIZES[3], 0))) == [b"", b""]
    assert files.join(spans()).size == 0


async def test_a_range_outside_its_file_is_named_and_never_allocated(opened):
    files, _, mmap_allowed = opened
    update_io_context(mmap_allowed=mmap_allowed)
    for start, length in [(-1, 2), (SIZES[3] - 1, 2), (0, 1 << 60), (2**63 - 1, 2), (5, -1)]:
        for read in (files.read, files.join):
            with pytest.raises(DataError, match="/3 is cut short"):
                read(spans((0, 0, 2), (3, start, length)))
        with pytest.raises(DataError, match="/3 is cut short"):
            files.files[3].read(start, length)
    with pytest.raises(DataError, match="/3 is cut short"):
        files.gather(np.array([3]), np.array([SIZES[3] - 1]), np.empty((1, 2), np.uint8))


@pytest.mark.parametrize("mmap_allowed", [False, True])
@pytest.mark.parametrize("size", [10, 50_000])
async def test_a_local_file_that_is_cut_or_rewritten_is_named(tmp_path, mmap_allowed, size):
    update_io_context(mmap_allowed=mmap_allowed)
    put(tmp_path, "a", 50_000)
    os.utime(tmp_path / "a", (1, 1))
    files = Storage().fileset(await Storage().find(tmp_path / "a"))
    files.read(spans((0, 40_000, 8)))
    put(tmp_path, "a", size, seed=1)
    with pytest.raises(DataError, match="/a has changed") as caught:
        files.read(spans((0, 40_000, 8)))
    assert isinstance(caught.value, StorageFailure)
    with pytest.raises(DataError, match="/a has changed"):
        await anext(files.files[0].chunks())


@pytest.mark.parametrize("mmap_allowed", [False, True])
async def test_many_files_hold_no_descriptor_and_only_workers_map_them(tmp_path, mmap_allowed):
    update_io_context(mmap_allowed=mmap_allowed)
    contents = [put(tmp_path, f"{n:04}", 4) for n in range(1500)]
    files = Storage().fileset(await Storage().find(tmp_path / "*"))
    process, out = psutil.Process(), np.empty((1500, 4), np.uint8)
    files.gather(np.arange(1500), np.zeros(1500, np.int64), out)
    assert out.tobytes() == b"".join(contents)
    assert not [file for file in process.open_files() if file.path.startswith(str(tmp_path))]
    if fileset.CAN_MAP:
        with open("/proc/self/maps") as maps:
            assert (str(tmp_path) in maps.read()) == mmap_allowed
