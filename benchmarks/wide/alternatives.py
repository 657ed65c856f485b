"""What a competent user would write without aioloader. Most are generators of one epoch.

They do less than a loader. None can resume, split over ranks or name a bad sample, and those over
files shuffle only the files or row groups, and the rows within each.
"""

import asyncio
import gzip
import io
import itertools
import json
import os
import random
import tarfile

import numpy as np

from benchmarks import zstd

rng = np.random.default_rng(0)


def shuffled(items):
    items = list(items)
    random.shuffle(items)
    return items


def chunks(items, size):
    items = iter(items)
    while chunk := list(itertools.islice(items, size)):
        yield chunk


def slices(array, size):
    return (array[start : start + size] for start in range(0, len(array), size))


def padded(rows):
    result = np.zeros((len(rows), max(map(len, rows))), rows[0].dtype)
    for target, row in zip(result, rows, strict=True):
        target[: len(row)] = row
    return result


def collate(samples):
    batch = {name: [sample[name] for sample in samples] for name in samples[0]}
    for name, values in batch.items():
        if isinstance(values[0], int | float):
            batch[name] = np.array(values)
        elif isinstance(values[0], np.ndarray):
            batch[name] = padded(values)
    return batch


def batched(samples, size=64):
    return map(collate, chunks(samples, size))


def gather(arrays, size):
    for rows in slices(rng.permutation(len(arrays[0])), size):
        yield [array[rows] for array in arrays]


# torch


class Mapped:
    def __init__(self, data, fn):
        self.data, self.fn = data, fn

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.fn(self.data[index])


def torch_data():
    import torch.utils.data

    return torch.utils.data


def torch_loader(data, size=64, **options):
    return torch_data().DataLoader(data, size, **({"shuffle": True} | options))


def torch_stream(make_samples, size=64):
    class Stream(torch_data().IterableDataset):
        def __iter__(self):
            return make_samples()

    return torch_loader(Stream(), size, shuffle=False)


def torch_mix(parts, shares, draws):
    data = torch_data().ConcatDataset(parts)
    sizes = [len(part) for part in parts]
    sampler = torch_data().WeightedRandomSampler(np.repeat(np.divide(shares, sizes), sizes), draws)
    return torch_loader(data, shuffle=False, sampler=sampler)


# Tables


def _converted(column):
    import pyarrow as pa

    if pa.types.is_fixed_size_list(column.type):
        return column.flatten().to_numpy().reshape(len(column), -1)
    return column.to_numpy(zero_copy_only=False)


def table_batches(tables, size=256, shuffle=True):
    """Shuffle each table, convert it to NumPy once, and slice that."""
    for table in tables:
        if shuffle:
            table = table.take(rng.permutation(len(table)))
        table = table.flatten()  # Each field of a struct becomes a column.
        columns = {
            name: _converted(column.combine_chunks())
            for name, column in zip(table.column_names, table.columns, strict=True)
        }
        for start in range(0, len(table), size):
            rows = slice(start, start + size)
            yield {name: column[rows] for name, column in columns.items()}


def row_groups(files, columns=None):
    import pyarrow.parquet as pq

    for path in shuffled(files.named("*.parquet")):
        with pq.ParquetFile(path) as file:
            for group in shuffled(range(file.num_row_groups)):
                yield file.read_row_group(group, columns)


def parquet(files, size=256, columns=None):
    return table_batches(row_groups(files, columns), size)


def parquet_padded(files):
    for batch in parquet(files, 64):
        yield {**batch, "input_ids": padded(batch["input_ids"])}


def parquet_samples(files):
    for table in row_groups(files):
        yield from shuffled(table.to_pylist())


def parquet_filtered(files):
    import pyarrow.compute as pc

    return table_batches(table.filter(pc.field("id") >= 100) for table in row_groups(files))


def parquet_in_order(files):
    import pyarrow as pa
    import pyarrow.parquet as pq

    for path in files.named():
        with pq.ParquetFile(path) as file:
            tables = (pa.table(batch) for batch in file.iter_batches())
            yield from table_batches(tables, shuffle=False)


def csv(files):
    import pyarrow.csv

    return table_batches(map(pyarrow.csv.read_csv, shuffled(files.named())))


def arrow(files):
    import pyarrow as pa

    paths = shuffled(files.named())
    return table_batches(pa.ipc.open_stream(pa.memory_map(path)).read_all() for path in paths)


def hugging_face(reader, paths, scratch):
    import datasets

    datasets.disable_progress_bars()
    return getattr(datasets.Dataset, reader)(paths, cache_dir=str(scratch))


# Files of records


def _lines(path):
    opener = {".zst": zstd.open, ".gz": gzip.open}.get(os.path.splitext(path)[1], open)
    with opener(path, "rb") as file:
        return file.read().splitlines()


def jsonl_samples(files):
    for path in shuffled(files.named()):
        yield from map(json.loads, shuffled(_lines(path)))


def jsonl(files):
    return batched(jsonl_samples(files))


def line_offsets(files):
    offsets = []
    for path in files.named():
        with open(path, "rb") as file:
            offsets += itertools.accumulate(map(len, file))
    return offsets


