"""Collating tensors straight into a slot, and sending them out of a worker."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate as stock

from aioloader._base.arrays import Allocate, Array
from aioloader._base.mapping import Window
from aioloader._collate.collate import EarlyStacks
from aioloader._workers.pickling.tasks import SHARED_BYTES

_RECYCLED_BYTES = 4 << 20
_BYTE = np.dtype(np.uint8)
_NUMPY_DTYPES = frozenset(map(np.dtype, "?bhilqBefdFD"))
_AS_TORCH = {dtype: torch.from_numpy(np.empty(0, dtype)).dtype for dtype in _NUMPY_DTYPES}
_TORCH_DTYPES = frozenset(_AS_TORCH.values())


def _is_plain(tensor: Any) -> bool:
    """Tell whether a tensor is nothing but a dtype, a shape and strides over CPU memory."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
        and not (tensor.is_conj() or tensor.is_neg() or vars(tensor))
    )


class Recycler:
    """Memory for large batches in this process, used again once no view of it is left.

    Faulting new pages in costs more than filling them.
    """

    def __init__(self) -> None:
        self._spare: deque[torch.Tensor] = deque(maxlen=4)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size, memory = math.prod(shape) * dtype.itemsize, None
        for _ in range(len(self._spare)):
            if size <= len(spare := self._spare.popleft()) <= 2 * size:
                memory = spare
                break
            self._spare.append(spare)
        if memory is None:
            memory = torch.empty(size, dtype=torch.uint8, device="cpu")
        window = Window(memory.data_ptr(), size, memory)
        weakref.finalize(window, _recycle, weakref.ref(self), memory).atexit = False
        return np.asarray(window).view(dtype).reshape(shape)


def _recycle(recycler: "weakref.ref[Recycler]", memory: torch.Tensor) -> None:
    if (owner := recycler()) is not None:
        owner._spare.append(memory)


