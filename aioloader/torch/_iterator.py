"""What the iterators with and without workers have in common."""

import warnings
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.pin_memory import pin_memory

from aioloader.torch._epoch import Epoch
from aioloader.torch._program import caught


class Iterator:
    _epoch: Epoch

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset = loader.dataset
        self._sampler = loader._index_sampler
        self._streams = isinstance(loader.dataset, IterableDataset)
        self._promised = loader._IterableDataset_len_called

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
        if self._promised is not None and self._epoch.delivered > self._promised:
            warnings.warn(
                f"Length of IterableDataset {self._dataset} was reported to be {self._promised}, "
                f"but it has given {self._epoch.delivered} batches. With workers, each copy must "
                "keep to its own share: see get_worker_info().",
                stacklevel=4,
            )


def wants_pinning(loader: DataLoader[Any]) -> bool:
    """Let torch decide, and warn, through an empty loader that draws from its own generator."""
    if not loader.pin_memory:
        return False
    empty: Any = ()
    probe = DataLoader(
        empty,
        pin_memory=True,
        pin_memory_device=loader.pin_memory_device,
        generator=torch.Generator(torch.get_default_device()),
    )
    return bool(iter(probe)._pin_memory)


def pinner() -> Callable[[Any], Any]:
    """Return a function that pins a batch, on any thread, for this thread's device."""
    device = torch.accelerator.current_device_index()

    def pin(batch: Any) -> Any:
        try:
            torch.accelerator.set_device_index(device)
            return pin_memory(batch)  # type: ignore[no-untyped-call]
        except Exception:
            return caught(f"in pin memory thread for device {device}")

    return pin
