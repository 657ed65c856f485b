"""The own state of a stream or sampler that shards itself loads only on the rank that saved it."""

import asyncio
import json
from pathlib import Path

import pytest

import aioloader as al
from tests.promises.kit import batches, flat, local, saved


class Share:
    """One of two ranks' numbers. Its state lists those that are left."""

    def __init__(self, rank):
        self.left = list(range(rank, 8, 2))

    def __iter__(self):
        while self.left:
            yield self.left.pop(0)

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


def as_stream(rank):
    return local(Share(rank), world_size=1)


def as_stream_of_rank_0(rank):
    return local(Share(rank), rank=0, world_size=1)


def as_sampler(rank):
    return local(range(8), sampler=Share(rank))


@pytest.fixture
def become(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    return lambda rank: monkeypatch.setenv("RANK", str(rank))


def state_after(steps, loader):
    with loader:
        taken = iter(loader)
        for _ in range(steps):
            next(taken)
        return saved(loader)


@pytest.mark.parametrize("make", [as_stream, as_stream_of_rank_0, as_sampler])
@pytest.mark.parametrize("steps", [0, 1])
def test_only_the_rank_that_saved_it_loads_it(make, steps, become):
    become(0)
    of_rank_0 = state_after(steps, make(0))
    become(1)
    of_rank_1 = state_after(steps, make(1))
    with make(1) as loader:
        with pytest.raises(al.StateError, match="own state from rank 0, so rank 1"):
            loader.load_state_dict(of_rank_0)
        loader.load_state_dict(of_rank_1)
        assert flat(batches(loader)) == [1, 3, 5, 7][steps:]


@pytest.mark.parametrize("make", [as_stream, as_sampler])
@pytest.mark.parametrize(("before", "after"), [(4, 2), (2, 1), (1, 2)])
def test_another_number_of_ranks_refuses_it(make, before, after, become, monkeypatch):
    become(0)
    monkeypatch.setenv("WORLD_SIZE", str(before))
    state = state_after(1, make(0))
    monkeypatch.setenv("WORLD_SIZE", str(after))
    with make(0) as loader, pytest.raises(al.StateError, match=f"job of {before} rank"):
        loader.load_state_dict(state)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stream_that_the_loader_shares_out_loads_any_ranks_state(ranks, become, monkeypatch):
    become(0)
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    state = state_after(2 // ranks, local(Share(0), rank=0, world_size=ranks))
    become(1)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with local(Share(0), rank=1, world_size=2) as loader:
        loader.load_state_dict(state)
        assert flat(batches(loader)) == [6]


def test_the_ranks_states_from_a_lightning_checkpoint_keep_loading():
    stored = json.loads(
        (Path(__file__).parents[1] / "golden" / "joined-states-v1.json").read_text()
    )
    with as_stream(0) as loader:
        with pytest.raises(al.StateError, match="form that this aioloader does not read"):
            loader.load_state_dict({**stored, "joined": 2})
        loader.load_state_dict(stored)
        assert flat(batches(loader)) == [2, 4, 6]


class Counting:
    """Each pass gives the next two numbers, once the gate is open."""

    def __init__(self):
        self.next, self.gate = 0, asyncio.Event()

    async def __aiter__(self):
        await self.gate.wait()
        for _ in range(2):
            self.next += 1
            yield self.next

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


async def test_a_state_from_before_a_pass_has_delivered_keeps_the_streams_own():
    stream, other = Counting(), Counting()
    stream.gate.set()
    other.gate.set()
    async with local(stream, 2) as loader, local(other, 2) as resumed:
        assert [batch.tolist() async for batch in loader] == [[1, 2]]
        stream.gate.clear()
        waiting = asyncio.ensure_future(anext(aiter(loader)))
        await asyncio.sleep(0)  # The pass begins.
        resumed.load_state_dict(saved(loader))
        stream.gate.set()
        assert [batch.tolist() async for batch in resumed] == [(await waiting).tolist()] == [[3, 4]]
