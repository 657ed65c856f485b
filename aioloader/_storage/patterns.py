"""The names that users give for files: paths, URLs, globs and braces, and how to show them."""

import fnmatch
import itertools
import math
import os
import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote

from braceexpand import braceexpand

from aioloader._storage.protocol import Files

MAX_NAMES = 10_000_000

_SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss", "azure", "adl", "hf", "http", "https")
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}")
_WILDCARD = re.compile(r"[*?[]")

_LOGIN_AFTER_A_SCHEME = re.compile(r"[A-Za-z]{2}:/+[^/:]*:[^/]*@")
"""A URL with a password whose start is damaged, as pathlib does by dropping a slash."""
_SECRET_WITH_NO_SCHEME = re.compile(
    r"""
    (?! /[^/] | \.\.?/ | ~ )               # These starts are plainly a path's.
    (?: (?: [^/]* //+ )? [^/:]* : .* @     # user:password@host, alone or after http//
      | .* \? [\w-]+ =                     # host/file?signature=
    )
    """,
    re.VERBOSE | re.DOTALL,
)


class URL(NamedTuple):
    """The parts of a remote file's name. The query and the login may be secrets."""

    scheme: str
    host: str
    path: str
    query: str
    login: str


def split_url(url: str) -> URL:
    """Return a URL's parts, or raise a ``ValueError`` that quotes nothing but its scheme.

    ``urlsplit`` will not do: an object's key may hold ``?`` and ``#``, which it would cut off.
    """
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme not in _SCHEMES:
        raise ValueError(
            f"{scheme}:// is not a known kind of URL. Use s3://, gs://, az://, hf://, "
            "http://, https://, file:// or a path."
        )
    query = login = ""
    if is_web(url):
        rest, _, query = rest.partition("#")[0].partition("?")
    host, _, path = rest.partition("/")
    if is_web(url):
        login, _, host = host.rpartition("@")
        if re.search(r":(?!\d+$)[^]]*$", host):  # It may be half of a password.
            raise ValueError("A URL has a bad port. In a password, write / ? # as %2F %3F %23.")
    elif ":" in host:
        raise ValueError(f"Keys go in storage_options, and not in a {scheme}:// URL.")
    if not host:
        raise ValueError(f"A URL has no host or bucket. It must follow {scheme}:// at once.")
    return URL(scheme, host, path, query, login)


def safe_name(location: str | bytes | os.PathLike[str]) -> str:
    """Return a path or URL as it may be shown, with no login or query. It does no I/O."""
    text, invalid = os.fsdecode(location), "<an invalid URL>"
    if not is_remote(text):
        is_suspect = _LOGIN_AFTER_A_SCHEME.search(text) or _SECRET_WITH_NO_SCHEME.match(text)
        return invalid if is_suspect else text
    try:
        url = split_url(text)
    except ValueError:  # Opening it will say what is wrong.
        return invalid
    return f"{url.scheme}://{url.host}/{url.path}"


def as_texts(files: Files, cwd: str) -> list[str]:
    """Return each path, URL or pattern as text, or raise for what is none of them."""
    is_one = isinstance(files, str | bytes | os.PathLike) or not isinstance(files, Iterable)
    texts = []
    for item in [files] if is_one else list(files):  # type: ignore[arg-type]
        if not isinstance(item, str | bytes | os.PathLike):
            raise TypeError(
                f"files takes a path, a URL or a list of them, not {type(item).__name__}."
            )
        texts.append(os.fsdecode(item))
    if not texts:
        raise ValueError("The list of files is empty. Name at least one path or URL.")
    if any(_is_malformed_url(text, cwd) for text in texts):
        raise ValueError(
            "A path looks like a URL with a password or a query. A URL must start with its scheme "
            "and two slashes, as in https://, and be a str, since pathlib drops one slash. If it "
            "is a path after all, start it with ./ instead."
        )
    return texts


