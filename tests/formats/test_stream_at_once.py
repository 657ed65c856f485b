"""A rank starts on a stream after the listing, and downloads its own share and little else."""

import gzip
import sys
import tracemalloc

import numpy as np
import pytest

import aioloader as al
from tests.formats.shards import lines_of, write
from tests.support.server import Server
from tests.support.stores import Bucket, Hub, no_cloud  # noqa: F401

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

pytestmark = pytest.mark.usefixtures("no_cloud")

KEYS = {"access_key_id": "dummy", "secret_access_key": "dummy-secret"}
FILES = {f"data/{n:02}.jsonl": lines_of([{"file": n, "pad": "x" * 2000}]) for n in range(24)}


def bucket_with(server, files):
    bucket = Bucket(server)
    for key, content in files.items():
        bucket.put(key, content)


def column_of(data, name, rank=0, ranks=1):
    options = {"shuffle": True, "num_workers": 0, "rank": rank, "world_size": ranks}
    with al.DataLoader(data, 64, **options) as loader:
        return [value for batch in loader for value in batch[name].tolist()]


def files_asked_about(server):
    return {
        request.path.rpartition("/")[2] for request in server.requests if ".jsonl" in request.path
    }


@pytest.mark.parametrize(
    "url",
    [
        "s3://b/data/*.jsonl",
        "s3://b/data",
        "s3://b/data/{00..23}.jsonl",
        "hf://datasets/org/name/data/*.jsonl",
        "hf://datasets/org/name/data/{00..23}.jsonl",
        "data/{00..23}.jsonl",
    ],
)
def test_a_rank_asks_about_no_file_but_its_own(server, tmp_path, url):
    options = KEYS if url.startswith("s3") else None
    with Server(tmp_path) as cdn:
        if url.startswith("s3"):
            bucket_with(server, FILES)
        elif url.startswith("hf"):
            Hub(server, cdn).commit(FILES)
        else:
            (server.root / "data").mkdir()
            for name, content in FILES.items():
                write(server.root / name, content)
            url = server.url(url)
        seen = []
        for rank in range(4):
            server.requests.clear()
            own = column_of(
                al.read_jsonl(url, stream=True, storage_options=options), "file", rank, 4
            )
            assert len(own) == 6
            assert files_asked_about(server) == {f"{number:02}.jsonl" for number in own}
            seen += own
    assert sorted(seen) == list(range(24))


def test_an_empty_object_is_asked_about_by_one_rank_alone(server):
    bucket_with(server, FILES | {"data/empty.jsonl": b""})
    data = al.read_jsonl("s3://b/data/*", stream=True, storage_options=KEYS)
    askers = 0
    for rank in range(4):
        server.requests.clear()
        column_of(data, "file", rank, 4)
        askers += "empty.jsonl" in files_asked_about(server)
    assert askers == 1


def test_a_folder_that_is_named_like_a_shard_is_passed_over(server):
    bucket_with(server, {"data/a.tar/": b"", "data/b/": b""})
    assert column_of(al.read_tar("s3://b/data/**", stream=True, storage_options=KEYS), "cls") == []


def test_a_missing_file_of_a_range_is_an_error_when_it_is_reached(server):
    write(server.root / "0.jsonl", lines_of([{"file": 0}]))
    with pytest.raises(FileNotFoundError, match=r"1\.jsonl"):
        column_of(al.read_jsonl(server.url("{0..1}.jsonl"), stream=True), "file")


def test_the_first_batch_of_very_many_files_takes_one_window_of_them(server):
    shard = write(server.root / "shard", lines_of([{"text": "x" * 1000}] * 300))
    server.route = lambda request: shard
    data = al.read_jsonl(server.url("{00000..19999}.jsonl"), stream=True)
    with al.DataLoader(data, 8, shuffle=True, num_workers=0, rank=3, world_size=8) as loader:
        next(iter(loader))
    assert len(files_asked_about(server)) <= 40  # A window of 8 MiB, and eight files ahead.


@pytest.mark.parametrize("compress", [lambda data: gzip.compress(data, 1), zstd.compress])
@pytest.mark.slow
def test_a_large_compressed_file_is_downloaded_once_in_flat_memory(server, tmp_path, compress):
    rng = np.random.default_rng(0)
    rows = ({"n": 1, "text": rng.bytes(5000).hex() + "x" * 20_000} for _ in range(200))
    path = write(server.root / "a.jsonl.z", compress(lines_of(rows)) * 20)  # It holds 120 MB.
    cache = al.Cache(tmp_path / "cache", 10 << 20)
    data = al.read_jsonl(server.url(path.name), stream=True, cache=cache)
    tracemalloc.start()
    try:
        with al.DataLoader(data, 16, num_workers=0) as loader:
            assert sum(batch["n"].sum() for batch in loader) == 4000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 60 << 20
    assert server.bytes_sent == path.stat().st_size > 1.5 * cache.max_bytes
    assert sum(one.stat().st_size for one in (tmp_path / "cache").rglob("*")) < 12 << 20
