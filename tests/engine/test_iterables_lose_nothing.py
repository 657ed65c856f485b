"""A stream or a sampler is read ahead, and that loses nothing and hides no change."""

import asyncio
import collections
import dataclasses
import itertools
import threading

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import aioloader as al
from tests.promises import datasets
from tests.promises.kit import batches, epoch, flat, local, saved
from tests.support.leaks import wait_for


class Resumable(datasets.Resumable, al.IterableDataset):
    """It gains ``filter``."""


class Stalling(Resumable):
    """The first time that it comes to row 8, it waits inside ``next``."""

    def __init__(self):
        super().__init__(40)
        self.inside, self.go_on = threading.Event(), threading.Event()

    def __iter__(self):
        while self.place < self.size:
            if self.place == 8 and not self.inside.is_set():
                self.inside.set()
                self.go_on.wait()
            self.place += 1
            yield self.place - 1


@pytest.mark.parametrize("same_loader", [True, False])
def test_a_rollback_waits_for_the_reader_that_is_still_in_the_stream(same_loader):
    stream = Stalling()
    with local(stream, 4) as first, local(stream, 4) as second:
        steps = iter(first)
        next(steps)
        state = saved(first)
        stream.inside.wait()
        loader = first if same_loader else second
        if not same_loader:
            first.close()
        loader.load_state_dict(state)

        def release():
            wait_for(lambda: sum(t.name == "aioloader-read" for t in threading.enumerate()) == 2)
            stream.go_on.set()

        releasing = threading.Thread(target=release)
        releasing.start()
        assert flat(batches(loader)) == list(range(4, 40))
        releasing.join()


@pytest.mark.parametrize("set_epoch", [False, True])
@pytest.mark.parametrize("odd_only", [False, True])
def test_after_a_break_a_stream_with_a_state_goes_on_after_the_last_batch(set_epoch, odd_only):
    stream, seen = Resumable(1000), []
    with local(stream.filter(lambda x: x % 2) if odd_only else stream, 4) as loader:
        for number in range(4):
            if set_epoch:
                loader.set_epoch(number)
            seen += flat(batches(itertools.islice(loader, 2)))
    assert seen == list(range(1, 64, 2) if odd_only else range(32))


def test_a_state_saved_between_a_break_and_the_next_pass_loses_nothing():
    with local(stream := Resumable(100), 4) as loader:
        steps = iter(loader)
        next(steps)
        wait_for(lambda: len(stream.given) > 4)
        loader.set_epoch(1)
        assert flat(epoch(Resumable(100), 4, state=saved(loader))) == list(range(4, 100))


def test_a_break_at_the_last_batch_is_followed_by_a_whole_epoch():
    class SlowToEnd(Resumable):
        def __iter__(self):
            while self.place < self.size:
                self.place += 1
                yield self.place - 1
            may_end.wait()
            self.place = 0

    may_end = threading.Event()
    with local(SlowToEnd(8), 4) as loader:
        assert flat(batches(itertools.islice(loader, 2))) == list(range(8))
        may_end.set()
        assert flat(batches(loader)) == list(range(8))


async def test_a_pass_that_delivered_nothing_gives_back_what_it_read():
    class Trickle(Resumable):
        async def __aiter__(self):
            while self.place < self.size:
                if self.place == 2:
                    waiting.set()
                    await more.wait()
                self.place += 1
                yield self.place - 1

    waiting, more = asyncio.Event(), asyncio.Event()
    async with local(Trickle(8), 4) as loader:
        first = asyncio.ensure_future(anext(steps := aiter(loader)))
        await waiting.wait()
        first.cancel()
        await steps.aclose()
        more.set()
        assert [one async for batch in loader for one in batch] == list(range(8))


@dataclasses.dataclass
class Frame:
    pixels: object


Pair = collections.namedtuple("Pair", "pixels label")


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("buffer", [np.zeros(1, int), [0], bytearray(1)], ids=type)
@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda one: one, lambda one: one),
        (lambda one: {"x": (one,)}, lambda one: one["x"][0]),
        (lambda one: collections.OrderedDict(x=one), lambda one: one["x"]),
        (Frame, lambda one: one.pixels),
        (lambda one: Pair(one, object()), lambda one: one.pixels),
    ],
    ids=["bare", "nested", "mapping", "dataclass", "namedtuple"],
)
def test_a_stream_may_refill_one_buffer(batch_size, buffer, wrap, unwrap):
    def frames():
        sample = wrap(buffer)
        for buffer[0] in range(20):
            yield sample

    samples = flat(local(frames(), batch_size, collate_fn=list))
    assert [unwrap(sample)[0] for sample in samples] == list(range(20))


