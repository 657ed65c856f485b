"""Inputs of every kind for ``write``, with the rows that each must give, and ways to read back."""

import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import aioloader as al

FORMATS = ["parquet", "jsonl", "tar", "tokens"]


def document(number):
    return {"n": number, "input_ids": [number] * (1 + number % 3)}


def for_tar(sample):
    return {"input_ids.json": sample["input_ids"]}


def is_kept(sample):
    return sample["n"] % 3 != 0 and not 100 <= sample["n"] < 300


def repeated(sample):
    return [sample] * (sample["n"] % 3)


def drawn(sample, rng):
    return {"n": sample["n"], "input_ids": [int(rng.integers(1000))]}


async def awaited(sample):
    return sample


def only_tokens(sample):
    return {"input_ids": sample["input_ids"]}


def indexed(rows, folder=None):
    return al.dataset(range(rows)).map(document)


def iterable(rows, folder=None):
    return al.dataset(document(number) for number in range(rows))


def streamed(rows, folder):
    """Three files, of which the second is empty."""
    folder = folder / f"lines-{rows}"
    if not folder.exists():
        folder.mkdir()
        for file, numbers in enumerate([range(rows // 4), [], range(rows // 4, rows)]):
            lines = [json.dumps(document(n) | {"padding": "x" * 200}) + "\n" for n in numbers]
            (folder / f"{file}.jsonl").write_text("".join(lines))
    return al.read_jsonl(folder, stream=True)


def table(rows, folder, **options):
    path = folder / f"table-{rows}.parquet"
    if not path.exists():
        pq.write_table(pa.Table.from_pylist(list(map(document, range(rows)))), path, 50)
    return al.read_parquet(path, **options)


def cached(data, folder):
    return data.cache(folder / "cache")


def mixed():
    return al.mix({"small": indexed(9), "large": indexed(50)}, {"small": 1, "large": 2})


KINDS = {
    "indexed": indexed,
    "parquet": table,
    "parquet stream": lambda *given: table(*given, stream=True),
    "eager filter": lambda *given: indexed(*given).filter(is_kept),
    "random map": lambda *given: indexed(*given).random_map(drawn),
    "coroutine": lambda *given: indexed(*given).map(awaited),
    "lazy filter": lambda *given: indexed(*given).random_map(drawn).filter(is_kept),
    "flat maps": lambda *given: indexed(*given).flat_map(repeated).flat_map(repeated),
    "draws after a flat map": lambda *given: indexed(*given).flat_map(repeated).random_map(drawn),
    "pack": lambda *given: indexed(*given).map(only_tokens).pack(4),
    "stream": streamed,
    "stream with draws": lambda *given: streamed(*given).random_map(drawn),
    "stream with steps": lambda *given: streamed(*given).filter(is_kept).flat_map(repeated),
    "cached stream": lambda rows, folder: cached(streamed(rows, folder).map(only_tokens), folder),
    "cached flat map": lambda rows, folder: cached(table(rows, folder).flat_map(repeated), folder),
    "packed stream": lambda *given: streamed(*given).map(only_tokens).pack(4),
    "take": lambda rows, folder: streamed(rows, folder).filter(is_kept).take(rows // 3),
    "take of a mix": lambda rows, _: mixed().take(rows),
    "generator": iterable,
    "generator with steps": lambda *given: iterable(*given).map(awaited).filter(is_kept),
    "packed generator": lambda *given: iterable(*given).map(only_tokens).pack(4, split=False),
}


def tokens_in(samples):
    return [np.asarray(sample["input_ids"]).tolist() for sample in samples]


def read_back(folder, format="parquet", **options):
    """Return each row's ``input_ids``, as our readers give them."""
    data = getattr(al, f"read_{format}")(folder, **options)
    samples = [data[row] for row in range(len(data))]
    if format == "tar":
        return [json.loads(sample["input_ids.json"]) for sample in samples]
    return tokens_in(samples)


def members(path):
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def snapshot(folder):
    """Return what shows whether any file was written again."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def parts(folder):
    return sorted(folder.glob("part-*"))
