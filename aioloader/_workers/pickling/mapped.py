"""Pickling a view of a mapped file as its place in that file, and not as its bytes."""

import bisect
import functools
import mmap
import os
import socket
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from aioloader._base.arrays import Array

_PLAIN_VIEWS = (np.ndarray, np.memmap, np.recarray)


@dataclass(frozen=True)
class MappedFile:
    """A file that unpickles as an ``np.memmap`` of all its bytes."""

    path: str
    inode: int
    mode: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_file, (self.path, self.inode, self.mode, socket.gethostname())


def _map_file(path: str, inode: int, mode: Any, host: str) -> Array:
    with open(path, "r+b" if mode == "r+" else "rb") as file:
        if host == socket.gethostname() and os.fstat(file.fileno()).st_ino != inode:
            raise OSError(
                f"{path} was replaced after the dataset mapped it, so a worker would read other "
                "data. Map the file again and make a new loader."
            )
        return np.memmap(file, mode=mode)


class _Region(NamedTuple):
    """Addresses that show a file, from ``offset`` on."""

    start: int
    end: int
    offset: int
    path: str
    writable: bool = False


def map_behind(array: Array) -> tuple[mmap.mmap, Any] | None:
    """Return the memory map that an array is a view of, and the object just above it."""
    owner: Any = array
    while owner is not None:
        below = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
        if isinstance(below, mmap.mmap):
            return below, owner
        owner = below
    return None


class MappedViews:
    """Finds the files behind the arrays of one pickle. Views of one file share one new map."""

    def __init__(self, *, keep_writable: bool) -> None:
        self._keep_writable = keep_writable
        self._files: dict[tuple[str, str], MappedFile] = {}

    def reduce_array(self, array: Array, owner: Any) -> Any:
        """Reduce a view of ``owner``'s map, unless no path leads to the same bytes any more."""
        if type(array) not in _PLAIN_VIEWS:
            return NotImplemented
        writes = self._keep_writable and array.flags.writeable
        place = self._place(array, "r+" if writes else "r", owner)
        if place is None:
            return NotImplemented
        # A memmap is slower to index than a plain array, and only a writer needs its flush().
        kind = np.ndarray if type(array) is np.memmap and not writes else type(array)
        return _view, (kind, *place)

    def reduce_tensor(self, tensor: Any) -> Any:
        """Reduce a tensor that ``torch.from_numpy`` made of a mapped file."""
        try:
            if tensor.untyped_storage().resizable():  # It owns its memory.
                return NotImplemented
            array = tensor.numpy()
        except (RuntimeError, TypeError):  # NumPy has no such array.
            return NotImplemented
        # Torch has no read-only tensors, so a file that cannot be written is mapped privately.
        region = self._region_of(array, None)
        writes = region is not None and region.writable
        place = self._place(array, "r+" if writes else "c", None)
        return NotImplemented if place is None else (_tensor, place)

    def _place(self, array: Array, mode: str, owner: Any) -> tuple[Any, ...] | None:
        """Return the arguments from which ``_view`` makes an array again, if a file holds it."""
        region = self._region_of(array, owner)
        if region is None or array.size == 0 or array.dtype.hasobject:
            return None
        if (region.path, mode) not in self._files:
            if not os.path.isfile(region.path):
                return None
            inode = os.stat(region.path).st_ino
            self._files[region.path, mode] = MappedFile(region.path, inode, mode)
        offset = region.offset + array.ctypes.data - region.start
        return self._files[region.path, mode], array.shape, array.dtype, offset, array.strides

    def _region_of(self, array: Array, owner: Any) -> _Region | None:
        if sys.platform != "linux":  # Only a memmap knows its file there.
            if not isinstance(owner, np.memmap) or owner.mode == "c" or owner.filename is None:
                return None
            start = owner.ctypes.data
            return _Region(start, start + owner.nbytes, owner.offset, os.fspath(owner.filename))
        regions = self._regions
        address = array.ctypes.data
        at = bisect.bisect_right(regions, address, key=lambda one: one.start) - 1
        return regions[at] if at >= 0 and address < regions[at].end else None

    @functools.cached_property
    def _regions(self) -> list[_Region]:
        """List this process's shared maps of files that still have a name, by address.

        The kernel is asked because it follows a file that is renamed, replaced or deleted.
        """
        with open("/proc/self/maps", "rb") as maps:
            lines = maps.read().split(b"\n")
        regions = []
        for line in lines:
            if b"s " not in line or line.endswith(b" (deleted)"):  # Most maps are private.
                continue
            span, access, offset, _, _, *name = line.split(maxsplit=5)
            if name and access.endswith(b"s"):
                start, end = (int(one, 16) for one in span.split(b"-"))
                path = os.fsdecode(name[0])
                regions.append(_Region(start, end, int(offset, 16), path, b"w" in access))
        return regions


def _view(kind: Any, file: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    view = np.ndarray.__new__(kind, shape, dtype, file, offset, strides)
    if kind is np.memmap:
        vars(view).update(vars(file), offset=offset)
    return view


def _tensor(*place: Any) -> Any:
    import torch

    return torch.from_numpy(_view(np.ndarray, *place))
