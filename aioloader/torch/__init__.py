"""Stands in for ``torch.utils.data``: the same batches, from aioloader's engine.

``DataLoader`` is ours. Every other name is torch's own.
"""

from aioloader._base.libraries import require as _require

_version = _require("torch", extra="torch", purpose="aioloader.torch").__version__
if tuple(map(int, _version.split(".")[:2])) < (2, 6):
    raise ImportError(
        f"aioloader.torch needs torch 2.6 or later, such as 2.13, but this is torch {_version}. "
        "Upgrade torch, or use aioloader.DataLoader."
    )

from torch.utils.data import (  # noqa: E402
    BatchSampler,
    ChainDataset,
    ConcatDataset,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
    StackDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    default_convert,
    get_worker_info,
    random_split,
)

from aioloader.torch._loader import DataLoader  # noqa: E402

__all__ = [
    "BatchSampler",
    "ChainDataset",
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "DistributedSampler",
    "IterableDataset",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "StackDataset",
    "Subset",
    "SubsetRandomSampler",
    "TensorDataset",
    "WeightedRandomSampler",
    "default_collate",
    "default_convert",
    "get_worker_info",
    "random_split",
]
