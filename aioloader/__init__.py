"""An asyncio-native streaming data loader for machine learning."""

import importlib as _importlib
import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING

# A program that has asyncio already may first call a reader on its loop, which importing the
# format would stall for 10 to 20 ms. Any other program, and a worker, imports only what it uses.
if _TYPE_CHECKING or "asyncio" in _sys.modules:
    from aioloader._formats.arrow import read_arrow
    from aioloader._formats.csv.node import read_csv
    from aioloader._formats.files import read_files
    from aioloader._formats.images.node import read_image_folder
    from aioloader._formats.jsonl import read_jsonl
    from aioloader._formats.mindrecord.node import read_mindrecord
    from aioloader._formats.npy import read_npy
    from aioloader._formats.parquet.node import read_parquet
    from aioloader._formats.tar.archive import read_tar
    from aioloader._formats.tokens.node import read_tokens

from aioloader._base.errors import AioloaderError, DataError, StateError, WorkerError
from aioloader._base.work import get_worker_info
from aioloader._collate.collate import default_collate
from aioloader._data.shared_list import SharedList
from aioloader._dataset import (
    ArrayDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    dataset,
)
from aioloader._loader import DataLoader
from aioloader._order import (
    BatchSampler,
    BucketSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    Shuffle,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from aioloader._splitting import random_split
from aioloader._storage.cache.api import Cache

# Together, these would add a tenth to the CPU time that a plain reader takes to its first batch.
_ON_USE = {
    "Batcher": "aioloader._batcher",
    "MindRecordWriter": "aioloader._formats.mindrecord",
    "PadCollate": "aioloader._collate.padding",
    "merge_states": "aioloader._merging",
    "awrite": "aioloader._writing",
    "mix": "aioloader._mix",
    "read_arrow": "aioloader._formats.arrow",
    "read_csv": "aioloader._formats.csv.node",
    "read_files": "aioloader._formats.files",
    "read_image_folder": "aioloader._formats.images.node",
    "read_jsonl": "aioloader._formats.jsonl",
    "read_mindrecord": "aioloader._formats.mindrecord.node",
    "read_npy": "aioloader._formats.npy",
    "read_parquet": "aioloader._formats.parquet.node",
    "read_tar": "aioloader._formats.tar.archive",
    "read_tokens": "aioloader._formats.tokens.node",
    "write": "aioloader._writing",
}

if _TYPE_CHECKING:
    from aioloader._batcher import Batcher
    from aioloader._collate.padding import PadCollate
    from aioloader._formats.mindrecord import MindRecordWriter
    from aioloader._merging import merge_states
    from aioloader._mix import mix
    from aioloader._writing import awrite, write
else:

    def __getattr__(name: str) -> object:
        if name not in _ON_USE:
            raise AttributeError(f"module 'aioloader' has no attribute {name!r}")
        return getattr(_importlib.import_module(_ON_USE[name]), name)


__all__ = [
    "AioloaderError",
    "ArrayDataset",
    "BatchSampler",
    "Batcher",
    "BucketSampler",
    "Cache",
    "ConcatDataset",
    "DataError",
    "DataLoader",
    "Dataset",
    "IterableDataset",
    "MindRecordWriter",
    "PadCollate",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "SharedList",
    "Shuffle",
    "StateError",
    "Subset",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
    "WorkerError",
    "awrite",
    "dataset",
    "default_collate",
    "get_worker_info",
    "merge_states",
    "mix",
    "random_split",
    "read_arrow",
    "read_csv",
    "read_files",
    "read_image_folder",
    "read_jsonl",
    "read_mindrecord",
    "read_npy",
    "read_parquet",
    "read_tar",
    "read_tokens",
    "write",
]
