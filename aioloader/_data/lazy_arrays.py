"""Reading rows of HDF5 and Zarr arrays, which stay on disk and are never read whole.

Such an array is stored in chunks, and reading one row decompresses every chunk that the row
touches. So the rows that share their chunks make a block. A shuffle mixes a window of blocks at a
time, and each process keeps the blocks that it has read lately.
"""

import copy
import functools
import math
import os
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from aioloader._base.arrays import Array, Indices, grouped
from aioloader._base.errors import mark_final
from aioloader._base.hdf5 import DRIVERS_WITH_A_PATH, open_hdf5_array
from aioloader._base.layout import SMALL_BYTES, Layout, Scattered, window_for

_KEPT_BYTES = 256 << 20
"""The decoded blocks that one process keeps. That is two shuffle windows of the default size."""
_MOST_BLOCK_BYTES = _KEPT_BYTES // 4
"""Taller chunks are read in several blocks, since a window has at least two."""
_MOST_BLOCKS = 1 << 20
_BYTES_TO_KEEP_A_BLOCK = 512
"""What Python's own objects take for each block, however small it is."""
_MOST_LISTED_ROWS = 100_000_000
"""A layout by chunks takes 8 bytes a row. Longer arrays are shuffled in even blocks instead."""


def is_lazy(target: Any) -> bool:
    """Tell whether an object is an array on disk, as those of h5py and Zarr are."""
    kind = type(target)
    if hasattr(kind, "__getitems__") or not hasattr(kind, "__array__"):
        return False
    if _is_hdf5(target):
        # A subclass with its own `[]` is a user's dataset, and gives what it likes.
        return kind.__getitem__ is sys.modules["h5py"].Dataset.__getitem__
    if not hasattr(kind, "chunks"):
        return False
    # Dask and xarray list the size of every chunk, and their rows are not NumPy's.
    chunks = target.chunks
    return isinstance(chunks, tuple) and all(isinstance(size, int) for size in chunks)


def _is_hdf5(target: Any) -> bool:
    h5py = sys.modules.get("h5py")
    return h5py is not None and isinstance(target, h5py.Dataset)


def lazily(array: Any) -> "LazyArray":
    """Return the reader of an array for which ``is_lazy`` holds."""
    if _is_hdf5(array) and not array:
        raise ValueError(
            "The HDF5 file of this array is closed. Make the dataset while it is open."
        )
    if not array.shape:
        raise ValueError("An array with no axes has no rows to read.")
    return _Hdf5Array(array) if _is_hdf5(array) else LazyArray(array)


