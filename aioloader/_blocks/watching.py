"""Noticing changes in what maps depend on: the files that they open, and their own settings.

An audit hook sees what Python opens, which covers Pillow, NumPy, pandas, sqlite3 and imports. It
does not see what compiled code opens by itself, as pyarrow, OpenCV and tokenizers do. Settings are
watched by a look of bounded cost at the objects that the maps refer to.
"""

import collections
import contextlib
import functools
import importlib.util
import itertools
import logging
import os
import pickle
import random
import stat
import sys
import time
import types
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple
from urllib.parse import unquote

from xxhash import xxh3_128_digest

from aioloader._base.fingerprint import names_in, variables_in
from aioloader._base.libraries import installed_version, is_installed, library_folders

_MOST_HASHED_BYTES = 16 << 20
_MOST_CARRIED = 32
"""A map that opens a file for each sample must not make every block depend on them all."""
_WRITES = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_TRUNC
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/etc/", "/run/", "/var/run/")
_SOURCE_PRINTERS = ("linecache", "tokenize")
"""These modules read source code to print a warning or a traceback."""
_OUR_OWN_READERS = (
    "aioloader._storage",
    "aioloader._formats",
    "aioloader._blocks",
    "aioloader._data.cache",
    "aioloader._base.libraries",
)

_MOST_VALUES = 2000
_MOST_ITEMS = 64
_FREE_SECONDS = 0.05
_SHARE_OF_TIME = 0.05
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_CONTAINERS = (list, tuple, set, frozenset, collections.deque, dict)
_GENERATORS = ("numpy.random", "Generator"), ("numpy.random", "RandomState"), ("torch", "Generator")
_RANDOM_NAMES = {"random", "Random", "SystemRandom", "default_rng", "RandomState", "urandom"}
_RANDOM_NAMES |= {"secrets", "uuid4"}


class OpenedFile(NamedTuple):
    """A file as it was when a map opened it."""

    path: bytes
    """As the map spelled it, so that a folder can be moved with the files that it refers to."""
    size: int
    """It is -1 for a file that was not there."""
    modified: int
    digest: bytes = b""
    """Of the content, by which a file that was written again or copied still counts as the same."""
    is_carried: bool = False
    """Whether it was opened for an earlier block."""


class Recording:
    """The files that maps open while one block is computed."""

    def __init__(self, *, modules: bool) -> None:
        self._wants_modules = modules
        self.read: dict[bytes, OpenedFile] = {}
        self.modules: set[bytes] = set()
        self.written: set[bytes] = set()
        self.inherited: dict[bytes, OpenedFile] = {}
        """What the blocks of an earlier cache, which were read for this one, depend on."""
        self._databases: set[bytes] = set()

    @staticmethod
    def current() -> "Recording | None":
        """Return the recording of this context, or else one that covers the whole process."""
        return _CURRENT.get(None) or next(iter(_for_all_threads), None)

    @contextlib.contextmanager
    def running(self, *, all_threads: bool = False) -> Iterator[None]:
        """Record in this context, or with ``all_threads`` in the whole process."""
        _add_hook()
        token = _CURRENT.set(self)
        if all_threads:
            _for_all_threads.append(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)
            if all_threads:
                _for_all_threads.remove(self)

    def saw(self, path: bytes, *, writes: bool, imports: bool, is_database: bool) -> None:
        if writes:
            self.written.add(path)
            return
        if imports:
            with contextlib.suppress(ValueError):
                path = os.fsencode(importlib.util.source_from_cache(os.fsdecode(path)))
            if not self._wants_modules or is_installed(os.fsdecode(path)):
                return
            self.modules.add(path)
        if path in self.read or not _may_hold_data(path):
            return
        file = _as_it_is(path)
        if file is not None:
            self.read[path] = file
            if is_database:
                self._databases.add(path)

    def inputs(self) -> list[OpenedFile]:
        """Return the files that were read, but not those that the maps wrote, made or removed."""
        inputs = [file for path, file in self.inherited.items() if path not in self.read]
        for path, file in list(self.read.items()):
            now = None if path in self.written else _as_it_is(path)
            if now is None:
                continue
            if now == file:
                inputs.append(file._replace(digest=_digest_of(file)))
            elif now.size >= 0 and file.size >= 0 and path not in self._databases:
                # Someone else changed it meanwhile, so the block is recorded as already stale. A
                # database is opened in one way to read or write, so its change may be the map's.
                inputs.append(file)
        return inputs


