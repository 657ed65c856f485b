"""Finds the local files that a path, a pattern or a folder names. Every function blocks."""

import glob
import os
from collections.abc import Callable, Iterator

from aioloader._storage.errors import NotFoundError, from_os_error
from aioloader._storage.local.file import LocalFile
from aioloader._storage.patterns import as_path, expand_braces, has_wildcard, is_hidden


def find_paths(text: str, cwd: str) -> list[str]:
    """Return the absolute paths that a path or a pattern names."""
    root, rest = _split_at_existing(as_path(text), cwd)
    return [path for name in expand_braces(rest) for path in _matches(name, root)]


def list_folder(folder: str, wanted: Callable[[str], bool]) -> dict[str, LocalFile]:
    """Return the wanted files at any depth, sorted by relative path, without hidden ones."""
    try:
        paths = sorted(filter(wanted, _walk(folder, "", frozenset())))
    except OSError as error:
        raise from_os_error(error, error.filename or folder) from None
    return {path: LocalFile.at(os.path.join(folder, path)) for path in paths}


def _walk(folder: str, prefix: str, ancestors: frozenset[tuple[int, int]]) -> Iterator[str]:
    status = os.stat(folder)
    if (identity := (status.st_dev, status.st_ino)) in ancestors:  # A link leads in a circle.
        return
    with os.scandir(folder) as listing:
        children = [child for child in listing if not is_hidden(child.name)]
    for child in children:
        if child.is_dir():
            yield from _walk(child.path, f"{prefix}{child.name}/", ancestors | {identity})
        else:
            yield prefix + child.name


def _split_at_existing(pattern: str, cwd: str) -> tuple[str, str]:
    """Split off the longest start that exists, in which brackets and braces are plain text."""
    head, rest = pattern, ""
    while head and not os.path.lexists(os.path.join(cwd, head)):
        is_last = head == pattern  # After a final slash, which must stay, the last name is empty.
        head, name = os.path.split(head)
        rest = name if is_last else os.path.join(name, rest)
    return os.path.join(cwd, head) if head else cwd, rest


def _matches(pattern: str, root: str) -> list[str]:
    path = absolute(pattern, root)
    root, pattern = _split_at_existing(pattern, root)
    if not has_wildcard(pattern):
        return [path]
    matches = (absolute(name, root) for name in glob.iglob(pattern, root_dir=root, recursive=True))
    files = sorted({match for match in matches if not os.path.isdir(match)})
    if not files:
        raise NotFoundError(f"No file matches the pattern {path}")
    return files


def absolute(path: str, cwd: str) -> str:
    joined = os.path.join(cwd, path) if path else cwd
    # Folding ".." away would change the meaning of a path through a symbolic link.
    return joined if os.pardir in joined.split(os.sep) else os.path.normpath(joined)
