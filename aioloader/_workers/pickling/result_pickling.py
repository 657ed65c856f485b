"""Pickling what comes back from a worker, with large arrays left in a shared slot."""

import itertools
import math
import pickle
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import cloudpickle
import numpy as np

from aioloader._base.arrays import Array, Bytes
from aioloader._base.context import io_context
from aioloader._base.errors import log_fallback
from aioloader._base.work import GilYielder
from aioloader._workers.backend import Failure
from aioloader._workers.pickling.exceptions import RemoteException
from aioloader._workers.pickling.inherited import reduce_for_parent
from aioloader._workers.pickling.task_pickling import (
    COPIES,
    SHARED_BYTES,
    PieceList,
    dtype_name,
    flat,
    original,
    reduce_by_copy,
)

_ALIGNMENT = 64
_LONG_PICKLE_BYTES = 512 << 10

PackedResult: TypeAlias = bytes | tuple[int, int]
"""A pickle, or where it lies in the slot."""


class SlotPacker:
    """Lays one job's results out in a slot. What does not fit goes inside the pickles."""

    def __init__(
        self,
        reducers: Mapping[type, Callable[[Any], Any]],
        slot: Bytes | None = None,
        touch: Callable[[int], None] = lambda end: None,
    ) -> None:
        self._slot = np.empty(0, np.uint8) if slot is None else slot
        self._touch = touch
        self._whole_slot = pickle.PickleBuffer(self._slot.data)
        self._address = self._slot.ctypes.data
        self._reducers = {np.ndarray: self._reduce_array, **reducers}
        self._pieces = PieceList()
        self._pickler = self._new_pickler(_PlainPickler)
        self._shared = 0
        self.used = 0

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        dtype = np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        offset = None if dtype.hasobject else self._reserve(size)
        if offset is None:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, self._slot, offset)

    def pack(self, result: Any) -> tuple[PackedResult, int]:
        if isinstance(result, Failure):
            result = RemoteException(result.error, _dumps)
        self._shared = 0
        pieces = self._dump(result)
        length = sum(map(len, pieces))
        return self._store(pieces, length), length + self._shared

    def close(self) -> None:
        """Break the cycles that would keep the slot mapped until the next collection."""
        self.__dict__.clear()

    def _reserve(self, size: int) -> int | None:
        if size < SHARED_BYTES or self.used + size > len(self._slot):
            return None
        offset = self.used
        self.used += -(-size // _ALIGNMENT) * _ALIGNMENT
        self._touch(self.used)
        return offset

    def _store(self, pieces: list[Any], length: int) -> PackedResult:
        start = self._reserve(length)
        if start is None:
            return b"".join(pieces)
        memory, at = self._slot.data, start
        for piece in pieces:
            memory[at : at + len(piece)] = piece
            at += len(piece)
        return start, length

    def _dump(self, result: Any) -> list[Any]:
        try:
            return self._dump_with(self._pickler, result)
        except Exception:
            log_fallback("A result cannot be pickled by reference, so cloudpickle is tried.")
            self._pickler = self._new_pickler(_PlainPickler)
        try:  # Classes and functions that were made in the worker can only go by value.
            return self._dump_with(self._new_pickler(_CloudPickler), result)
        except Exception as error:
            error.add_note("The batch cannot be pickled, so it cannot leave the worker.")
            raise

    def _dump_with(self, pickler: pickle.Pickler, result: Any) -> list[Any]:
        try:
            pickler.dump(result)
            return list(map(flat, self._pieces))
        finally:
            self._pieces.clear()
            pickler.clear_memo()

    def _new_pickler(self, kind: Any) -> Any:
        pickler = kind(self._pieces, pickle.HIGHEST_PROTOCOL, buffer_callback=self._is_inline)
        pickler.reducers = self._reducers
        return pickler

    def _is_inline(self, buffer: pickle.PickleBuffer) -> bool:
        return buffer is not self._whole_slot

    def _reduce_array(self, array: Array) -> Any:
        dtype = array.dtype
        if dtype.hasobject:
            return NotImplemented
        if array.nbytes < SHARED_BYTES:
            return reduce_by_copy(array)
        if array.base is not self._slot or not array.flags.c_contiguous:
            if (copy := self.allocate(array.shape, dtype)).base is not self._slot:
                return reduce_by_copy(array)
            copy[...] = array
            array = copy
        self._shared += array.nbytes
        offset = array.__array_interface__["data"][0] - self._address
        return np.ndarray, (array.shape, dtype_name(dtype), self._whole_slot, offset)


def _dumps(value: Any) -> bytes:
    return b"".join(SlotPacker({})._dump(value))


def _reduce(pickler: Any, value: Any) -> Any:
    if reducer := pickler.reducers.get(type(value)):
        return reducer(value)
    if copy := COPIES.get(id(value)):
        return original, (copy[0],)
    return reduce_for_parent(value) if issubclass(type(value), type) else NotImplemented


class _PlainPickler(pickle.Pickler):
    reducers: Mapping[type, Callable[[Any], Any]]
    reducer_override = _reduce


class _CloudPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        reduced = _reduce(self, value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


class _YieldingReader:
    """Feeds a long pickle to the unpickler, which never lets go of the GIL by itself."""

    def __init__(self, data: memoryview) -> None:
        self._rest = data
        self._yielder = GilYielder()

    def read(self, size: int) -> Any:
        self._yielder.maybe_yield()
        piece, self._rest = self._rest[:size], self._rest[size:]
        return piece

    def readinto(self, out: memoryview) -> int:
        out[:] = self.read(len(out))
        return len(out)

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("A binary pickle has no lines.")


def unpack(packed: PackedResult, slot: Bytes | None = None) -> Any:
    """Return a result. Its large arrays are views of ``slot``."""
    try:
        if isinstance(packed, bytes):
            return pickle.loads(packed, buffers=itertools.repeat(slot))
        assert slot is not None
        start, length = packed
        data = slot[start : start + length].data
        if length > _LONG_PICKLE_BYTES and io_context().async_consumer:
            return pickle.load(_YieldingReader(data), buffers=itertools.repeat(slot))
        return pickle.loads(data, buffers=itertools.repeat(slot))
    except Exception as error:
        error.add_note("The batch that a worker built cannot be unpickled here.")
        return Failure(error)
