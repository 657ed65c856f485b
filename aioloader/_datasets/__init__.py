"""Datasets, their combinators, adapters for users' objects, and collation."""

from aioloader._datasets.adapters import as_dataset, is_indexed, unwrap, users_objects
from aioloader._datasets.arrays import ArrayDataset, SharedList
from aioloader._datasets.collate import Collator, default_collate
from aioloader._datasets.combinators import ConcatDataset, Subset, random_split
from aioloader._datasets.dataset import Dataset
from aioloader._datasets.readers import (
    SourceDataset,
    read_jsonl,
    read_mindrecord,
    read_npy,
    read_parquet,
    read_tar,
)
from aioloader._datasets.streams import IterableDataset

__all__ = [
    "ArrayDataset",
    "Collator",
    "ConcatDataset",
    "Dataset",
    "IterableDataset",
    "SharedList",
    "SourceDataset",
    "Subset",
    "as_dataset",
    "default_collate",
    "is_indexed",
    "random_split",
    "read_jsonl",
    "read_mindrecord",
    "read_npy",
    "read_parquet",
    "read_tar",
    "unwrap",
    "users_objects",
]
