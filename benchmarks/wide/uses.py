"""The table of uses. aioloader has its default settings in each, unless the use is a setting."""

import asyncio
import functools
import io
import itertools
import tempfile
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

import aioloader as al
from benchmarks.wide import alternatives as alt
from benchmarks.wide import inputs


def each_once(ids, rows):
    return np.array_equal(np.sort(ids), np.arange(rows))


def each_of(expected):
    return lambda ids, rows: np.array_equal(np.sort(ids), np.sort(expected(np.arange(rows))))


def each_token(ids, rows):
    return np.array_equal(np.bincount(ids)[1:], inputs.lengths(rows))


def as_many_drawn(ids, rows):
    return len(ids) == rows and ids.max() < rows and len(np.unique(ids)) > rows // 4


class Use(NamedTuple):
    """One thing to do, and two ways of doing it.

    A way is a function of the data. It returns a loader, or a function that gives an epoch.
    """

    name: str
    data: Callable
    rows: int
    """The size of the large input."""
    ours: Callable
    against: str
    """What the other way is, which also says what is imported for it."""
    other: Callable
    ids: Callable = itemgetter("id")
    """Gives the numbers of a batch's samples. Of a folder, it is called after the clock stops."""
    check: Callable = each_once
    awaited: Callable | bool = True
    """Whether ours also runs under ``async for``, or what runs there in its place."""


# What the users' functions do


def add_field(sample):
    return {**sample, "double": sample["id"] * 2}


def add_fields(samples):
    return [add_field(sample) for sample in samples]


def add_noise(sample, rng=np.random):
    return {**sample, "noise": rng.random()}


def compute(sample):
    """Spend about 0.1 ms in Python."""
    return {**sample, "sum": sum(n * n for n in range(2000))}


def tokenize(sample):
    return {"id": sample["id"], "input_ids": np.array([len(one) for one in sample["text"].split()])}


def twice(sample):
    return [sample, sample]


def is_odd(sample):
    return sample["id"] % 2 == 1


def decode(sample):
    from PIL import Image

    return {"image": np.array(Image.open(io.BytesIO(sample["image"]))), "path": sample["path"]}


async def at_once(sample):
    return sample


async def after_a_wait(sample):
    await asyncio.sleep(0.001 + 0.001 * (sample["id"] % 5))
    return sample


def generate(rows):
    return ({"id": n, "score": n / 7} for n in range(rows))


async def agenerate(rows):
    for sample in generate(rows):
        yield sample


class Rows:
    """A dataset as one is written for torch."""

    def __init__(self, arrays):
        self.ids, self.features = arrays

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        return {"id": self.ids[index], "features": self.features[index]}


# The shapes of a way


def load(data, size=64, **options):
    return al.DataLoader(data, size, **({"shuffle": True} | options))


def read(reader, size=64, pattern="*", **arguments):
    return lambda files: load(getattr(al, reader)(files.folder / pattern, **arguments), size)


def anew(epoch, *arguments, **options):
    """Return a way that calls ``epoch(data, ...)`` for each epoch."""
    return lambda data: lambda: epoch(data, *arguments, **options)


def loop(step):
    """Return a way that shuffles a list, passes it through ``step`` and batches the result."""
    return anew(lambda samples: alt.batched(step(alt.shuffled(samples))))


def counted(open_data):
    """Return a way that only opens the data, and counts its rows."""
    return anew(lambda data: [np.arange(len(open_data(data)))])


def indexed(open_data, id_of=itemgetter("id")):
    """Return a way that opens the data once, and reads each ``data[i]`` in a random order."""

    def way(files):
        data = open_data(files)
        return lambda: [[id_of(data[i]) for i in alt.shuffled(range(files.rows))]]

    return way


def listed(make_sampler):
    def way(data):
        sampler = make_sampler(data)
        return lambda: [list(sampler)]

    return way


def _new_folder():
    return Path(tempfile.mkdtemp())


def written(write, **options):
    def epoch(data):
        folder = _new_folder()
        write(data, folder, **options)
        yield folder

    return anew(epoch)


def awritten(**options):
    async def epoch(data):
        folder = _new_folder()
        await al.awrite(data, folder, **options)
        yield folder

    return anew(epoch)


def served(batcher):
    """Return a way in which 100 clients each wait for one answer before they ask for the next."""

    async def epoch(rows):
        async def client(requests):
            return [await server.submit(request) for request in requests]

        async with batcher(list, 32) as server:
            for answers in await asyncio.gather(*(client(range(n, rows, 100)) for n in range(100))):
                yield answers

    return anew(epoch)


# Ways that take more than a line


