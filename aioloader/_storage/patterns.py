"""What a user may write in place of a list of files: globs and brace ranges."""

import fnmatch
import os
import re
from collections.abc import Iterable
from urllib.parse import unquote, urlsplit

from aioloader._storage.protocol import Files

MAX_NAMES = 10_000_000

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_LOGIN = re.compile(r"[A-Za-z]{2}:/+[^/:]*:[^/]*@")
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_WILDCARD = re.compile(r"[*?[]")


def as_texts(files: Files) -> list[str]:
    """Return each path, URL or pattern as text."""
    single = isinstance(files, str | bytes | os.PathLike) or not isinstance(files, Iterable)
    texts = []
    for item in [files] if single else list(files):  # type: ignore[arg-type]
        if not isinstance(item, str | bytes | os.PathLike):
            raise TypeError(
                f"files takes a path, a URL or a list of them, not {type(item).__name__}."
            )
        text = os.fsdecode(item)
        if not is_remote(text) and _LOGIN.search(text):  # Errors about a path would quote it.
            raise ValueError(
                "A path looks like a URL with a password. A URL must start with its scheme and two "
                "slashes, as in https://, so pass it as a str and not through pathlib."
            )
        texts.append(text)
    if not texts:
        raise ValueError("The list of files is empty. Name at least one path or URL.")
    return texts


def is_remote(text: str) -> bool:
    return bool(_SCHEME.match(text)) and not text.lower().startswith("file://")


def is_web(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def has_wildcard(text: str) -> bool:
    """Tell whether a path or URL is a glob.

    In a web address, ``?`` starts the query and ``[`` an IPv6 host, so only ``*`` counts.
    """
    return "*" in text.partition("?")[0] if is_web(text) else bool(_WILDCARD.search(text))


def is_literal(files: Files, cwd: str = os.curdir) -> bool:
    """Return whether this is one path or URL, and not a list or a pattern."""
    if not isinstance(files, str | bytes | os.PathLike):
        return False
    text = os.fsdecode(files)
    if not has_wildcard(text) and not _BRACES.search(text):
        return True
    return not is_remote(text) and os.path.lexists(os.path.join(cwd, as_path(text)))


def expand_braces(text: str) -> list[str]:
    """Expand ``{008..011}`` and ``{a,b}`` as a shell would."""
    names, done = [""], 0
    for match in _BRACES.finditer(text):
        first, last, choices = match.groups()
        count = abs(int(last) - int(first)) + 1 if first else choices.count(",") + 1
        if count * len(names) > MAX_NAMES:
            raise ValueError(f"The braces {match[0]} make more than {MAX_NAMES:,} file names.")
        parts = _numbers(first, last) if first else choices.split(",")
        names = [name + text[done : match.start()] + part for name in names for part in parts]
        done = match.end()
    return [name + text[done:] for name in names]


def _numbers(first: str, last: str) -> list[str]:
    padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
    width = max(len(first), len(last)) if padded else 0
    step = 1 if int(first) <= int(last) else -1
    return [str(n).zfill(width) for n in range(int(first), int(last) + step, step)]


def as_path(text: str) -> str:
    """Return the path that a local name stands for, with ``~`` and ``file://`` resolved."""
    if not text.lower().startswith("file://"):
        return os.path.expanduser(text)
    host, slash, path = text[len("file://") :].partition("/")
    if host not in ("", "localhost"):
        raise ValueError(
            f"A URL names the host {urlsplit(text).hostname!r}. A local file is file:///path."
        )
    return unquote(slash + path)


def is_hidden(name: str) -> bool:
    return name.startswith(".")


def is_data_file(path: str) -> bool:
    """Return whether a path within a folder holds data, by the rule of Spark and pyarrow.

    Names such as ``_SUCCESS`` and ``_temporary`` are a writer's own. ``_id=1`` is a partition.
    """
    return not any(name.startswith("_") and "=" not in name for name in path.split("/"))


def glob_matches(pattern: str, path: str) -> bool:
    """Return whether ``glob.glob(pattern, recursive=True)`` would find a file at this path."""
    return _names_match(pattern.split("/"), path.split("/"))


def _names_match(patterns: list[str], names: list[str]) -> bool:
    if not patterns or not names:
        return not patterns and not names
    pattern, name = patterns[0], names[0]
    if pattern == "**":
        if _names_match(patterns[1:] or ["*"], names):
            return True
        return not is_hidden(name) and _names_match(patterns, names[1:])
    if is_hidden(name) and not is_hidden(pattern):
        return False
    return fnmatch.fnmatchcase(name, pattern) and _names_match(patterns[1:], names[1:])
