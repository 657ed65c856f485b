"""What the iterators with and without workers have in common."""

import warnings
from typing import Any, NoReturn, Self

import torch
from torch.utils.data import DataLoader, IterableDataset

from aioloader.torch._epoch import Epoch


class Iterator:
    """The base of our iterators, with the parts of torch's that scripts and tools rely on."""

    _epoch: Epoch

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset = loader.dataset
        self._sampler = loader._index_sampler
        self._streams = isinstance(loader.dataset, IterableDataset)
        self._reported_length = loader._IterableDataset_len_called

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._sampler)

    def __next__(self) -> Any:
        if not torch.autograd.profiler._is_profiler_enabled:
            return self._next()
        # The profiler's tools find the time spent on data by this prefix.
        with torch.profiler.record_function(
            f"enumerate(DataLoader)#{type(self).__name__}.__next__"
        ):
            return self._next()

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("A DataLoader's iterator cannot be pickled. Use state_dict().")

    def _next(self) -> Any:
        raise NotImplementedError

    def _check_length(self) -> None:
        length = self._reported_length
        if length is not None and self._epoch.delivered > length:
            warnings.warn(
                f"Length of IterableDataset {self._dataset} was reported to be {length}, "
                f"but it has given {self._epoch.delivered} batches. With workers, each copy must "
                "keep to its own share: see get_worker_info().",
                stacklevel=4,
            )
