"""Each rank reads its own share, and a merged state resumes on any number of ranks."""

import gzip
import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import aioloader as al
from aioloader._data import windows
from tests.support.server import Server


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    """Make a window two tiny files, so that a few files reach every kind of place."""
    monkeypatch.setattr(windows, "_OPEN_FILES", 2)
    monkeypatch.setattr(windows, "_FIRST_WINDOW_BYTES", 1)
    monkeypatch.setattr(windows, "_UNSHUFFLED_BYTES", 1)


def write(folder, rows_of_files, first=0):
    """Write documents that are numbered from ``first``, and return their numbers."""
    folder.mkdir(exist_ok=True)
    numbers = itertools.count(first)
    for file, rows in enumerate(rows_of_files):
        text = "".join(json.dumps({"n": next(numbers)}) + "\n" for _ in range(rows)).encode()
        (folder / f"{file:03}.jsonl.gz").write_bytes(gzip.compress(text))
    return list(range(first, first + sum(rows_of_files)))


def stream(folder):
    return al.read_jsonl(folder / "*.jsonl.gz", stream=True)


def is_good(sample):
    return sample["n"] % 3 != 1


def parts(sample):
    return [{"n": 10 * sample["n"] + part} for part in range(sample["n"] % 4)]


def tokens(sample):
    """No two tokens of a corpus are equal, and none is 0."""
    return {"input_ids": [100 * sample["n"] + at + 1 for at in range(1 + sample["n"] % 7)]}


def with_steps(data, numbers, steps):
    """Return a dataset after some steps, and a plain model of the tokens in its epoch."""
    samples = [{"n": number} for number in numbers]
    for step in steps:
        if step == "filter":
            data, samples = data.filter(is_good), list(filter(is_good, samples))
        else:
            data, samples = data.flat_map(parts), [one for x in samples for one in parts(x)]
    return data.map(tokens), [token for one in samples for token in tokens(one)["input_ids"]]


GROUPINGS = {
    "samples": lambda data: (data, {"batch_size": 2}),
    "pack": lambda data: (data.pack(5), {"batch_size": 2}),
    "whole": lambda data: (data.pack(8, split=False), {"batch_size": 2}),
    "buckets": lambda data: (data, {"batch_sampler": al.BucketSampler("input_ids", 14)}),
}


def tokens_in(samples):
    return [int(token) for one in samples for token in one["input_ids"] if token]


def run(data, options, rank, ranks, state, steps):
    """Return a rank's tokens in each of at most so many steps, and its state after them."""
    options = {"num_workers": 0, "collate_fn": tokens_in, **options}
    with al.DataLoader(data, rank=rank, world_size=ranks, **options) as loader:
        if state is not None:
            loader.load_state_dict(json.loads(json.dumps(state)))
        return list(itertools.islice(loader, steps)), loader.state_dict()


def run_job(data, options, legs, state=None):
    """Run legs of so many ranks and steps, each from the merged state of the one before."""
    delivered = []
    for ranks, steps in legs:
        results = [run(data, options, rank, ranks, state, steps) for rank in range(ranks)]
        delivered += [token for batches, _ in results for batch in batches for token in batch]
        state = al.merge_states([own for _, own in results])
        if state["done"]:
            break
    return delivered, state


FILES = st.lists(st.integers(0, 9), min_size=1, max_size=7)
STEPS = st.lists(st.sampled_from(["filter", "flat_map"]), max_size=2)
LEGS = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 4)), min_size=1, max_size=3)
quick = settings(
    max_examples=10, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)


@pytest.mark.parametrize("grouping", GROUPINGS)
@given(files=FILES, steps=STEPS, legs=LEGS, last=st.integers(1, 4), shuffle=st.booleans())
@quick
def test_every_token_comes_once_through_any_chain_of_world_sizes(
    tmp_path_factory, grouping, files, steps, legs, last, shuffle
):
    folder = tmp_path_factory.mktemp("corpus")
    data, expected = with_steps(stream(folder), write(folder, files), steps)
    data, options = GROUPINGS[grouping](data)
    if grouping != "buckets":
        options["shuffle"] = shuffle
    delivered, state = run_job(data, options, [*legs, (last, None)])
    assert sorted(delivered) == sorted(expected)
    assert state["done"]