def _halves(samples):
    return samples[: len(samples) // 2], samples[len(samples) // 2 :]


def _mixed(samples):
    data = al.mix(dict(zip("ab", _halves(samples), strict=True)), {"a": 0.7, "b": 0.3})
    return load(data.take(len(samples)))


def _split(random_split):
    def epoch(rows):
        return [part.indices for part in random_split(range(rows), [0.9, 0.1])]

    return anew(epoch)


def _kept_in_a_list(samples):
    tokenized = [tokenize(sample) for sample in samples]
    return lambda: alt.batched(alt.shuffled(tokenized))


def _files_in_a_loop(files):
    paths = alt.walk(files.folder)
    return lambda: alt.batched(map(alt.read_file, alt.shuffled(paths)))


def _decoded_by_torch(files):
    data = alt.Mapped(alt.walk(files.folder), lambda path: decode(alt.read_file(path)))
    return alt.torch_loader(data, num_workers=2)


def _write_mindrecord(samples, folder):
    with al.MindRecordWriter(folder / "set.mindrecord") as writer:
        for sample in samples:
            writer.write(sample)


def _convert(files, folder):
    from aioloader._cli import main

    main(["convert", str(files.folder / "*.csv"), str(folder / "set.mindrecord")])


# Finding the samples' numbers


def whole(batch):
    return batch


def in_paths(batch):
    return [int(path[-11:-4]) for path in batch["path"]]


def in_bytes(batch):
    return [int(one) for one in batch["id"]]


def in_rows(batch):
    return batch[:, 0]


def read_back(folder):
    """Return the numbers of the samples that a writer stored, in whichever format."""
    names = Path(folder).glob("**/*")
    paths = {path.suffix: path for path in names}
    if ".bin" in paths:
        return np.concatenate([np.fromfile(path, np.int32) for path in folder.glob("**/*.bin")])
    for kind in ("parquet", "jsonl", "tar", "mindrecord"):
        if f".{kind}" in paths:
            data = getattr(al, f"read_{kind}")(sorted(folder.glob(f"**/*.{kind}")), columns=["id"])
            with al.DataLoader(data, 4096, num_workers=0) as loader:
                return [int(one) for batch in loader for one in batch["id"]]
    return []


first, input_ids = itemgetter(0), itemgetter("input_ids")
odd_ones = each_of(lambda ids: ids[1::2])
each_twice = each_of(lambda ids: ids.repeat(2))
Call = functools.partial(Use, ids=whole, awaited=False)
parquet_loop, jsonl_loop = anew(alt.parquet), anew(alt.jsonl)


def _parquet(files, **arguments):
    return al.read_parquet(files.folder / "*.parquet", **arguments)


def _jsonl(files, **arguments):
    return al.read_jsonl(files.folder / "*", **arguments)


def _padding(data, size=64, **options):
    return load(data, size, collate_fn=al.PadCollate(), **options)


def _writer(kind, data, rows, against, other, **more):
    ours, awaited = written(al.write, format=kind), awritten(format=kind)
    name = f"write_{kind}"
    return Use(name, data, rows, ours, against, written(other), read_back, awaited=awaited, **more)


# fmt: off
USES = {use.name: use for use in [
    # Tables
    Use("parquet", inputs.parquet, 1_000_000, read("read_parquet", 256), "pyarrow", parquet_loop),
    Use("parquet_nulls", inputs.parquet_nulls, 400_000, read("read_parquet", 256),
        "pyarrow", parquet_loop),
    Use("parquet_strings", inputs.parquet_strings, 200_000, read("read_parquet"),
        "pyarrow", anew(alt.parquet, 64)),
    Use("parquet_structs", inputs.parquet_structs, 20_000, read("read_parquet", 32),
        "pyarrow", anew(alt.parquet, 32)),
    Use("parquet_ragged", inputs.parquet_ragged, 60_000, lambda files: _padding(_parquet(files)),
        "pyarrow", anew(alt.parquet_padded)),
    Use("parquet_vectors", inputs.parquet_vectors, 40_000, read("read_parquet", 100),
        "pyarrow", anew(alt.parquet, 100)),
    Use("parquet_types", inputs.parquet_types, 400_000, read("read_parquet", 1000),
        "pyarrow", anew(alt.parquet, 1000)),
    Use("parquet_4000_columns", inputs.parquet_wide, 1000, read("read_parquet", 256),
        "pyarrow", parquet_loop),
    Use("parquet_2_columns", inputs.parquet, 1_000_000,
        read("read_parquet", 4096, columns=["id", "x3"]),
        "pyarrow", anew(alt.parquet, 4096, ["id", "x3"])),
    Use("parquet_small_files", inputs.parquet_small_files, 60_000, read("read_parquet", 256),
        "pyarrow", parquet_loop),
    Use("parquet_in_order", inputs.parquet, 1_000_000,
        lambda files: load(_parquet(files), 256, shuffle=False),
        "pyarrow", anew(alt.parquet_in_order)),
    Use("parquet_stream", inputs.parquet_strings, 80_000, read("read_parquet", stream=True),
        "pyarrow", anew(alt.parquet, 64)),
    Use("parquet_map", inputs.parquet_strings, 80_000,
        lambda files: load(_parquet(files).map(add_field)),
        "pyarrow", anew(lambda files: alt.batched(map(add_field, alt.parquet_samples(files))))),
    Use("parquet_filter", inputs.parquet, 400_000,
        lambda files: load(_parquet(files).filter(lambda row: row["id"] >= 100, columns=["id"]),
                           256),
        "pyarrow", anew(alt.parquet_filtered), check=each_of(lambda ids: ids[100:])),
    Use("csv", inputs.csv, 200_000, read("read_csv", 256), "pyarrow", anew(alt.csv)),
    Use("arrow", inputs.arrow, 200_000, read("read_arrow", 256), "pyarrow", anew(alt.arrow)),
    Use("table_in_memory", inputs.table, 500_000, lambda table: load(table, 256),
        "pyarrow", anew(lambda table: alt.table_batches([table]))),
    Use("hugging_face", inputs.hugging_face, 10_000, load, "datasets",
        anew(lambda data: data.shuffle().with_format("numpy").iter(64))),

    # Other files
    Use("jsonl", inputs.jsonl, 80_000, read("read_jsonl"), "json", jsonl_loop),
    Use("jsonl_chats", inputs.jsonl_chats, 40_000, read("read_jsonl", 8),
        "json", anew(lambda files: alt.batched(alt.jsonl_samples(files), 8))),
    Use("jsonl_zstd", inputs.jsonl_zstd, 80_000, read("read_jsonl"), "json", jsonl_loop),
    Use("jsonl_stream", inputs.jsonl, 80_000, read("read_jsonl", stream=True), "json", jsonl_loop),
    Use("jsonl_gzip_stream", inputs.jsonl_gzip, 40_000, read("read_jsonl", stream=True),
        "json", jsonl_loop),
    Use("tar", inputs.tar, 3000, read("read_tar"), "tarfile", anew(alt.tar), in_bytes),
    Use("tar_stream", inputs.tar, 3000, read("read_tar", stream=True),
        "tarfile", anew(alt.tar), in_bytes),
    Use("mindrecord", inputs.mindrecord, 100_000, read("read_mindrecord", pattern="*.mindrecord"),
        "pyarrow", anew(alt.parquet, 64)),
    Use("npy", inputs.npy, 500_000, read("read_npy"),
        "NumPy", anew(lambda files: map(first, alt.gather([alt.mapped_rows(files)], 64))), in_rows),
    Use("tokens", inputs.tokens, 100_000, read("read_tokens", 16, dtype="uint32", length=256),
        "NumPy", anew(lambda files: ({"input_ids": rows.astype(np.int64)}
                                     for (rows,) in alt.gather([alt.mapped_rows(files)], 16))),
        lambda batch: in_rows(batch["input_ids"])),
    Use("files", inputs.images, 20_000, read("read_files", pattern="*/*.jpg"),
        "a loop", _files_in_a_loop, in_paths),
    Use("image_folder", inputs.images, 20_000,
        lambda files: load(al.read_image_folder(files.folder)),
        "a loop", _files_in_a_loop, in_paths),
    Use("image_folder_decoded", inputs.images, 3000,
        lambda files: load(al.read_image_folder(files.folder).map(decode)),
        "torch, 2 workers", _decoded_by_torch, in_paths),

    # Opening, and data[i]
    Call("open_images", inputs.images, 100_000,
         counted(lambda files: al.read_image_folder(files.folder)),
         "os.walk", counted(lambda files: alt.walk(files.folder))),
    Call("open_jsonl", inputs.jsonl, 400_000, counted(_jsonl), "a loop", counted(alt.line_offsets)),
    Call("index_npy", inputs.npy, 20_000, indexed(lambda files: al.read_npy(files.named()), first),
         "NumPy", indexed(alt.mapped_rows, first)),
    Call("index_parquet", inputs.parquet_strings, 10_000, indexed(_parquet),
         "datasets", indexed(lambda files: alt.hugging_face(
             "from_parquet", files.named(), _new_folder()))),
    Call("index_jsonl", inputs.jsonl, 10_000, indexed(_jsonl),
         "datasets", indexed(lambda files: alt.hugging_face(
             "from_json", files.named(), _new_folder()))),
    Call("index_mindrecord", inputs.mindrecord, 10_000,
         indexed(lambda files: al.read_mindrecord(files.named("*.mindrecord"))),
         "datasets", indexed(lambda files: alt.hugging_face(
             "from_parquet", files.named("*.parquet"), _new_folder()))),

    # Data in memory
    Use("arrays", inputs.arrays, 500_000, lambda arrays: load(al.ArrayDataset(*arrays)),
        "NumPy", anew(alt.gather, 64), first),
    Use("large_arrays", inputs.large_arrays, 20_000,
        lambda arrays: load(al.ArrayDataset(*arrays), 128), "NumPy", anew(alt.gather, 128), first),
    Use("list", inputs.records, 100_000, load, "torch", alt.torch_loader),
    Use("own_dataset", inputs.arrays, 60_000, lambda arrays: load(Rows(arrays)),
        "torch", lambda arrays: alt.torch_loader(Rows(arrays))),
    Use("no_workers", inputs.arrays, 60_000, lambda arrays: load(Rows(arrays), num_workers=0),
        "torch", lambda arrays: alt.torch_loader(Rows(arrays))),
    Use("batch_size_1", inputs.records, 6000, lambda samples: load(samples, 1),
        "torch", lambda samples: alt.torch_loader(samples, 1)),
    Use("unbatched", inputs.records, 10_000, lambda samples: load(samples, None),
        "torch", lambda samples: alt.torch_loader(samples, None)),
    Use("collate_fn", inputs.records, 60_000,
        lambda samples: load(samples, collate_fn=alt.collate),
        "torch", lambda samples: alt.torch_loader(samples, collate_fn=alt.collate)),
    Use("pad_collate", inputs.documents, 60_000, _padding,
        "torch", lambda samples: alt.torch_loader(samples, collate_fn=alt.collate)),
    Use("concat", inputs.records, 100_000, lambda samples: load(al.ConcatDataset(_halves(samples))),
        "torch", lambda samples: alt.torch_loader(
            alt.torch_data().ConcatDataset(_halves(samples)))),
    Use("generator", inputs.count, 100_000, anew(lambda rows: al.DataLoader(generate(rows), 64)),
        "torch", lambda rows: alt.torch_stream(lambda: generate(rows))),
    Use("async_generator", inputs.count, 60_000,
        anew(lambda rows: al.DataLoader(agenerate(rows), 64)),
        "a loop", anew(lambda rows: alt.batched_async(agenerate(rows)))),

    # Steps
    Use("map", inputs.records, 60_000, lambda samples: load(al.dataset(samples).map(add_field)),
        "torch", lambda samples: alt.torch_loader(alt.Mapped(samples, add_field))),
    Use("slow_map", inputs.records, 4000, lambda samples: load(al.dataset(samples).map(compute)),
        "torch, 2 workers",
        lambda samples: alt.torch_loader(alt.Mapped(samples, compute), num_workers=2)),
    Use("random_map", inputs.records, 60_000,
        lambda samples: load(al.dataset(samples).random_map(add_noise)),
        "torch", lambda samples: alt.torch_loader(alt.Mapped(samples, add_noise))),
    Use("map_many", inputs.records, 60_000,
        lambda samples: load(al.dataset(samples).map_many(add_fields)),
        "a loop", anew(lambda samples: (alt.collate(add_fields(chunk))
                                        for chunk in alt.chunks(alt.shuffled(samples), 64)))),
    Use("flat_map", inputs.records, 40_000,
        lambda samples: load(al.dataset(samples).flat_map(twice)),
        "a loop", loop(lambda samples: itertools.chain.from_iterable(map(twice, samples))),
        check=each_twice),
    Use("filter", inputs.records, 150_000, lambda samples: load(al.dataset(samples).filter(is_odd)),
        "a loop", loop(functools.partial(filter, is_odd)), check=odd_ones),
    Use("map_filter", inputs.records, 60_000,
        lambda samples: load(al.dataset(samples).map(add_field).filter(is_odd)),
        "a loop", loop(lambda samples: filter(is_odd, map(add_field, samples))), check=odd_ones),
    Use("stream_filter", inputs.jsonl, 80_000,
        lambda files: load(_jsonl(files, stream=True).filter(is_odd)),
        "json", anew(lambda files: alt.batched(filter(is_odd, alt.jsonl_samples(files)))),
        check=odd_ones),
    Use("async_map", inputs.records, 20_000, lambda samples: load(al.dataset(samples).map(at_once)),
        "asyncio.gather", anew(alt.gathered, at_once)),
    Use("waiting_map", inputs.records, 2000,
        lambda samples: load(al.dataset(samples).map(after_a_wait)),
        "asyncio.gather", anew(alt.gathered, after_a_wait)),
    Use("take", inputs.count, 100_000,
        anew(lambda rows: al.DataLoader(al.dataset(generate(2 * rows)).take(rows), 64)),
        "torch", lambda rows: alt.torch_stream(lambda: itertools.islice(generate(2 * rows), rows))),
    Use("repeat", inputs.records, 60_000,
        lambda samples: load(al.dataset(samples).repeat().take(2 * len(samples))),
        "a loop", loop(lambda samples: samples + alt.shuffled(samples)), check=each_twice),
    Use("cache", inputs.sentences, 30_000,
        lambda samples: _padding(al.dataset(samples).map(tokenize).cache()),
        "a list", _kept_in_a_list),
    Use("pack", inputs.documents, 60_000,
        lambda documents: load(al.dataset(documents).pack(1024, columns=["input_ids"]), 8),
        "a loop", anew(lambda documents: alt.pack(alt.shuffled(documents), 1024, 8)),
        input_ids, each_token),
    Use("pack_whole", inputs.documents, 60_000,
        lambda documents: load(
            al.dataset(documents).pack(2048, columns=["input_ids"], split=False), 4),
        "a loop", anew(lambda documents: alt.pack_whole(alt.shuffled(documents), 2048, 4)),
        input_ids, each_token),
    Use("mix", inputs.records, 100_000, _mixed,
        "torch", lambda samples: alt.torch_mix(_halves(samples), [0.7, 0.3], len(samples)),
        check=as_many_drawn),

    # Samplers
    Use("buckets", inputs.documents, 60_000,
        lambda documents: al.DataLoader(documents, collate_fn=al.PadCollate(),
                                        batch_sampler=al.BucketSampler("input_ids", 8192)),
        "a loop", anew(alt.buckets, 8192)),
    Use("own_sampler", inputs.records, 100_000,
        lambda samples: al.DataLoader(samples, 64, sampler=range(len(samples))[::-1]),
        "torch", lambda samples: alt.torch_loader(
            samples, shuffle=False, sampler=range(len(samples))[::-1])),
    Use("batch_sampler", inputs.records, 100_000,
        lambda samples: al.DataLoader(samples, batch_sampler=al.BatchSampler(
            al.SequentialSampler(samples), 50, drop_last=False)),
        "torch", lambda samples: alt.torch_loader(samples, 50, shuffle=False)),
    Use("subset_sampler", inputs.records, 100_000,
        lambda samples: al.DataLoader(samples, 64, sampler=al.SubsetRandomSampler(
            range(1, len(samples), 2))),
        "torch", lambda samples: alt.torch_loader(
            samples, shuffle=False,
            sampler=alt.torch_data().SubsetRandomSampler(range(1, len(samples), 2))),
        check=odd_ones),
    Call("random_sampler", inputs.count, 1_000_000,
         listed(lambda rows: al.RandomSampler(range(rows))),
         "torch", listed(lambda rows: alt.torch_data().RandomSampler(range(rows)))),
    Call("weighted_sampler", inputs.weights, 1_000_000,
         listed(lambda weights: al.WeightedRandomSampler(weights, len(weights))),
         "torch", listed(
             lambda weights: alt.torch_data().WeightedRandomSampler(weights, len(weights))),
         check=as_many_drawn),
    Call("random_split", inputs.count, 2_000_000, _split(al.random_split),
         "torch", _split(lambda *given: alt.torch_data().random_split(*given))),

    # Writing and serving
    _writer("parquet", inputs.sentences, 60_000, "pyarrow", alt.write_parquet),
    _writer("jsonl", inputs.sentences, 50_000, "json", alt.write_jsonl),
    _writer("tar", inputs.blobs, 2000, "tarfile", alt.write_tar),
    _writer("tokens", inputs.documents, 40_000, "NumPy", alt.write_tokens, check=each_token),
    Call("write_mindrecord", inputs.blobs, 20_000, written(_write_mindrecord),
         "pyarrow", written(alt.write_parquet), ids=read_back),
    Call("convert", inputs.csv, 40_000, written(_convert),
         "pyarrow", written(alt.csv_to_parquet), ids=read_back),
    Call("batcher", inputs.count, 20_000, served(lambda *given: al.Batcher(*given)),
         "a queue", served(alt.QueueBatcher)),
]}
# fmt: on
