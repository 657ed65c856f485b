"""Making what a script has set in modules hold in a worker, which imports them afresh."""

import sys
import threading
import types
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from aioloader._base.fallback import log_fallback
from aioloader._workers.pickling import hazards, libraries
from aioloader._workers.pickling.modules import (
    Writer,
    is_users,
    names_in_script,
    own_dict,
    writers_in,
)
from aioloader._workers.pickling.snapshots import (
    LOST,
    Change,
    Comparer,
    Dumps,
    Recorder,
    attributes_of,
)

WAYS_OUT = 'Set it in worker_init_fn, keep it on the dataset, or pass start_method="fork".'


class ModuleSettings(NamedTuple):
    """The caller's module-level values. Unpickling them imports nothing of the user's."""

    modules: dict[str, tuple[str | None, dict[str, Any]]]
    """For each module, its file and the snapshots of its values."""
    flags: tuple[dict[str, bytes | None], set[str]] | None
    script_names: set[str]


def record(dumps: Dumps) -> ModuleSettings:
    """Take a snapshot of the user's modules, and of well-known settings of libraries."""
    modules, recorder = {}, Recorder(dumps)
    for name, module in sys.modules.copy().items():
        if is_users(module) or (name in libraries.MODULE_SETTINGS and module):
            values = attributes_of(module)
            # A package's submodules are no settings, and the workers may need none of them.
            names = [
                one for one in values if values[one] is not sys.modules.get(f"{name}.{one}", ...)
            ]
            chosen = {one: values[one] for one in names if libraries.is_setting(name, one)}
            modules[name] = own_dict(module).get("__file__"), recorder.record_all(chosen)
    flags = libraries.parsed_flags()
    pickled = flags and ({name: dumps(one) for name, one in flags[0].items()}, flags[1])
    return ModuleSettings(modules, pickled, names_in_script())


def _without_own_state(changes: list[Change], writers: list[Writer]) -> list[Change]:
    """Leave out the state that a module's functions must build again in each process.

    What one function writes travels together or not at all, since a flag may say that a handle is
    open. Nor does a lone record that something has run once, whose effect lies elsewhere.
    """
    kept = dict(enumerate(changes))
    for names, is_lazy in writers:
        steps = {f".{name}" for name in names}
        written = {at: one for at, one in enumerate(changes) if not steps.isdisjoint(one.path)}
        only_records = all(one.value is True or type(one.value) is set for one in written.values())
        if any(one.value is LOST for one in written.values()) or (is_lazy and only_records):
            for at, one in written.items():
                if is_lazy:
                    kept.pop(at, None)
                elif at in kept:
                    kept[at] = one._replace(value=LOST)
    return list(kept.values())


class _Importer:
    """In a worker, restores each module's settings as soon as it has been imported."""

    def __init__(
        self, settings: ModuleSettings, dumps: Dumps, loads: Callable[[bytes], Any]
    ) -> None:
        self._settings = settings
        self._waiting = dict(settings.modules)
        self._flag_values: dict[str, Any] | None = None
        self._loads = loads
        self._comparer = Comparer(dumps, loads)
        self._thread = threading.local()
        self.left_behind: list[str] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._waiting and not (self._settings.flags and name == libraries.ABSL):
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
            # Its code must now pickle by name, as it did in the caller.
            vars(module.__spec__)["_initializing"] = False
            self.restore_imported()

    def restore_imported(self) -> None:
        self._thread.importing = True  # Unpickling a value may import more.
        try:
            while ready := [name for name in self._waiting if name in sys.modules]:
                for name in ready:
                    file, snapshots = self._waiting.pop(name, (None, {}))
                    if snapshots and own_dict(sys.modules[name]).get("__file__") == file:
                        self._restore(sys.modules[name], snapshots)
            self._restore_flags()
        finally:
            self._thread.importing = False

    def _restore_flags(self) -> None:
        if self._settings.flags is None or libraries.absl_flags() is None:
            return
        pickles, scripts = self._settings.flags
        if self._flag_values is None:
            self._flag_values = {name: self._loads(one) for name, one in pickles.items() if one}
        libraries.set_flags(self._flag_values, scripts)

    def _restore(self, module: types.ModuleType, snapshots: dict[str, Any]) -> None:
        self._comparer.classes.clear()
        if not (changes := list(self._comparer.attributes(module, snapshots, ()))):
            return
        homes = {module, *(sys.modules.get(one.__module__) for one in self._comparer.classes)}
        writers = [one for home in filter(is_users, homes) for one in writers_in(home)]
        changes = _without_own_state(changes, writers)
        lost = [one for one in changes if one.value is LOST or not _applied(one)]
        self.left_behind += [module.__name__ + "".join(one.path) for one in lost]
        if told := [module.__name__ + "".join(one.path) for one in lost if self._matters(one)]:
            hazards.report(
                f"The script has changed {', '.join(told[:8])}, but the workers keep what the "
                f"import gave, since a new value is too large or cannot be pickled. {WAYS_OUT}"
            )

    def _matters(self, lost: Change) -> bool:
        if not lost.certain:
            return lost.path[0][1:] in self._settings.script_names
        # Private values and new attributes are most often caches and handles.
        return not lost.is_new and not any(step.startswith("._") for step in lost.path)


def _applied(change: Change) -> bool:
    try:
        change.apply(change.value)
    except Exception:
        log_fallback("A module's value cannot be set, so it stays as it was imported.")
        return False
    return True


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


def restore(
    settings: ModuleSettings, dumps: Dumps, loads: Callable[[bytes], Any]
) -> Callable[[], None]:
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
