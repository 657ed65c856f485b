"""Writes a workload's files, once."""

import fcntl
import io
import itertools
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np

from aioloader._data.user import node_of
from benchmarks import photos, table
from benchmarks.datasets import Jpegs, Rows
from benchmarks.fresh import fresh

_COLUMNS = {
    "rows": {"type": "float32", "shape": [64]},
    "tokens": {"type": "int32", "shape": [512]},
    "jpeg": {"type": "bytes"},
    "photos": {"type": "bytes"},
}
_VOCABULARY = 50_000
_ROWS_PER_CALL = 10_000


def ensure(*workloads):
    """Write whichever of these workloads' files are missing."""
    for workload in workloads:
        if workload.shards and not Path(workload.folder, "done").exists():
            print(f"Writing {workload.folder}", file=sys.stderr)
            # Another process does it, so that this one stays small and free of MindSpore.
            fresh(_write_once, workload)


def _write_once(workload):
    Path(workload.folder).parent.mkdir(parents=True, exist_ok=True)
    with open(f"{workload.folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another command may be writing the same files.
        if not Path(workload.folder, "done").exists():
            _write(workload)


def _write(workload):
    folder = Path(workload.folder)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (table.write_files if workload.name == "table" else _write_samples)(workload)
    # Write-back during a race would take a share of its CPUs.
    for path in folder.iterdir():
        if path.is_file():
            with open(path, "rb") as file:
                os.fsync(file.fileno())
    (folder / "done").touch()


def _write_samples(workload):
    folder, rng = Path(workload.folder), np.random.default_rng(0)
    if workload.name in ("rows", "tokens"):
        make = _floats if workload.name == "rows" else _tokens
        np.save(folder / "rows.npy", make(rng, workload.count))
        samples = Rows(workload)
    else:
        make = photos.jpegs if workload.name == "photos" else _jpegs
        with open(folder / "jpegs.bin", "wb") as file:
            sizes = [file.write(jpeg) for jpeg in make(rng, workload.count)]
        np.save(folder / "bounds.npy", np.cumsum([0, *sizes]))
        samples = Jpegs(workload)
    (_write_tars if workload.remote else _write_mindrecord)(workload, samples)


def _floats(rng, count):
    return rng.standard_normal((count, 64), np.float32)


def _tokens(rng, count):
    """Token ``k`` has a chance in proportion to ``1 / k``."""
    odds = np.cumsum(1 / np.arange(1, _VOCABULARY + 1))
    tokens = np.empty((count, 512), np.int32)
    for part in np.array_split(tokens, 100):
        part[:] = np.searchsorted(odds, rng.random(part.shape) * odds[-1]) + 1
    return tokens


def _jpegs(rng, count):
    """Yield crops of a field of colour, with enough grain to take about 95 KB each."""
    from PIL import Image

    colours = Image.fromarray(rng.integers(0, 256, (40, 40, 3), np.uint8))
    field = np.asarray(colours.resize((1500, 1500), Image.Resampling.BICUBIC))
    grainy = field + rng.normal(0, 15, (1500, 1500, 1))
    canvas = Image.fromarray(grainy.clip(0, 255).astype(np.uint8))
    for corner in rng.choice(1000 * 1000, count, replace=False).tolist():
        left, top = divmod(corner, 1000)
        file = io.BytesIO()
        canvas.crop((left, top, left + 500, top + 375)).save(file, "JPEG", quality=90)
        yield file.getvalue()


def _write_mindrecord(workload, samples):
    path = f"{workload.folder}/set.mindrecord"
    schema = {"data": _COLUMNS[workload.name], "label": {"type": "int32"}}
    rows = (samples[index] for index in range(workload.count))
    if workload.writer == "mindspore":
        from mindspore.mindrecord import FileWriter

        writer = FileWriter(path, workload.shards)
        writer.add_schema(schema)
        while part := list(itertools.islice(rows, _ROWS_PER_CALL)):
            writer.write_raw_data(part)
        writer.commit()
    else:
        from aioloader import MindRecordWriter

        with MindRecordWriter(path, schema, shards=workload.shards) as writer:
            for row in rows:
                writer.write(row)


def _write_tars(workload, samples):
    """Write the shards with sidecars, and link them into ``unindexed/``, which has none."""
    import anyio

    from aioloader import read_tar

    unindexed = Path(workload.folder, "unindexed")
    unindexed.mkdir()
    shares = np.array_split(np.arange(workload.count), workload.shards)
    for path, share in zip(workload.files, shares, strict=True):
        with tarfile.open(path, "w") as tar:
            for index in share.tolist():
                _add(tar, f"{index:08}.jpg", samples[index]["data"])
                _add(tar, f"{index:08}.cls", b"%d" % index)
        os.link(path, unindexed / Path(path).name)
    anyio.run(node_of(read_tar(workload.files)).write_sidecars)


def _add(tar, name, data):
    member = tarfile.TarInfo(name)
    member.size = len(data)
    tar.addfile(member, io.BytesIO(data))


def write_texts(folder, rows, shards=4):
    """Write short texts as both JSON Lines and Parquet, and return how many there are."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    for shard in range(shards):
        ids = range(shard * rows, (shard + 1) * rows)
        samples = [{"id": id_, "text": "word " * (10 + id_ % 50)} for id_ in ids]
        Path(folder, f"{shard}.jsonl").write_text("".join(f"{json.dumps(s)}\n" for s in samples))
        pq.write_table(pa.Table.from_pylist(samples), f"{folder}/{shard}.parquet", 10_000)
    return shards * rows
