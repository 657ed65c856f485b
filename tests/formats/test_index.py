import gzip
import io
import os
import pickle
import shutil
import sys
import tarfile
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest

import aioloader as al
from aioloader._base.errors import DataError
from aioloader._base.layout import BLOCK_BYTES
from aioloader._data.user import node_of
from aioloader._formats.jsonl import Jsonl
from aioloader._formats.sequential import index as indexing
from aioloader._formats.sequential.index import BadIndex, Index
from aioloader._formats.tar.archive import Tar
from aioloader._storage.cache.api import Cache
from aioloader._storage.storage import Storage
from tests.formats.shards import (
    lines_of,
    mutants,
    opened,
    pack,
    read_all,
    special,
    tar_of,
    tar_samples,
    write,
)

GOLDEN = Path(__file__).parents[1] / "golden" / "formats"
SAMPLES = [{"id": n, "text": "x" * n} for n in range(5)]
LINKS = tar_of([("0.png", b"image"), special("1.png", tarfile.LNKTYPE, "0.png")])
LINKED = [{"__key__": key, "png": b"image"} for key in "01"]


@pytest.fixture
def scans(monkeypatch):
    """The names of the files that were scanned."""
    names, scan = [], indexing.scan

    async def recording(file, *args):
        names.append(os.path.basename(file.name))
        return await scan(file, *args)

    monkeypatch.setattr(indexing, "scan", recording)
    return names


async def index(files, reader=al.read_jsonl):
    return await node_of(reader(files)).write_sidecars()


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
async def test_a_sidecar_spares_the_scan_wherever_it_is_copied(tmp_path, scans, compress):
    (tmp_path / "old").mkdir()
    path = write(tmp_path / "old" / "a.jsonl", compress(lines_of(SAMPLES)))
    assert await index(path) == [f"{path}.aioidx"]
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copyfile)
    scans.clear()
    assert await read_all(al.read_jsonl, tmp_path / "new" / "*") == SAMPLES
    assert scans == []


@pytest.mark.parametrize("samples", [SAMPLES[:-1], SAMPLES[::-1]], ids=["shorter", "same size"])
async def test_a_stale_sidecar_is_noticed(tmp_path, samples):
    path = write(tmp_path / "a.jsonl", lines_of(SAMPLES))
    await index(path)
    path.write_bytes(lines_of(samples))
    with pytest.warns(UserWarning, match=r"a\.jsonl\.aioidx is ignored.*out of date"):
        assert await read_all(al.read_jsonl, path) == samples
    await index(path)
    assert await read_all(al.read_jsonl, path) == samples


async def test_a_change_that_no_probe_sees_is_found_when_it_is_read(tmp_path):
    samples = tar_samples(range(200), size=1500)
    path = write(tmp_path / "a.tar", pack(samples))
    await index(path, al.read_tar)
    path.write_bytes(pack(samples).replace(b"000030.cls", b"000021.cls"))
    with pytest.raises(DataError, match=r"sample 30 of .*a\.tar.*run `aioloader index` again"):
        await read_all(al.read_tar, path)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda data: b"", "not an index"),
        (lambda data: data[:-1], "damaged"),
        (lambda data: data[:-1] + b"\1", "damaged"),
        (lambda data: data[:6] + b"\3" + data[7:], "version 3"),
    ],
)
async def test_a_damaged_sidecar_costs_only_a_scan(tmp_path, spoil, reason):
    path = write(tmp_path / "a.jsonl", lines_of(SAMPLES))
    sidecar = Path(*await index(path))
    sidecar.write_bytes(spoil(sidecar.read_bytes()))
    with pytest.warns(UserWarning, match=reason):
        assert await read_all(al.read_jsonl, path) == SAMPLES


async def test_an_index_is_not_taken_for_a_shard(tmp_path):
    [sidecar] = await index(write(tmp_path / "a.jsonl", lines_of(SAMPLES)))
    with pytest.raises(ValueError, match="is an index"):
        await opened(al.read_jsonl, sidecar)


async def test_a_cache_keeps_the_index_until_the_file_changes(tmp_path, scans):
    cache, path = Cache(tmp_path / "cache", 64 << 20), tmp_path / "a.jsonl"
    for samples in (SAMPLES, SAMPLES[1:]):
        path.write_bytes(lines_of(samples))
        assert await read_all(al.read_jsonl, path, cache=cache) == samples
        assert await read_all(al.read_jsonl, path, cache=cache) == samples
    assert scans == ["a.jsonl"] * 2


async def test_an_index_of_version_1_in_a_cache_spares_the_scan(tmp_path, scans):
    cache = Cache(tmp_path / "cache", 64 << 20)
    path, storage = write(tmp_path / "a.jsonl", b"\n" + lines_of(SAMPLES)), Storage(cache)
    (file,) = await storage.find(path)
    await storage.remember(file, "JSON Lines index 1", (GOLDEN / "v1.jsonl.aioidx").read_bytes())
    assert await read_all(al.read_jsonl, path, cache=cache) == SAMPLES
    assert scans == []


