"""``random_map`` draws anew in each epoch under any torch loader, and repeats under one seed."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from torch.utils import data

import aioloader as al
from aioloader.torch import DataLoader
from tests.heavy.torch_door.support import ids

GOLDEN = Path(__file__).parents[2] / "golden" / "torch-draws-v3.json"
PERSISTENT = {"num_workers": 1, "persistent_workers": True}
on_any_workers = pytest.mark.parametrize("options", [{}, {"num_workers": 2}, PERSISTENT], ids=str)


def draw(sample, rng):
    return rng.random()


def draws():
    return al.Subset(range(6), range(6)).random_map(draw)


class Numbers(al.IterableDataset):
    def __iter__(self):
        return iter(range(3))


class Streamed(data.IterableDataset):
    def __iter__(self):
        yield from Numbers().random_map(draw)


@on_any_workers
@pytest.mark.parametrize("kind", [DataLoader, data.DataLoader])
@pytest.mark.parametrize("make", [draws, lambda: data.Subset(draws(), [0, 0, 1, 0]), Streamed])
def test_no_draw_repeats_and_a_seed_repeats_them_all(make, kind, options):
    def three_epochs():
        torch.manual_seed(1)
        loader = kind(make(), 2, **options)
        return [one for _ in range(3) for batch in ids(loader) for one in batch]

    first = three_epochs()
    assert len(set(first)) == len(first) >= 9
    assert three_epochs() == first


def test_other_reads_keep_their_draws_and_leave_torchs_generator_alone():
    before, dataset = torch.get_rng_state(), draws()
    assert dataset[0] == dataset[0]
    generator = torch.Generator()
    list(data.DataLoader(al.Subset(range(4), range(4)).map(abs), generator=generator))
    list(DataLoader(dataset, generator=generator))
    assert torch.equal(torch.get_rng_state(), before)


@on_any_workers
@pytest.mark.parametrize("steps", [0, 1, None])
def test_a_resume_has_the_same_draws(steps, options):
    first, second = (DataLoader(draws(), 2, shuffle=True, **options) for _ in range(2))
    list(first)
    batches = iter(first)
    list(itertools.islice(batches, steps))
    state = json.loads(json.dumps(first.state_dict()))
    expected = ids(batches) or ids(first)
    torch.manual_seed(2)  # As in another process.
    second.load_state_dict(state)
    assert ids(second) == expected


def test_a_stored_state_keeps_its_draws():
    golden = json.loads(GOLDEN.read_text())
    loader = DataLoader(draws(), 2, **PERSISTENT)
    loader.load_state_dict(golden["state"])
    assert ids(loader) + ids(loader) == golden["rest"]
