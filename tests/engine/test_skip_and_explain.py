"""``loader.skip`` and ``loader.explain``, between passes and inside a loop, on all data."""

import asyncio
import itertools
import json
import pickle
import random
import threading

import numpy as np
import pytest

import aioloader as al
from tests.promises.kit import local, saved

ROWS = 40


def tokens(sample):
    return {"input_ids": [100 * sample["n"] + at + 1 for at in range(1 + sample["n"] % 5)]}


def numbers_in(samples):
    return [sample["n"] for sample in samples]


def tokens_in(samples):
    return [int(token) for sample in samples for token in sample["input_ids"] if token]


def records():
    return [{"n": n} for n in range(ROWS)]


async def awaited(sample):
    await asyncio.sleep(0)
    return sample


class Counting:
    """A stream with a state of its own."""

    at = 0

    def __iter__(self):
        self.at %= ROWS
        while self.at < ROWS:
            self.at += 1
            yield {"n": self.at - 1}

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Awaited:
    async def __aiter__(self):
        for sample in records():
            yield await awaited(sample)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    for file in range(4):
        lines = "".join(f"{json.dumps(one)}\n" for one in records()[10 * file : 10 * file + 10])
        (folder / f"{file}.jsonl").write_text(lines)
    return folder


def files(folder, **options):
    return al.read_jsonl(folder / "*.jsonl", **options)


def streamed(folder):
    return files(folder, stream=True)


def both(folder, step=lambda data: data):
    return al.mix({"a": step(files(folder)), "b": step(streamed(folder))}, {"a": 1, "b": 2})


def packed(data):
    return data.map(tokens).pack(4)


SHUFFLED = {"batch_size": 3, "shuffle": True, "collate_fn": numbers_in}
PLAIN = {"batch_size": 3, "collate_fn": numbers_in}
TOKENS = {**SHUFFLED, "collate_fn": tokens_in}
BUCKETS = {"batch_sampler": al.BucketSampler(lambda _: 1, 3), "collate_fn": numbers_in}
OF_FILES = {
    "files": (files, SHUFFLED),
    "subset": (lambda at: (files(at) + files(at))[25:65], SHUFFLED),
    "rank": (files, {**SHUFFLED, "batch_size": 2, "rank": 1, "world_size": 2}),
    "sampler": (files, {**PLAIN, "sampler": list(reversed(range(ROWS)))}),
    "async map": (lambda at: files(at).map(awaited), SHUFFLED),
    "stream": (streamed, SHUFFLED),
    "filter": (lambda at: streamed(at).filter(lambda one: one["n"] % 7), SHUFFLED),
    "flat map": (lambda at: files(at).flat_map(lambda one: [one] * (one["n"] % 3)), SHUFFLED),
    "mix": (both, SHUFFLED),
    "shares": (both, {**SHUFFLED, "rank": 1, "world_size": 2}),
    "take": (lambda at: both(at).take(ROWS), SHUFFLED),
    "buckets": (files, BUCKETS),
    "buckets of a mix": (both, BUCKETS),
    "pack": (lambda at: packed(files(at)), TOKENS),
    "whole samples": (
        lambda at: streamed(at).map(tokens).pack(5, split=False),
        {**TOKENS, "batch_size": 2},
    ),
    "mix of packs": (lambda at: both(at, packed), TOKENS),
    "packed mix": (lambda at: both(at).map(tokens).pack(4, weigh="samples"), TOKENS),
}
KINDS = {
    **OF_FILES,
    "list": (lambda _: records(), SHUFFLED),
    "generator": (lambda _: (one for one in records()), PLAIN),
    "stateful": (lambda _: Counting(), PLAIN),
    "async stream": (lambda _: Awaited(), PLAIN),
}


def loader_of(kind, folder, **more):
    make, options = KINDS[kind]
    return al.DataLoader(make(folder), **{"num_workers": 0, **options, **more})


def first(loader, steps):
    return list(itertools.islice(loader, steps))


def unbroken(kind, folder):
    """Return the first nine batches, and the state after each."""
    with loader_of(kind, folder) as loader:
        pairs = [(batch, saved(loader)) for batch in itertools.islice(loader, 9)]
    return [batch for batch, _ in pairs], [state for _, state in pairs]


@pytest.mark.parametrize("kind", KINDS)
def test_a_skip_leads_to_the_batches_and_the_state_of_taking_the_steps(kind, folder):
    batches, states = unbroken(kind, folder)
    with loader_of(kind, folder) as loader:
        loader.skip(1)
        loader.skip(1)
        assert saved(loader) == states[1]
        running = iter(loader)
        assert next(running) == batches[2]
        loader.skip(4)
        assert saved(loader) == states[6]
        assert first(running, 2) == batches[7:]
        assert loader.stats().batches == 3


