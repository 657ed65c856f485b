"""Datasets and samplers that save their own state, as they are written for torchdata."""

import asyncio
import itertools
import json
import threading
from pathlib import Path

import pytest
import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader import sampler as torchdata_samplers

from aioloader import StateError
from aioloader.torch import DataLoader
from tests.heavy.torch_door.support import ids, seed_all, whereabouts

GOLDEN = Path(__file__).parents[2] / "golden"


class OwnState:
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def share():
    """Return this worker's samples. The first worker runs out long before the second."""
    worker = max(whereabouts()[0], 0)
    return range(100 * worker, 100 * worker + 3 + 5 * worker)


class Lines(OwnState, data.IterableDataset):
    def __init__(self, epoch=0):
        self.epoch, self.at = epoch, 0

    def __iter__(self):
        for line in share()[self.at :]:
            self.at += 1
            yield 1000 * self.epoch + line
        self.epoch, self.at = self.epoch + 1, 0


class Cursor(OwnState):
    def __init__(self, keys):
        self.keys, self.at = list(keys), 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == len(self.keys):
            raise StopIteration
        self.at += 1
        return self.keys[self.at - 1]


class WithCursor(data.IterableDataset):
    def __iter__(self):
        return Cursor(share())


class ItsOwnIterator(Cursor, data.IterableDataset):
    def __init__(self):
        super().__init__([])

    def __iter__(self):
        self.keys, self.at = list(share()), 0
        return self


class StaysAtItsEnd(data.IterableDataset):
    """Like a Hugging Face stream: it goes on once from a loaded position, even the last."""

    at = start = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        for line in share()[self.at :]:
            self.at += 1
            yield line

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = self.start = state["at"]


class Table(OwnState):
    def __init__(self):
        self.total = 0

    def __len__(self):
        return 7

    def __getitem__(self, index):
        self.total += index + 1
        return self.total


def run(loader, epochs):
    """Return each epoch's batches, and a state with its epoch and step from every point."""
    batches, states = [], [(0, 0, loader.state_dict())]
    for epoch in range(epochs):
        batches.append([])
        for batch in loader:
            batches[-1].append(batch.tolist())
            states.append((epoch, len(batches[-1]), loader.state_dict()))
        states.append((epoch + 1, 0, loader.state_dict()))
    return batches, states


@pytest.mark.parametrize("kind", [Lines, WithCursor, ItsOwnIterator, StaysAtItsEnd, Table])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True, "snapshot_every_n_steps": 4},
    ],
    ids=str,
)
def test_a_datasets_own_state_resumes_from_any_step(kind, options):
    batches, states = run(DataLoader(kind(), 2, **options), 3)
    for epoch, step, state in states[: len(batches[0]) + 3]:
        resumed = DataLoader(kind(), 2, **options)
        resumed.load_state_dict(json.loads(json.dumps(state)))
        expected = [batches[epoch][step:], batches[epoch + 1]]
        if kind is Table and not expected[0]:
            expected = batches[epoch + 1 :]
        assert [ids(resumed), ids(resumed)] == expected, (epoch, step)


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
def test_a_stream_resumes_as_under_torchdata_also_twice_and_after_a_probe():
    unbroken, seen, state = ids(data.DataLoader(Lines(epoch=7), 2, num_workers=2)), [], None
    for steps in (1, 3, None):
        # The second worker has delivered nothing at first, and must still get its epoch back.
        loader = DataLoader(Lines(epoch=0 if state else 7), 2, num_workers=2)
        if state:
            loader.load_state_dict(state)
            iter(loader)
        seen += ids(itertools.islice(loader, steps))
        state = loader.state_dict()
    assert seen == unbroken
    first = StatefulDataLoader(Lines(epoch=7), 2, num_workers=2)
    next(iter(first))
    second = StatefulDataLoader(Lines(), 2, num_workers=2)
    second.load_state_dict(first.state_dict())
    assert ids(second) == unbroken[1:]


@pytest.mark.parametrize(("steps", "most"), [(1, 42), (10, 6), (None, 2)])
def test_snapshot_every_n_steps_asks_the_dataset_less_often(steps, most):
    class Counting(Table):
        asked = 0

        def __len__(self):
            return 40

        def __getitem__(self, index):
            return super().__getitem__(index), Counting.asked

        def state_dict(self):
            Counting.asked += 1
            return super().state_dict()

    loader = DataLoader(Counting(), num_workers=1, snapshot_every_n_steps=steps)
    batches = iter(loader)
    *_, (_, asked) = itertools.islice(batches, 35)
    loader.load_state_dict(loader.state_dict())
    assert most // 2 <= asked <= most
    assert [total for total, _ in loader] == [total for total, _ in batches]


