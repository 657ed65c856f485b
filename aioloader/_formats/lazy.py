"""A source whose format is imported at its first use."""

import importlib
from operator import attrgetter
from typing import Any


class Lazy:
    """Names a source or a parser, so that a loader's thread imports it, and not the caller's."""

    def __init__(self, module: str, name: str, *arguments: Any, **options: Any) -> None:
        self._recipe = module, name, arguments, options

    @property
    def value(self) -> Any:
        if "_made" not in vars(self):
            module, name, arguments, options = self._recipe
            kind = attrgetter(name)(importlib.import_module(f"aioloader._formats.{module}"))
            vars(self).setdefault("_made", kind(*arguments, **options))  # Threads may race.
        return vars(self)["_made"]
