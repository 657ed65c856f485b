"""The node behind ``mix``. A planner picks the source of each row, and this routes the keys."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

import numpy as np

from aioloader._base.arrays import grouped
from aioloader._base.waiting import hold_together
from aioloader._data.display import listed
from aioloader._data.keys import Keys, as_list, source_salt
from aioloader._data.node import Identity, Node
from aioloader._data.routing import Route, Router


class Pick(NamedTuple):
    """The key of one row of a mix."""

    part: int
    epoch: int
    """The epoch that this source is in."""
    key: Any


class MixNode(Router):
    """The rows of several named sources. Those of a nested mix are named ``outer/inner``."""

    def __init__(self, sources: Mapping[str, Node]) -> None:
        super().__init__(list(sources.values()))
        self.names = list(sources)

    def describe(self) -> str:
        sources = list(zip(self.names, self.parts, strict=True))
        return "mix({" + listed(sources, lambda one: f"{one[0]!r}: {one[1].describe()}") + "})"

    def identity(self) -> Identity:
        return Identity()

    @property
    def is_sized(self) -> bool:
        return False

    def route(self, keys: Keys) -> list[Route]:
        picks, routes = as_list(keys), []
        for part, rows in grouped(np.array([pick.part for pick in picks], np.int64)):
            _, epochs, own = zip(*(picks[row] for row in rows.tolist()), strict=True)
            branches = {epoch: source_salt(self.names[part], epoch) for epoch in set(epochs)}
            inner = np.array(own, np.int64) if isinstance(own[0], int) else list(own)
            routes.append(Route(part, inner, rows, np.array([branches[one] for one in epochs])))
        return routes

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        return hold_together([self.parts[one.part].hold(one.keys) for one in self.route(keys)])

    def name_of(self, key: Pick) -> Any:
        return self.names[key.part], self.parts[key.part].name_of(key.key)

    def locate(self, key: Pick) -> str | None:
        return self.parts[key.part].locate(key.key)