class Unrepeatable:
    """A sampler whose order cannot be drawn again, so that only its iterator knows it."""

    turns = itertools.count(1)

    def __iter__(self):
        turn = next(self.turns)
        return Cursor((key + turn) % 10 for key in range(10))


class UnrepeatableBatches(Unrepeatable):
    def __iter__(self):
        return Cursor([key, 0] for key in super().__iter__())


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "order",
    [
        lambda: {"batch_size": 3, "sampler": Unrepeatable()},
        lambda: {"batch_size": None, "sampler": Unrepeatable(), "collate_fn": torch.tensor},
        lambda: {"batch_sampler": UnrepeatableBatches()},
        lambda: {"batch_size": 3, "sampler": torchdata_samplers.RandomSampler(range(10))},
        lambda: {
            "batch_sampler": torchdata_samplers.BatchSampler(
                data.RandomSampler(range(10)), 3, False
            )
        },
    ],
)
def test_a_samplers_iterator_resumes_by_its_own_state(order, workers):
    seed_all(1)
    loader = DataLoader(range(10), num_workers=workers, **order())
    batches = iter(loader)
    next(batches), next(batches)
    state, rest = loader.state_dict(), ids(batches)
    seed_all(2)
    resumed = DataLoader(range(10), num_workers=workers, **order())
    resumed.load_state_dict(state)
    assert ids(resumed) == rest


@pytest.mark.parametrize("kind", [Lines, Table])
@pytest.mark.parametrize("steps", [1, None])
def test_another_worker_count_is_refused_for_a_dataset_with_a_state(kind, steps):
    loader = DataLoader(kind(), 2, num_workers=2, persistent_workers=True)
    list(itertools.islice(loader, steps))
    with pytest.raises(StateError, match="num_workers=2, but this loader has num_workers=0"):
        DataLoader(kind(), 2).load_state_dict(loader.state_dict())


def state_on_rank_0(make, monkeypatch):
    """Return a state from after the first batch, and become rank 1."""
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    loader = make(0)
    next(iter(loader))
    state = loader.state_dict()
    monkeypatch.setenv("RANK", "1")
    return state


class KeysLeft(data.DistributedSampler):
    def state_dict(self):
        return {"left": list(self)[1:]}

    def load_state_dict(self, state):
        self.left = state["left"]


class CountedBatches(OwnState, data.BatchSampler):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda rank: DataLoader(range(8), sampler=KeysLeft(range(8), 2, rank)),
        lambda rank: DataLoader(
            range(8),
            batch_sampler=CountedBatches(data.DistributedSampler(range(8), 2, rank), 2, False),
        ),
        lambda rank: DataLoader(Table()),
        lambda rank: DataLoader(Lines(), num_workers=1),
        lambda rank: DataLoader(range(10), sampler=Unrepeatable()),
    ],
)
def test_another_ranks_own_state_is_refused(make, monkeypatch):
    state = state_on_rank_0(make, monkeypatch)
    # torch.distributed.checkpoint may take each value from another rank.
    for mixed in (state, {**state, "rank": 1}):
        with pytest.raises(StateError, match="own state from rank 0, so rank 1"):
            make(1).load_state_dict(mixed)


