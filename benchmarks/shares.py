"""Measure how soon each rank of a job starts on a corpus in a bucket, and how much it takes.

The corpus is `.jsonl.zst` files behind a stand-in for S3 on loopback, with 20 ms a request and
25 MB/s a connection. The ranks run one after another, each with an empty cache, as if each had a
machine to itself. A function that notes each document stands in for the tokenizer, and the ranks
together must give every document once. The clock starts after the imports.

The second table is aioloader's alone: rank 0 takes the same number of documents from a bucket of
100,000 files, in a job of 8 ranks and in one of 4,096.
"""

import argparse
import contextlib
import importlib
import itertools
import json
import multiprocessing
import os
import resource
import shutil
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from benchmarks import corpus, report, server, zstd
from benchmarks.fresh import fresh
from benchmarks.workloads import DATA

RANKS, MANY_RANKS = 8, 4_096
FILES, MANY_FILES = 64, 100_000
DOCUMENTS_IN_A_FILE = 512
BATCH = 8
_PAGE_KEYS = 1_000


# The corpus, in each contender's form.


def write_files(root, documents_in_a_file):
    """Return a folder whose subfolder ``raw`` holds the corpus as it was published."""
    folder = root / f"shares-{documents_in_a_file}"
    if not (folder / "raw").exists():
        (folder / "draft").mkdir(parents=True, exist_ok=True)
        documents = enumerate(corpus.documents())
        for file in range(FILES):
            some = itertools.islice(documents, documents_in_a_file)
            lines = "".join(
                json.dumps({"id": number, "text": text}) + "\n" for number, text in some
            )
            (folder / "draft" / f"{file:02}.jsonl.zst").write_bytes(zstd.compress(lines.encode()))
        (folder / "draft").rename(folder / "raw")
    return folder


def index_for_zephon(raw, target):
    from zephon.build_index import build_index

    shutil.copytree(raw, target)
    with contextlib.redirect_stdout(sys.stderr):
        build_index("jsonl", target)


