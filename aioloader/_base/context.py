"""What the engine tells the layers below it without passing arguments through user code."""

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(slots=True)
class Traffic:
    """What storage did for one loader."""

    bytes_fetched: int = 0
    cache_hits: int = 0
    retries: int = 0
    blocked: float = 0.0
    """Seconds that synchronous code stood waiting for it."""

    def add(self, other: "Traffic") -> None:
        self.bytes_fetched += other.bytes_fetched
        self.cache_hits += other.cache_hits
        self.retries += other.retries


TRAFFIC: ContextVar[Traffic] = ContextVar("aioloader.traffic")

CONCURRENCY: ContextVar[int] = ContextVar("aioloader.concurrency", default=64)
"""The most reads that the current loader may have in flight."""

LOADER: ContextVar[object] = ContextVar("aioloader.loader", default=None)
"""Stands for the current loader, in its pipeline and in every thread that it starts."""

ON_A_LOOP: ContextVar[bool] = ContextVar("aioloader.on_a_loop", default=False)
"""Whether the current pass is for ``async for``."""

EXPENDABLE: ContextVar[bool] = ContextVar("aioloader.expendable", default=False)
"""Whether this process may die without harm, because its work would be done again.

Only then may files be memory-mapped: touching a file that was cut short is a SIGBUS.
"""


def traffic() -> Traffic:
    """Return the current loader's counters, or throwaway ones outside a loader."""
    return TRAFFIC.get(None) or Traffic()