class LazyArray:
    """Reads the rows of one array on disk. Several threads may use it at once."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.dtype: np.dtype[Any] = np.dtype(array.dtype)
        self.row_bytes: int = max(1, self.dtype.itemsize * math.prod(array.shape[1:]))
        self.block_rows = 1
        """How many rows are best read together. It is 1 if a row costs only itself."""
        if array.chunks and array.chunks[0] > 1:
            chunk_rows = array.chunks[0]
            chunks_in_block = max(1, math.ceil(array.shape[0] / chunk_rows / _MOST_BLOCKS))
            most_rows = max(1, _MOST_BLOCK_BYTES // self.row_bytes)
            self.block_rows = min(chunk_rows * chunks_in_block, most_rows)
        self._token = os.urandom(16)
        weakref.finalize(self, _recent_blocks.forget, self._token)

    @property
    def array(self) -> Any:
        """The user's array, or what stands for it in this process."""
        return self._array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: Indices) -> Array:
        """Return a copy of these rows as they are now, reading no other rows."""
        rows = np.empty((len(indices), *self.shape[1:]), self.dtype)
        runs = np.flatnonzero(np.diff(indices, prepend=-2) != 1).tolist()
        for start, stop in zip(runs, [*runs[1:], len(indices)], strict=False):
            first = int(indices[start])
            rows[start:stop] = self.array[first : first + stop - start]
        return rows

    def read_by_block(self, indices: Indices) -> Array:
        """Return a copy of these rows, and keep their blocks for the batches that follow."""
        if self.block_rows == 1:
            return self[indices]
        rows = np.empty((len(indices), *self.shape[1:]), self.dtype)
        for number, places in grouped(indices // self.block_rows):
            first = number * self.block_rows
            read = functools.partial(self._read_block, first)
            block = _recent_blocks.get((self._token, number), read)
            rows[places] = block[indices[places] - first]
        # Python objects would still be the block's own, and a map may change them in place.
        return copy.deepcopy(rows) if self.dtype.kind == "O" else rows

    def _read_block(self, first: int) -> Array:
        return np.asarray(self.array[first : min(first + self.block_rows, len(self))])

    def start_pass(self) -> None:
        """Drop the blocks that were kept, since the script may have written to the array."""
        _recent_blocks.forget(self._token)

    def version(self) -> str | None:
        """Return text that changes whenever the array does, or ``None`` if nothing tells."""
        return None


class _Hdf5Array(LazyArray):
    """An ``h5py.Dataset``, which cannot be pickled, and whose file the script may close.

    In both cases it is opened again by its path. A forked worker uses the handle that it inherits,
    since HDF5 reads with ``pread``, which shares no position between processes.
    """

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        if self.dtype.hasobject:
            self.block_rows = 1  # HDF5 stores values of varying length outside the chunks.
        self._driver, self._name = array.file.driver, array.name
        self._filename = array.file.filename
        self._path = os.path.abspath(self._filename)
        self._pid = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_array": None}

    @property
    def array(self) -> Any:
        if not self._array:  # An h5py object is false once its file is closed.
            self._array = self._opened_again()
        elif self._pid != os.getpid() and self._shares_a_position():
            raise self._needs_a_path()
        return self._array

    def start_pass(self) -> None:
        super().start_pass()
        if self.array.file.mode != "r":
            # Workers that inherited unwritten chunks would each write them to the file.
            self.array.file.flush()

    def version(self) -> str | None:
        array = self.array
        is_in_one_file = self._driver == "sec2" and not (array.is_virtual or array.external)
        if not is_in_one_file or array.file.mode != "r":
            return None
        status = os.stat(self._path)
        return f"{os.path.basename(self._path)}:{self._name}:{status.st_size}:{status.st_mtime_ns}"

    def _shares_a_position(self) -> bool:
        """Tell whether forked workers would seek in one open file, and so read wrong bytes."""
        return self._driver in ("fileobj", "stdio") and "BytesIO" not in self._filename

    def _opened_again(self) -> Any:
        if self._driver not in DRIVERS_WITH_A_PATH or self._name is None:
            raise self._needs_a_path()
        return open_hdf5_array(self._path, self._name)

    def _needs_a_path(self) -> Exception:
        error = ValueError(
            f"The HDF5 array {self._name!r} was opened with the {self._driver!r} driver, so only "
            "this open handle can read it, in the process that opened it. Open the file with "
            "h5py.File(path), or keep it open and pass num_workers=0."
        )
        return mark_final(error)


def layout_by_chunks(rows: int, arrays: Sequence[LazyArray]) -> Layout:
    """Return the layout of rows that have a part in each of these arrays.

    The chunks are given as the place where the rows really lie, beside the even blocks of any
    sequence. A state records which of the two it shuffled, so one that was saved on the even
    blocks goes on in its order.
    """
    even = Layout.uniform(rows)
    chunked = [array for array in arrays if array.block_rows > 1]
    if not chunked or rows > _MOST_LISTED_ROWS:
        return even
    widest = max(chunked, key=lambda array: array.row_bytes)
    block_rows = np.diff(np.append(np.arange(0, rows, widest.block_rows, dtype=np.int64), rows))
    block_bytes = sum(array.block_rows * array.row_bytes for array in chunked)
    # Small data is shuffled by row, which here is cheap only if all its blocks can be kept.
    size = rows * sum(array.row_bytes for array in chunked) * (SMALL_BYTES // _KEPT_BYTES)
    chunks = Layout(
        even.file_rows,
        block_rows,
        window_for(block_bytes, 1),
        costly=True,
        block_bytes=block_bytes,
        local_bytes=size,
    )
    place = _InStoredOrder(chunks, np.arange(rows, dtype=np.int64))
    return replace(even, scattered=place, local_bytes=size, cheap_rows=False)


class _InStoredOrder(Scattered):
    """Every row of ``base`` in its own place, which needs no sorting."""

    @functools.cached_property
    def by_place(self) -> Indices:
        return self.rows

    @functools.cached_property
    def sorted_layout(self) -> Layout:
        return self.base


class _RecentBlocks:
    """The blocks that this process has read last, of all arrays together, up to ``_KEPT_BYTES``."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        # It is reentrant because the garbage collector may call `forget` at any moment.
        self._lock = threading.RLock()
        self._blocks: OrderedDict[tuple[bytes, int], tuple[Array, int]] = OrderedDict()
        self._bytes = 0

    def get(self, key: tuple[bytes, int], read: Callable[[], Array]) -> Array:
        """Return the block with this key, and call ``read`` if it is not kept."""
        with self._lock:
            if key in self._blocks:
                self._blocks.move_to_end(key)
                return self._blocks[key][0]
        block = read()
        size = block.nbytes + _BYTES_TO_KEEP_A_BLOCK
        if block.dtype.hasobject:
            size += sum(map(sys.getsizeof, block.flat))
        with self._lock:
            if key not in self._blocks:  # Another thread may have read it meanwhile.
                self._blocks[key] = block, size
                self._bytes += size
            while self._bytes > _KEPT_BYTES:
                _, (_, freed) = self._blocks.popitem(last=False)
                self._bytes -= freed
        return block

    def forget(self, token: bytes) -> None:
        """Drop the blocks of one array."""
        with self._lock:
            for key in list(self._blocks):
                if key[0] == token:
                    _, freed = self._blocks.pop(key)
                    self._bytes -= freed


_recent_blocks = _RecentBlocks()
os.register_at_fork(after_in_child=_recent_blocks.clear)  # Another thread may have had the lock.