class EarlierFiles:
    """The files that maps opened for this process's first blocks, and all their modules.

    A map may keep what it loaded, such as a vocabulary, and never open the file again. So each
    later block depends on these too.
    """

    def __init__(self) -> None:
        self._files: dict[bytes, OpenedFile] = {}

    @classmethod
    def at_open(cls, maps: str, recording: Recording) -> "EarlierFiles":
        """Start with what these maps opened when this dataset, or an earlier one, was opened.

        A validation set finds the vocabulary loaded that the training set's first sample needed.
        """
        earlier = cls()
        known = _seen_at_open.get(maps, {})
        earlier._files = {path: file for path, file in known.items() if not _has_changed(file)}
        earlier.added_to(recording)
        _seen_at_open[maps] = dict(earlier._files)
        return earlier

    def added_to(self, recording: Recording) -> tuple[list[OpenedFile], bool]:
        """Return all that a block depends on, and whether the earlier files are as they were."""
        own = {file.path: file for file in recording.inputs()}
        earlier = []
        unchanged = True
        for path, file in list(self._files.items()):
            if path in own or path in recording.written:
                self._files.pop(path, None)
            elif _has_changed(file):
                unchanged = False
            else:
                earlier.append(file)
        for path, file in own.items():
            if file.size >= 0 and (len(self._files) < _MOST_CARRIED or path in recording.modules):
                self._files[path] = file._replace(is_carried=True)
        return [*own.values(), *earlier], unchanged


_seen_at_open: dict[str, dict[bytes, OpenedFile]] = {}


def first_changed(files: Iterable[OpenedFile]) -> OpenedFile | None:
    """Return a file that is no longer as it was recorded, if there is one. It blocks."""
    return next(filter(_has_changed, files), None)


def _has_changed(file: OpenedFile) -> bool:
    now = _as_it_is(file.path)
    if now is None or (now.size, now.modified) == (file.size, file.modified):
        return False
    if now.size < 0:
        # If its folder has gone too, the maps may well find the file under another mount point.
        return not file.is_carried and os.path.isdir(os.path.dirname(file.path) or b".")
    return now.size != file.size or not file.digest or _digest_of(now) != file.digest


def _as_it_is(path: bytes) -> OpenedFile | None:
    """Describe a file, or its absence. Return ``None`` for a folder, a device or a pipe."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return OpenedFile(path, -1, 0)
    if not stat.S_ISREG(status.st_mode):
        return None
    return OpenedFile(path, status.st_size, status.st_mtime_ns)


def _digest_of(file: OpenedFile) -> bytes:
    if not 0 <= file.size <= _MOST_HASHED_BYTES:
        return b""
    return _content_digest(os.path.abspath(file.path), file.size, file.modified)


@functools.lru_cache(256)
def _content_digest(path: bytes, size: int, modified: int) -> bytes:
    try:
        with open(path, "rb") as file:
            digest = xxh3_128_digest(file.read())
            return digest if os.fstat(file.fileno()).st_mtime_ns == modified else b""
    except OSError:
        return b""


def _may_hold_data(path: bytes) -> bool:
    """Leave out libraries, and the settings and credentials that change without changing data."""
    hidden_in_home = os.path.join(os.path.expanduser("~"), ".")
    whole = os.path.abspath(os.fsdecode(path))
    if whole.startswith((*library_folders(), *_SYSTEM_FOLDERS)):
        return whole.startswith("/run/media/")  # Removable disks are mounted there.
    if whole.endswith("/huggingface/token"):
        return False
    return not whole.startswith(hidden_in_home) or whole.startswith(f"{hidden_in_home}cache/")


_CURRENT: ContextVar[Recording] = ContextVar("aioloader.opened_files")
_for_all_threads: list[Recording] = []


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_hook)


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" and event != "sqlite3.connect":
        return
    recording, path = Recording.current(), arguments[0]
    if recording is None or not isinstance(path, str | bytes | os.PathLike):
        return
    frame = sys._getframe(1)
    caller = str(frame.f_globals.get("__name__"))
    if caller in _SOURCE_PRINTERS or _is_for_a_reader(frame):
        return
    is_database = event != "open"
    if is_database and os.fsdecode(path).startswith("file:"):
        address = os.fsdecode(path).partition("?")[0]
        path = unquote(address.removeprefix("file:").removeprefix("//"))
    recording.saw(
        os.fsencode(path),
        writes=not is_database and bool(arguments[2] & _WRITES),
        imports=caller.startswith(("importlib._bootstrap", "_frozen_importlib")),
        is_database=is_database,
    )


def _is_for_a_reader(frame: types.FrameType | None) -> bool:
    """Tell whether a file is opened for this package's own storage, and not for a map."""
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("aioloader."):
            return module.startswith(_OUR_OWN_READERS)
        frame = frame.f_back
    return False


