"""A state is refused where its positions would mean other samples, and loads after a move."""

import itertools
import json
import shutil

import numpy as np
import pytest

import aioloader as al
from aioloader._cli import main
from tests.promises.kit import epoch, local, saved
from tests.support.fixtures import server  # noqa: F401


@pytest.fixture
def shards(tmp_path):
    """Four files of equal rows and equal sizes."""
    (folder := tmp_path / "disk").mkdir()
    for shard in range(4):
        write(folder / f"part {shard}.jsonl", range(10 * shard + 10, 10 * shard + 20))
    return sorted(folder.iterdir())


def write(path, ids, text=""):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"id": one, "text": text}) + "\n" for one in ids))


def id_of(row):
    return row["id"]


def ids(files, **options):
    return al.read_jsonl(files, **options).map(id_of)


KINDS = {
    "indexed": lambda files: (ids(files), {"shuffle": True}),
    "cached": lambda files: (ids(files).cache(), {"shuffle": True}),
    "concatenated": lambda files: (al.ConcatDataset(map(ids, files)), {}),
    "own sampler": lambda files: (ids(files), {"sampler": range(40)}),
    "stream": lambda files: (ids(files, stream=True), {"shuffle": True}),
    "mix": lambda files: (al.mix({"a": ids(files)}, {"a": 1}), {"shuffle": True}),
    "pack": lambda files: (ids(files).map(lambda one: [one] * 3).pack(4), {"shuffle": True}),
}


def loader_of(kind, files):
    data, options = KINDS[kind](files)
    return local(data, 2, collate_fn=repr, **options)


def state_and_rest(loader):
    with loader:
        steps = iter(loader)
        next(steps)
        return saved(loader), list(itertools.islice(steps, 9))


def rest_after(loader, state):
    with loader:
        loader.load_state_dict(state)
        return list(itertools.islice(loader, 9))


@pytest.mark.filterwarnings("ignore:.*have no sidecar index")
@pytest.mark.parametrize("kind", KINDS)
def test_equal_shards_in_another_order_are_refused_and_a_bucket_is_not(kind, shards, server):  # noqa: F811
    state, rest = state_and_rest(loader_of(kind, shards))
    with pytest.raises(al.StateError, match="another order"):
        loader_of(kind, [shards[0], shards[2], shards[1], shards[3]]).load_state_dict(state)
    shutil.copytree(shards[0].parent, server.root / "bucket")
    urls = [server.url(f"bucket/{shard.name.replace(' ', '%20')}") for shard in shards]
    assert rest_after(loader_of(kind, urls), state) == rest
    state, rest = state_and_rest(loader_of(kind, urls))
    assert rest_after(loader_of(kind, shards), state) == rest


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_a_manifest_stands_for_its_files_wherever_it_is(kind, shards, server):  # noqa: F811
    state, rest = state_and_rest(loader_of(kind, shards))
    backwards, _ = state_and_rest(loader_of(kind, shards[::-1]))
    manifest = shards[0].parent / "set.aiomanifest"
    assert main(["index", *map(str, shards), "--manifest", str(manifest)]) == 0
    shutil.copytree(manifest.parent, server.root / "bucket")
    for location in (manifest, server.url("bucket/set.aiomanifest")):
        assert rest_after(loader_of(kind, location), state) == rest
        with pytest.raises(al.StateError, match="another order"):
            loader_of(kind, location).load_state_dict(backwards)


def test_files_of_one_name_are_told_apart_by_their_folders(tmp_path):
    files = [tmp_path / f"label={label}" / "part.jsonl" for label in range(2)]
    for label, file in enumerate(files):
        write(file, [label] * 4)
    state, _ = state_and_rest(loader_of("indexed", files))
    with pytest.raises(al.StateError, match="another order"):
        loader_of("indexed", files[::-1]).load_state_dict(state)


def test_other_shards_of_the_same_shape_are_refused(shards):
    state, _ = state_and_rest(loader_of("indexed", shards[:2]))
    with pytest.raises(al.StateError, match="other names"):
        loader_of("indexed", shards[2:]).load_state_dict(state)


def test_files_may_be_mended_in_place_or_renamed_but_not_exchanged(shards):
    for size, shard in enumerate(shards):
        write(shard, range(10 * size, 10 * size + 10), "x" * size)
    state, rest = state_and_rest(loader_of("indexed", shards))
    renamed = [shard.rename(shard.with_name(f"new {shard.name}")) for shard in shards]
    assert rest_after(loader_of("indexed", renamed), state) == rest
    for new, old in zip(renamed, reversed(shards), strict=True):
        shutil.copy(new, old)
    with pytest.raises(al.StateError, match="another order"):
        loader_of("indexed", shards).load_state_dict(state)
    for size, shard in enumerate(shards):
        write(shard, range(10 * size, 10 * size + 10), "mended")
    assert rest_after(loader_of("indexed", shards), state) == rest


def test_a_stream_may_have_other_files_in_its_next_epoch(shards):
    with local(ids(shards[:2], stream=True), 20) as loader:
        list(loader)
        state = saved(loader)
    assert epoch(ids(shards[3:], stream=True), 20, state=state) == [list(range(40, 50))]


@pytest.mark.parametrize(
    "subset",
    [
        lambda n: al.Subset(range(20), np.arange(n, 20, 2)),
        lambda n: al.Subset(range(20), [*range(8), 8 + n, 9 - n]),
        lambda n: al.Subset(dict(zip("abcd", range(4), strict=True)), list("abcd"[n : n + 3])),
        lambda n: al.random_split(range(20), [10, 10], seed=n)[0],
        lambda n: al.ConcatDataset([range(20)]).filter(lambda one: one % 2 == n),
        lambda n: al.mix({"a": al.Subset(range(20), range(n, 20, 2))}, {"a": 1}),
    ],
)
def test_a_subset_with_other_indices_is_refused(subset):
    state, rest = state_and_rest(local(subset(0), 2, True, collate_fn=repr))
    assert rest_after(local(subset(0), 2, True, collate_fn=repr), state) == rest
    with pytest.raises(al.StateError, match="other indices"):
        local(subset(1), 2, True).load_state_dict(state)
