"""Pickling the program that a new interpreter or an executor's worker keeps."""

import importlib.util
import io
import os
import pickle
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from typing import IO, Any, NamedTuple

from aioloader._base.arrays import Array
from aioloader._base.hdf5 import DRIVERS_WITH_A_PATH, open_hdf5_array
from aioloader._workers.pickling.mapped import MappedViews, map_behind
from aioloader._workers.pickling.tasks import TaskPickler, load_with_code_ids, with_parents

_NO_USERS_CODE = {"aioloader", "numpy", "pyarrow", *sys.stdlib_module_names}
_FRONT_DOORS = ("aioloader.mindspore", "aioloader.torch._program")
"""These get no warnings. They copy as torch and MindSpore do, and have no ``start_method``."""
_GLOBAL_GENERATORS = (
    ("random", "_inst"),
    ("numpy.random.mtrand", "_rand"),
    ("torch", "default_generator"),
)
_WRITABLE_MAP = (
    "The dataset holds a writable memmap whose file was deleted or replaced, or never had a name. "
    "The workers get a copy, so writes are not shared. Keep the file in place, map it read-only, "
    'or pass start_method="fork".'
)
_SHARED_TENSOR = (
    "The dataset holds a tensor in shared memory, but the workers get a copy, so writes are not "
    'shared. Pass start_method="fork", keep the values in an np.memmap, or clone() the tensor if '
    "it never changes."
)
_TEXT_FILE = (
    "The open text file {!r} is not picklable as a file. The workers get a copy of its text, in "
    "which offsets count characters and writes are lost. Open it on first use or in "
    'worker_init_fn, or pass start_method="fork".'
)


class Imports(NamedTuple):
    """What unpickling a program will import."""

    files: dict[str, str]
    """The files of the modules that it refers to."""
    has_users_code: bool


class _ProgramPickler(TaskPickler):
    """Pickles what a worker keeps, where it matters that a copy behaves as the original does."""

    def __init__(self, file: IO[bytes], buffer_callback: Callable[[Any], Any] | None) -> None:
        super().__init__(file, buffer_callback)
        self.warnings: dict[str, None] = {}
        self._views = MappedViews(keep_writable=True)
        self._tensor = _loaded("torch", "Tensor") or ()
        self._hdf5_array = _loaded("h5py", "Dataset")
        # A function such as ``random.random`` is a method of one, and must follow the worker's own.
        self._global_generators = {
            id(_loaded(*place)): place for place in _GLOBAL_GENERATORS if _loaded(*place)
        }

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._global_generators:
            return _imported, self._global_generators[id(value)]
        if issubclass(kind, io.TextIOWrapper) and value not in (sys.stdout, sys.stderr):
            self.warnings[_TEXT_FILE.format(getattr(value, "name", ""))] = None
        if issubclass(kind, self._tensor):
            if value.is_cpu and str(value.layout) == "torch.strided" and value.is_shared():
                self.warnings[_SHARED_TENSOR] = None
            if kind is self._tensor:
                return self._views.reduce_tensor(value)
        if kind is self._hdf5_array and value and value.file.driver in DRIVERS_WITH_A_PATH:
            return open_hdf5_array, (os.path.abspath(value.file.filename), value.name)
        return super().reducer_override(value)

    def _reduce_array(self, array: Array) -> Any:
        mapped = map_behind(array) if array.flags.writeable else None
        if mapped is None:
            return super()._reduce_array(array)
        _, owner = mapped
        reduced = self._views.reduce_array(array, owner)
        if reduced is NotImplemented and array.size and getattr(owner, "mode", "") != "c":
            self.warnings[_WRITABLE_MAP] = None
        return reduced


def _loaded(module: str, name: str) -> Any:
    """Return an attribute of a module, or ``None`` if nobody has imported that module."""
    return getattr(sys.modules.get(module), name, None)


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def dump(
    program: Any, file: IO[bytes], buffer_callback: Callable[[Any], Any] | None = None
) -> Imports:
    """Write a program for ``load``, and warn of what a copy would change."""
    pickler = _ProgramPickler(file, buffer_callback)
    pickler.dump_with_code_ids(program)
    if not any(str(name).startswith(_FRONT_DOORS) for name in pickler.modules):
        for message in pickler.warnings:
            warnings.warn(message, stacklevel=1)
    names = {name for module in pickler.modules if module for name in with_parents(module)}
    files = {name: _loaded(name, "__file__") for name in names if _loaded(name, "__file__")}
    packages = {name.partition(".")[0] for name in names}
    return Imports(files, bool(pickler.by_value or packages - _NO_USERS_CODE))


def load(file: IO[bytes], buffers: Iterable[Any] | None = None) -> Any:
    return load_with_code_ids(pickle.Unpickler(file, buffers=buffers))


def dumps(program: Any) -> bytes:
    try:
        file = io.BytesIO()
        dump(program, file)
        return file.getvalue()
    except Exception as error:
        error.add_note("The dataset and its functions must be picklable to reach the workers.")
        raise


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
