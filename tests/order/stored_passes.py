"""Jobs of every kind of order, and the program that records them in ``tests/golden/passes/``.

Run this file with a release's interpreter to record that release:

    python tests/order/stored_passes.py tests/golden/passes/v4.json.gz

It adds the jobs that the file lacks, but for those that the release refuses, and uses public
names only. A recorded job must never change, so add a new one. Read a file with ``zcat``.
"""

import asyncio
import functools
import gzip
import hashlib
import inspect
import io
import itertools
import json
import sys
import tarfile
import tempfile
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import aioloader as al

SETS = {
    "few": [7, 3, 9, 4],
    "two": [11, 8],
    # More files than a stream reads at once, and more rows than one of a file's turns.
    "many": [70, 5, 130, 64, 1, 65, 20, 90, 3, 66, 12],
    # More rows than a stream's shuffle buffer holds.
    "long": [6000, 5000],
}
ROWS = sum(SETS["few"])
LENGTHS = [1 + row * 3 % 7 for row in range(ROWS)]
STEPS_OF_A_MIX = 7


def tar_of(ids):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for one in ids:
            member = tarfile.TarInfo(f"{one}.txt")
            member.size = 1
            archive.addfile(member, io.BytesIO(b"x"))
    return content.getvalue()


def write_files(folder):
    for name, counts in SETS.items():
        numbers = itertools.count()
        for shard, count in enumerate(counts):
            ids = list(itertools.islice(numbers, count))
            stem = folder / f"{name}-{shard:02}"
            contents = {"jsonl": "".join(f'{{"id": {one}}}\n' for one in ids).encode()}
            if name != "long":
                contents["tar"] = tar_of(ids)
                pq.write_table(pa.table({"id": ids}), f"{stem}.parquet", row_group_size=4)
            for suffix, content in contents.items():
                Path(f"{stem}.{suffix}").write_bytes(content)
                # A state may record the sizes of files, and level 0 is alike in every zlib.
                Path(f"{stem}.{suffix}.gz").write_bytes(gzip.compress(content, 0, mtime=0))


# Steps. Each leaves a trace in the sample, so a batch shows what ran and what it drew.


def id_of(sample):
    return int(sample["id"] if "id" in sample else sample["__key__"])


def mark(sample):
    return {**sample, "trace": sample.get("trace", "") + "m"}


async def mark_later(sample):
    await asyncio.sleep(0)
    return mark(sample)


def mark_many(samples):
    return [mark(sample) for sample in samples]


def draw(sample, rng):
    return {**sample, "trace": sample.get("trace", "") + f":{int(1000 * rng.random())}"}


def keep(sample):
    return id_of(sample) % 3 != 1


def keep_by_draw(sample):
    return int(sample["trace"].rstrip("m").rpartition(":")[2]) < 700


def fail(sample):
    if id_of(sample) % 5 == 2:
        raise ValueError("This sample is bad.")
    return sample


def tokens(sample):
    first = 10 * id_of(sample) + 1
    return {"input_ids": list(range(first, first + 1 + id_of(sample) * 3 % 7))}


def labelled(sample):
    return {**tokens(sample), "labels": tokens(sample)["input_ids"]}


def draw_tokens(sample, rng):
    return {"input_ids": [int(1000 * rng.random()) for _ in sample["input_ids"]]}


def some_empty(sample):
    return {"input_ids": []} if id_of(sample) % 4 == 1 else tokens(sample)


def length_of(sample):
    return len(sample["input_ids"])


def describe_sample(sample):
    if "input_ids" not in sample:
        return f"{id_of(sample)}{sample.get('trace', '')}"
    names = [name for name in ("input_ids", "labels", "segment_ids") if name in sample]
    columns = [",".join(str(int(token)) for token in sample[name]) for name in names]
    return "/".join(columns) + sample.get("trace", "")


def describe(samples):
    """Collate a batch into one line of text, which ends in a digest if it would be long."""
    text = " ".join(describe_sample(sample) for sample in samples)
    if len(text) <= 160:
        return text
    return f"{text[:40]}... {hashlib.sha256(text.encode()).hexdigest()[:12]}"


