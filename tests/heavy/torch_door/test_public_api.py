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
    assert signature(door.DataLoader.__init__) == signature(data.DataLoader.__init__)
    assert list(describe("DataLoader", door.DataLoader)) == [
        "DataLoader",
        "DataLoader.load_state_dict(self, state)",
        "DataLoader.state_dict(self)",
    ]