def _tar_samples(path):
    with tarfile.open(path) as archive:
        for _, members in itertools.groupby(archive, lambda member: member.name.split(".")[0]):
            yield {one.name.split(".")[1]: archive.extractfile(one).read() for one in members}


def tar(files):
    paths = shuffled(files.named())
    return batched(sample for path in paths for sample in shuffled(_tar_samples(path)))


def walk(folder):
    return sorted(
        os.path.join(root, name)
        for root, _, names in os.walk(folder)
        for name in names
        if name.endswith(".jpg")
    )


def read_file(path):
    with open(path, "rb") as file:
        return {"image": file.read(), "path": path}


def mapped_rows(files):
    (path,) = files.named()
    if path.endswith(".npy"):
        return np.load(path, mmap_mode="r")
    return np.memmap(path, np.uint32, "r").reshape(files.rows, -1)


# Text


def _packed_batch(pieces, length):
    """Return rows of tokens, with each token's position in its piece and that piece's number."""
    sizes = np.array([len(piece) for piece in pieces])
    columns = {
        "input_ids": np.concatenate(pieces),
        "position_ids": np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes),
        "segment_ids": np.repeat(np.arange(len(pieces)), sizes),
    }
    return {name: column.reshape(-1, length) for name, column in columns.items()}


def pack(documents, length, size):
    pieces, room = [], length * size
    for document in documents:
        tokens = document["input_ids"]
        while len(tokens) >= room:
            yield _packed_batch([*pieces, tokens[:room]], length)
            pieces, tokens, room = [], tokens[room:], length * size
        pieces.append(tokens)
        room -= len(tokens)
    yield _packed_batch([*pieces, np.zeros(room % length, np.int32)], length)


def pack_whole(documents, length, size):
    """Start a new row whenever the next document does not fit."""
    pieces, room, rows = [], length, 0
    for document in documents:
        tokens = document["input_ids"]
        if len(tokens) > room:
            pieces.append(np.zeros(room, np.int32))
            room, rows = length, rows + 1
            if rows % size == 0:
                yield _packed_batch(pieces, length)
                pieces = []
        pieces.append(tokens)
        room -= len(tokens)
    yield _packed_batch([*pieces, np.zeros(room, np.int32)], length)


def buckets(documents, max_tokens):
    for pool in chunks(shuffled(documents), 4096):
        batches = [[]]
        for document in sorted(pool, key=lambda one: len(one["input_ids"])):
            if (len(batches[-1]) + 1) * len(document["input_ids"]) > max_tokens:
                batches.append([])
            batches[-1].append(document)
        yield from map(collate, shuffled(batches))


# Coroutines


async def gathered(samples, fn):
    for chunk in chunks(shuffled(samples), 64):
        yield collate(await asyncio.gather(*map(fn, chunk)))


async def batched_async(samples):
    chunk = []
    async for sample in samples:
        chunk.append(sample)
        if len(chunk) == 64:
            yield collate(chunk)
            chunk = []
    if chunk:
        yield collate(chunk)


class QueueBatcher:
    """Answers requests in batches, with a queue and one task that calls the model on a thread."""

    def __init__(self, model, size):
        self._model, self._size, self._queue = model, size, asyncio.Queue()

    async def __aenter__(self):
        self._task = asyncio.create_task(self._serve())
        return self

    async def __aexit__(self, *_):
        self._task.cancel()

    async def submit(self, request):
        future = asyncio.get_running_loop().create_future()
        self._queue.put_nowait((request, future))
        return await future

    async def _serve(self):
        while True:
            waiting = [await self._queue.get()]
            while len(waiting) < self._size and not self._queue.empty():
                waiting.append(self._queue.get_nowait())
            answers = await asyncio.to_thread(self._model, [request for request, _ in waiting])
            for (_, future), answer in zip(waiting, answers, strict=True):
                future.set_result(answer)


# Writers


def write_parquet(samples, folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    for number, chunk in enumerate(chunks(samples, 20_000)):
        pq.write_table(pa.Table.from_pylist(chunk), folder / f"{number:04}.parquet")


def write_jsonl(samples, folder):
    with open(folder / "0.jsonl", "w") as file:
        file.writelines(json.dumps(sample) + "\n" for sample in samples)


def write_tar(samples, folder):
    with tarfile.open(folder / "0.tar", "w") as archive:
        for number, sample in enumerate(samples):
            for name, value in sample.items():
                data = value if isinstance(value, bytes) else str(value).encode()
                member = tarfile.TarInfo(f"{number:07}.{name}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def write_tokens(samples, folder):
    with open(folder / "0.bin", "wb") as file:
        sizes = [file.write(sample["input_ids"]) for sample in samples]
    np.save(folder / "offsets.npy", np.cumsum(sizes))


def csv_to_parquet(files, folder):
    import pyarrow.csv
    import pyarrow.parquet as pq

    for number, path in enumerate(files.named()):
        pq.write_table(pyarrow.csv.read_csv(path), folder / f"{number}.parquet")
