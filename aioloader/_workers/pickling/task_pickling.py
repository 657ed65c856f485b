"""Pickling what goes to a worker: code by value where it must be, large arrays out of band."""

import contextlib
import functools
import io
import itertools
import pickle
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any

import cloudpickle
import numpy as np

from aioloader._base.arrays import Array
from aioloader._base.processes import fork_safe
from aioloader._workers.pickling import functions
from aioloader._workers.pickling.inherited import ClassAddress, lacks_a_name
from aioloader._workers.pickling.mapped import MappedViews, map_behind
from aioloader._workers.pickling.modules import unfinished_modules

SHARED_BYTES = 64 << 10
"""Smaller arrays are copied and not shared, so that a kept label pins no slot."""

_WRAPPERS: dict[type, Callable[[Any], Any]] = {
    types.CodeType: functions.reduce_code,
    functions.CACHED: functions.reduce_cached,
    functools.cached_property: functions.reduce_cached_property,
}
CODE = (type, types.FunctionType)
_code_ids = itertools.count()
_registering = fork_safe(threading.Lock())

_originals: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_code_id_of: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_copies_of_classes: "weakref.WeakKeyDictionary[type, bytes | None]" = weakref.WeakKeyDictionary()

COPIES: dict[int, tuple[int, Any]] = {}
"""In a worker, the classes and functions that came by value: ``id`` to code id and object.

A code id is the number by which the caller finds its original. A result holds the code id in place
of the copy, since a class that went back by value would overwrite the methods of the original.
"""


def original(code_id: int) -> Any:
    return _originals[code_id]


class PieceList(list[Any]):
    """A file that keeps what it is given, so that large ``bytes`` are not copied on the way."""

    write = list.append


def flat(piece: Any) -> Any:
    return piece.raw() if isinstance(piece, pickle.PickleBuffer) else piece


class TaskPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the code that it pickles: ``by_value``, or by reference to one of ``modules``."""

    def __init__(self, file: IO[bytes], buffer_callback: Callable[[Any], Any] | None) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL, buffer_callback)
        self.by_value: list[tuple[int, Any]] = []
        self.modules: set[str] = set()
        self._views = MappedViews(keep_writable=False)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self._reduce_array(value)
        # A callable object may pickle as a bare name, which would hide the module that it needs.
        self.modules.add((value if type(value) is functions.CACHED else type(value)).__module__)
        if reducer := _WRAPPERS.get(type(value)):
            return reducer(value)
        if type(value) is types.ModuleType:
            self.modules.add(value.__name__)
            with _by_value_if_unfinished(value.__name__):
                return self.dispatch_table[types.ModuleType](value)
        if not isinstance(value, CODE):
            return NotImplemented
        with _by_value_if_unfinished(value.__module__):
            reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            self.modules.add(value.__module__)
        elif functions.is_dispatcher(value):
            return functions.reduce_dispatcher(value)
        elif type(value).__hash__ is not None:
            code_id = _code_id_of.setdefault(value, next(_code_ids))
            _originals[code_id] = value
            self.by_value.append((code_id, value))
        return reduced

    def _reduce_array(self, array: Array) -> Any:
        if type(array) is np.ndarray and not array.dtype.hasobject and array.nbytes < SHARED_BYTES:
            return reduce_by_copy(array)
        mapped = map_behind(array)
        return NotImplemented if mapped is None else self._views.reduce_array(array, mapped[1])

    def dump_with_code_ids(self, value: Any) -> None:
        self.dump(value)
        self.dump(list(self.by_value))


class _ForkPickler(TaskPickler):
    """Pickles for a fork of this process, which has all the classes that are older than it."""

    def reducer_override(self, value: Any) -> Any:
        if not issubclass(type(value), type) or not lacks_a_name(value):
            return super().reducer_override(value)
        if value not in _copies_of_classes:
            _copies_of_classes[value] = None
            with contextlib.suppress(Exception):  # Only a class that is new needs to pickle.
                _copies_of_classes[value] = dumps(value)
        return _inherited_or_copy, (*ClassAddress.of(value), _copies_of_classes[value])


def _inherited_or_copy(lineage: tuple[int, ...], name: str, copy: bytes | None) -> Any:
    if (kind := ClassAddress(lineage, name).find()) is not None:
        return kind
    if copy is None:
        raise pickle.UnpicklingError(f"{name} is newer than the workers, and cannot be pickled.")
    return loads(copy)


@contextlib.contextmanager
def _by_value_if_unfinished(name: object) -> Iterator[None]:
    """Treat a module that is still being imported like ``__main__``.

    Its top level is what runs the loader. To name it, pickle would wait for that import to end,
    and a worker would run it again.
    """
    unfinished = unfinished_modules(name) if isinstance(name, str) else []
    if not unfinished:
        yield
        return
    with _registering, contextlib.ExitStack() as stack:
        if unfinished[0].__name__ not in cloudpickle.cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(unfinished[0])
            stack.callback(cloudpickle.unregister_pickle_by_value, unfinished[0])
        yield


def dump_pieces(value: Any, *, for_fork: bool = False) -> list[bytes]:
    """Return a value's pickle in pieces, among which are its own large ``bytes``."""
    file: Any = PieceList()
    (_ForkPickler if for_fork else TaskPickler)(file, None).dump_with_code_ids(value)
    return [piece if type(piece) is bytes else bytes(flat(piece)) for piece in file]


def dumps(value: Any) -> bytes:
    return b"".join(dump_pieces(value))


def load_with_code_ids(unpickler: pickle.Unpickler) -> Any:
    value = unpickler.load()
    for code_id, copy in unpickler.load():
        COPIES[id(copy)] = (code_id, copy)
    return value


def loads(data: bytes) -> Any:
    return load_with_code_ids(pickle.Unpickler(io.BytesIO(data)))


def dtype_name(dtype: np.dtype[Any]) -> str | np.dtype[Any]:
    """Return what stands for a dtype most cheaply in a pickle."""
    return dtype.char if dtype.isbuiltin == 1 else dtype


def reduce_by_copy(array: Array) -> Any:
    """Pickle an array more cheaply than NumPy does, and so that it comes out writable."""
    return np.ndarray, (array.shape, dtype_name(array.dtype), bytearray(array.tobytes()))