@pytest.mark.parametrize("kind", ["files", "async map", "mix of packs", "async stream"])
async def test_an_async_loop_goes_on_after_a_skip_and_its_state_resumes(kind, folder):
    batches, _ = await asyncio.to_thread(unbroken, kind, folder)
    seen = []
    async with loader_of(kind, folder) as loader:
        loader.skip(1)
        async for batch in loader:
            seen.append(batch)
            if len(seen) == 2:
                break
            loader.skip(6)
            state = saved(loader)
            assert len(await asyncio.to_thread(loader.explain)) == 3
    assert seen == [batches[1], batches[8]]
    async with loader_of(kind, folder) as loader:
        loader.load_state_dict(state)
        assert await anext(aiter(loader)) == batches[8]


async def test_explain_does_not_block_a_loop_that_it_would_wait_for(folder):
    async with loader_of("async stream", folder) as loader:
        with pytest.raises(RuntimeError, match="to_thread"):
            loader.explain()
        rows = await asyncio.to_thread(loader.explain)
        assert [row[0]["row"] for row in rows] == await anext(aiter(loader)) == [0, 1, 2]
    async with loader_of("async map", folder) as loader:
        rows = loader.explain()
        assert list(map(number_at, itertools.chain(*rows))) == await anext(aiter(loader))


def number_at(origin):
    """Return the number that is stored where an explanation says."""
    with open(origin["file"]) as file:
        return json.loads(file.readlines()[origin["row"]])["n"]


def rebuilt(rows):
    """Return the batch that an explanation stands for."""
    batch = []
    for origin in itertools.chain(*rows):
        n = number_at(origin)
        is_packed = "start" in origin
        batch += (
            tokens({"n": n})["input_ids"][origin["start"] : origin["stop"]] if is_packed else [n]
        )
    return batch


@pytest.mark.parametrize("kind", OF_FILES)
def test_a_batch_can_be_rebuilt_from_its_explanation(kind, folder):
    batches, _ = unbroken(kind, folder)
    with loader_of(kind, folder) as loader:
        before = saved(loader)
        assert rebuilt(loader.explain()) == batches[0]
        assert saved(loader) == before
        loader.skip(1)
        rows = loader.explain()
        assert rebuilt(rows) == batches[1]
        assert rows == json.loads(json.dumps(rows))
        running = iter(loader)
        assert next(running) == batches[1]
        assert rebuilt(loader.explain()) == next(running) == batches[2]
        loader.skip(5)
        assert rebuilt(loader.explain()) == next(running) == batches[8]


def test_rows_are_named_by_their_full_source_and_padding_is_made_of_nothing():
    inner = al.mix({"x": [7]}, {"x": 1})
    data = al.mix({"a": inner, "b": inner.filter(bool), "c": [1, 2]}, dict.fromkeys("abc", 1))
    with local(data.take(3), 4, pad_last=True, padded_sample=0) as loader:
        assert loader.explain() == [
            [{"source": "a/x", "file": None, "row": 0}],
            [{"source": "b/x", "file": None, "row": 0}],
            [{"source": "c", "file": None, "row": 0}],
            [],
        ]
    with local([], 4) as loader:
        assert loader.explain() == []


def test_a_sampler_that_never_repeats_itself_gives_the_batch_that_was_explained():
    class Unseeded:
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(1000), 1000))

    with local(np.arange(1000), 4, sampler=Unseeded()) as loader:
        loader.skip(200)
        rows = [row[0]["row"] for row in loader.explain()]
        batches = [batch.tolist() for batch in loader]
    assert (batches[0], len(batches)) == (rows, 50)


@pytest.mark.parametrize("kind", ["generator", "stateful"])
def test_looking_ahead_in_a_stream_loses_nothing_if_the_loader_is_closed(kind, folder):
    with loader_of(kind, folder) as loader:
        loader.skip(2)
        loader.explain()
        loader.close()
        loader.set_epoch(4)
        assert first(loader, 1) == [[6, 7, 8]]


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_steps_are_not_built(workers, tmp_path):
    def noted(number):
        with open(tmp_path / "built", "a") as file:
            print(number, file=file)
        return number

    data = al.Subset(range(10**5), range(10**5)).map(noted)
    with local(data, 10, num_workers=workers) as loader:
        loader.skip(3000)
        loader.explain()
        running = iter(loader)
        assert next(running)[0] == 30_000
        loader.skip(6000)
        assert next(running)[0] == 90_010
    built = np.loadtxt(tmp_path / "built")
    assert not ((built < 30_000) | ((built > 40_000) & (built < 90_010))).any()


