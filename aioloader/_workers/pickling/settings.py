"""Making what a script has set in modules hold in a worker, which imports them afresh."""

import pickle
import sys
import threading
import types
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from aioloader._workers.pickling import libraries
from aioloader._workers.pickling.modules import (
    functions_of,
    globals_assigned_by,
    is_users,
)
from aioloader._workers.pickling.snapshots import (
    Dumps,
    Recorder,
    Restorer,
    attributes_of,
    is_complete,
)

WAYS_OUT = 'Set it in worker_init_fn, keep it on the dataset, or pass start_method="fork".'


class Settings(NamedTuple):
    """The caller's module-level values."""

    modules: dict[str, tuple[str | None, bytes]]
    """By module, its file and its pickled snapshots, which only a worker that imports it reads."""
    flags: tuple[dict[str, bytes | None], set[str]] | None


def record(dumps: Dumps) -> Settings:
    """Take a snapshot of the user's modules, and of well-known settings of libraries."""
    modules = {}
    for name, module in sys.modules.copy().items():
        if is_users(module) or (name in libraries.MODULE_SETTINGS and module):
            values = attributes_of(module)
            names = libraries.MODULE_SETTINGS.get(name, values)
            recorder = Recorder(name, dumps)
            snapshots = {one: recorder.record(values[one]) for one in names if one in values}
            modules[name] = (_file_of(module), pickle.dumps(snapshots))
    if (flags := libraries.parsed_flags()) is None:
        return Settings(modules, None)
    return Settings(modules, ({name: dumps(one) for name, one in flags[0].items()}, flags[1]))


def _file_of(module: Any) -> str | None:
    file: str | None = object.__getattribute__(module, "__dict__").get("__file__")
    return file


class _Importer:
    """In a worker, restores each module's settings as soon as it has been imported."""

    def __init__(self, settings: Settings, dumps: Dumps, loads: Callable[[bytes], Any]) -> None:
        self._waiting = dict(settings.modules)
        self._flags = settings.flags
        self._flag_values: dict[str, Any] | None = None
        self._loads = loads
        self._restorer = Restorer(dumps, loads)
        self._thread = threading.local()
        self.left_behind: list[str] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._waiting and not (self._flags and name == libraries.ABSL):
            return None
        others = (one for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        spec = next(filter(None, (one.find_spec(name, path, target) for one in others)), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def execute(self, loader: Any, module: types.ModuleType) -> None:
        """Run a module. Restoring waits for the outermost import, as the script's changes did."""
        nested = getattr(self._thread, "importing", False)
        self._thread.importing = True
        try:
            loader.exec_module(module)
        finally:
            self._thread.importing = nested
        if not nested:
            self.restore_imported()

    def restore_imported(self) -> None:
        self._thread.importing = True  # Unpickling a value may import more.
        try:
            while ready := [name for name in self._waiting if name in sys.modules]:
                for name in ready:
                    file, data = self._waiting.pop(name, (None, b""))
                    if data and _file_of(sys.modules[name]) == file:
                        self._restore(name, pickle.loads(data))
            self._restore_flags()
        finally:
            self._thread.importing = False

    def _restore_flags(self) -> None:
        if self._flags is None or libraries.absl_flags() is None:
            return
        pickles, scripts = self._flags
        if self._flag_values is None:
            self._flag_values = {name: self._loads(one) for name, one in pickles.items() if one}
        libraries.set_flags(self._flag_values, scripts)

    def _restore(self, name: str, snapshots: dict[str, Any]) -> None:
        module = sys.modules[name]
        values = attributes_of(module)
        groups = [
            globals_assigned_by(function.__code__)
            for value in values.values()
            for function in functions_of(value)
            if function.__globals__ is vars(module)
        ]
        # A function that opens a handle may also set a flag which says so. Neither travels.
        for group in groups:
            if not all(is_complete(snapshots.get(one)) for one in group):
                self.left_behind += [f"{name}.{one}" for one in group]
                snapshots = {key: one for key, one in snapshots.items() if key not in group}
        self._restorer.restore_attributes(module, snapshots, name)
        lost, self._restorer.lost = self._restorer.lost, []
        self.left_behind += [path for path, _ in lost]
        # What is private, or has no value here at all, is most often a cache or a handle.
        if told := [path for path, differs in lost if differs and "._" not in path[len(name) :]]:
            warnings.warn(
                f"The script has changed {', '.join(told)}, but the workers keep the value from "
                f"the import, since the new one is too large or cannot be pickled. {WAYS_OUT}",
                stacklevel=1,
            )


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, importer: _Importer) -> None:
        self._loader = loader
        self._importer = importer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: types.ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._importer.execute(self._loader, module)


def _installed() -> _Importer | None:
    return next((one for one in sys.meta_path if isinstance(one, _Importer)), None)


def restore(settings: Settings, dumps: Dumps, loads: Callable[[bytes], Any]) -> Callable[[], None]:
    """Apply settings now and on later imports. Call the result after unpickling the program."""
    if previous := _installed():
        sys.meta_path.remove(previous)
    importer = _Importer(settings, dumps, loads)
    sys.meta_path.insert(0, importer)
    importer.restore_imported()
    return importer.restore_imported


def left_behind() -> list[str] | None:
    """Return the paths of the values that did not arrive, or ``None`` if nothing was pickled."""
    importer = _installed()
    return None if importer is None else importer.left_behind
