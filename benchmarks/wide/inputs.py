"""The data of the uses. Each function takes a number of rows, whose ``id`` counts from 0."""

import functools
import gzip
import io
import json
import shutil
import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

import aioloader as al
from benchmarks import zstd

_FILES = 4
_GROUP_ROWS = 20_000
_CLASSES = 20


class Files(NamedTuple):
    folder: Path
    rows: int

    def named(self, pattern="*"):
        return sorted(map(str, self.folder.glob(pattern)))


class Stored:
    """Decorates a function that fills a folder, so that it runs once for each number of rows."""

    def __init__(self, write):
        self._write = write

    def __call__(self, rows, root):
        folder = root / f"{self._write.__name__}-{rows}"
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                unfinished = folder.with_suffix(".part")
                shutil.rmtree(unfinished, ignore_errors=True)
                unfinished.mkdir()
                self._write(unfinished, rows)
                unfinished.rename(folder)
        return Files(folder, rows)


def _random():
    return np.random.default_rng(0)


def _shares(rows, files=_FILES):
    return enumerate(np.array_split(np.arange(rows), files))


# In memory


def count(rows):
    return rows


def arrays(rows):
    return np.arange(rows), _random().random((rows, 32), np.float32)


def large_arrays(rows):
    return np.arange(rows), np.ones((rows, 3, 64, 64), np.uint8)


def records(rows):
    return [{"id": n, "label": n % 10, "score": n / 7} for n in range(rows)]


def texts(rows):
    """Return sentences of 40 to 400 characters."""
    rng = _random()
    words = ["".join(map(chr, rng.integers(97, 123, rng.integers(2, 10)))) for _ in range(2000)]
    text = " ".join(rng.choice(words, 20_000))
    starts = rng.integers(0, len(text) - 400, rows).tolist()
    return [text[start : start + 40 + start % 361] for start in starts]


def sentences(rows):
    return [{"id": n, "label": n % 10, "text": text} for n, text in enumerate(texts(rows))]


def lengths(rows):
    return _random().lognormal(4.5, 0.7, rows).clip(4, 500).astype(np.int64)


def documents(rows):
    """Return documents whose tokens are all their ``id`` plus one, since 0 is padding."""
    return [
        {"id": n, "input_ids": np.full(length, n + 1, np.int32)}
        for n, length in enumerate(lengths(rows))
    ]


