"""The async libraries, imported at their first use.

Together they take as long to import as NumPy, and a worker process needs none of them. A module
that names them in annotations needs ``from __future__ import annotations``.
"""

import contextlib
import importlib
import sys
from typing import TYPE_CHECKING, Any

__all__ = ["aiofiles", "anyio", "asyncio", "from_thread", "preload", "to_thread"]


class _Deferred:
    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, attribute: str) -> Any:
        value = getattr(importlib.import_module(self.__name), attribute)
        setattr(self, attribute, value)
        return value


if TYPE_CHECKING:
    import asyncio

    import aiofiles
    import anyio
    from anyio import from_thread, to_thread
else:
    aiofiles, anyio, asyncio = map(_Deferred, ("aiofiles", "anyio", "asyncio"))
    from_thread, to_thread = map(_Deferred, ("anyio.from_thread", "anyio.to_thread"))


def preload(*modules: str) -> None:
    """Import these now if the program has asyncio: later, that would stall its running loop."""
    if "asyncio" in sys.modules:
        for module in modules:
            with contextlib.suppress(ImportError):  # The import at its first use reports it.
                importlib.import_module(module)