@pytest.mark.parametrize("grouping", GROUPINGS)
@given(rows=st.integers(1, 40), steps=STEPS, legs=LEGS, last=st.integers(1, 4))
@settings(quick, max_examples=5)
def test_indexed_data_is_shared_out_on_request(grouping, rows, steps, legs, last):
    data = al.dataset([{"n": number} for number in range(rows)])
    data, expected = with_steps(data, range(rows), steps if grouping != "samples" else ["flat_map"])
    data, options = GROUPINGS[grouping](data)
    if grouping != "buckets":
        options["shuffle"] = True
    delivered, _ = run_job(data, {**options, "shard_by": "block"}, [*legs, (last, None)])
    assert sorted(delivered) == sorted(expected)


def test_between_epochs_a_job_may_change_how_it_is_shared_out(tmp_path):
    data, expected = with_steps(stream(tmp_path), write(tmp_path, [9, 1, 2]), [])
    _, state = run_job(data, {"batch_size": 2}, [(2, None)])
    results = [run(data, {"batch_size": 2, "shard_by": "row"}, r, 2, state, None) for r in (0, 1)]
    assert [len(batches) for batches, _ in results] == [3, 3]
    tokens = [token for batches, _ in results for batch in batches for token in batch]
    assert sorted(tokens) == sorted(expected)


def mixed(folder, files, steps, packs, **options):
    """Return a mix of two streams and a list, and the tokens of one epoch of each."""
    sources, expected = {}, []
    for name, first in (("a", 0), ("b", 1000), ("list", 2000)):
        if name == "list":
            numbers = range(first, first + 5)
            data = al.dataset([{"n": number} for number in numbers])
        else:
            data, numbers = stream(folder / name), write(folder / name, [*files, 7], first)
        data, own = with_steps(data, numbers, steps)
        sources[name] = data.pack(5) if packs == "each" else data
        expected += own
    data = al.mix(sources, {"a": 0.5, "b": 0.3, "list": 0.2}, **options)
    return data.pack(5, weigh="samples") if packs == "after" else data, expected


@pytest.mark.parametrize("packs", ["each", "after", "none"])
@given(files=FILES, steps=STEPS, legs=LEGS, last=st.integers(1, 3))
@settings(quick, max_examples=4)
@pytest.mark.slow
def test_a_mix_gives_every_token_once_in_each_epoch_of_its_source(
    tmp_path_factory, packs, files, steps, legs, last
):
    folder, twice = tmp_path_factory.mktemp("corpus"), dict.fromkeys(["a", "b", "list"], 2)
    data, expected = mixed(folder, files, steps, packs, max_epochs=twice)
    delivered, _ = run_job(data, {"batch_size": 2, "shuffle": True}, [*legs, (last, None)])
    assert Counter(delivered) == Counter(2 * expected)


@pytest.mark.parametrize("packs", ["each", "after", "none"])
@given(files=FILES, steps=STEPS, stop=st.integers(0, 12))
@settings(quick, max_examples=2)
@pytest.mark.slow
def test_the_same_ranks_go_on_as_an_unbroken_run_from_any_kind_of_state(
    tmp_path_factory, packs, files, steps, stop
):
    data, _ = mixed(tmp_path_factory.mktemp("corpus"), files, steps, packs)
    options = {"batch_size": 2, "shuffle": True}
    states = [run(data, options, rank, 2, None, stop)[1] for rank in range(2)]
    unbroken, _ = run(data, options, 1, 2, None, stop + 6)
    for state in (states[1], states[0], al.merge_states(states)):
        assert run(data, options, 1, 2, state, 6)[0] == unbroken[stop:]


@pytest.mark.parametrize("ranks", [(2, 2, 2, 2), (2, 3, 1, 2)])
def test_weights_sources_and_row_lengths_may_change_at_every_resume(tmp_path, ranks):
    documents, expected = {}, []
    for first, name in enumerate("abc"):
        numbers = write(tmp_path / name, [6, 6, 6], 1000 * first)
        documents[name], own = with_steps(stream(tmp_path / name), numbers, ["flat_map"])
        expected += own
    mixtures = [{"a": 1, "b": 1}, {"a": 1, "c": 3}, {"b": 1, "c": 1}, {"a": 1, "b": 2, "c": 3}]
    state, delivered = None, []
    for weights, length, *leg in zip(mixtures, [5, 9, 4, 30], ranks, [3, 3, 3, None], strict=True):
        sources = {name: documents[name].pack(length) for name in weights}
        data = al.mix(sources, weights, max_epochs=dict.fromkeys(weights, 1))
        own, state = run_job(data, {"shuffle": True}, [leg], state)
        delivered += own
    assert sorted(delivered) == sorted(expected)


