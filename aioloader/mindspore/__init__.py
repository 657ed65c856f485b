"""Stands in for ``mindspore.dataset`` and ``mindspore.mindrecord``, and adds ``async for``.

It needs no MindSpore, and never imports it.
"""

from aioloader._order import Shuffle
from aioloader.mindspore import config
from aioloader.mindspore._batching import BatchInfo
from aioloader.mindspore._cache import DatasetCache
from aioloader.mindspore._dataset import Dataset
from aioloader.mindspore._files import set_enc_key
from aioloader.mindspore._minddataset import MindDataset
from aioloader.mindspore._records import FileReader, FileWriter
from aioloader.mindspore._samplers import (
    DistributedSampler,
    PKSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    SubsetSampler,
    WeightedRandomSampler,
)

__all__ = [
    "BatchInfo",
    "Dataset",
    "DatasetCache",
    "DistributedSampler",
    "FileReader",
    "FileWriter",
    "MindDataset",
    "PKSampler",
    "RandomSampler",
    "SequentialSampler",
    "Shuffle",
    "SubsetRandomSampler",
    "SubsetSampler",
    "WeightedRandomSampler",
    "config",
    "set_enc_key",
]
