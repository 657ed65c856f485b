"""What a function's code shows that it will use once it runs: names, imports and variables."""

import dis
import functools
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType

from aioloader._base.libraries import file_version

_ENVIRONMENT_READERS = {"environ", "getenv"}
_SETS_NO_SAMPLE = re.compile(
    r"(SLURM|OMPI|PMIX?|MASTER|TORCHELASTIC)_.*|(.*_)?(RANK|WORLD_SIZE|VISIBLE_DEVICES)"
    r"|HOME|HOSTNAME|TMPDIR"
)
"""These variables differ between ranks, which must still agree on what they have cached."""


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def names_in(code: CodeType) -> list[str]:
    """Return, sorted, the globals and attributes that some code names."""
    return sorted({name for one in _with_nested(code) for name in one.co_names})


def variables_in(code: CodeType) -> list[tuple[str, str]]:
    """Return the environment variables that some code names, with their present values."""
    if _ENVIRONMENT_READERS.isdisjoint(names_in(code)):
        return []
    texts = {text for one in _with_nested(code) for text in one.co_consts if type(text) is str}
    names = [text for text in texts if text.isidentifier() and not _SETS_NO_SAMPLE.fullmatch(text)]
    return sorted((name, os.environ[name]) for name in names if name in os.environ)


def late_imports(code: CodeType, package: str | None) -> list[tuple[str, str]]:
    """Return each module that some code imports, with its version. Nothing is imported here.

    A module of the user's own counts by its text, and brings in those that it imports in turn.
    """
    versions: dict[str, str] = {}
    pending = list(_imported_by(code, package))
    while pending:
        name = pending.pop()
        if name in versions or (spec := _find(name)) is None or not spec.has_location:
            continue
        assert spec.origin is not None
        if (version := file_version(name, spec.origin)) is not None:
            versions[name] = version
            continue
        try:
            text = Path(spec.origin).read_bytes()
            versions[name] = hashlib.sha256(text).hexdigest()
            is_package = spec.submodule_search_locations is not None
            pending += _imported_in(text, name if is_package else name.rpartition(".")[0])
        except (OSError, SyntaxError, ValueError):
            continue  # The import itself reports this, if it is ever reached.
    return sorted(versions.items())


@functools.lru_cache(256)
def _imported_in(text: bytes, package: str) -> list[str]:
    return list(_imported_by(compile(text, "<module>", "exec"), package))


def _imported_by(code: CodeType, package: str | None) -> Iterator[str]:
    """Yield the modules that some code imports, their packages, and names that may be either."""
    for one in _with_nested(code):
        if dis.opmap["IMPORT_NAME"] not in one.co_code[::2]:
            continue
        steps = [step for step in dis.get_instructions(one) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname != "IMPORT_NAME":
                continue
            level, members = steps[at - 2].argval, steps[at - 1].argval
            try:
                name = importlib.util.resolve_name("." * level + step.argval, package)
            except ImportError:
                continue
            yield from (f"{name}.{member}" for member in members or ())
            while name:
                yield name
                name = name.rpartition(".")[0]


def _find(name: str) -> ModuleSpec | None:
    """Find a module, whether or not it is imported, without importing its package."""
    package, _, last = name.rpartition(".")
    if not package:
        if name == "__main__" or name in sys.stdlib_module_names:
            return None
        try:
            return importlib.util.find_spec(name)
        except ValueError:  # A module that was put into sys.modules with no spec.
            return None
    parent = _find(package)
    if parent is None or not parent.submodule_search_locations:
        return None
    return PathFinder.find_spec(last, list(parent.submodule_search_locations))