def _is_malformed_url(text: str, cwd: str) -> bool:
    """Return whether a name would be taken for a path, whose errors would quote its secret."""
    if is_remote(text):
        return False
    if _LOGIN_AFTER_A_SCHEME.search(text):
        return True
    if not _SECRET_WITH_NO_SCHEME.match(text):
        return False
    # A local name such as 12:00/icon@2x.png has the same form.
    first_name = text.partition("/")[0]
    return not (first_name and os.path.lexists(os.path.join(cwd, first_name)))


def is_remote(text: str) -> bool:
    return bool(_SCHEME.match(text)) and not _is_file_url(text)


def is_web(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def _is_file_url(text: str) -> bool:
    return text.lower().startswith("file://")


def as_path(text: str) -> str:
    """Return the path that a local name stands for, with ``~`` and ``file://`` resolved."""
    if not _is_file_url(text):
        return os.path.expanduser(text)
    host, slash, path = text[len("file://") :].partition("/")
    if host not in ("", "localhost"):
        raise ValueError("A file:// URL names another host. A local file is file:///path.")
    return unquote(slash + path)


def has_wildcard(text: str) -> bool:
    """Return whether a path or URL is a glob.

    In a web address, ``?`` starts the query and ``[`` an IPv6 host, so only ``*`` counts.
    """
    if is_web(text):
        return "*" in text.partition("?")[0]
    return bool(_WILDCARD.search(text))


def is_literal(files: Files, cwd: str = os.curdir) -> bool:
    """Return whether this is one path or URL, and not a list or a pattern."""
    if not isinstance(files, str | bytes | os.PathLike):
        return False
    text = os.fsdecode(files)
    if not has_wildcard(text) and "{" not in text:
        return True
    if not is_remote(text) and os.path.lexists(os.path.join(cwd, as_path(text))):
        return True
    return not has_wildcard(text) and expand_braces(text) == [text]


def expand_braces(text: str) -> list[str]:
    """Expand ``{008..011}`` and ``{a,b}`` as a shell would. Unpaired braces are plain text."""
    if "{" not in text:
        return [text]
    # braceexpand builds each range whole before it gives a name, so a typing error in one must be
    # caught ahead of it.
    lengths = (
        abs(int(last) - int(first)) // (int(step or 1) or 1) + 1
        for first, last, step in _RANGE.findall(text)
    )
    if math.prod(lengths) <= MAX_NAMES:
        try:
            names = list(itertools.islice(braceexpand(text, escape=False), MAX_NAMES + 1))
        except ValueError:  # The braces are unbalanced.
            return [text]
        if len(names) <= MAX_NAMES:
            return names
    raise ValueError(f"The braces in {safe_name(text)} make more than {MAX_NAMES:,} file names.")


def is_hidden(name: str) -> bool:
    return name.startswith(".")


def is_data_file(path: str) -> bool:
    """Return whether a path within a folder holds data, by the rule of Spark and pyarrow.

    Names such as ``_SUCCESS`` and ``_temporary`` are a writer's own. ``_id=1`` is a partition.
    """
    return not any(name.startswith("_") and "=" not in name for name in path.split("/"))


def glob_matches(pattern: str, path: str) -> bool:
    """Return whether ``glob.glob(pattern, recursive=True)`` would find a file at this path.

    The standard library has this as ``glob.translate`` only from Python 3.13.
    """
    return _names_match(pattern.split("/"), path.split("/"))


def _names_match(patterns: list[str], names: list[str]) -> bool:
    if not patterns or not names:
        return not patterns and not names
    pattern, name = patterns[0], names[0]
    if pattern == "**":
        # It stands for no folder, or for this one and maybe more. At the end it takes any file.
        if _names_match(patterns[1:] or ["*"], names):
            return True
        return not is_hidden(name) and _names_match(patterns, names[1:])
    if is_hidden(name) and not is_hidden(pattern):
        return False
    return fnmatch.fnmatchcase(name, pattern) and _names_match(patterns[1:], names[1:])
