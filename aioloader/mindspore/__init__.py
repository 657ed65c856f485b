"""Stands in for ``mindspore.dataset`` and ``mindspore.mindrecord``, and adds ``async for``.

It needs no MindSpore. Any name that it lacks, such as ``vision`` or ``GeneratorDataset``, comes
from MindSpore, which is imported only then.
"""

from typing import Any

from aioloader._order import Shuffle
from aioloader.mindspore import _encrypting, _forwarding, config
from aioloader.mindspore._batching import BatchInfo
from aioloader.mindspore._cache import DatasetCache
from aioloader.mindspore._dataset import Dataset
from aioloader.mindspore._dataset import zip_datasets as zip  # noqa: F401
from aioloader.mindspore._errors import MRMDefineCategoryError, ParamTypeError, ParamValueError
from aioloader.mindspore._files import set_dec_mode, set_enc_key, set_enc_mode
from aioloader.mindspore._minddataset import MindDataset
from aioloader.mindspore._readers import FileReader, MindPage
from aioloader.mindspore._samplers import (
    DistributedSampler,
    PKSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    SubsetSampler,
    WeightedRandomSampler,
)
from aioloader.mindspore._writer import FileWriter

# ``zip`` is left out, so that ``import *`` does not hide the built-in one.
__all__ = [
    "BatchInfo",
    "Dataset",
    "DatasetCache",
    "DistributedSampler",
    "FileReader",
    "FileWriter",
    "MRMDefineCategoryError",
    "MindDataset",
    "MindPage",
    "PKSampler",
    "ParamTypeError",
    "ParamValueError",
    "RandomSampler",
    "SequentialSampler",
    "Shuffle",
    "SubsetRandomSampler",
    "SubsetSampler",
    "WeightedRandomSampler",
    "config",
    "set_dec_mode",
    "set_enc_key",
    "set_enc_mode",
]


def __getattr__(name: str) -> Any:
    value = _forwarding.forwarded(__name__, name, ["mindspore.dataset", "mindspore.mindrecord"])
    if name.endswith("ToMR"):
        _encrypting.encrypt_conversions(value)
    elif name.endswith("Dataset"):
        _encrypting.encrypt_saves()
    return value
