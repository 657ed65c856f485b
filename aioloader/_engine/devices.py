"""Moving batches to a device before the consumer asks for them."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from aioloader._base.current_device import on_current_device
from aioloader._base.libraries import require
from aioloader._collate.tree import map_leaves
from aioloader._data.user import is_async


def check_device(to_device: Any) -> Any:
    """Return ``None``, a plain function or a ``torch.device``, or raise if it is none of those."""
    if to_device is None or (callable(to_device) and not is_async(to_device)):
        return to_device
    advice = 'Pass a torch device such as "cuda:0", or a plain function of the batch.'
    if not isinstance(to_device, str | int) and type(to_device).__module__ != "torch":
        raise TypeError(f"to_device cannot be {to_device!r}. {advice}")
    torch = require("torch", extra="torch", purpose=f"to_device={to_device!r}")
    try:
        device = torch.device(to_device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"to_device cannot be {to_device!r}. {advice}") from error
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f'to_device is {to_device!r}, but torch sees no GPU. Pass "cpu".')
    return device


def result_mover(to_device: Any) -> Callable[[Any], Any] | None:
    """Return what moves the batch in a builder's result, on a thread of the loader's.

    Call this on the consumer's thread, since torch keeps the current GPU and stream by thread.
    """
    if to_device is None:
        return None
    if callable(to_device):
        move = on_current_device(to_device)
    elif to_device.type == "cuda":
        move = _GpuCopier(to_device)
    else:
        move = functools.partial(_map_tensors, lambda tensor: tensor.to(to_device))
    return lambda result: (move(result[0]), *result[1:])


def as_tensors(batch: Any) -> Any:
    """Return a batch with tensors in place of its numeric arrays, over the same memory."""
    return _map_tensors(lambda tensor: tensor, batch)


class _GpuCopier:
    """Copies batches through pinned memory on a side stream, beside the consumer's step."""

    def __init__(self, device: Any) -> None:
        import torch

        self._cuda = torch.cuda
        self._consumer_stream = torch.cuda.current_stream(device)
        self._stream = _copy_stream(self._consumer_stream.device)

    def __call__(self, batch: Any) -> Any:
        with self._cuda.device(self._stream.device), self._cuda.stream(self._stream):
            moved = _map_tensors(self._copy, batch)
        # The copies end before the batch is delivered, and before its slot can be used again.
        self._stream.synchronize()
        return moved

    def _copy(self, tensor: Any) -> Any:
        import torch

        if tensor.layout is not torch.strided or tensor.is_nested:  # It has no record_stream.
            with self._cuda.stream(self._consumer_stream):
                return tensor.to(self._stream.device)
        if tensor.is_cpu and not tensor.is_pinned():
            # Unlike pin_memory(), this takes an expanded tensor, and closes the gaps of a slice.
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        # torch keeps freed pinned memory out of use until the copies from it have ended.
        moved = tensor.to(self._stream.device, non_blocking=True)
        # Otherwise a later copy could take this memory while the consumer's kernels still read it.
        moved.record_stream(self._consumer_stream)
        return moved


@functools.cache
def _copy_stream(device: Any) -> Any:
    """Return the stream on which all loaders copy to a GPU.

    torch reuses freed memory only within a stream, so each further one would keep its own reserve.
    """
    import torch

    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _map_tensors(function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply a function to each tensor and numeric array. Text and other values stay as they are."""
    import torch

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            # torch shares the memory of any array that is writable, native and not reversed.
            usable = (
                leaf.flags.writeable and leaf.dtype.isnative and min(leaf.strides, default=0) >= 0
            )
            leaf = torch.from_numpy(leaf if usable else leaf.astype(leaf.dtype.newbyteorder("=")))
        return function(leaf) if isinstance(leaf, torch.Tensor) else leaf

    return map_leaves(visit, batch)