def test_files_may_move_to_a_server_that_lists_no_sizes(tmp_path):
    """The first rank is then an epoch ahead, and the second must not be dealt that one anew."""
    numbers = write(tmp_path, [1, 1, 1, 60])

    def thrice(files):
        source = al.read_jsonl(files, stream=True).map(tokens)
        return al.mix({"a": source}, {"a": 1}, max_epochs={"a": 3})

    local = thrice(tmp_path / "*.jsonl.gz")
    batches, states = zip(*(run(local, {}, rank, 2, None, 4) for rank in range(2)), strict=True)
    with Server(tmp_path) as server:
        remote = thrice(server.url("{000..003}.jsonl.gz"))
        rest, _ = run_job(remote, {}, [(2, None)], al.merge_states(states))
        with pytest.raises(al.StateError, match="cannot find its place by replay"):
            run(remote, {}, 1, 2, states[0], 1)
    expected = [token for n in numbers for token in tokens({"n": n})["input_ids"]]
    assert sorted(itertools.chain(*batches[0], *batches[1], rest)) == sorted(3 * expected)


def test_a_document_in_hand_whose_source_is_gone_is_refused_on_loading(tmp_path):
    write(tmp_path, [9, 9])
    source = stream(tmp_path).map(lambda _: {"input_ids": [1] * 7})

    def packed(*names):
        return al.mix(dict.fromkeys(names, source), dict.fromkeys(names, 1)).pack(
            5, weigh="samples"
        )

    _, state = run_job(packed("a", "b"), {}, [(2, 1)])
    with pytest.raises(al.StateError, match="still needs the source"):
        run(packed("c"), {}, 0, 2, state, 0)


def test_a_rank_that_has_finished_can_load_its_own_state_and_still_be_merged(tmp_path):
    data, expected = with_steps(stream(tmp_path), write(tmp_path, [2, 9]), [])
    (first, finished), (second, running) = (run(data, {}, rank, 2, None, 4) for rank in range(2))
    with al.DataLoader(data, rank=0, world_size=2) as loader:
        loader.load_state_dict(finished)
        loader.set_epoch(0)
        assert list(loader) == []
        merged = al.merge_states([loader.state_dict(), running])
    rest, _ = run_job(data, {}, [(3, None)], merged)
    assert sorted(itertools.chain(*first, *second, rest)) == sorted(expected)


def test_a_mix_of_token_files_downloads_only_the_ranks_share(tmp_path):
    for name in itertools.product("ab", range(16)):
        np.zeros(1 << 17, np.uint16).tofile(tmp_path / "{}{}.bin".format(*name))
    with Server(tmp_path) as server:
        sources = {
            name: al.read_tokens(server.url(name + "{0..15}.bin"), dtype="uint16", length=1024)
            for name in "ab"
        }
        data = al.mix(sources, {"a": 1, "b": 1})
        options = {"shard_by": "block", "rank": 3, "world_size": 8, "num_workers": 0}
        with al.DataLoader(data, 8, shuffle=True, **options) as loader:
            # The share has 64 batches, so reading ahead cannot reach the next epoch's share.
            assert len(list(itertools.islice(loader, 8))) == 8
        assert server.bytes_sent <= 1.2 * (32 << 18) / 8


def test_workers_change_no_batch(tmp_path):
    data, _ = mixed(tmp_path, [9, 9, 9], ["flat_map", "filter"], "each")
    options = {"batch_size": 2, "shuffle": True}
    alone, state = run(data, options, 1, 3, None, 12)
    assert run(data, {**options, "num_workers": 2}, 1, 3, None, 12) == (alone, state)


def test_a_document_that_is_cut_by_a_resize_keeps_its_random_draws(tmp_path):
    def drawn(sample, rng):
        return {"input_ids": np.full(11, 1000 * (sample["n"] + 1) + rng.integers(1000))}

    write(tmp_path, [6, 6, 6])
    data = stream(tmp_path).filter(is_good).random_map(drawn).pack(4)
    delivered, _ = run_job(data, {"shuffle": True}, [(2, 4), (3, 2), (2, None)])
    assert list(Counter(delivered).values()) == [11] * 12


def test_each_rank_maps_only_its_own_documents(tmp_path):
    mapped = []
    numbers = write(tmp_path, [10] * 16)
    data = stream(tmp_path).map(lambda one: mapped.append(one["n"]) or tokens(one)).pack(5)
    for rank in range(8):
        before = len(mapped)
        run(data, {"shuffle": True}, rank, 8, None, None)
        assert len(mapped) - before == 20
    assert sorted(mapped) == numbers


