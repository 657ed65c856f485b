"""Jobs of each kind of data and order, for which ``tests/golden/jobs-*.json`` hold states."""

import gzip
import itertools
import json
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import aioloader as al

RANKS = 3
WEIGHTS = {"a": 0.75, "b": 0.25}


def write_files(folder):
    """Write rows 0 to 39 as four shards, in each format."""
    for shard in range(4):
        ids = list(range(10 * shard, 10 * shard + 10))
        pq.write_table(pa.table({"id": ids}), folder / f"{shard}.parquet", row_group_size=5)
        text = "".join(json.dumps({"id": one}) + "\n" for one in ids).encode()
        (folder / f"{shard}.jsonl").write_bytes(text)
        (folder / f"{shard}.jsonl.gz").write_bytes(gzip.compress(text, mtime=0))


def tokens(row):
    return [100 * row["id"] + at + 1 for at in range(1 + row["id"] % 5)]


def ids_of(batch):
    if isinstance(batch, dict):
        batch = batch["id" if "id" in batch else "input_ids"]
    return np.asarray(batch).tolist()


def make_job(name, folder):
    """Return a job's data and the options of its loader."""
    parquet, plain = al.read_parquet(folder / "*.parquet"), al.read_jsonl(folder / "*.jsonl")
    stream = al.read_jsonl(folder / "*.jsonl", stream=True)
    packs = {"a": parquet.map(tokens).pack(8), "b": plain.map(tokens).pack(8)}
    lengths = [1 + row % 5 for row in range(40)]
    in_order = al.BucketSampler(lengths, 13, shuffle=False)
    shuffled = {"batch_size": 3, "shuffle": True}
    return {
        "parquet": (parquet, shuffled),
        "parquet in a narrow window": (parquet, {**shuffled, "shuffle_window": 100}),
        "parquet by blocks": (parquet, {**shuffled, "shuffle": al.Shuffle.PARTIAL}),
        "parquet by rows": (parquet, {**shuffled, "shuffle": al.Shuffle.GLOBAL}),
        "unsorted subset of parquet": (al.Subset(parquet, np.arange(32) * 7 % 40), shuffled),
        "compressed": (al.read_jsonl(folder / "*.jsonl.gz"), shuffled),
        "cached files": (plain.cache(), shuffled),
        "cached range": (al.Subset(range(40), range(40)).cache(), shuffled),
        "unshuffled": (range(19), {"batch_size": 3}),
        "unshuffled parquet": (parquet, {"batch_size": 3}),
        "sequential sampler": (plain, {"batch_size": 3, "sampler": al.SequentialSampler(plain)}),
        "pack": (packs["a"], {**shuffled, "batch_size": 2}),
        "whole pack": (parquet.map(tokens).pack(8, split=False), {**shuffled, "batch_size": 2}),
        "unshuffled pack": (parquet.map(tokens).pack(9), {"batch_size": 2}),
        "buckets": (parquet, {"batch_sampler": al.BucketSampler(lengths, 13)}),
        "unshuffled buckets": (parquet, {"batch_sampler": in_order}),
        "mix": (al.mix({"a": parquet, "b": plain}, WEIGHTS), shuffled),
        "mix of packs": (al.mix(packs, WEIGHTS), {**shuffled, "batch_size": 2}),
        "stream": (dict.fromkeys(range(19)).keys(), {"batch_size": 3}),
        "stream of files": (stream, shuffled),
        "stream by files": (stream, {**shuffled, "shuffle": al.Shuffle.FILES}),
    }[name]


def loader_of(name, folder, rank):
    data, options = make_job(name, folder)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Every rank runs the maps")
        return al.DataLoader(data, rank=rank, world_size=RANKS, seed=5, num_workers=0, **options)


def state_after_a_step(name, folder):
    with loader_of(name, folder, 0) as loader:
        next(iter(loader))
        return json.loads(json.dumps(loader.state_dict()))


def two_passes(name, folder, state, rank):
    """Return one rank's rest of a state's epoch, and the next. A mix is cut short."""
    with loader_of(name, folder, rank) as loader:
        loader.load_state_dict(state)
        return [[ids_of(batch) for batch in itertools.islice(loader, 7)] for _ in range(2)]