class _EarlyTensors(EarlyStacks):
    def as_array(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return value if value.dtype in _NUMPY_DTYPES else None
        large = _is_plain(value) and value.nbytes >= SHARED_BYTES
        return value.numpy() if large and value.dtype in _TORCH_DTYPES else None


class Stacker:
    """torch's ``default_collate``, but for where the stacked tensors are put.

    Containers, scalars, errors and the types that a user has registered are all left to torch.
    """

    def __init__(self, *, in_worker: bool) -> None:
        self._in_worker = in_worker
        self._allocate: Allocate | None = None
        self._placed: dict[int, Array] = {}
        self._early: EarlyStacks | None = None
        self._least = SHARED_BYTES if in_worker else _RECYCLED_BYTES
        self._substitutes: dict[Any, Any] = {
            stock.collate_numpy_array_fn: self._stack_arrays,
            stock.collate_tensor_fn: self._stack_tensors,
        }

    def install(self) -> None:
        """Serve every call of ``default_collate`` in this worker, which would use ``/dev/shm``."""
        stock.default_collate_fn_map.update(self._functions())

    def collate(self, allocate: Allocate, samples: Any) -> Any:
        """Collate into memory from ``allocate``. No code in a worker may keep the result."""
        self._allocate = allocate
        self._placed.clear()
        try:
            functions = stock.default_collate_fn_map if self._in_worker else self._functions()
            return stock.collate(samples, collate_fn_map=functions)
        finally:
            self._allocate = None

    def read(self, allocate: Allocate, dataset: Any, indices: Sequence[Any]) -> Any:
        """Read and collate a batch in a worker, stacking large samples as they come."""
        functions = stock.default_collate_fn_map
        usual = (self._stack_arrays, self._stack_tensors)
        if (functions.get(np.ndarray), functions.get(torch.Tensor)) != usual:
            return self.collate(allocate, [dataset[index] for index in indices])
        early = _EarlyTensors(allocate, len(indices))
        samples = [early.add(dataset[index]) for index in indices]
        self._early = early
        try:
            return self.collate(allocate, samples)
        finally:
            self._early = None

    def reduce(self, tensor: torch.Tensor) -> Any:
        """Pickle a tensor as an array, which the pool sends through a slot if it is large."""
        if not _is_plain(tensor) or not tensor.numel():
            return NotImplemented
        memory = self._placed.get(tensor.data_ptr())
        if memory is None or memory.nbytes != tensor.nbytes or not tensor.is_contiguous():
            if tensor.dtype in _TORCH_DTYPES and tensor.is_contiguous():
                return _from_array, (tensor.numpy(),)
            if _extent(tensor) > 2 * tensor.numel():  # A thin slice of something large.
                tensor = tensor.clone(memory_format=torch.contiguous_format)
            memory = tensor.as_strided((_extent(tensor),), (1,)).view(torch.uint8).numpy()
        return _from_bytes, (memory, tensor.dtype, tuple(tensor.shape), tensor.stride())

    def _functions(self) -> dict[Any, Callable[..., Any]]:
        registered = stock.default_collate_fn_map
        return {kind: self._substitutes.get(one, one) for kind, one in registered.items()}

    def _in_slot(self, size: int) -> Array | None:
        if self._allocate is None or size < self._least:
            return None
        memory = self._allocate((size,), _BYTE)
        if self._in_worker:
            self._placed[memory.ctypes.data] = memory
        return memory

    def _stack_tensors(self, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if not _is_plain(first) or not (self._in_worker or _are_large_and_alike(batch)):
            return stock.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
        # In torch's workers too, the first sample decides the dtype.
        shape, memory = (len(batch), *first.shape), self._in_slot(len(batch) * first.nbytes)
        if memory is None:
            return torch.stack(tuple(batch), out=first.new_empty(shape))
        return torch.stack(tuple(batch), out=torch.from_numpy(memory).view(first.dtype).view(shape))

    def _stack_arrays(self, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        if self._early is not None and (stack := self._early.stack_of(batch)) is not None:
            self._placed[stack.ctypes.data] = stack.reshape(-1).view(_BYTE)
            return torch.from_numpy(stack)
        first, tensors = batch[0], (collate_fn_map or {}).get(torch.Tensor)
        usual = tensors in (stock.collate_tensor_fn, self._stack_tensors)
        # Outside a worker, torch's result may follow the samples' strides.
        if not (usual and _are_alike(batch) and (self._in_worker or first.flags.c_contiguous)):
            return stock.collate_numpy_array_fn(batch, collate_fn_map=collate_fn_map)
        shape, memory = (len(batch), *first.shape), self._in_slot(len(batch) * first.nbytes)
        if memory is None:
            out = torch.empty(shape, dtype=_AS_TORCH[first.dtype], device="cpu")
        else:
            out = torch.from_numpy(memory.view(first.dtype).reshape(shape))
        np.concatenate(batch, out=out.numpy().reshape(-1, *first.shape[1:]))
        return out


def _are_large_and_alike(tensors: Sequence[Any]) -> bool:
    first = tensors[0]
    if len(tensors) * first.nbytes < _RECYCLED_BYTES or not first.is_contiguous():
        return False
    return all(_is_plain(one) and one.dtype == first.dtype for one in tensors)


def _are_alike(arrays: Sequence[Any]) -> bool:
    shape, dtype = arrays[0].shape, arrays[0].dtype
    if dtype not in _NUMPY_DTYPES or not shape or not math.prod(shape):
        return False
    return all(
        type(one) in (np.ndarray, np.memmap) and one.shape == shape and one.dtype == dtype
        for one in arrays
    )


def _extent(tensor: torch.Tensor) -> int:
    """Return how many elements of its storage a tensor spans."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def _from_array(array: Array) -> torch.Tensor:
    return torch.from_numpy(array)


def _from_bytes(
    memory: Array, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    return torch.from_numpy(memory).view(dtype).as_strided(shape, strides)
