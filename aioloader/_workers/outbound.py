"""Pickling what goes to a worker: code by value where it must be, large arrays out of band."""

import contextlib
import importlib.util
import io
import itertools
import mmap
import os
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from typing import IO, Any

import cloudpickle
import numpy as np

from aioloader._base.arrays import Array

SHARED_BYTES = 64 << 10
"""Smaller arrays are copied and not shared, so that a kept label pins no slot."""

_CODE = (type, types.FunctionType)
_tickets = itertools.count()
_registering = threading.Lock()

_originals: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_ticket_of: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()

COPIES: dict[int, tuple[int, Any]] = {}
"""In a worker, the classes and functions that came by value: ``id`` to ticket and object.

Sent back by value, a class would overwrite the methods of the caller's own. Its ticket goes.
"""


def original(ticket: int) -> Any:
    return _originals[ticket]


class Pieces(list[Any]):
    """A file that keeps what it is given, so that large ``bytes`` are not copied on the way."""

    write = list.append


def flat(piece: Any) -> Any:
    return piece.raw() if isinstance(piece, pickle.PickleBuffer) else piece


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], buffer_callback: Callable[[Any], Any] | None) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL, buffer_callback)
        self.by_value: list[tuple[int, Any]] = []
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            plain = type(value) is np.ndarray and not value.dtype.hasobject
            small = plain and value.nbytes < SHARED_BYTES
            return reduce_by_copy(value) if small else _reduce_mapped(value)
        if type(value) is types.ModuleType:
            with _by_value_if_unfinished(value.__name__):
                return self.dispatch_table[types.ModuleType](value)
        if not isinstance(value, _CODE):
            return NotImplemented
        with _by_value_if_unfinished(value.__module__):
            reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            self.modules.add(value.__module__)
        elif type(value).__hash__ is not None:
            ticket = _ticket_of.setdefault(value, next(_tickets))
            _originals[ticket] = value
            self.by_value.append((ticket, value))
        return reduced


@contextlib.contextmanager
def _by_value_if_unfinished(name: object) -> Iterator[None]:
    """Treat a module that is still being imported like ``__main__``.

    Its top level is what runs the loader. To name it, pickle would wait for that import to end,
    and a worker would run it again.
    """
    modules: Iterable[Any] = map(
        sys.modules.get, _with_parents(name) if isinstance(name, str) else ()
    )
    unfinished = [
        one for one in modules if getattr(getattr(one, "__spec__", None), "_initializing", False)
    ]
    if not unfinished:
        yield
        return
    with _registering, contextlib.ExitStack() as stack:
        if unfinished[0].__name__ not in cloudpickle.cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(unfinished[0])
            stack.callback(cloudpickle.unregister_pickle_by_value, unfinished[0])
        yield


def dump(
    value: Any, file: IO[bytes], buffer_callback: Callable[[Any], Any] | None = None
) -> dict[str, str]:
    """Write a value for ``load``, and return the files of the modules that it refers to."""
    pickler = _Pickler(file, buffer_callback)
    pickler.dump(value)
    pickler.dump(list(pickler.by_value))
    names = {name for module in pickler.modules if module for name in _with_parents(module)}
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in names}
    return {name: file for name, file in files.items() if file}


def dump_pieces(value: Any) -> list[bytes]:
    """Return a value's pickle in pieces, among which are its own large ``bytes``."""
    file: Any = Pieces()
    dump(value, file)
    return [piece if type(piece) is bytes else bytes(flat(piece)) for piece in file]


def dumps(value: Any) -> bytes:
    return b"".join(dump_pieces(value))


def dumps_program(program: Any) -> bytes:
    try:
        return dumps(program)
    except Exception as error:
        error.add_note("The dataset and its functions must be picklable to reach the workers.")
        raise


def load(file: IO[bytes], buffers: Iterable[Any] | None = None) -> Any:
    unpickler = pickle.Unpickler(file, buffers=buffers)
    value = unpickler.load()
    for ticket, copy in unpickler.load():
        COPIES[id(copy)] = (ticket, copy)
    return value


def loads(data: bytes) -> Any:
    return load(io.BytesIO(data))


def _with_parents(module: str) -> Iterable[str]:
    return itertools.accumulate(module.split("."), "{}.{}".format)


class KnownFiles:
    """A last-resort importer, for modules that the caller loaded from a path."""

    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        file = self._files.get(name)
        return importlib.util.spec_from_file_location(name, file) if file else None


def dtype_name(dtype: np.dtype[Any]) -> str | np.dtype[Any]:
    """Return what stands for a dtype most cheaply in a pickle."""
    return dtype.str if dtype.isbuiltin == 1 else dtype


def reduce_by_copy(array: Array) -> Any:
    """Pickle an array more cheaply than NumPy does, and so that it comes out writable."""
    return np.ndarray, (array.shape, dtype_name(array.dtype), bytearray(array.tobytes()))


def _reduce_mapped(array: Array) -> Any:
    """Send a view of an ``np.memmap`` as its place in the file. Pickle would copy its bytes."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or not isinstance(root.base, mmap.mmap):
        return NotImplemented
    if root.mode == "c" or root.filename is None or not os.path.exists(root.filename):
        return NotImplemented
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return _map_again, (os.fspath(root.filename), array.shape, array.dtype, offset, array.strides)


def _map_again(
    path: str, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int, strides: tuple[int, ...]
) -> Array:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)
