"""Timing the steps that make a batch: the read, each map and the collation."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypeAlias

from aioloader._base.text import function_name

READ, COLLATE, BATCH_MAP = "read", "collate", "batch_map"

StepFigures: TypeAlias = tuple[str, int, float]
"""A step's name, calls and seconds."""


@dataclass(slots=True)
class StepTotal:
    calls: int = 0
    seconds: float = 0.0


class StepTimes:
    """The calls and seconds of each step. One thread at a time writes them, and any may read.

    A step that is timed from ``begin`` to ``end`` is not charged for the steps timed inside it.
    """

    __slots__ = ("counted", "totals")

    def __init__(self) -> None:
        self.totals: defaultdict[str, StepTotal] = defaultdict(StepTotal)
        self.counted = 0.0
        """The seconds that have been charged to any step."""

    def begin(self) -> float:
        return perf_counter() - self.counted

    def end(self, name: str, began: float, calls: int = 1) -> None:
        seconds, total = perf_counter() - self.counted - began, self.totals[name]
        total.calls += calls
        total.seconds += seconds
        self.counted += seconds

    def add(self, figures: Iterable[StepFigures]) -> None:
        """Add what was timed elsewhere, or what ran at the same time as other steps."""
        for name, calls, seconds in figures:
            total = self.totals[name]
            total.calls += calls
            total.seconds += seconds

    def figures(self) -> tuple[StepFigures, ...]:
        return tuple([(name, one.calls, one.seconds) for name, one in self.totals.copy().items()])


_OUTSIDE_A_LOADER = StepTimes()
STEP_TIMES: ContextVar[StepTimes] = ContextVar("aioloader.steps", default=_OUTSIDE_A_LOADER)
"""Where the current worker or thread counts its steps."""


def step_name(function: Callable[..., Any], earlier: Container[str]) -> str:
    """Return a name for a map that none of the ``earlier`` steps of its chain has."""
    name = first = function_name(function)
    if name == "<lambda>" and (code := getattr(inspect.unwrap(function), "__code__", None)):
        name = first = f"<lambda> at line {code.co_firstlineno}"
    number = 1
    while name in earlier or name in (READ, COLLATE, BATCH_MAP):
        name = f"{first} #{(number := number + 1)}"
    return name
