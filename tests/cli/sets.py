"""Twelve rows in two files, in each format."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from aioloader._formats.mindrecord import SetWriter

FORMATS = ["mindrecord", "tar", "jsonl", "parquet", "npy", "csv", "arrow"]


def write_set(kind):
    if kind == "mindrecord":
        return write_mindrecord("set.mindrecord", shards=2)
    names = [f"set-{number}.{kind}" for number in range(2)]
    for name, ids in zip(names, [range(6), range(6, 12)], strict=True):
        if kind == "tar":
            write_tar(name, {f"{n}.id": bytes([n]) for n in ids})
        elif kind == "jsonl":
            write_jsonl(name, [{"id": n} for n in ids])
        elif kind == "parquet":
            pq.write_table(pa.table({"id": list(ids)}), name)
        elif kind == "csv":
            Path(name).write_text("id,name\n" + "".join(f"{n},x\n" for n in ids))
        elif kind == "arrow":
            table = pa.table({"id": list(ids)})
            with pa.ipc.new_stream(name, table.schema) as writer:
                writer.write_table(table)
        else:
            np.save(name, np.array(ids))
    return names


def write_mindrecord(name, *, shards=1, key=None):
    schema = {"id": {"type": "int32"}}
    sizes = {"header_size": 16 << 10, "page_size": 32 << 10}
    writer = SetWriter.create(name, schema, shards=shards, key=key, **sizes)
    for n in range(12):
        writer.write({"id": n}, n * shards // 12)
    writer.commit()
    return [path.name for path in writer.paths]


def write_tar(name, members):
    with tarfile.open(name, "w") as archive:
        for path, data in members.items():
            member = tarfile.TarInfo(path)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def write_jsonl(name, rows):
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return name
