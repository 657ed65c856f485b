"""Writing small shards, and reading them without a loader."""

import bz2
import gzip
import io
import json
import lzma
import random
import sys
import tarfile

import numpy as np

from aioloader._data.user import node_of
from aioloader._storage.storage import Storage

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSORS = {
    "gzip": gzip.compress,
    "zstd": zstd.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
}


def tar_of(members, format=tarfile.USTAR_FORMAT, **options):
    """Pack pairs of a name and bytes. A ``TarInfo`` alone is a member with no data."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format, **options) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
                continue
            info = tarfile.TarInfo(member[0])
            info.size = len(member[1])
            archive.addfile(info, io.BytesIO(member[1]))
    return buffer.getvalue()


def special(name, kind, target=""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


def tar_samples(ids, size=700):
    return [
        {"__key__": f"{n:06}", "jpg": random.Random(n).randbytes(size), "cls": b"%d" % n}
        for n in ids
    ]


def pack(samples):
    return tar_of(
        (f"{sample['__key__']}.{column}", data)
        for sample in samples
        for column, data in sample.items()
        if column != "__key__"
    )


def lines_of(samples):
    return "".join(json.dumps(sample, ensure_ascii=False) + "\n" for sample in samples).encode()


def write(path, data):
    path.write_bytes(data)
    return path


async def opened(reader, files, columns=None, cache=None):
    """Return the open node of a reader's dataset, which can read many rows in one call."""
    data = reader(files, columns=columns, cache=cache)
    await data.open()
    return node_of(data)


def rows(*indices):
    return np.array(indices, np.int64)


async def read_all(reader, files, columns=None, cache=None):
    source = await opened(reader, files, columns, cache)
    indices = np.arange(len(source))
    async with source.hold(indices):
        return source.read_rows(indices)


async def opened_stream(kind, files, columns=None):
    source = kind(files, columns, Storage())
    await source.open()
    return source


async def stream_all(kind, files, columns=None, into=None):
    samples = [] if into is None else into

    async def emit(run):
        samples.extend(map(kind.parser(columns).parse, run))

    source = await opened_stream(kind, files, columns)
    await source.stream(range(len(source.names)), emit)
    return samples


def mutants(data, count, seed=0):
    """Yield copies with bytes changed, dropped or repeated, or with the end cut off."""
    rng = random.Random(seed)
    for _ in range(count):
        copy = bytearray(data)
        for _ in range(rng.choice([1, 1, 2, 5])):
            at, length = rng.randrange(len(copy) + 1), rng.choice([1, 1, 1, 4, 8, 512])
            match rng.randrange(8):
                case 0:
                    del copy[at:]
                case 1:
                    del copy[at : at + length]
                case 2:
                    copy[at:at] = copy[at : at + length]
                case 3:
                    copy[at : at + length] = rng.choice([b"\0", b"\xff", b"9"]) * length
                case _:
                    copy[at : at + 1] = rng.randbytes(1)
        yield bytes(copy)
