"""Pickling what goes to a worker: code by value where it must be, large arrays out of band."""

import contextlib
import functools
import importlib.util
import io
import itertools
import pickle
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from typing import IO, Any

import cloudpickle
import numpy as np

from aioloader._base.arrays import Array
from aioloader._workers.pickling import functions, libraries, settings
from aioloader._workers.pickling.hazards import WRITABLE_MAP, Hazards
from aioloader._workers.pickling.mapped import MappedViews, map_behind
from aioloader._workers.pickling.modules import unfinished_modules, with_parents

SHARED_BYTES = 64 << 10
"""Smaller arrays are copied and not shared, so that a kept label pins no slot."""

_MOST_SETTING_BYTES = 1 << 20
_NO_SETTINGS, _NO_TICKETS = pickle.dumps(None), pickle.dumps([])
_WRAPPERS: dict[type, Callable[[Any], Any]] = {
    types.CodeType: functions.reduce_code,
    functions.CACHED: functions.reduce_cached,
    functools.cached_property: functions.reduce_cached_property,
}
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
        self._views = MappedViews(keep_writable=False)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self._reduce_array(value)
        if reducer := _WRAPPERS.get(type(value)):
            return reducer(value)
        if type(value) is types.ModuleType:
            with _by_value_if_unfinished(value.__name__):
                return self.dispatch_table[types.ModuleType](value)
        if not isinstance(value, _CODE):
            return NotImplemented
        with _by_value_if_unfinished(value.__module__):
            reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            self._refer_to(value)
        elif functions.is_dispatcher(value):
            return functions.reduce_dispatcher(value)
        elif type(value).__hash__ is not None:
            ticket = _ticket_of.setdefault(value, next(_tickets))
            _originals[ticket] = value
            self.by_value.append((ticket, value))
        return reduced

    def _refer_to(self, code: Any) -> None:
        self.modules.add(code.__module__)

    def _reduce_array(self, array: Array) -> Any:
        if type(array) is np.ndarray and not array.dtype.hasobject and array.nbytes < SHARED_BYTES:
            return reduce_by_copy(array)
        mapped = map_behind(array)
        return NotImplemented if mapped is None else self._views.reduce_array(array, mapped[1])

    def dump_with_tickets(self, value: Any) -> None:
        self.dump(value)
        self.dump(list(self.by_value))


class _ProgramPickler(_Pickler):
    """Pickles what a worker keeps, where it matters that a copy behaves as the original does."""

    def __init__(self, file: IO[bytes], buffer_callback: Callable[[Any], Any] | None) -> None:
        super().__init__(file, buffer_callback)
        self.hazards = Hazards()
        self._views = MappedViews(keep_writable=True)
        self._flags = libraries.absl_flags()

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), self.hazards.types):
            if place := self.hazards.global_generators.get(id(value)):
                return _imported, place
            self.hazards.check(value)
            if type(value) is self.hazards.tensor:
                return self._views.reduce_tensor(value)
        elif value is self._flags:
            return _imported, (libraries.ABSL, "FLAGS")
        return super().reducer_override(value)

    def _refer_to(self, code: Any) -> None:
        super()._refer_to(code)
        self.hazards.check_imported(code)

    def _reduce_array(self, array: Array) -> Any:
        if not array.flags.writeable or (mapped := map_behind(array)) is None:
            return super()._reduce_array(array)
        reduced = self._views.reduce_array(array, mapped[1])
        if reduced is NotImplemented and array.size and getattr(mapped[1], "mode", "") != "c":
            self.hazards.add(WRITABLE_MAP)
        return reduced


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


class _Import(str):
    """The name of a module, which unpickles as that module."""

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (str(self),)


class _SettingPickler(_ProgramPickler):
    """Pickles one module-level value, and gives up early on a large one."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(types.SimpleNamespace(write=self._write), None)  # type: ignore[arg-type]

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), self.hazards.tensor):
            if not value.is_cpu or value.nbytes > _MOST_SETTING_BYTES:
                raise pickle.PicklingError("The tensor is too large, or on a device.")
        elif issubclass(type(value), io.TextIOWrapper) or hasattr(type(value), "__del__"):
            raise pickle.PicklingError("The value owns something that a copy would not.")
        return super().reducer_override(value)

    def _refer_to(self, code: Any) -> None:
        """Do nothing: that a module imports some code does not mean that workers run it."""

    def _write(self, piece: Any) -> None:
        if self._file.tell() + memoryview(piece).nbytes > _MOST_SETTING_BYTES:
            raise pickle.PicklingError("The value is too large.")
        self._file.write(flat(piece))

    def dumps(self, value: Any) -> bytes:
        self._file.write(_NO_SETTINGS)
        self.dump_with_tickets(value)
        return self._file.getvalue()


def _dumps_setting(value: Any) -> bytes | None:
    """Return a module-level value's pickle, or ``None`` if the value should stay behind."""
    try:
        # Most of a module's names are imports, which need no pickler of ours.
        if issubclass(type(value), _CODE) and functions.is_importable(value):
            return _NO_SETTINGS + pickle.dumps(value) + _NO_TICKETS
        if type(value) is types.ModuleType and sys.modules.get(value.__name__) is value:
            if value.__name__ == "__main__" or unfinished_modules(value.__name__):
                return None
            return _NO_SETTINGS + pickle.dumps(_Import(value.__name__)) + _NO_TICKETS
        pickler = _SettingPickler()
        data = pickler.dumps(value)
    except Exception:
        return None
    return None if pickler.hazards.messages else data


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


def dump(
    value: Any, file: IO[bytes], buffer_callback: Callable[[Any], Any] | None = None
) -> dict[str, str]:
    """Write a program for ``load``, and return the files of the modules that it refers to.

    The settings of the caller's modules go with it. It warns of what a copy would change.
    """
    pickle.dump(settings.record(_dumps_setting), file, pickle.HIGHEST_PROTOCOL)
    pickler = _ProgramPickler(file, buffer_callback)
    pickler.dump_with_tickets(value)
    # The front doors copy datasets as torch and MindSpore do, and have none of the ways out.
    doors = ("aioloader.mindspore", "aioloader.torch._program")
    if not any(str(name).startswith(doors) for name in pickler.modules):
        for message in pickler.hazards.messages:
            warnings.warn(message, stacklevel=1)
    names = {name for module in pickler.modules if module for name in with_parents(module)}
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in names}
    return {name: file for name, file in files.items() if file}


def dump_pieces(value: Any) -> list[bytes]:
    """Return a value's pickle in pieces, among which are its own large ``bytes``."""
    file: Any = Pieces([_NO_SETTINGS])
    _Pickler(file, None).dump_with_tickets(value)
    return [piece if type(piece) is bytes else bytes(flat(piece)) for piece in file]


def dumps(value: Any) -> bytes:
    return b"".join(dump_pieces(value))


def dumps_program(program: Any) -> bytes:
    try:
        file = io.BytesIO()
        dump(program, file)
        return file.getvalue()
    except Exception as error:
        error.add_note("The dataset and its functions must be picklable to reach the workers.")
        raise


def load(file: IO[bytes], buffers: Iterable[Any] | None = None) -> Any:
    recorded = pickle.load(file)
    finish = None if recorded is None else settings.restore(recorded, _dumps_setting, loads)
    unpickler = pickle.Unpickler(file, buffers=buffers)
    value = unpickler.load()
    for ticket, copy in unpickler.load():
        COPIES[id(copy)] = (ticket, copy)
    if finish is not None:
        finish()
    return value


def loads(data: bytes) -> Any:
    return load(io.BytesIO(data))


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
