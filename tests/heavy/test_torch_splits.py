"""Splits that are made with torch's generator, or by torch itself."""

import pytest
import torch

import aioloader as al
from tests.promises.kit import epoch, local, saved


def held_out(generator=None, **options):
    return al.random_split(range(100), [80, 20], generator, **options)[1].indices.tolist()


def test_each_split_advances_a_torch_generator_and_the_first_is_that_of_its_seed():
    def three_splits():
        generator = torch.Generator().manual_seed(7)
        return [held_out(generator) for _ in range(3)]

    splits = three_splits()
    assert splits == three_splits()
    assert splits[0] == held_out(seed=7)
    assert len(set(map(tuple, splits))) == 3


@pytest.mark.parametrize(
    "wrap", [lambda one: one, lambda one: torch.utils.data.ConcatDataset([one])]
)
def test_a_state_is_refused_on_another_of_torchs_splits(wrap):
    def split(seed):
        generator = torch.Generator().manual_seed(seed)
        return wrap(torch.utils.data.random_split(range(100), [80, 20], generator)[0])

    with local(split(0), 40) as loader:
        steps = iter(loader)
        next(steps)
        state, rest = saved(loader), next(steps).tolist()
    assert epoch(split(0), 40, state=state) == [rest]
    with pytest.raises(al.StateError, match="other indices"):
        local(split(1), 40).load_state_dict(state)