def convert_for_litdata(raw, target):
    """Write a chunk for each file, with the writer that LitData's ``optimize`` uses."""
    from litdata.streaming import Cache

    import aioloader as al

    documents = al.read_jsonl(raw)
    target.mkdir()
    writer = Cache(str(target), chunk_size=len(documents) // FILES)
    for number in range(len(documents)):
        writer[number] = documents[number]
    writer.done()
    writer.merge()


# The contenders. Each returns the ids in the batches of one rank's shuffled epoch.


def ours(url, rank, ranks, cache, note):
    import aioloader as al

    data = al.read_jsonl(f"{url}/*.jsonl.zst", stream=True).map(note)
    options = {"shuffle": True, "num_workers": 0, "rank": rank, "world_size": ranks}
    with al.DataLoader(data, BATCH, **options) as loader:
        for batch in loader:
            yield batch["id"].tolist()


def zephon(url, rank, ranks, cache, note):
    from zephon import Pipeline
    from zephon.io import CacheOptions, Dataset, StoreOptions
    from zephon.work import StaticMixtureWorkSource

    data = Dataset.from_path("text", url, fmt="jsonl")
    # A chunk is what a rank is dealt at a time. One of a file's size lets it download least.
    chunk = len(data) // FILES
    work = StaticMixtureWorkSource([data], {"text": 1.0}, chunk, shuffle_within_shard=True)
    pipeline = (
        Pipeline(work)
        .map_transform(note)
        .batch(BATCH, drop_last=False)
        .options(runner="threads", auto_validation="off", world_size=ranks, global_rank=rank)
        .options(aggregate_dir=f"{cache}/states")
        .options(io_options=StoreOptions(cache=CacheOptions(enabled=True, root=cache)))
    )
    for batch in pipeline:
        yield [row.payload["id"] for row in batch.records]


def litdata(url, rank, ranks, cache, note):
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # It has no setting for this.
    os.environ.update(WORLD_SIZE=str(ranks), GLOBAL_RANK=str(rank), NNODES=str(ranks))
    data = StreamingDataset(url, cache_dir=cache, shuffle=True, drop_last=False, transform=note)
    for batch in StreamingDataLoader(data, batch_size=BATCH):
        yield batch["id"].tolist()


class Contender(NamedTuple):
    batches: object
    modules: list[str]
    """What is imported before the clock starts."""
    prefix: str = "raw"
    prepare: object = None
    """Makes the files under ``prefix`` from the raw ones. It is not timed."""
    needs: str = "nothing"
    ranks_run: int = RANKS


_ZEPHON = ["zephon", "zephon.io", "zephon.work", "zephon.pipeline", "obstore"]
CONTENDERS = {
    "aioloader": Contender(ours, ["aioloader", "aioloader._loader", "obstore"]),
    # With no index each of its ranks scans every file first, so one of them tells enough.
    "Zephon": Contender(zephon, _ZEPHON, ranks_run=1),
    "Zephon-indexed": Contender(zephon, _ZEPHON, "zephon", index_for_zephon, "an index"),
    "LitData": Contender(
        litdata, ["litdata", "boto3", "obstore"], "litdata", convert_for_litdata, "a conversion"
    ),
}


# The bucket.


class _Handler(server.Handler):
    def do_GET(self):
        query = dict(parse_qsl(urlsplit(self.path).query))
        if "list-type" in query:
            self._list(query.get("prefix", ""), int(query.get("continuation-token", 0)))
        elif body := self._answer():
            _, start, stop = body
            self.server.sent.append(stop - start)
            self._send_paced(*body)

    def _list(self, prefix, start):
        time.sleep(server.LATENCY)
        entries = self.server.listings.get(prefix.partition("/")[0], [])
        page = "".join(entries[start : start + _PAGE_KEYS])
        if start + _PAGE_KEYS < len(entries):
            page += f"<NextContinuationToken>{start + _PAGE_KEYS}</NextContinuationToken>"
        body = f"<ListBucketResult>{page}</ListBucketResult>".encode()
        self._send_head(200, {"Content-Length": len(body)})
        self.wfile.write(body)


@contextlib.contextmanager
def bucket_of(folder, many_files):
    """Serve the folder as the bucket ``corpus``, in which ``many/`` repeats the raw files."""
    with server.Server(folder) as bucket:
        raw = itertools.cycle(sorted((folder / "raw").iterdir()))
        objects = {key.lstrip("/"): path for key, path in sorted(bucket.files.items())}
        objects |= {f"many/{number:06}.jsonl.zst": next(raw) for number in range(many_files)}
        bucket.RequestHandlerClass, bucket.sent, bucket.listings = _Handler, [], {}
        bucket.files = {f"/corpus/{key}": path for key, path in objects.items()}
        statuses = {path: path.stat() for path in set(objects.values())}
        for key, path in objects.items():
            size, modified = statuses[path].st_size, statuses[path].st_mtime_ns
            bucket.listings.setdefault(key.partition("/")[0], []).append(
                f'<Contents><Key>{key}</Key><Size>{size}</Size><ETag>"{size:x}-{modified:x}"</ETag>'
                "<LastModified>2024-01-01T00:00:00.000Z</LastModified></Contents>"
            )
        thread = threading.Thread(target=bucket.serve_forever)
        thread.start()
        try:
            yield bucket
        finally:
            bucket.shutdown()
            thread.join()


def _start(modules, port):
    """Point every S3 client of this process at the stand-in, and do a contender's imports."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    endpoint = f"http://127.0.0.1:{port}"
    os.environ.update(
        AWS_ENDPOINT_URL=endpoint,
        S3_ENDPOINT_URL=endpoint,
        AWS_ALLOW_HTTP="true",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_REGION="us-east-1",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        LITDATA_DISABLE_VERSION_CHECK="1",
    )
    for module in modules:
        importlib.import_module(module)


def launcher(modules, port):
    """Return a process that has done the imports, from which each rank can be forked."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (modules, port))


# Measuring.


class Figures(NamedTuple):
    first_seconds: float
    cpu_seconds: float
    peak_bytes: int
    mapped: int
    ids: list[int]


def run_rank(name, prefix, rank, ranks, most_batches):
    noted = []

    def note(document):
        noted.append(document["id"])
        return {"id": document["id"]}

    with tempfile.TemporaryDirectory() as cache:
        began, cpu = time.perf_counter(), time.process_time()
        batches = CONTENDERS[name].batches(f"s3://corpus/{prefix}", rank, ranks, cache, note)
        with contextlib.closing(batches):
            ids = next(batches)
            first_seconds = time.perf_counter() - began
            for batch in itertools.islice(batches, most_batches and most_batches - 1):
                ids += batch
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return Figures(first_seconds, time.process_time() - cpu, peak, len(noted), ids)


def _forked(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(run_rank, *arguments).result()


def measure(process, bucket, name, *arguments):
    """Return a rank's figures, and the bytes of files that it asked for."""
    bucket.sent.clear()
    figures = process.submit(_forked, name, *arguments).result()
    print(f"{name}: first batch in {figures.first_seconds:.2f} s", file=sys.stderr)
    return figures, sum(bucket.sent)


def share_line(name, bucket, folder, documents):
    contender = CONTENDERS[name]
    with launcher(contender.modules, bucket.server_port) as process:
        results = [
            measure(process, bucket, name, contender.prefix, rank, RANKS, None)
            for rank in range(contender.ranks_run)
        ]
    ranks, downloads = zip(*results, strict=True)
    given = sorted(number for rank in ranks for number in rank.ids)
    if len(ranks) == RANKS and given != list(range(documents)):
        raise AssertionError(f"The ranks of {name} did not give every document once.")
    stored = sum(path.stat().st_size for path in (folder / contender.prefix).iterdir())
    downloaded, mapped = max(downloads), max(rank.mapped for rank in ranks)
    return [
        name,
        contender.needs,
        f"{statistics.median(rank.first_seconds for rank in ranks):.2f}",
        f"{downloaded / 1e6:.1f} ({downloaded * RANKS / stored:.2f}x)",
        f"{mapped:,} ({mapped * RANKS / documents:.2f}x)",
    ]


def scale_lines(bucket, documents):
    with launcher(CONTENDERS["aioloader"].modules, bucket.server_port) as process:
        for ranks in (RANKS, MANY_RANKS):
            arguments = "aioloader", "many", 0, ranks, documents // BATCH
            rank, downloaded = measure(process, bucket, *arguments)
            yield [
                f"{ranks:,}",
                f"{rank.first_seconds:.2f}",
                f"{downloaded / 1e6:.1f}",
                f"{rank.mapped:,}",
                f"{rank.cpu_seconds:.2f}",
                f"{rank.peak_bytes / 1e6:.0f}",
            ]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--scale", type=float, default=1.0, help="multiplies the documents and the many files")
    add("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="the contenders to run")
    add("--data", type=Path, default=DATA, help="where the generated files are kept")
    given = parser.parse_args(arguments)
    names = [name for name in given.only if find_spec(CONTENDERS[name].modules[0])]
    for name in sorted({*given.only} - {*names}):
        print(f"{name} is skipped, since it is not installed.")

    in_a_file = max(BATCH, round(DOCUMENTS_IN_A_FILE * given.scale))
    folder = write_files(given.data.resolve(), in_a_file)
    for contender in map(CONTENDERS.get, names):
        if not (folder / contender.prefix).exists():
            with tempfile.TemporaryDirectory(dir=folder) as drafts:
                fresh(contender.prepare, folder / "raw", Path(drafts, "files"))
                Path(drafts, "files").rename(folder / contender.prefix)

    with bucket_of(folder, max(MANY_RANKS, round(MANY_FILES * given.scale))) as bucket:
        header = ["Contender", "Needs", "First batch, s", "MB downloaded", "Documents mapped"]
        lines = [share_line(name, bucket, folder, FILES * in_a_file) for name in names]
        print(report.table(header, lines), end="\n\n")
        if "aioloader" in names:
            header = ["Ranks", *header[2:], "CPU seconds", "Peak MB"]
            print(report.table(header, list(scale_lines(bucket, 16 * in_a_file))))


if __name__ == "__main__":
    main()
