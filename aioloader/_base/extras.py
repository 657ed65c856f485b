"""Optional dependencies, imported on use."""

import importlib
import os
import sys
from importlib.machinery import ExtensionFileLoader, PathFinder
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
        raise ModuleNotFoundError(
            f"{purpose} needs {package}. Install it with `pip install {install or package}`, "
            f'or install aioloader with its extra: `pip install ".[{extra}]"` in a clone.',
            name=package,
        ) from None


def link(package: str, extension: str) -> None:
    """Load a package's large extension ahead of its import, which would hold the GIL for that."""
    if sys.platform != "linux" or package in sys.modules:
        return
    if (found := PathFinder.find_spec(package)) and (folders := found.submodule_search_locations):
        spec = PathFinder.find_spec(extension, folders)
        if spec and isinstance(spec.loader, ExtensionFileLoader):
            # The import reports any failure.
            libc().dlopen(os.fsencode(spec.loader.path), sys.getdlopenflags())