def blobs(rows, size=2000):
    """Return records with bytes that do not compress, of between a half and 1.5 times ``size``."""
    noise = _random().bytes(rows + 2 * size)
    return [
        {"id": n, "label": n % 10, "data": noise[n : n + size // 2 + n * 37 % size]}
        for n in range(rows)
    ]


def weights(rows):
    return _random().random(rows) + 0.1


def table(rows, features=16):
    import pyarrow as pa

    values = _random().random((features, rows), np.float32)
    return pa.table({"id": np.arange(rows)} | {f"x{n}": one for n, one in enumerate(values)})


def hugging_face(rows):
    import datasets

    return datasets.Dataset(table(rows, 4))


# Tables on disk


def _write_parquet(folder, whole, files=_FILES, group_rows=_GROUP_ROWS):
    import pyarrow.parquet as pq

    for number, ids in _shares(len(whole), files):
        pq.write_table(whole.take(ids), folder / f"{number:04}.parquet", group_rows)


def _table_of(samples):
    import pyarrow as pa

    return pa.Table.from_pylist(samples)


@Stored
def parquet(folder, rows):
    _write_parquet(folder, table(rows))


@Stored
def parquet_nulls(folder, rows):
    import pyarrow as pa

    column = pa.array(weights(rows), mask=np.arange(rows) % 100 == 7)
    _write_parquet(folder, table(rows).append_column("sometimes", column))


@Stored
def parquet_strings(folder, rows):
    _write_parquet(folder, _table_of(sentences(rows)))


@Stored
def parquet_ragged(folder, rows):
    _write_parquet(folder, _table_of(documents(rows)))


@Stored
def parquet_structs(folder, rows):
    samples = [
        {"id": one["id"], "image": {"bytes": one["data"], "path": f"{one['id']}.jpg"}}
        for one in blobs(rows, 4000)
    ]
    _write_parquet(folder, _table_of(samples), group_rows=1000)


@Stored
def parquet_vectors(folder, rows):
    import pyarrow as pa

    vectors = pa.FixedSizeListArray.from_arrays(_random().random(rows * 384, np.float32), 384)
    _write_parquet(folder, table(rows, 0).append_column("vector", vectors))


@Stored
def parquet_types(folder, rows):
    import pyarrow as pa

    ids = np.arange(rows)
    columns = {
        "id": ids,
        "at": ids.astype("datetime64[ms]"),
        "clicked": ids % 3 == 0,
        "small": (ids % 100).astype(np.int8),
        "country": pa.array(np.array(["de", "fr", "jp"])[ids % 3]).dictionary_encode(),
        "note": pa.array(ids.astype(str), mask=ids % 5 == 0),
    }
    _write_parquet(folder, pa.table(columns))


@Stored
def parquet_wide(folder, rows):
    _write_parquet(folder, table(rows, 4000), files=1)


@Stored
def parquet_small_files(folder, rows):
    _write_parquet(folder, table(rows, 4), files=max(rows // 300, 1))


@Stored
def arrow(folder, rows):
    import pyarrow as pa

    whole = table(rows, 8).append_column("text", pa.array(texts(rows)))
    for number, ids in _shares(rows):
        with pa.ipc.new_stream(folder / f"{number}.arrow", whole.schema) as file:
            file.write_table(whole.take(ids), 1000)


@Stored
def csv(folder, rows):
    import pyarrow as pa
    import pyarrow.csv

    whole = table(rows, 8).append_column("name", pa.array([f"user {n}" for n in range(rows)]))
    for number, ids in _shares(rows):
        pyarrow.csv.write_csv(whole.take(ids), folder / f"{number}.csv")


# Records on disk


def _write_jsonl(folder, samples, suffix="", compress=bytes):
    for number, ids in _shares(len(samples)):
        lines = "".join(json.dumps(samples[n]) + "\n" for n in ids)
        (folder / f"{number}.jsonl{suffix}").write_bytes(compress(lines.encode()))


@Stored
def jsonl(folder, rows):
    _write_jsonl(folder, sentences(rows))


@Stored
def jsonl_zstd(folder, rows):
    _write_jsonl(folder, sentences(rows), ".zst", zstd.compress)


@Stored
def jsonl_gzip(folder, rows):
    _write_jsonl(folder, sentences(rows), ".gz", functools.partial(gzip.compress, compresslevel=1))


@Stored
def jsonl_chats(folder, rows):
    samples = [
        {"id": n, "messages": [{"role": "user", "content": text}] * (1 + n % 5)}
        for n, text in enumerate(texts(rows))
    ]
    _write_jsonl(folder, samples)


@Stored
def tar(folder, rows):
    samples = blobs(rows, 8000)
    for number, ids in _shares(rows):
        with tarfile.open(folder / f"{number}.tar", "w") as archive:
            for n in ids:
                for suffix, data in (("id", b"%d" % n), ("jpg", samples[n]["data"])):
                    member = tarfile.TarInfo(f"{n:07}.{suffix}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


@Stored
def mindrecord(folder, rows):
    """Write the same rows as MindRecord and as Parquet."""
    samples = blobs(rows, 500)
    with al.MindRecordWriter(folder / "set.mindrecord") as writer:
        for sample in samples:
            writer.write(sample)
    _write_parquet(folder, _table_of(samples))


@Stored
def npy(folder, rows):
    np.save(folder / "rows.npy", np.arange(rows, dtype=np.int32).repeat(64).reshape(rows, 64))


@Stored
def tokens(folder, rows):
    np.arange(rows, dtype=np.uint32).repeat(256).tofile(folder / "tokens.bin")


@Stored
def images(folder, rows):
    """Write one small JPEG many times, into a folder for each class."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(_random().integers(0, 256, (8, 8, 3), np.uint8)).resize((96, 96)).save(
        file, "JPEG"
    )
    for n in range(rows):
        path = folder / f"class{n % _CLASSES}" / f"{n:07}.jpg"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(file.getvalue())