def draw_for_batch(batch, rng):
    return f"{batch} +{int(1000 * rng.random())}"


# Users' datasets and samplers.


class Rows:
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return {"id": int(index)}


class OurRows(Rows, al.Dataset):
    pass


class AsyncRows(OurRows):
    async def __getitem__(self, index):
        return {"id": int(index)}


class Turning:
    """An iterable that starts five items further on in each epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def item(self, number):
        return {"id": number}

    def items(self, start=0):
        return [self.item((at + 5 * self.epoch) % ROWS) for at in range(start, ROWS)]

    def __iter__(self):
        return iter(self.items())


class Remembering(Turning):
    """The same with a state of its own."""

    given = 0
    start = 0

    def __iter__(self):
        self.given, self.start = self.start, 0
        for item in self.items(self.given):
            self.given += 1
            yield item

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = self.given = state["given"]


class OurTurning(Turning, al.IterableDataset):
    pass


class OurRemembering(Remembering, al.IterableDataset):
    pass


class AsyncItems(al.IterableDataset):
    async def __aiter__(self):
        for number in range(ROWS):
            yield {"id": number}


class Keys(Turning):
    def item(self, number):
        return number * 2 % 19  # Some keys come twice.


class SizedKeys(Keys):
    def __len__(self):
        return ROWS


class RememberingKeys(Remembering, Keys):
    pass


class AsyncKeys:
    async def __aiter__(self):
        for key in Keys():
            yield key


class Groups(Turning):
    def item(self, number):
        return [(number + 7 * at) % ROWS for at in range(1 + number % 3)]


class RememberingGroups(Remembering, Groups):
    pass


class Data:
    """The datasets over one folder of files. Each use makes a new one."""

    def __init__(self, folder):
        self.folder = folder

    def stream(self, name="few", suffix="jsonl"):
        read = al.read_tar if suffix.startswith("tar") else al.read_jsonl
        return read(self.folder / f"{name}-*.{suffix}", stream=True)

    def lines(self, name="few"):
        return al.read_jsonl(self.folder / f"{name}-*.jsonl")

    def table(self, name="few"):
        return al.read_parquet(self.folder / f"{name}-*.parquet")

    def pack(self, name="few", **options):
        return self.lines(name).map(tokens).pack(8, **options)

    def mix(self, first=None, second=None):
        first = self.lines() if first is None else first
        second = self.table("two").map(mark) if second is None else second
        return al.mix({"a": first, "b": second}, {"a": 0.7, "b": 0.3})

    def packed_mix(self, **options):
        mixed = self.mix(self.lines().map(tokens), self.table("two").map(tokens))
        if "weigh" in inspect.signature(mixed.pack).parameters:
            options["weigh"] = "samples"
        return mixed.pack(8, **options)


JOBS = {}
"""By name, a function that makes the dataset from a ``Data``, and the loader's options.