@pytest.mark.parametrize(("before", "after"), [(4, 2), (2, 1), (1, 2)])
def test_another_number_of_ranks_is_refused_for_a_dataset_with_a_state(before, after, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", str(before))
    state = DataLoader(Lines()).state_dict()
    monkeypatch.setenv("WORLD_SIZE", str(after))
    with pytest.raises(StateError, match=f"job of {before} rank"):
        DataLoader(Lines()).load_state_dict(state)


def test_a_distributed_samplers_own_state_loads_on_any_rank(monkeypatch):
    def make(rank):
        sampler = torchdata_samplers.StatefulDistributedSampler(range(8), 2, rank, shuffle=False)
        return DataLoader(range(8), 2, sampler=sampler)

    resumed = make(1)
    resumed.load_state_dict(state_on_rank_0(make, monkeypatch))
    assert ids(resumed) == [[5, 7]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_dict_that_takes_arguments_is_not_the_datasets_own_state(workers):
    class NeedsArguments(Table):
        def state_dict(self, samples_seen):
            return {}

    loader = DataLoader(NeedsArguments(), 4, num_workers=workers)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert len(list(loader)) == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_dict_that_raises_stops_no_pass_and_gives_a_state_that_is_refused(workers):
    class Broken(Table):
        def state_dict(self):
            raise OSError("closed file")

    loader = DataLoader(Broken(), num_workers=workers)
    assert ids(itertools.islice(loader, 2)) == [[1], [3]]
    with pytest.warns(UserWarning, match="cannot be loaded.*closed file"):
        state = loader.state_dict()
    with pytest.raises(StateError, match="closed file"):
        loader.load_state_dict(state)


class Noise(data.IterableDataset):
    at = 0

    def __iter__(self):
        while self.at < 3:
            self.at += 1
            yield int(torch.randint(1 << 30, ()))
        self.at = 0

    def state_dict(self):
        return {"at": self.at, "generator": torch.get_rng_state()}

    def load_state_dict(self, state):
        self.at = state["at"]
        torch.set_rng_state(state["generator"])


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}], ids=str)
@pytest.mark.parametrize("epoch", [0, 1])
@pytest.mark.parametrize("steps", [0, 1])
def test_a_state_from_before_the_first_batch_has_the_same_draws_too(steps, epoch, options):
    first, second = (DataLoader(Noise(), **options) for _ in range(2))
    for _ in range(epoch):
        list(first)
    batches = iter(first)
    list(itertools.islice(batches, steps))
    second.load_state_dict(first.state_dict())
    assert ids(batches) == ids(second)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(9), 2, shuffle=True),
        lambda: DataLoader(range(10), 2, sampler=Unrepeatable()),
        lambda: DataLoader(Lines(), num_workers=2),
        lambda: DataLoader(Noise(), num_workers=1),
    ],
)
def test_a_distributed_checkpoint_resumes_in_mid_epoch(make, tmp_path):
    first, second = make(), make()
    batches = iter(first)
    next(batches)
    checkpoint.save({"loader": first}, checkpoint_id=tmp_path)
    checkpoint.load({"loader": second}, checkpoint_id=tmp_path)
    assert ids(batches) == ids(second)


def test_a_worker_that_cannot_restore_its_copy_delivers_nothing_from_it():
    class Changed(Lines):
        def load_state_dict(self, state):
            raise KeyError("offset")

    loader = DataLoader(Changed(), num_workers=1)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    batches = iter(loader)
    for _ in range(2):
        with pytest.raises(KeyError, match="offset"):
            next(batches)


async def test_a_cancelled_wait_does_not_move_the_saved_position():
    entered, gate = threading.Event(), threading.Event()

    def collate(samples):
        entered.set()
        gate.wait()
        return torch.tensor(samples)

    loader = DataLoader(Lines(), collate_fn=collate)
    batches = aiter(loader)
    waiting = asyncio.ensure_future(anext(batches))
    await asyncio.to_thread(entered.wait)
    waiting.cancel()
    resumed = DataLoader(Lines())
    resumed.load_state_dict(loader.state_dict())
    gate.set()
    assert ids(resumed) == ids([batch async for batch in batches]) == [[0], [1], [2]]


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_state_still_loads(version):
    golden = json.loads((GOLDEN / f"torch-state-v{version}.json").read_text())
    loader = DataLoader(Lines(), 2, num_workers=2)
    loader.load_state_dict(golden["state"])
    assert (golden["state"]["version"], ids(loader)) == (version, golden["rest"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("between_epochs", [False, True])
def test_a_distributed_checkpoint_of_version_2_is_refused_until_it_is_converted(
    between_epochs, tmp_path
):
    golden = json.loads((GOLDEN / "torch-state-v2.json").read_text())
    state = {**golden["state"], "place": None} if between_epochs else golden["state"]
    checkpoint.save({"loader": state}, checkpoint_id=tmp_path)
    loader, expected = (DataLoader(Lines(), 2, num_workers=2) for _ in range(2))
    errors = StateError, checkpoint.CheckpointException
    with pytest.raises(errors, match="dcp_to_torch_save" if between_epochs else "Missing key"):
        checkpoint.load({"loader": loader}, checkpoint_id=tmp_path)
    dcp_to_torch_save(tmp_path, tmp_path / "whole.pt")
    loader.load_state_dict(torch.load(tmp_path / "whole.pt")["loader"])
    expected.load_state_dict(state)
    assert ids(loader) == ids(expected) != []


def test_a_state_has_the_keys_of_version_1_and_survives_json():
    loader = DataLoader(Lines(), num_workers=1)
    next(iter(loader))
    stored = json.loads((GOLDEN / "torch-state-v1.json").read_text())["state"]
    state = loader.state_dict()
    assert (state.keys(), json.loads(json.dumps(state))) == (stored.keys(), state)
