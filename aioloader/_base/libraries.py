"""Installed libraries: importing optional ones, and telling their code from the user's own."""

import contextlib
import functools
import importlib
import os
import site
import sys
import sysconfig
from importlib.machinery import ExtensionFileLoader, PathFinder
from pathlib import Path
from typing import Any

from aioloader._base.mapping import libc


def require(module: str, *, extra: str, purpose: str, install: str = "") -> Any:
    """Import an optional module, or say how to ``install`` it, if not by its own name."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        wanted = install or package
        raise ModuleNotFoundError(
            f"{purpose} needs {wanted}. Install it with `pip install {wanted}`, or install "
            f'aioloader with all of its extra: `pip install ".[{extra}]"` in a clone.',
            name=package,
        ) from None


def link(package: str, extension: str) -> None:
    """Load a package's large extension ahead of its import, which would hold the GIL for that."""
    if sys.platform != "linux" or package in sys.modules:
        return
    found = PathFinder.find_spec(package)
    if found is None or not found.submodule_search_locations:
        return
    spec = PathFinder.find_spec(extension, found.submodule_search_locations)
    if spec is not None and isinstance(spec.loader, ExtensionFileLoader):
        # ctypes lets go of the GIL for the call. The import reports any failure.
        libc().dlopen(os.fsencode(spec.loader.path), sys.getdlopenflags())


@functools.cache
def library_folders() -> tuple[str, ...]:
    """Return the folders that hold nothing but installed code, each with a final separator."""
    ours = os.path.dirname(os.path.dirname(__file__))
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    spellings = {spell(one) for one in [ours, *folders] for spell in (str, os.path.realpath)}
    return tuple(os.path.join(folder, "") for folder in spellings)


def is_installed(path: str) -> bool:
    """Return whether a module's file is a library's, wherever on ``sys.path`` it was installed.

    Outside the usual folders, an installer's record must list it. The user's own project may be
    on ``PYTHONPATH`` too, and edits to it must be noticed.
    """
    if not path.endswith(".py"):
        return True
    for spelling in dict.fromkeys([path, os.path.realpath(path)]):
        if spelling.startswith(library_folders()):
            return True
        for folder in Path(spelling).parents:
            if spelling.removeprefix(os.path.join(folder, "")) in _recorded_modules(folder):
                return True
    return False


@functools.cache
def _recorded_modules(folder: Path) -> frozenset[str]:
    """Return the Python files that the distributions installed in a folder say they put there."""
    paths: list[str] = []
    with contextlib.suppress(OSError):
        for record in folder.glob("*.dist-info/RECORD"):
            lines = record.read_text("utf-8", "replace").splitlines()
            paths += [line.partition(",")[0] for line in lines]
    return frozenset(path for path in paths if path.endswith(".py"))


def file_version(name: str | None, path: str) -> str | None:
    """Identify the file of an installed module. Return ``None`` for one of the user's own."""
    with contextlib.suppress(OSError):
        if is_installed(path):
            status = os.stat(path)
            return f"{name} {status.st_size} {status.st_mtime_ns}"
    return None


@functools.cache
def installed_version(name: str | None) -> str | None:
    """Identify an installed module that is imported. Return ``None`` for one of the user's own."""
    path = getattr(sys.modules.get(name or ""), "__file__", None)
    if path is None:
        return sys.version if name in sys.builtin_module_names else None
    return file_version(name, path)
