"""The settings of the script's interpreter, which a new one lacks."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from aioloader._workers.processes.output import LogSetup


class Interpreter(NamedTuple):
    """The script's path, warning filters and logging. Unpickling it imports no user's code."""

    path: list[str]
    filters: list[tuple[Any, ...]]
    """As in ``warnings.filters``, with each category's full name in its place."""
    authkey: bytes | None
    logs: LogSetup

    @classmethod
    def current(cls) -> Self:
        process = sys.modules.get("multiprocessing.process")
        return cls(
            path=[entry or os.getcwd() for entry in sys.path if isinstance(entry, str)],
            filters=[
                (action, message, _names(category), module, line)
                for action, message, category, module, line in _filters_in_force()
            ],
            authkey=None if process is None else bytes(process.current_process().authkey),
            logs=LogSetup.current(),
        )

    @contextlib.contextmanager
    def adopting(self) -> Iterator[None]:
        """Give this process the settings, around the unpickling of the program."""
        sys.path[:] = self.path
        if self.authkey is not None:
            import multiprocessing  # Workers do more at their start once it is imported.

            multiprocessing.current_process().authkey = self.authkey
        # The script may have made warnings errors only after its imports, which are repeated now.
        _set_filters([one for one in self.filters if one[0] != "error"])
        yield
        _set_filters(self.filters)


class _ByName(type):
    """Makes stand-ins for warning categories, whose modules may be slow to import, or unneeded."""

    names: frozenset[str]

    def __subclasscheck__(cls, subclass: type) -> bool:
        return not cls.names.isdisjoint(_names(subclass.__mro__))


def _names(category: type | tuple[type, ...]) -> frozenset[str]:
    categories = category if isinstance(category, tuple) else (category,)
    return frozenset(f"{one.__module__}.{one.__name__}" for one in categories)


def _filters_in_force() -> list[Any]:
    # In free-threaded Python, ``catch_warnings`` keeps its filters in a context variable.
    if getattr(sys.flags, "context_aware_warnings", False):
        return list(warnings._get_filters())  # type: ignore[attr-defined]
    return list(warnings.filters)


def _set_filters(filters: list[tuple[Any, ...]]) -> None:
    warnings.resetwarnings()
    warnings.filters.extend(  # type: ignore[attr-defined]
        (action, message, _ByName("Category", (Warning,), {"names": names}), module, line)
        for action, message, names, module, line in filters
    )