def test_a_request_that_awaits_its_answer_is_not_copied():
    request = {"x": np.zeros(2), "answered": threading.Event()}
    [[received]] = local(iter([request]), collate_fn=list)
    assert received is request


class Budget:
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return (range(40)[at : at + self.size] for at in range(0, 40, self.size))


class Shard:
    def __init__(self, rank, world_size):
        self.rank, self.world_size = rank, world_size

    def __iter__(self):
        return iter(range(self.rank, 41, self.world_size))


class SizedShard(Shard):
    def __len__(self):
        return len(range(self.rank, 41, self.world_size))


def state_after_two_steps(**options):
    with local(range(41), **options) as loader:
        list(itertools.islice(loader, 2))
        return saved(loader)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("batch_sampler", Budget(4), Budget(6)),
        ("batch_sampler", [[0, 1], [2], [3]], [[0], [1, 2], [3]]),
        ("sampler", Shard(0, 2), Shard(0, 3)),
        ("sampler", Shard(0, 2), Shard(1, 3)),
        ("sampler", SizedShard(0, 2), SizedShard(2, 3)),
        ("sampler", range(20), range(13)),
        ("sampler", [5, 1, 2, 3], [4, 1, 2, 3]),
    ],
)
def test_a_changed_sampler_is_refused(name, before, after):
    state = state_after_two_steps(**{name: before})
    with pytest.raises(al.StateError, match="sampler"):
        epoch(range(41), state=state, **{name: after})


@pytest.mark.parametrize("kind", [Shard, SizedShard])
def test_one_ranks_state_loads_on_another_at_any_batch_size(kind):
    state = state_after_two_steps(sampler=kind(0, 2), batch_size=2)
    for rank in range(2):
        rest = epoch(range(41), 3, sampler=kind(rank, 2), state=state)
        assert flat(rest) == list(range(8 + rank, 41, 2))


def test_a_sampler_is_checked_again_after_a_resume():
    with local(range(41), sampler=range(20)) as loader:
        loader.load_state_dict(state_after_two_steps(sampler=range(20)))
        next(iter(loader))
        state = saved(loader)
    assert flat(epoch(range(41), sampler=range(20), state=state)) == list(range(3, 20))
    with pytest.raises(al.StateError, match="does not repeat"):
        epoch(range(41), sampler=[1, 0, *range(2, 20)], state=state)


def test_a_sampler_may_change_between_epochs():
    with local(range(41), sampler=range(4)) as loader:
        list(loader)
        assert flat(epoch(range(41), sampler=[7, 8], state=saved(loader))) == [7, 8]


@pytest.mark.parametrize("step", ["map", "filter", "collate_fn"])
def test_work_in_place_does_not_reach_what_a_generator_keeps_for_the_next_pass(step):
    touched = []

    def spoil(sample):
        sample["x"] += 100
        touched.append(sample)
        return sample

    data, options = al.dataset({"x": np.array([n])} for n in range(40)), {}
    if step == "collate_fn":
        options["collate_fn"] = lambda samples: al.default_collate(list(map(spoil, samples)))
    else:
        data = getattr(data, step)(spoil)
    with local(data, 4, **options) as loader:
        steps = iter(loader)
        seen = [next(steps)]
        wait_for(lambda: len(touched) > 4)
        seen += loader
    assert np.concatenate([batch["x"] for batch in seen]).ravel().tolist() == list(range(100, 140))


@pytest.mark.parametrize(
    "view",
    [lambda row: np.broadcast_to(row, 2), lambda row: sliding_window_view(row, 2)[0]],
    ids=["broadcast", "window"],
)
def test_a_stream_may_refill_the_buffer_under_a_read_only_view(view):
    def rows():
        buffer = np.zeros(2, int)
        for number in range(16):
            buffer[:] = number
            yield view(buffer)

    with al.DataLoader(rows(), 4, num_workers=0) as loader:
        assert np.concatenate(list(loader)).tolist() == [[n, n] for n in range(16)]
