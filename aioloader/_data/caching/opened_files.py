"""Recording the files and modules that maps open, and telling later whether they have changed.

An audit hook sees what Python opens, which covers Pillow, NumPy, pandas, sqlite3 and imports. It
does not see what compiled code opens by itself, as pyarrow, OpenCV and tokenizers do.
"""

import contextlib
import functools
import importlib.util
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple
from urllib.parse import unquote

from xxhash import xxh3_128_digest

from aioloader._base.libraries import is_installed, library_folders

_MOST_HASHED_BYTES = 16 << 20
_MOST_CARRIED = 32
_WRITES = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_TRUNC
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/etc/", "/run/", "/var/run/")
_SOURCE_PRINTERS = ("linecache", "tokenize")
"""These modules read source code to print a warning or a traceback."""
_OUR_OWN_READERS = (
    "aioloader._storage",
    "aioloader._formats",
    "aioloader._data.caching",
    "aioloader._base.libraries",
)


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
        return _CURRENT.get(None) or next(iter(_for_all_threads), None)

    @contextlib.contextmanager
    def running(self, *, all_threads: bool = False) -> Iterator[None]:
        """Record in this context, or with ``all_threads`` in the whole process."""
        _add_hook()
        token = _CURRENT.set(self)
        _for_all_threads.extend([self] * all_threads)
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
        if path not in self.read and _may_hold_data(path) and (file := _as_it_is(path)):
            self.read[path] = file
            self._databases.update([path] * is_database)

    def inputs(self) -> list[OpenedFile]:
        """Return the files that were read, but not those that the maps wrote, made or removed."""
        inputs = [file for path, file in self.inherited.items() if path not in self.read]
        for path, file in list(self.read.items()):
            if path in self.written or (now := _as_it_is(path)) is None:
                continue
            if now == file:
                inputs.append(file._replace(digest=_digest_of(file)))
            elif min(now.size, file.size) >= 0 and path not in self._databases:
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
        earlier, unchanged = [], True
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
    if now is None or now[:3] == file[:3]:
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
        return whole.startswith("/run/media/")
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
    recording = Recording.current()
    if recording is None or not isinstance(path := arguments[0], str | bytes | os.PathLike):
        return
    frame = sys._getframe(1)
    caller = str(frame.f_globals.get("__name__"))
    if caller in _SOURCE_PRINTERS or _is_for_a_reader(frame):
        return
    is_database = event != "open"
    if is_database and (text := os.fsdecode(path)).startswith("file:"):
        path = unquote(text.removeprefix("file:").removeprefix("//").partition("?")[0])
    recording.saw(
        os.fsencode(path),
        writes=not is_database and bool(arguments[2] & _WRITES),
        imports=caller.startswith(("importlib._bootstrap", "_frozen_importlib")),
        is_database=is_database,
    )


def _is_for_a_reader(frame: FrameType | None) -> bool:
    """Tell whether a file is opened for this package's own storage, and not for a map."""
    while frame is not None:
        if (module := str(frame.f_globals.get("__name__"))).startswith("aioloader."):
            return module.startswith(_OUR_OWN_READERS)
        frame = frame.f_back
    return False
