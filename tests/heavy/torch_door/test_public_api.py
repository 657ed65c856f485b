import importlib

import pytest
import torch
from torch.utils import data

import aioloader.torch as door
from tests.test_public_api import describe, signature

TORCHS_OWN = """
    BatchSampler ChainDataset ConcatDataset Dataset DistributedSampler IterableDataset RandomSampler
    Sampler SequentialSampler StackDataset Subset SubsetRandomSampler TensorDataset
    WeightedRandomSampler default_collate default_convert get_worker_info random_split
"""


def test_the_public_names_and_signatures_are_the_pinned_ones():
    names = TORCHS_OWN.split()
    assert sorted(door.__all__) == sorted(["DataLoader", *names])
    assert all(getattr(door, name) is getattr(data, name) for name in names)
    torchs = signature(data.DataLoader.__init__)
    assert signature(door.DataLoader.__init__) == torchs[:-1] + ", snapshot_every_n_steps=1)"
    assert [line.partition("(")[0] for line in describe("DataLoader", door.DataLoader)] == [
        "DataLoader",
        "DataLoader.__init__",
        "DataLoader.load_state_dict",
        "DataLoader.snapshot_every_n_steps",
        "DataLoader.state_dict",
    ]


def test_a_torch_that_is_too_old_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.5.1+cu124")
    with pytest.raises(ImportError, match=r"torch 2\.6 or later.*2\.5\.1"):
        importlib.reload(door)
