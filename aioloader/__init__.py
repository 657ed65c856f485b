"""An asyncio-native streaming data loader for machine learning."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from aioloader._base.errors import AioloaderError, DataError, StateError, WorkerError
from aioloader._base.worker_info import get_worker_info
from aioloader._datasets import (
    ArrayDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    SharedList,
    Subset,
    default_collate,
    random_split,
    read_jsonl,
    read_mindrecord,
    read_npy,
    read_parquet,
    read_tar,
)
from aioloader._loader import DataLoader
from aioloader._order import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    Shuffle,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from aioloader._storage import Cache

if _TYPE_CHECKING:
    from aioloader._formats.mindrecord import MindRecordWriter
else:

    def __getattr__(name: str) -> object:
        """Import the MindRecord format on use: it would add a quarter to every start-up."""
        if name != "MindRecordWriter":
            raise AttributeError(f"module 'aioloader' has no attribute {name!r}")
        from aioloader._formats.mindrecord import MindRecordWriter

        return MindRecordWriter


__all__ = [
    "AioloaderError",
    "ArrayDataset",
    "BatchSampler",
    "Cache",
    "ConcatDataset",
    "DataError",
    "DataLoader",
    "Dataset",
    "IterableDataset",
    "MindRecordWriter",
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
    "default_collate",
    "get_worker_info",
    "random_split",
    "read_jsonl",
    "read_mindrecord",
    "read_npy",
    "read_parquet",
    "read_tar",
]