An option that is a class or a ``partial`` is called, since a sampler cannot be used twice.
"""


def job(name, make, *, worlds=(1, 3), **options):
    for world_size in worlds:
        JOBS[f"{name}, on {world_size}"] = (make, {**options, "world_size": world_size})


def stream_jobs():
    modes = {"in order": False, "shuffled": True, "by files": al.Shuffle.FILES}
    for mode, shuffle in modes.items():
        add = functools.partial(job, shuffle=shuffle)
        add(f"jsonl stream {mode}", lambda d: d.stream().random_map(draw))
        add(f"tar.gz stream {mode}", lambda d: d.stream(suffix="tar.gz").random_map(draw))
        add(f"tar stream {mode}", lambda d: d.stream(suffix="tar"), worlds=[3])
        add(f"stream of two files {mode}", lambda d: d.stream("two").random_map(draw), worlds=[2])
        add(
            f"stream of many jsonl.gz files {mode}",
            lambda d: d.stream("many", "jsonl.gz").random_map(draw),
            batch_size=50,
        )
    job("stream, partial", lambda d: d.stream(), shuffle=al.Shuffle.PARTIAL, worlds=[1])
    job("long stream", lambda d: d.stream("long"), shuffle=True, batch_size=700, worlds=[1])
    job("stream, drop_last", lambda d: d.stream(), shuffle=True, drop_last=True, worlds=[3])

    steps = {
        "map": lambda data: data.map(mark),
        "random_map": lambda data: data.random_map(draw),
        "filter": lambda data: data.filter(keep),
    }
    for order in itertools.permutations(steps):

        def chain(data, order=order):
            return functools.reduce(lambda data, step: steps[step](data), order, data)

        name = ".".join(order)
        job(f"stream.{name}", lambda d, chain=chain: chain(d.stream()), shuffle=True, worlds=[1])
        job(f"iterable.{name}", lambda _, chain=chain: chain(OurTurning()), worlds=[3])

    def sifted(data):
        return data.random_map(draw).filter(keep_by_draw).random_map(draw).filter(keep)

    def awaited(data):
        return data.random_map(draw).map(mark_later).filter(keep).random_map(draw)

    job("stream, sifted by draws", lambda d: sifted(d.stream()), shuffle=True)
    job("stream, awaited", lambda d: awaited(d.stream()), worlds=[3])
    job("iterable", lambda _: Turning())
    job("iterable, drop_last", lambda _: Turning(), drop_last=True, worlds=[3])
    job("iterable, padded", lambda _: Turning(), padded_sample={"id": -1}, worlds=[3])
    job("iterable, sifted by draws", lambda _: sifted(OurTurning()))
    job("iterable with a state", lambda _: Remembering())
    job("iterable with a state, drawing", lambda _: OurRemembering().random_map(draw))
    job("iterable with a state, sifted by draws", lambda _: sifted(OurRemembering()))
    job("async iterable", lambda _: AsyncItems().random_map(draw))
    job("async iterable, awaited", lambda _: awaited(AsyncItems()), worlds=[1])
    job("stream, batch_map", lambda d: d.stream(), batch_map=draw_for_batch, worlds=[3])


def indexed_jobs():
    def drawing(_):
        return OurRows().random_map(draw)

    for sampler in (Keys, SizedKeys, RememberingKeys, AsyncKeys):
        job(f"sampler {sampler.__name__}", drawing, sampler=sampler, worlds=[1])
    job("sampler list", drawing, sampler=[5, 3, 3, 22, 0, 9, 5, 1, 14, 2], worlds=[1])
    for sampler in (Groups, RememberingGroups):
        job(f"batch sampler {sampler.__name__}", drawing, batch_sampler=sampler, worlds=[1])
    batched = functools.partial(lambda: al.BatchSampler(SizedKeys(), 4, True))
    job("BatchSampler of a user's sampler", drawing, batch_sampler=batched, worlds=[1])
    batched = al.BatchSampler(al.RandomSampler(range(ROWS)), 3, False)
    job("BatchSampler of ours", drawing, batch_sampler=batched, worlds=[3])
    weighted = al.WeightedRandomSampler(LENGTHS, 20)
    job("WeightedRandomSampler", drawing, sampler=weighted, worlds=[3])

    add = functools.partial(job, shuffle=True, worlds=[3])
    add("async class", lambda _: AsyncRows().random_map(draw).map(mark_later).random_map(draw))
    add("batch_map", lambda d: d.lines(), batch_map=draw_for_batch)
    add("by block", lambda d: d.table().random_map(draw), shard_by="block")
    add("within files", lambda d: d.lines().random_map(draw), shuffle=al.Shuffle.INFILE)
    add("filter", lambda d: d.lines().filter(keep).random_map(draw), worlds=[1, 3])
    add("filter in order", lambda d: d.lines().filter(keep), shuffle=False)
    add("filter by a column", lambda d: d.table().filter(keep, columns=["id"]).random_map(draw))
    add("map.filter", lambda d: d.lines().map(mark).filter(keep).random_map(draw))
    add("map.filter of a class", lambda _: OurRows().map(mark).filter(keep).random_map(draw))
    add("map_many", lambda d: d.lines().random_map(draw).map_many(mark_many).random_map(draw))
    add("cache", lambda d: d.lines().map(mark).cache().random_map(draw), worlds=[1, 3])
    add("cache in order", lambda d: d.table().map(mark).cache().random_map(draw), shuffle=False)
    add("cache.filter", lambda d: d.lines().map(mark).cache().filter(keep).random_map(draw))
    add("filter.cache", lambda d: d.table().filter(keep).map(mark).cache().random_map(draw))


def pack_jobs():
    for kind, split in {"split": True, "whole": False}.items():

        def add(name, before, after=lambda data: data, *, kind=kind, split=split, **options):
            def make(data):
                return after(before(data).pack(8, split=split))

            defaults = {"batch_size": 2, "shuffle": True, "worlds": [3]}
            job(f"{kind} pack{name}", make, **{**defaults, **options})

        def plain(data):
            return data.lines().map(tokens)

        def drawing(data):
            return data.random_map(draw).map(mark).random_map(draw)

        add("", plain, drawing, worlds=[1, 3])
        add(" in order", plain, drawing, shuffle=False, worlds=[1, 3])
        add(" by blocks", lambda d: d.table().map(tokens), shuffle=al.Shuffle.PARTIAL)
        add(" with labels", lambda d: d.table().map(labelled).cache())
        add(" of a filter", lambda d: d.lines().filter(keep).map(tokens))
        add(" with empty samples", lambda d: d.lines().map(some_empty))
        add(" of a class", lambda _: OurRows().map(tokens), drawing)
        add(" of many", lambda d: d.lines("many").map(tokens), batch_size=20)
        add(" of draws", lambda d: d.lines().map(tokens).cache().random_map(draw_tokens))
        add(", drop_last", plain, drop_last=True)
        add(", skipping", lambda d: d.lines().map(fail).map(tokens), drawing, on_error="skip")


def mix_jobs():
    add = functools.partial(job, shuffle=True, worlds=[3])

    def nested(data):
        return data.mix(data.mix().random_map(draw), data.lines("two").random_map(draw))

    def packs(data):
        return data.mix(data.pack().random_map(draw), data.pack("two", split=False))

    add("mix", lambda d: d.mix(d.lines().random_map(draw)).random_map(draw), worlds=[1, 3])
    add("mix in order", lambda d: d.mix().map(mark), shuffle=False, worlds=[1, 3])
    add("mix by blocks", lambda d: d.mix(d.table()), shuffle=al.Shuffle.PARTIAL)
    add("mix of a class and a filter", lambda d: d.mix(Rows(), d.lines().filter(keep).map(mark)))
    add("mix of a cache", lambda d: d.mix(d.lines().map(mark).cache().random_map(draw)))
    add("mix of a mix", nested)
    add("mix of packs", lambda d: packs(d).random_map(draw), batch_size=2, worlds=[1, 3])
    add("mix of packs in order", packs, batch_size=2, shuffle=False)
    add("mix, packed", lambda d: d.packed_mix().random_map(draw), batch_size=2, worlds=[1, 3])
    add("mix, packed in order", lambda d: d.packed_mix(), batch_size=2, shuffle=False)
    add("mix, packed whole", lambda d: d.packed_mix(split=False).random_map(draw), batch_size=2)
    add("mix of a packed mix", lambda d: d.mix(d.packed_mix(), d.pack("two")), batch_size=2)
    add("mix, skipping", lambda d: d.mix(d.lines().map(fail)).random_map(draw), on_error="skip")


def bucket_jobs():
    def add(name, make, lengths, worlds=(3,), on_error="raise", **options):
        sampler = functools.partial(lambda: al.BucketSampler(lengths, 13, **options))
        job(f"buckets {name}", make, batch_sampler=sampler, worlds=worlds, on_error=on_error)

    def measured(data):
        return data.lines().map(tokens).cache().random_map(draw)

    add("of given lengths", lambda d: d.lines().random_map(draw), LENGTHS, worlds=[1, 3])
    add("of at most two", lambda d: d.lines(), LENGTHS, max_samples=2)
    add("by a column", measured, "input_ids", worlds=[1, 3])
    add("by a column in order", measured, "input_ids", shuffle=False)
    add("by a function", lambda d: d.table().map(tokens), length_of)
    add("of many", lambda d: d.lines("many").map(tokens), "input_ids")
    add("skipping", lambda d: d.lines().map(fail).map(tokens), "input_ids", on_error="skip")


def skipping_jobs():
    add = functools.partial(job, on_error="skip", batch_size=6)
    add("skipping", lambda d: d.lines().map(fail).random_map(draw), shuffle=True)
    add("skipping in a cache", lambda d: d.lines().map(fail).cache(), shuffle=True, worlds=[3])
    add("skipping in a stream", lambda d: d.stream().map(fail).random_map(draw), shuffle=True)
    add("skipping in an iterable", lambda _: OurTurning().map(fail).random_map(draw), worlds=[3])
    add(
        "skipping before a stream's filter",
        lambda d: d.stream().map(fail).filter(keep).random_map(draw),
        worlds=[1],
    )


for add_jobs in (stream_jobs, indexed_jobs, pack_jobs, mix_jobs, bucket_jobs, skipping_jobs):
    add_jobs()


def loader_of(name, folder, rank=0, world_size=None):
    make, options = JOBS[name]
    options = {
        key: value() if isinstance(value, type | functools.partial) else value
        for key, value in options.items()
    }
    if "batch_sampler" not in options:
        options.setdefault("batch_size", 3)
    if world_size is not None:
        options["world_size"] = world_size
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Every rank runs the maps")
        data = make(Data(folder))
        return al.DataLoader(data, rank=rank, seed=5, num_workers=0, collate_fn=describe, **options)


def one_pass(name, loader):
    """Iterate over an epoch, or over the next few steps of a mix, which is endless."""
    return itertools.islice(loader, STEPS_OF_A_MIX if name.startswith("mix") else None)


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def two_passes(name, folder, state=None, rank=0, world_size=None):
    with loader_of(name, folder, rank, world_size) as loader:
        if state is not None:
            loader.load_state_dict(state)
        return [list(one_pass(name, loader)) for _ in range(2)]


def states_of(name, folder):
    """Return the states of rank 0 by moment, without those that equal an earlier one."""
    with loader_of(name, folder) as loader:
        moments = {"start": saved(loader)}
        first = [saved(loader) for _ in one_pass(name, loader)]
        moments["middle"] = first[(len(first) - 1) // 2]
        moments["last batch"] = first[-1]
        moments["end"] = saved(loader)
        second = [saved(loader) for _ in one_pass(name, loader)]
        moments["second pass"] = second[(len(second) - 1) // 3]
    states = {}
    for moment, state in moments.items():
        if state not in states.values():
            states[moment] = state
    return states


def record(name, folder):
    """Return what a job gives from a fresh start, and from each state on some ranks."""
    world_size = JOBS[name][1]["world_size"]
    last = world_size - 1
    runs = []

    def run(moment, state, rank, world_size):
        passes = two_passes(name, folder, state, rank, world_size)
        where = {"state": state, "rank": rank, "world_size": world_size}
        runs.append({"moment": moment, "where": where, "passes": passes})

    run("fresh", None, last, world_size)
    for moment, state in states_of(name, folder).items():
        run(moment, state, 0, world_size)
        others = {"middle": [(last, world_size), (1, 2)], "second pass": [(last, world_size)]}
        for rank, ranks in others.get(moment, []):
            if rank > 0:
                try:
                    run(moment, state, rank, ranks)
                except (al.StateError, ValueError) as error:
                    print(f"{name} does not resume on rank {rank} of {ranks}: {error}")
    return runs


def read_records(path):
    return json.loads(gzip.decompress(path.read_bytes()))


def main(path):
    records = read_records(path) if path.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder))
        for name in JOBS:
            try:
                records[name] = records.get(name) or record(name, Path(folder))
            except (AttributeError, TypeError, ValueError) as error:
                print(f"{name} is left out: {error!r}")
    lines = [f"{json.dumps(name)}: {json.dumps(runs)}" for name, runs in records.items()]
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    path.write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
