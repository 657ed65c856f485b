"""Memory maps that hold no descriptor, unlike those of Python's ``mmap``. For Linux."""

import ctypes
import errno
import functools
import mmap
import os
import weakref

import numpy as np

from aioloader._base.arrays import Bytes

_FAILED = ctypes.c_void_p(-1).value
_MFD_CLOEXEC = 1


@functools.cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.restype = pointer
    library.mmap.argtypes = (pointer, size, number, number, number, ctypes.c_int64)
    library.munmap.argtypes = (pointer, size)
    library.madvise.argtypes = (pointer, size, number)
    library.malloc.restype, library.malloc.argtypes = pointer, (size,)
    library.free.restype, library.free.argtypes = None, (pointer,)
    return library


def memfd_create(name: str) -> int:
    """Return the descriptor of a new file in memory, which child programs do not inherit.

    It calls libc, because Pythons that were built against an old one lack ``os.memfd_create``.
    """
    if not hasattr(libc(), "memfd_create"):
        raise OSError(errno.ENOSYS, "this C library has no memfd_create")
    fd = libc().memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"memfd_create failed: {os.strerror(code)}")
    return int(fd)


class Window:
    """Bytes at an address, for ``np.asarray``. Arrays over them keep this object alive."""

    __slots__ = ("__array_interface__", "__weakref__", "owner")

    def __init__(self, address: int, size: int, owner: object, *, writable: bool = True) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, not writable),
        }


class Mapping:
    """Part of a file, mapped until this object and every view of it are gone."""

    def __init__(
        self, fd: int, size: int, offset: int = 0, *, writable: bool = True, shared: bool = True
    ) -> None:
        access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        sharing = mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE
        self.address: int = libc().mmap(None, size, access, sharing, fd, offset)
        if self.address == _FAILED:
            code = ctypes.get_errno()
            raise OSError(code, f"Cannot map {size} bytes: {os.strerror(code)}")
        self.size = size
        self._writable = writable
        # At exit, other exit handlers may still read a batch.
        weakref.finalize(self, libc().munmap, self.address, size).atexit = False

    def view(self) -> Bytes:
        return np.asarray(Window(self.address, self.size, self, writable=self._writable))

    def advise(self, advice: int, start: int, size: int) -> None:
        """Pass a hint to the kernel, which may not know it."""
        slack = start % mmap.PAGESIZE
        libc().madvise(self.address + start - slack, size + slack, advice)