@pytest.mark.parametrize("asks", ["nothing", "explain", "state_dict"])
def test_the_error_of_a_batch_that_was_built_ahead_is_skipped_with_it(asks):
    failed = threading.Event()

    def fail_once(number):
        if number == 1:
            failed.set()
            raise ValueError("A bad sample.")
        return number

    with local(al.Subset(range(9), range(9)).map(fail_once)) as loader:
        running = iter(loader)
        assert next(running) == [0]
        assert failed.wait(30)
        # Nothing public tells when the error has reached the consumer's end.
        output = running._pass.output
        output.arrivals.block_until(lambda: output.ended)
        loader.skip(5)
        if asks == "explain":
            assert loader.explain()[0][0]["row"] == 6
        elif asks == "state_dict":
            assert loader.state_dict()["position"] == 6
        assert [batch[0] for batch in running] == [6, 7, 8]


@pytest.mark.parametrize("kind", ["files", "pack", "stream", "stateful"])
def test_steps_that_an_epoch_has_no_room_for_are_skipped_in_the_next(kind, folder):
    with loader_of(kind, folder) as loader:
        epochs = [list(loader) for _ in range(3)]
    steps = len(epochs[0])
    with loader_of(kind, folder) as loader:
        seen = []
        for batch in loader:
            seen.append(batch)
            loader.skip(steps + 1)
        assert seen == epochs[0][:1]
        assert list(loader) == epochs[1][2:]
    with loader_of(kind, folder) as loader:
        loader.skip(steps + len(epochs[1]) + 2)
        state = saved(loader)
        assert (state["epoch"], list(loader)) == (2, epochs[2][2:])
    with loader_of(kind, folder) as loader:
        loader.skip(steps + 2)
        for epoch, expected in enumerate([[], epochs[1][2:]]):
            loader.set_epoch(epoch)
            assert list(loader) == expected


@pytest.mark.parametrize("kind", ["files", "pack", "stream", "sampler", "stateful"])
@pytest.mark.parametrize("steps_left", [0, 3])
def test_a_loop_from_the_states_epoch_goes_on_after_a_skip_into_that_epoch(
    kind, steps_left, folder
):
    with loader_of(kind, folder) as loader:
        epochs = [list(loader) for _ in range(3)]
    skipped = len(epochs[0]) + len(epochs[1]) - steps_left
    with loader_of(kind, folder) as loader:
        loader.skip(skipped)
        seen = []
        for epoch in range(loader.state_dict()["epoch"], 3):
            loader.set_epoch(epoch)
            seen += loader
    assert seen == list(itertools.chain(*epochs))[skipped:]


def test_a_skip_outlasts_a_break_a_copy_and_set_epoch_but_not_a_loaded_state(folder):
    batches, states = unbroken("mix", folder)
    with loader_of("mix", folder) as loader:
        for _ in loader:
            loader.skip(3)
            break
        loader.skip(1)
        loader.set_epoch(1)
        with pickle.loads(pickle.dumps(loader)) as twin:
            assert first(twin, 1) == first(loader, 1) == [batches[5]]
        loader.skip(2)
        loader.load_state_dict(states[0])
        assert first(loader, 1) == [batches[1]]


def test_unordered_batches_can_be_skipped_but_not_explained():
    with local(range(100), in_order=False) as loader:
        loader.skip(10)
        running = iter(loader)
        next(running)
        loader.skip(50)
        with pytest.raises(ValueError, match="in_order"):
            loader.explain()
        assert len(list(running)) == 39


@pytest.mark.parametrize("steps", [-1, 1.5, "2"])
def test_steps_must_be_a_whole_number(steps):
    with pytest.raises((TypeError, ValueError), match="steps"):
        local([1]).skip(steps)


def test_ranks_with_their_own_shares_skip_and_then_merge_their_states(folder):
    def leg(ranks, state, skipped, steps):
        seen, states = [], []
        for rank in range(ranks):
            with loader_of("stream", folder, rank=rank, world_size=ranks) as loader:
                if state is not None:
                    loader.load_state_dict(state)
                loader.skip(skipped)
                seen += itertools.chain(*first(loader, steps))
                states.append(saved(loader))
        return seen, al.merge_states(states)

    taken, state = leg(2, None, 0, 2)
    assert leg(2, None, 2, 0) == ([], state)
    assert sorted(taken + leg(3, state, 0, None)[0]) == list(range(ROWS))
    seen, past_the_end = leg(3, None, 100, None)
    assert (seen, past_the_end["epoch"], past_the_end["done"]) == ([], 0, True)


def test_skipping_a_whole_epoch_is_not_taken_for_failures():
    data = al.Subset(range(4), range(4)).map(lambda number: 1 // number)
    with local(data, 2, on_error="skip") as loader:
        assert len(list(loader)) == 2
        loader.set_epoch(1)
        loader.skip(2)
        assert list(loader) == []
