"""Modules that are still being imported, which a new interpreter must not import again."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any


def with_parents(module: str) -> Iterator[str]:
    return itertools.accumulate(module.split("."), "{}.{}".format)


def unfinished_modules(name: str) -> list[Any]:
    """Return those of a module and its packages that are still being imported."""
    modules = map(sys.modules.get, with_parents(name))
    return [
        one for one in modules if getattr(getattr(one, "__spec__", None), "_initializing", False)
    ]
