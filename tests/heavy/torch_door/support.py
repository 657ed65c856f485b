"""Datasets that show what a loader did, and a strict comparison of batches."""

import random
from collections.abc import Mapping

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draws():
    return [random.random(), np.random.standard_normal(), torch.rand(()).item()]


def whereabouts():
    info = get_worker_info()
    return [-1] * 3 if info is None else [info.id, info.num_workers, info.seed]


class Noisy:
    def __init__(self, size):
        self.size = size
        self.reads = 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads += 1
        return {"id": index, "draws": draws(), "worker": whereabouts(), "reads": self.reads}


class Bulk(Noisy):
    def __getitems__(self, indices):
        return [{**self[index], "together": len(indices)} for index in indices]


class Uneven(IterableDataset):
    """Each worker's copy ends at another time."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        worker, opening = whereabouts(), draws()
        for index in range(self.size // (1 + max(worker[0], 0) ** 2)):
            yield {"id": index, "draws": draws(), "worker": worker, "opening": opening}


class Calls:
    """A dataset of ``function(index)``."""

    def __init__(self, size, function):
        self.size, self.function = size, function

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(index)


def frozen(value):
    """Return plain data that is equal only for the same types, dtypes, shapes and bits."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense() if value.layout != torch.strided else value.detach()
        dense = dense.dequantize() if dense.is_quantized else dense.resolve_conj()
        bits = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).reshape(-1)
        bits = bits.view(torch.uint8).numpy().tobytes() if bits.numel() else b""
        return type(value), value.dtype, value.shape, value.layout, value.requires_grad, bits
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, Mapping):
        return type(value), [(key, frozen(one)) for key, one in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [frozen(one) for one in value]
    return type(value), frozen(vars(value)) if hasattr(value, "__dict__") else value


def ids(batches):
    return [batch.tolist() for batch in batches]