@pytest.mark.parametrize(
    ("kind", "name", "data", "samples"),
    [
        (al.read_jsonl, "v1.jsonl", b"\n" + lines_of(SAMPLES), SAMPLES),
        (al.read_tar, "v1.tar", pack(tar_samples(range(3))), tar_samples(range(3))),
    ],
    ids=["jsonl", "tar"],
)
async def test_version_1_is_still_read(tmp_path, scans, kind, name, data, samples):
    path, golden = write(tmp_path / name, data), GOLDEN / f"{name}.aioidx"
    shutil.copy(golden, tmp_path)
    assert await read_all(kind, path) == samples
    assert scans == []


def test_a_mutated_index_is_refused_or_stays_inside_its_file():
    data, size = (GOLDEN / "v1.jsonl.aioidx").read_bytes(), len(lines_of(SAMPLES)) + 1
    refused = 0
    for body in mutants(data[12:], 2000):
        try:
            found = Index.from_bytes(
                data[:8] + zlib.crc32(body).to_bytes(4, "little") + body, Jsonl, size
            )
        except BadIndex:
            refused += 1
        else:
            assert found.edges[[0, -1]].tolist() == [0, size]
            assert len(found.lines) == len(found.edges) - 1
    assert refused > 1000


async def test_the_index_is_compact_and_blocks_are_even(tmp_path):
    line = lines_of([{"text": "x" * 87}])
    source = await opened(al.read_jsonl, write(tmp_path / "a.jsonl", line * 100_000))
    assert len(pickle.dumps(source)) < 17 * 100_000
    assert len(source.layout().block_rows) == 3
    assert source.layout().block_rows.sum() == 100_000
    assert np.allclose(source.layout().block_rows[:2] * len(line), BLOCK_BYTES, atol=len(line))


@pytest.mark.parametrize("terminal", [True, False])
async def test_the_bar_is_drawn_on_a_terminal_only(tmp_path, monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    await opened(al.read_jsonl, write(tmp_path / "a.jsonl", lines_of(SAMPLES)))
    assert ("Indexing" in screen.getvalue()) == terminal
    assert not any("tqdm" in type(thread).__module__ for thread in threading.enumerate())


async def test_an_older_sidecar_that_gave_litter_a_row_keeps_its_rows(tmp_path):
    data = tar_of((name, b"") for name in ["0.jpg", "Thumbs.db", "1.jpg"])
    path = write(tmp_path / "v1-litter.tar", data)
    shutil.copy(GOLDEN / "v1-litter.tar.aioidx", tmp_path)
    assert [sample["__key__"] for sample in await read_all(al.read_tar, path)] == [
        "0",
        "Thumbs",
        "1",
    ]


async def test_an_older_sidecar_that_left_links_out_loses_no_sample(tmp_path):
    path = write(tmp_path / "v1-links.tar", LINKS)
    shutil.copy(GOLDEN / "v1-links.tar.aioidx", tmp_path)
    with pytest.warns(UserWarning, match="leaves out the shard's links.*aioloader index"):
        assert await read_all(al.read_tar, path) == LINKED


async def test_version_2_is_read_and_written(tmp_path, scans):
    path, golden = write(tmp_path / "v2-links.tar", LINKS), GOLDEN / "v2-links.tar.aioidx"
    shutil.copy(golden, tmp_path)
    assert await read_all(al.read_tar, path) == LINKED
    assert scans == []
    assert Path(*await index(path, al.read_tar)).read_bytes() == golden.read_bytes()


@pytest.mark.parametrize("link", [(2, 0, 517), (-1, 0, 517), (1, len(LINKS), 1), (1, 1, 2**63 - 1)])
def test_a_link_that_leads_outside_its_file_is_damage(link):
    data = (GOLDEN / "v2-links.tar.aioidx").read_bytes()
    body = data[12:-24] + np.array(link, "<i8").tobytes()
    with pytest.raises(BadIndex, match="damaged"):
        Index.from_bytes(data[:8] + zlib.crc32(body).to_bytes(4, "little") + body, Tar, len(LINKS))


async def test_a_huge_sidecar_is_not_read(tmp_path):
    path = write(tmp_path / "a.jsonl", lines_of(SAMPLES))
    os.truncate(*await index(path), 1 << 40)
    with pytest.warns(UserWarning, match=r"a\.jsonl\.aioidx is ignored.*damaged"):
        assert await read_all(al.read_jsonl, path) == SAMPLES


async def test_a_bomb_of_short_lines_is_refused(tmp_path):
    path = write(tmp_path / "a.jsonl", gzip.compress(b"1\n\n" * 100_000) * 1000)
    with pytest.raises(DataError, match=r"a\.jsonl expands .* lines.*bomb"):
        await opened(al.read_jsonl, path)