class MapWatch:
    """Watches the user's maps and datasets, from the process that runs its loader.

    What they do to themselves while they run, such as count their calls, is no change.
    """

    def __init__(self, maps: Sequence[object]) -> None:
        self._home = os.getpid()
        self._maps = maps
        self._seen = _glance(self._maps)
        self.may_draw = _may_draw(self._maps)
        """Whether the maps show signs of a random generator."""
        self._began, self._spent = time.monotonic(), 0.0
        self.has_run = False
        """Whether the maps have computed a block in this process."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_home": 0, "_maps": []}  # Coroutines stay with the loader.

    @property
    def is_home(self) -> bool:
        """Whether this is the process that the script runs in, and not a worker."""
        return self._home == os.getpid()

    def may_look_again(self) -> bool:
        """Tell whether there is time for a look. A loop over all indices gets only a few."""
        allowed = _FREE_SECONDS + _SHARE_OF_TIME * (time.monotonic() - self._began)
        return self.is_home and self._spent < allowed

    def saw_a_change(self, maps: Sequence[object]) -> bool:
        """Tell whether the maps may have been changed since the last call, and watch from here.

        A copy in another process has nothing to compare with, since objects count by address.
        """
        was_home, seen = self.is_home, self._seen
        began = time.thread_time()
        self._home, self._maps = os.getpid(), maps
        self._seen = _glance(maps)
        self._spent += time.thread_time() - began
        self.has_run &= was_home
        return was_home and self._seen != seen

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Take whatever changes meanwhile for the maps' own doing."""
        try:
            yield
        finally:
            if self.is_home:
                self._seen, self.has_run = _glance(self._maps), True


def _glance(maps: Iterable[object]) -> int:
    """Return a number that changes when a setting of these maps does, though not only then."""
    return hash(tuple(map(_summary, _reachable(maps))))


def _may_draw(maps: Iterable[object]) -> bool:
    """Tell whether these maps hold a random generator, or name a way to make one."""
    generators: list[type] = [random.Random]
    for module, name in _GENERATORS:
        generators += filter(None, [getattr(sys.modules.get(module), name, None)])
    return any(
        issubclass(type(value), tuple(generators))
        or (type(value) is types.CodeType and not _RANDOM_NAMES.isdisjoint(names_in(value)))
        for value in _reachable(maps)
    )


def _summary(value: Any) -> object:
    kind = type(value)
    if kind is int:
        return kind, hex(value)  # -1 and -2 hash alike.
    if kind in _PLAIN:
        return kind, value
    return len(value) if kind in _CONTAINERS else id(value)


def _reachable(maps: Iterable[object]) -> Iterator[Any]:
    """Yield what the maps refer to, the nearest first."""
    queue, seen = collections.deque(maps), set()
    for _ in range(_MOST_VALUES):
        if not queue:
            return
        value = queue.popleft()
        yield value
        if type(value) not in _PLAIN and id(value) not in seen:
            seen.add(id(value))
            queue.extend(_referred_to(value))


def _referred_to(value: Any) -> list[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        return _used_by(value)
    if kind is types.MethodType:
        return [value.__func__, value.__self__]
    if kind is types.BuiltinMethodType:
        return [value.__self__]
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if issubclass(kind, dict):
        return _first_items(dict.values(value))
    if kind in _CONTAINERS:
        return _first_items(value)
    if issubclass(kind, type):
        if installed_version(value.__module__) is not None:
            return []
        members = vars(value).copy()
        members.pop("__slotnames__", None)  # Pickling an instance adds this to its class.
        return [*members.values(), *value.__bases__]
    if issubclass(kind, types.ModuleType | logging.Logger):
        return []
    with contextlib.suppress(AttributeError):
        return [kind, object.__getattribute__(value, "__dict__")]
    return [kind]


def _first_items(container: Iterable[Any]) -> list[Any]:
    try:
        return list(itertools.islice(container, _MOST_ITEMS))
    except RuntimeError:  # Another thread is changing it, which its length shows.
        return []


def _used_by(function: types.FunctionType) -> list[Any]:
    """Return a function's defaults and closure, and the globals of one that is the user's own."""
    used: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            used.append(cell.cell_contents)
    code, scope = function.__code__, function.__globals__
    if installed_version(scope.get("__name__")) is not None:
        return used
    names = names_in(code)
    used += [code, *(scope[name] for name in names if name in scope)]
    for module in [one for one in used if type(one) is types.ModuleType]:
        if installed_version(module.__name__) is None:
            used += [vars(module)[name] for name in names if name in vars(module)]
    return [*used, repr(variables_in(code))]


def generator_states() -> tuple[Any, ...]:
    """Return the states of the global generators of Python, NumPy and torch."""
    states: list[Any] = [random.getstate()]
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random is not None:
        states.append(pickle.dumps(numpy_random.get_state(legacy=False)))
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    if generator is not None:
        states.append(generator.get_state().numpy().tobytes())
    return tuple(states)
