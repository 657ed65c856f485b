"""Pickling the program that a worker keeps, with the settings of the caller's modules."""

import importlib.util
import io
import logging
import pickle
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from typing import IO, Any, NamedTuple

import numpy as np

from aioloader._base.arrays import Array
from aioloader._workers.pickling import functions, hazards, libraries, settings, task_pickling
from aioloader._workers.pickling.hazards import WRITABLE_MAP, Hazards
from aioloader._workers.pickling.mapped import MappedViews, map_behind
from aioloader._workers.pickling.modules import unfinished_modules, with_parents
from aioloader._workers.pickling.task_pickling import CODE, TaskPickler, flat

logger = logging.getLogger("aioloader.settings")

_MOST_SETTING_BYTES = 1 << 20
_NO_CODE_IDS = pickle.dumps([])
_NO_USERS_CODE = {"aioloader", "numpy", "pyarrow", *sys.stdlib_module_names}
_FRONT_DOORS = ("aioloader.mindspore", "aioloader.torch._program")
"""They copy datasets as torch and MindSpore do, and have none of the ways out of a hazard."""


class ProgramHeader(NamedTuple):
    """What a worker needs before it unpickles a program."""

    files: dict[str, str]
    """The files of the modules that the program refers to."""
    settings: settings.ModuleSettings | None


class _ProgramPickler(TaskPickler):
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

    def _reduce_array(self, array: Array) -> Any:
        if not array.flags.writeable or (mapped := map_behind(array)) is None:
            return super()._reduce_array(array)
        reduced = self._views.reduce_array(array, mapped[1])
        if reduced is NotImplemented and array.size and getattr(mapped[1], "mode", "") != "c":
            self.hazards.add(WRITABLE_MAP)
        return reduced


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


class _StaysBehind(Exception):
    """A module-level value is too large to send, or a copy would not do in its place."""


class _SettingPickler(_ProgramPickler):
    """Pickles one module-level value, and gives up early on a large one."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        super().__init__(types.SimpleNamespace(write=self._write), None)  # type: ignore[arg-type]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType and not functions.is_importable(value):
            if _can_import(value.__globals__.get("__name__")):
                return functions.reduce_unnamed(value)
        elif issubclass(kind, type) and not functions.is_importable(value):
            if value.__module__ != "builtins" and _can_import(value.__module__):
                raise _StaysBehind  # The import makes this class again, and a copy would differ.
        elif issubclass(kind, self.hazards.tensor):
            if not value.is_cpu or value.nbytes > _MOST_SETTING_BYTES:
                raise _StaysBehind
        elif issubclass(kind, np.ndarray):
            if value.nbytes > _MOST_SETTING_BYTES and map_behind(value) is None:
                raise _StaysBehind
        elif hasattr(kind, "__del__") or str(kind.__module__).startswith(("_pytest", "hypothesis")):
            raise _StaysBehind  # It owns a resource, or is one of a test module's many fixtures.
        return super().reducer_override(value)

    def _write(self, piece: Any) -> None:
        if self.file.tell() + memoryview(piece).nbytes > _MOST_SETTING_BYTES:
            raise _StaysBehind
        self.file.write(flat(piece))


class _Import(str):
    """The name of a module, which unpickles as that module."""

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (str(self),)


def _can_import(name: Any) -> bool:
    return name in sys.modules and name != "__main__" and not unfinished_modules(name)


def _dumps_setting(value: Any) -> bytes | None:
    """Return a module-level value's pickle, or ``None`` if the value should stay behind."""
    try:
        # Most of a module's names are imports and definitions, which need no pickler of ours.
        if issubclass(type(value), CODE) and functions.is_importable(value):
            return pickle.dumps(value) + _NO_CODE_IDS
        if type(value) is types.ModuleType:
            name = _Import(value.__name__)
            return pickle.dumps(name) + _NO_CODE_IDS if _can_import(name) else None
        pickler = _SettingPickler()
        pickler.dump_with_code_ids(value)
    except _StaysBehind:
        return None
    except Exception as error:
        # Locks and handles are ordinary in a module, so this is no fault and needs no traceback.
        logger.debug("A module's %s stays behind: %r", type(value).__name__, error)
        return None
    found = pickler.hazards
    return None if found.messages or found.generators else pickler.file.getvalue()


def dump(
    program: Any, file: IO[bytes], buffer_callback: Callable[[Any], Any] | None = None
) -> ProgramHeader:
    """Write a program for ``load``, and warn of what a copy would change."""
    pickler = _ProgramPickler(file, buffer_callback)
    pickler.dump(program)
    found = pickler.hazards
    is_door = any(str(name).startswith(_FRONT_DOORS) for name in pickler.modules)
    pickler.dump_with_code_ids(None if is_door else list(found.generators))
    for message in () if is_door else found.messages:
        warnings.warn(message, stacklevel=1)
    names = {name for module in pickler.modules if module for name in with_parents(module)}
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in names}
    has_users_code = pickler.by_value or {one for one in names if "." not in one} - _NO_USERS_CODE
    recorded = settings.record(_dumps_setting) if has_users_code or is_door else None
    return ProgramHeader({name: file for name, file in files.items() if file}, recorded)


def load(header: ProgramHeader, file: IO[bytes], buffers: Iterable[Any] | None = None) -> Any:
    """Unpickle a program, and give each module the caller's settings as it is imported."""
    finish = None
    if header.settings is not None:
        finish = settings.restore(header.settings, _dumps_setting, task_pickling.loads)
    unpickler = pickle.Unpickler(file, buffers=buffers)
    program = unpickler.load()
    generators = task_pickling.load_with_code_ids(unpickler)
    if finish is not None:
        finish()
    if generators is not None:
        hazards.watch_generators(generators)
    return program


def dumps(program: Any) -> bytes:
    try:
        file = io.BytesIO()
        return pickle.dumps(dump(program, file)) + file.getvalue()
    except Exception as error:
        error.add_note("The dataset and its functions must be picklable to reach the workers.")
        raise


def loads(data: bytes) -> Any:
    file = io.BytesIO(data)
    return load(pickle.load(file), file)


class KnownFiles:
    """A last-resort importer, for modules that the caller loaded from a path."""

    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        file = self._files.get(name)
        return importlib.util.spec_from_file_location(name, file) if file else None
