"""Local files: finding them, reading one, and writing one whole.

A file is opened for each read, so that no descriptor outlives a call. The functions here block.
"""

import contextlib
import glob
import itertools
import os
import stat
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from typing import BinaryIO, Self

import aiofiles
import anyio
import msgspec
import numpy as np
from anyio import to_thread

from aioloader._base import native
from aioloader._base.errors import DataError
from aioloader._base.work import in_lists
from aioloader._storage.errors import (
    FolderError,
    NotFoundError,
    changed,
    check_range,
    from_os_error,
)
from aioloader._storage.patterns import as_path, expand_braces, has_wildcard, is_hidden

CHUNK_BYTES = 2 << 20

_SMALL_FILE_BYTES = 256 << 10
"""Up to this mean size, reading files together saves more than the copy that parts them costs."""


class LocalFile(msgspec.Struct, frozen=True, gc=False):
    """One version of a file, known by its size and the time of its last change.

    A listing may make a million, and a struct is several times cheaper than a dataclass.
    """

    name: str
    size: int
    modified: int

    @classmethod
    def at(cls, path: str) -> Self:
        """Find the file at this absolute path, blocking."""
        try:
            status = os.stat(path)
        except OSError as error:
            raise from_os_error(error, path) from None
        if stat.S_ISDIR(status.st_mode):
            raise FolderError(
                f"{path} is a folder. Name the files in it, as in {os.path.join(path, '*')!r}."
            )
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{path} is a pipe, a socket or a device. Save it to a file first.")
        return cls(path, status.st_size, status.st_mtime_ns)

    @property
    def version(self) -> str:
        return f"{self.size}-{self.modified}"

    @property
    def remote(self) -> bool:
        return False

    def restricted(self, extents: Sequence[tuple[int, int]]) -> Self:
        return self

    def read(self, start: int, length: int) -> bytes:
        check_range(self.name, self.size, start, length)
        with self.opened() as fd:
            return read_exactly(fd, start, length, self.name)

    async def aread(self, start: int, length: int) -> bytes:
        return await to_thread.run_sync(self.read, start, length)

    async def chunks(
        self, *, keep: bool = True, start: int = 0, sparing: bool = False
    ) -> AsyncGenerator[bytes, None]:
        with contextlib.ExitStack() as stack:
            try:
                with anyio.CancelScope(shield=True):  # Or nobody closes what the thread opens.
                    reader = await aiofiles.open(self.name, "rb", buffering=0)
                # Closing through aiofiles is a wait, which a cancelled task would skip.
                stack.enter_context(reader._file)  # type: ignore[attr-defined]
                await reader.seek(start)
                left = self.size - start
                while left:
                    chunk = await reader.read(min(left, CHUNK_BYTES))
                    self._compare(os.fstat(reader.fileno()))
                    if not chunk:
                        raise changed(self.name, "it was cut short")
                    left -= len(chunk)
                    yield chunk
            except OSError as error:
                raise from_os_error(error, self.name) from None

    async def sibling(self, name: str) -> "LocalFile":
        return await to_thread.run_sync(LocalFile.at, self.beside(name))

    def known_beside(self, path: str, size: int, version: str | None) -> "LocalFile":
        """Return a file in or under this one's folder, as ``Storage.known`` describes."""
        name, modified = self.beside(path), (version or "").partition("-")[2]
        if not modified.isdecimal():
            return LocalFile(name, size, LocalFile.at(name).modified)
        return LocalFile(name, size, int(modified))

    def beside(self, name: str) -> str:
        return os.path.join(os.path.dirname(self.name), name)

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        """Lend a descriptor. Leaving raises unless what was read is still this version."""
        try:
            fd = os.open(self.name, os.O_RDONLY)
            try:
                yield fd
                self._compare(os.fstat(fd))
            finally:
                os.close(fd)
        except OSError as error:
            raise from_os_error(error, self.name) from None

    def verify(self) -> None:
        """Raise unless the path still holds this version."""
        try:
            self._compare(os.stat(self.name))
        except OSError as error:
            raise from_os_error(error, self.name) from None

    def _compare(self, status: os.stat_result) -> None:
        if status.st_size != self.size:
            raise changed(self.name, f"it had {self.size} bytes and now has {status.st_size}")
        if status.st_mtime_ns != self.modified:
            raise changed(self.name, "it was written again")


def read_exactly(fd: int, start: int, length: int, name: str) -> bytes:
    data = os.pread(fd, length, start)
    while len(data) < length:  # One call returns 2 GiB at most.
        more = os.pread(fd, length - len(data), start + len(data))
        if not more:
            raise changed(name, "it was cut short")
        data += more
    return data


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """Lend a new file that takes the place of ``path`` once it is whole."""
    folder, name = os.path.split(path)
    partial = os.path.join(folder, f".{name[:200]}.{os.urandom(6).hex()}")
    try:
        with open(partial, "xb") as file:
            yield file
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise


def write_whole(path: str, data: bytes) -> None:
    try:
        with replacing(path) as file:
            file.write(data)
    except OSError as error:
        raise from_os_error(error, path) from None


def find_files(text: str, cwd: str) -> Iterator[LocalFile | str]:
    """Yield the files that a path or a pattern names, and the paths of folders that it names."""
    root, rest = _split_at_existing(as_path(text), cwd)
    for name in expand_braces(rest):
        path = absolute(name, root)
        folder, pattern = _split_at_existing(name, root)
        if has_wildcard(pattern):
            files = _matches(pattern, folder)
            if not files:
                raise NotFoundError(f"No file matches the pattern {path}")
            yield from files
            continue
        try:
            yield LocalFile.at(path)
        except FolderError:
            yield path


def list_folder(folder: str, wanted: Callable[[str], bool]) -> dict[str, LocalFile]:
    """Return the wanted files at any depth, sorted by relative path, without hidden ones."""
    try:
        paths = sorted(filter(wanted, _walk(folder, "", frozenset())))
    except OSError as error:
        raise from_os_error(error, error.filename or folder) from None
    start = os.path.join(folder, "")
    files = _files_at([start + path for path in paths], skip_folders=False)
    return dict(zip(paths, files, strict=True))


def _files_at(paths: list[str], *, skip_folders: bool) -> list[LocalFile]:
    """Do ``LocalFile.at`` for each path, with the compiled core if there is one."""
    files: list[LocalFile] = []
    for some in in_lists(paths):
        versions = np.full((len(some), 2), -1, np.int64)
        if native.compiled is not None:
            native.compiled.stat_files(_joined(some), versions)
        found = map(LocalFile, some, *versions.T.tolist())
        if versions[:, 0].min() >= 0:
            files += found
            continue
        for file in found:
            try:
                files.append(file if file.size >= 0 else LocalFile.at(file.name))
            except FolderError:
                if not skip_folders:
                    raise
    return files


def read_small_files(files: Sequence[LocalFile]) -> list[bytes] | None:
    """Return these files' contents, read by the compiled core with the GIL released once.

    ``None`` means that there is no core, that the files are large, or that a read failed, which
    ``LocalFile.read`` explains.
    """
    edges = [0, *itertools.accumulate(file.size for file in files)]
    if native.compiled is None or edges[-1] > _SMALL_FILE_BYTES * len(files):
        return None
    try:
        versions = np.array([(file.size, file.modified) for file in files], np.int64)
    except OverflowError:  # A file's date is centuries away.
        return None
    contents = np.empty(edges[-1], np.uint8).data
    if native.compiled.read_files(_joined([file.name for file in files]), versions, contents):
        return None
    return [bytes(contents[start:end]) for start, end in itertools.pairwise(edges)]


def _joined(paths: list[str]) -> bytes:
    return os.fsencode("\0".join([*paths, ""]))


def subfolders(folder: str, relative: str) -> list[str]:
    """Return the names of the folders at a path from this one, without listing their files."""
    path = os.path.normpath(os.path.join(folder, relative)) if relative else folder
    try:
        with os.scandir(path) as listing:
            return [child.name for child in listing if child.is_dir()]
    except OSError as error:
        raise from_os_error(error, path) from None


def _walk(folder: str, prefix: str, ancestors: frozenset[tuple[int, int]]) -> list[str]:
    status = os.stat(folder)
    identity = status.st_dev, status.st_ino
    if identity in ancestors:  # A link leads in a circle.
        return []
    paths, folders = [], []
    with os.scandir(folder) as listing:
        for child in listing:
            if is_hidden(child.name):
                continue
            if child.is_dir():
                folders.append(child)
            else:
                paths.append(prefix + child.name)
    for child in folders:
        paths += _walk(child.path, f"{prefix}{child.name}/", ancestors | {identity})
    return paths


def _split_at_existing(pattern: str, cwd: str) -> tuple[str, str]:
    """Split off the longest start that exists, in which brackets and braces are plain text."""
    head, rest = pattern, ""
    while head and not os.path.lexists(os.path.join(cwd, head)):
        is_last = head == pattern  # After a final slash, which must stay, the last name is empty.
        head, name = os.path.split(head)
        rest = name if is_last else os.path.join(name, rest)
    return os.path.join(cwd, head) if head else cwd, rest


def _matches(pattern: str, root: str) -> list[LocalFile]:
    names, start = glob.iglob(pattern, root_dir=root, recursive=True), os.path.join(root, "")
    if absolute(pattern, root) == start + pattern:  # Then no match needs to be normalised either.
        paths = {start + name for name in names}
    else:
        paths = {absolute(name, root) for name in names}
    return _files_at(sorted(paths), skip_folders=True)


def absolute(path: str, cwd: str) -> str:
    joined = os.path.join(cwd, path) if path else cwd
    # Folding ".." away would change the meaning of a path through a symbolic link.
    if os.pardir in joined and os.pardir in joined.split(os.sep):
        return joined
    return os.path.normpath(joined)