def test_a_ranks_state_does_not_grow_with_the_job(tmp_path):
    write(tmp_path, [40] * 8)
    data = stream(tmp_path).map(tokens).pack(5).repeat()
    sizes = [len(json.dumps(run(data, {}, 0, ranks, None, 3)[1])) for ranks in (8, 64)]
    assert sizes[1] < 1.5 * sizes[0] < 3000


def test_a_rank_of_a_large_job_soon_has_a_row_of_a_tiny_source(tmp_path):
    write(tmp_path, [100])
    data = al.mix({"tiny": stream(tmp_path)}, {"tiny": 1})
    with al.DataLoader(data, rank=200, world_size=1024) as loader:
        next(iter(loader))
        assert loader.stats().sources["tiny"].epochs < 30


@pytest.mark.parametrize("count", [0, 2, 7, 12, 13])
def test_the_first_rows_of_a_mix_are_equal_steps_and_the_same_in_every_pass(tmp_path, count):
    data, _ = mixed(tmp_path, [9, 9, 9], [], "none")
    passes = []
    for rank in range(3):
        options = {"num_workers": 0, "collate_fn": list, "shuffle": True}
        with al.DataLoader(data.take(count), 2, rank=rank, world_size=3, **options) as loader:
            passes.append(list(loader))
            assert list(loader) == passes[-1]
            assert len(passes[-1]) == len(loader)
    assert sum(len(batch) for own in passes for batch in own) == (3 if count == 2 else count)


def test_one_ranks_state_is_refused_on_another_world_size(tmp_path):
    write(tmp_path, [9] * 4)
    data = stream(tmp_path).map(tokens).repeat()
    _, state = run(data, {}, 0, 2, None, 3)
    with pytest.raises(al.StateError, match="merge_states"):
        run(data, {}, 0, 3, state, 1)


def test_a_rank_does_not_replay_a_job_that_has_been_resized(tmp_path):
    write(tmp_path, [9] * 4)
    data = stream(tmp_path).map(tokens).repeat()
    _, merged = run_job(data, {}, [(2, 3)])
    _, state = run(data, {}, 0, 3, merged, 1)
    with pytest.raises(al.StateError, match="merge_states"):
        run(data, {}, 1, 3, state, 1)


def test_only_all_ranks_states_of_one_step_are_merged(tmp_path):
    write(tmp_path, [9] * 4)
    data = stream(tmp_path).map(tokens).repeat()
    first, second = (run(data, {}, rank, 2, None, 3)[1] for rank in range(2))
    later, other_seed = run(data, {}, 1, 2, None, 4)[1], run(data, {"seed": 1}, 1, 2, None, 3)[1]
    assert al.merge_states([second, first]).keys() == first.keys()
    for states in ([], [first], [first, first], [first, later], [first, other_seed], first):
        with pytest.raises(al.StateError, match="every rank"):
            al.merge_states(states)


def test_states_of_different_data_are_not_merged(tmp_path):
    write(tmp_path / "a", [9] * 4)
    write(tmp_path / "b", [7] * 5)
    a, b = (stream(tmp_path / name).map(tokens) for name in "ab")
    even = al.mix({"a": a, "b": b}, {"a": 1, "b": 1})
    for first, second in [
        (a, b),
        (a.pack(5).repeat(), a.pack(6).repeat()),
        (even, al.mix({"a": a, "b": b}, {"a": 1, "b": 3})),
        (even, al.mix({"a": a, "c": b}, {"a": 1, "c": 1})),
    ]:
        states = [run(first, {}, 0, 2, None, 3)[1], run(second, {}, 1, 2, None, 3)[1]]
        with pytest.raises(al.StateError, match="different files, steps or weights"):
            al.merge_states(states)


def test_equal_states_merge_into_one_of_them():
    data = al.dataset([{"n": number} for number in range(20)]).map(tokens)
    states = [run(data, {}, rank, 2, None, 3)[1] for rank in range(2)]
    assert al.merge_states(states) == states[0]
    with pytest.raises(al.StateError, match="different steps"):
        al.merge_states([states[0], run(data, {}, 1, 2, None, 4)[1]])


def test_by_row_every_rank_reads_all_files_and_has_the_same_state(tmp_path):
    data, expected = with_steps(stream(tmp_path), write(tmp_path, [8, 8, 8]), [])
    options = {"shard_by": "row", "shuffle": True}
    assert run(data, options, 0, 2, None, 3)[1] == run(data, options, 1, 2, None, 3)[1]
    assert sorted(run_job(data, options, [(2, 3), (3, None)])[0]) == sorted(expected)
