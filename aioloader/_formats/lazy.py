"""A source whose format is imported at its first use."""

import importlib
from operator import attrgetter
from typing import Any


class Lazy:
    """Describes a source or a parser, which is imported and made when ``value`` is first read.

    That happens on a loader's thread, so a slow import never stalls the caller's event loop.
    """

    def __init__(self, module: str, name: str, *arguments: Any, **options: Any) -> None:
        self._call = module, name, arguments, options

    @property
    def value(self) -> Any:
        if "_value" not in vars(self):
            module, name, arguments, options = self._call
            kind = attrgetter(name)(importlib.import_module(f"aioloader._formats.{module}"))
            vars(self).setdefault("_value", kind(*arguments, **options))  # Threads may race.
        return vars(self)["_value"]
