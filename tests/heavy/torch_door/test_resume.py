import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

from aioloader import StateError
from aioloader.torch import DataLoader
from tests.heavy.torch_door.support import Calls, Noisy, Uneven, frozen, ids, seed_all

GOLDEN = Path(__file__).parents[2] / "golden" / "torch-state-v1.json"


class FromGlobals:
    def __iter__(self):
        keys = np.random.permutation(10).tolist()
        random.shuffle(keys)
        return iter(keys)


class Stateful:
    def __init__(self):
        self.turn = self.at = 0

    def __iter__(self):
        while self.at < 10:
            self.at += 1
            yield (self.at + self.turn) % 10
        self.turn, self.at = self.turn + 3, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


ORDERS = {
    "sequential": lambda seed: {},
    "shuffle": lambda seed: {"shuffle": True},
    "generator": lambda seed: {"shuffle": True, "generator": torch.Generator().manual_seed(seed)},
    "weighted": lambda seed: {"sampler": data.WeightedRandomSampler([1] * 10, 10)},
    "globals": lambda seed: {"sampler": FromGlobals()},
    "stateful": lambda seed: {"sampler": Stateful()},
}


def through_json(state):
    return json.loads(json.dumps(state))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
def test_a_state_from_any_step_gives_the_rest_in_another_process(order, options):
    def loader_with(seed):
        seed_all(seed)
        return DataLoader(range(10), 5, **ORDERS[order](seed), **options)

    loader = loader_with(1)
    states, batches = [(0, loader.state_dict())], []
    for _ in range(3):
        for batch in loader:
            batches.append(batch.tolist())
            states.append((len(batches), loader.state_dict()))
        states.append((len(batches), loader.state_dict()))
    for step, state in states[:7]:
        resumed = loader_with(2)
        resumed.load_state_dict(through_json(state))
        assert ids(resumed) == batches[step : step + 2 - step % 2]
        if order in ("generator", "stateful") and step < 4:
            assert ids(resumed) == batches[step + 2 - step % 2 :][:2]


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_samples_are_not_read_and_the_worker_count_may_change(workers, tmp_path):
    loader = DataLoader(range(40), 4, shuffle=True, num_workers=2 - workers)
    batches = iter(loader)
    next(itertools.islice(batches, 6, None))
    state, rest = loader.state_dict(), ids(batches)

    def read(index):
        (tmp_path / str(index)).touch()
        return index

    resumed = DataLoader(Calls(40, read), 4, shuffle=True, num_workers=workers)
    resumed.load_state_dict(state)
    before = torch.get_rng_state()
    iter(resumed)  # As a trainer probes.
    assert resumed.state_dict() == state
    assert ids(resumed) == rest
    assert {int(file.name) for file in tmp_path.iterdir()} == set(itertools.chain(*rest))
    assert torch.equal(torch.get_rng_state(), before)


def test_without_workers_a_script_that_restores_its_generators_gets_the_same_draws():
    loader = DataLoader(Calls(12, lambda _: torch.rand(())), 2, shuffle=True)
    batches = iter(loader)
    next(batches)
    state, generator = loader.state_dict(), torch.get_rng_state()
    expected = frozen([list(batches), list(loader)])
    loader.load_state_dict(state)
    torch.set_rng_state(generator)
    assert frozen([list(loader), list(loader)]) == expected


def test_a_distributed_sampler_is_put_back_in_its_epoch_unless_a_later_one_is_chosen():
    def loader_at(epoch):
        sampler = data.DistributedSampler(range(20), 2, 1)
        sampler.set_epoch(epoch)
        return DataLoader(range(20), 2, sampler=sampler)

    loader = loader_at(3)
    next(iter(loader))
    for epoch, expected in [(0, ids(loader_at(3))[1:]), (4, ids(loader_at(4)))]:
        resumed = loader_at(epoch)
        resumed.load_state_dict(loader.state_dict())
        assert ids(resumed) == expected


def test_out_of_order_batches_resume_with_each_sample_once():
    gate = torch.multiprocessing.Event()
    dataset = Calls(12, lambda index: index if index or gate.wait() else None)
    loader = DataLoader(dataset, num_workers=2, in_order=False)
    batches = iter(loader)
    early = ids(itertools.islice(batches, 2))
    state = through_json(loader.state_dict())
    gate.set()
    loader.load_state_dict(state)
    assert [0] not in early
    assert sorted(early + ids(loader)) == [[index] for index in range(12)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_saved_after_an_error_tries_that_batch_again(workers):
    loader = DataLoader(Calls(4, lambda index: index // (index != 2)), num_workers=workers)
    with pytest.raises(ZeroDivisionError):
        list(loader)
    mended = DataLoader(range(4))
    mended.load_state_dict(loader.state_dict())
    assert ids(mended) == [[2], [3]]


def test_a_sampler_that_cannot_repeat_itself_is_noticed():
    class Drifting:
        keys = itertools.count()

        def __iter__(self):
            return itertools.islice(self.keys, 5)

    loader = DataLoader(range(99), sampler=Drifting())
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(StateError, match="does not repeat"):
        iter(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_with_no_state_resumes_only_at_an_epochs_ends(workers):
    loader, resumed = (DataLoader(Uneven(4), num_workers=workers) for _ in range(2))
    batches = iter(loader)
    states = [loader.state_dict()]
    next(batches)
    with pytest.raises(StateError, match="no state of its own"):
        resumed.load_state_dict(through_json(loader.state_dict()))
    list(batches)
    for state in [*states, loader.state_dict()]:
        resumed.load_state_dict(state)
        assert [batch["id"].item() for batch in resumed] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: [], "not this loader's state"),
        (lambda state: {**state, "version": 4}, "version 4"),
        (lambda state: {**state, "inputs": {"torch": "AAAA"}}, "damaged"),
        (lambda state: {**state, "place": state["place"].replace('n": 1', 'n": -1')}, "damaged"),
        (lambda state: {**state, "place": "[]"}, "damaged"),
        (lambda state: {**state, "place": None}, "damaged"),
        (lambda state: {**state, "place": 3}, "damaged"),
        (lambda state: {**state, "shape": {**state["shape"], "samples": 9}}, "samples=9"),
        (lambda state: {**state, "shape": {**state["shape"], "batch_size": 3}}, "batch_size=3"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(change, message):
    loader = DataLoader(Noisy(8), 2)
    next(iter(loader))
    before = torch.get_rng_state()
    with pytest.raises(StateError, match=message):
        loader.load_state_dict(change(loader.state_dict()))
    assert torch.equal(torch.get_rng_state(), before)
    assert len(list(loader)) == 4


def test_a_stored_state_still_loads():
    golden = json.loads(GOLDEN.read_text())
    loader = DataLoader(range(12), 3, shuffle=True)
    loader.load_state_dict(golden["state"])
    assert ids(loader) == golden["rest"]
