"""Each pass sees the dataset as it is then, and draws anew from the generators that it holds."""

import functools
import os
import random

import numpy as np
import pytest

import aioloader as al
from tests.promises.kit import batches, flat
from tests.support import leaks
from tests.workers.kit import calls, needs_fork, results

pytestmark = needs_fork


class Scaled:
    def __init__(self):
        self.scale, self.rows = 1, [1, 2]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.scale * self.rows[index]


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 0}, {"start_method": "thread"}, {"start_method": "spawn"}],
    ids=str,
)
def test_a_change_reaches_the_next_pass_also_after_a_break(options):
    data = Scaled()
    with al.DataLoader(al.ConcatDataset([data, [0]]), **{"num_workers": 1, **options}) as loader:
        assert next(iter(loader)).tolist() == [1]
        data.scale, data.rows = 10, [1, 2, 3]
        assert len(loader) == 4
        assert flat(batches(loader)) == [10, 20, 30, 0]


@pytest.mark.parametrize("workers", [0, 1])
def test_buckets_and_packed_rows_follow_a_changed_setting(workers):
    def tokens(_):
        return {"input_ids": np.ones(setting["length"], int)}

    setting, buckets = {}, al.BucketSampler("input_ids", 8)
    with (
        al.DataLoader(calls(tokens), batch_sampler=buckets, num_workers=workers) as bucketed,
        al.DataLoader(calls(tokens).pack(8), num_workers=workers) as packed,
    ):
        for setting["length"], steps in ((2, 1), (4, 2)):
            for loader in (bucketed, packed):
                assert [batch["input_ids"].size for batch in loader] == [8] * steps


@pytest.mark.parametrize("rows", [[1], [1, 2, 3]])
def test_a_filter_refuses_a_dataset_whose_length_has_changed(rows):
    data = Scaled()
    with al.DataLoader(al.ConcatDataset([data]).filter(bool), num_workers=0) as loader:
        assert flat(batches(loader)) == [1, 2]
        data.rows = rows
        with pytest.raises(al.DataError, match=rf"has {len(rows)} samples, but had 2 when filter"):
            list(loader)


def test_a_state_is_checked_against_the_dataset_as_it_is_then():
    data = Scaled()
    with al.DataLoader(data, num_workers=0) as loader, al.DataLoader(data, num_workers=0) as other:
        list(loader)
        data.rows = [1, 2, 3]
        next(iter(other))
        loader.load_state_dict(other.state_dict())
        assert flat(batches(loader)) == [2, 3]


def test_workers_end_with_their_pass_but_its_batches_and_contexts_stay():
    class Entered(Scaled):
        entries = 0

        async def __aenter__(self):
            self.entries += 1

        async def __aexit__(self, *error):
            self.entries = None

    data, before = Entered(), leaks.children()
    large = al.Subset(data, range(2)).map(lambda value: np.full(1 << 16, value))
    with al.DataLoader(large, num_workers=1) as loader:
        first = list(loader)
        leaks.wait_for(lambda: leaks.children() == before)
        data.scale = 7
        assert [int(batch.max()) for batch in first + list(loader)] == [1, 2, 7, 14]
        assert data.entries == 1


def test_workers_that_run_none_of_the_users_code_stay_up(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(8))
    data = al.read_npy(tmp_path / "a.npy")
    with al.DataLoader(data, 2, num_workers=1, start_method="fork") as loader:
        list(loader)
        workers = leaks.children()
        list(loader)
        assert len(workers) >= 2
        assert leaks.children() == workers


async def test_a_pass_forks_the_caller_once(monkeypatch):
    forks, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(None) or fork())
    async with al.DataLoader(calls(int), num_workers=3) as loader:
        for _ in range(2):
            assert len([batch async for batch in loader]) == 4
    assert len(forks) == 2


def test_a_workers_seed_differs_from_pass_to_pass():
    with al.DataLoader(calls(lambda _: al.get_worker_info().seed, 1), num_workers=1) as loader:
        assert batches(loader) != batches(loader)


NOISE = np.random.default_rng()


class Augment:
    """It hides its generators in the ways that libraries of augmentations do."""

    __slots__ = ("steps",)
    of_class = random.Random()

    def __init__(self):
        legacy, closed = np.random.RandomState(), np.random.default_rng()
        self.steps = {
            "method": [random.Random().random],
            "partial": [functools.partial(np.random.RandomState.randn, legacy)],
            "closure": [lambda: closed.spawn(1)[0].random()],
            "late in a long list": [float] * 200 + [np.random.RandomState(np.random.PCG64()).rand],
        }

    def __call__(self, index):
        draws = [steps[-1]() for steps in self.steps.values()]
        return *draws, self.of_class.random(), NOISE.random(), random.random()


def two_epochs(**options):
    with al.DataLoader(calls(Augment(), 12), 3, **options) as loader:
        return flat(flat(batches(loader) + batches(loader)))


def test_held_generators_never_repeat_and_follow_from_the_seed_alone():
    draws = two_epochs(num_workers=2)
    assert len(set(draws)) == len(draws) == 2 * 12 * 7
    assert two_epochs(num_workers=1, persistent_workers=True, start_method="spawn") == draws
    assert set(two_epochs(num_workers=2, seed=1)).isdisjoint(draws)


def test_generators_that_the_script_keeps_in_step_stay_in_step():
    image, mask = np.random.default_rng(3), np.random.default_rng(3)
    draws = results(lambda _: (image.random(), mask.random()))
    assert all(one == other for one, other in draws)
    assert len(set(draws)) == 4


def test_a_generator_that_worker_init_fn_makes_is_seeded_too():
    held = {}
    draws = results(
        lambda _: held["rng"].random(), worker_init_fn=lambda _: held.update(rng=random.Random(0))
    )
    assert len(set(draws)) == 4


class Lazy:
    """It makes its generator at some sample, and changes each sample in place."""

    def __init__(self, first):
        self.first = first

    @functools.cached_property
    def rng(self):
        return np.random.default_rng(0)

    def __call__(self, sample):
        sample["mapped"] += 1
        sample["draw"] = self.rng.random() if sample["index"] >= self.first else None
        return sample


@pytest.mark.parametrize(("first", "seeded_from"), [(0, 1), (5, 8)])
def test_a_generator_that_is_made_on_first_use_is_seeded_later(first, seeded_from):
    rows = [{"index": index, "mapped": 0} for index in range(12)]
    with al.DataLoader(al.Subset(rows, range(12)).map(Lazy(first)), None, num_workers=1) as loader:
        epochs = [list(loader) for _ in range(2)]
    assert {sample["mapped"] for sample in flat(epochs)} == {1}
    draws = [sample["draw"] for epoch in epochs for sample in epoch[seeded_from:]]
    assert len(set(draws)) == len(draws)


async def test_a_batchers_workers_do_not_repeat_each_other():
    rng, draws = np.random.default_rng(0), []
    for _ in range(2):
        async with al.Batcher(list, 1, prepare=lambda _: rng.random(), num_workers=1) as batcher:
            draws.append(await batcher.submit(None))
    assert draws[0] != draws[1]
