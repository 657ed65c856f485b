"""Pickling what comes back from a worker: batches, and the errors that stand in for them.

Large arrays are left in a slot of shared memory, and the pickle holds only their places.
"""

import errno
import itertools
import math
import os
import pickle
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import cloudpickle
import numpy as np

from aioloader._base.arrays import Array, Bytes
from aioloader._base.context import io_context
from aioloader._base.errors import log_fallback, logged_fallback, mark_unsendable
from aioloader._base.work import GilYielder
from aioloader._workers.backend import Failure
from aioloader._workers.pickling.tasks import (
    COPIES,
    SHARED_BYTES,
    PieceList,
    dtype_name,
    flat,
    is_fork,
    original,
    reduce_by_copy,
    reduce_for_parent,
)

_ADDRESS = re.compile("0x[0-9a-f]+")
_ALIGNMENT = 64
_LONG_PICKLE_BYTES = 512 << 10

PackedResult: TypeAlias = bytes | tuple[int, int]
"""A pickle, or where it lies in the slot."""


class SlotPacker:
    """Lays one job's results out in a slot. What does not fit goes inside the pickles.

    The slot is the pickles' one out-of-band buffer, and a large array is pickled as a view of it.
    ``touch`` is told how far the slot is about to be written. With no slot, all is pickled.
    """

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
        """The bytes of the present result's arrays that lie in the slot."""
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
            result = RemoteException(result, _dumps)
        self._shared = 0
        pieces = self._dump(result)
        length = sum(map(len, pieces))
        return self._store(pieces, length), length + self._shared

    def pack_alike(self, results: list[Any]) -> tuple[list[PackedResult], int]:
        packed, sizes = zip(*map(self.pack, results), strict=True)
        return list(packed), max(sizes)

    def close(self) -> None:
        """Break the cycles that would keep the slot mapped until the next collection."""
        self.__dict__.clear()

    def _reserve(self, size: int) -> int | None:
        """Return an offset in the slot, or ``None`` if the size is too small or too large."""
        if size < SHARED_BYTES or self.used + size > len(self._slot):
            return None
        offset = self.used
        self.used += size + -size % _ALIGNMENT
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
            mark_unsendable(error)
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
            copy = self.allocate(array.shape, dtype)
            if copy.base is not self._slot:  # The slot is full.
                return reduce_by_copy(array)
            copy[...] = array
            array = copy
        self._shared += array.nbytes
        offset = array.__array_interface__["data"][0] - self._address
        return np.ndarray, (array.shape, dtype_name(dtype), self._whole_slot, offset)


def _dumps(value: Any) -> bytes:
    return b"".join(SlotPacker({})._dump(value))


def _reduce(pickler: Any, value: Any) -> Any:
    reducer = pickler.reducers.get(type(value))
    if reducer is not None:
        return reducer(value)
    if value is np.ndarray:  # Each batch has it.
        return NotImplemented
    if id(value) in COPIES:
        code_id, _ = COPIES[id(value)]
        return original, (code_id,)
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


def _met_a_dead_socket(error: BaseException | None) -> bool:
    """Return whether an error comes from one of the sockets that a fork has for the script's."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, OSError) and error.errno in (errno.EPIPE, errno.ENOTCONN):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


class RemoteException:
    """An exception, pickled part by part. It unpickles as a ``Failure`` with the parts that can."""

    def __init__(self, failure: Failure, dumps: Callable[[Any], bytes]) -> None:
        def attempt(value: Any) -> bytes | None:
            with logged_fallback("Part of a worker's error cannot be pickled, and is left out."):
                return dumps(value)
            return None

        error = failure.error
        trace = "".join(traceback.format_exception(error)).rstrip()
        notes = list(getattr(error, "__notes__", ()))
        if is_fork() and _met_a_dead_socket(error):
            notes.append(
                "A forked worker cannot use the script's connections. Connect in worker_init_fn, "
                'or pass start_method="thread" or "spawn".'
            )
        notes.append(f"In worker process {os.getpid()}:\n{trace}")
        fields = {name: attempt(value) for name, value in vars(error).items()}
        self._parts = (
            attempt(error),
            [attempt(kind) for kind in type(error).__mro__[:-1]],
            attempt(error.args),
            fields,
            str(error),
            notes,
            failure.detail,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _rebuild(
    whole: bytes | None,
    kinds: list[bytes | None],
    args: bytes | None,
    fields: dict[str, bytes | None],
    text: str,
    notes: list[str],
    detail: Any,
) -> Failure:
    """Return the most faithful copy of a worker's error that still prints as the original did.

    Pickle calls an error's constructor with its ``args``, which fails or garbles the message for
    many classes. So the class is tried without its constructor, and then each of its bases.
    """

    def attempt(data: bytes | None) -> Any:
        with logged_fallback("Part of a worker's error cannot be unpickled, and is left out."):
            return None if data is None else pickle.loads(data)

    def has_same_text(error: Any) -> bool:
        # Addresses in a repr differ from one process to the next.
        with logged_fallback("A rebuilt error cannot be printed, so a simpler one is tried."):
            return error is not None and _ADDRESS.sub("", str(error)) == _ADDRESS.sub("", text)
        return False

    def without_constructor(kind: Any, arguments: tuple[Any, ...]) -> Any:
        with logged_fallback("An error cannot be rebuilt as its class, so its base is tried."):
            error = kind.__new__(kind)
            error.args = arguments
            vars(error).update({name: attempt(value) for name, value in fields.items()})
            return error

    def candidates() -> Iterator[Any]:
        yield attempt(whole)
        for kind in map(attempt, kinds):
            if kind is not None:
                yield without_constructor(kind, attempt(args) or ())
                yield without_constructor(kind, (text,))

    error = next(filter(has_same_text, candidates()), RuntimeError(text))
    error.__notes__ = notes
    return Failure(error, detail)
