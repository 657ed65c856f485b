"""What the plan stage draws its steps from."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from aioloader._datasets import Dataset
from aioloader._datasets.awaiting import Awaiter
from aioloader._order import State
from aioloader._pipeline.meter import Meter
from aioloader._pipeline.recipe import Task


class Step(NamedTuple):
    """One batch to be."""

    task: Task
    after: Callable[[], State]
    """The loader's state once this batch is delivered."""
    padded: int = 0
    member: int | None = None
    """The worker that must build it, if not just any."""


@dataclass(frozen=True)
class Lookahead:
    """How far fetching should run ahead of building, in steps."""

    steps: int = 0
    stride: int | None = None
    """How many are fetched together, if not as many as are built together."""


class Plan(Protocol):
    """The steps of one epoch."""

    @property
    def lookahead(self) -> Lookahead: ...

    async def take(self, count: int) -> Sequence[Step]:
        """Return about ``count`` more steps: at least one, until there are none."""

    def final(self) -> State:
        """Return the state once every step is delivered."""


class Planner(Protocol):
    """Knows a loader's order, and makes a ``Plan`` for each pass."""

    @property
    def dataset(self) -> Dataset:
        """What the tasks' keys refer to."""

    @property
    def residents(self) -> Sequence[object]:
        """The users' objects whose ``__aenter__`` is to be honoured."""

    def length(self) -> int:
        """Return the steps of a whole epoch. It may block."""

    def start(self, epoch: int) -> State:
        """Return the state at the start of an epoch. It may block."""

    def accept(self, state: State) -> State:
        """Return the state to go on from, or raise ``StateError``. It may block."""

    def carried_over(self, state: State | None, epoch: int) -> State | None:
        """Return how ``epoch`` starts after a pass that stopped at ``state``, if not afresh."""

    def plan(
        self, state: State | None, epoch: int, awaiter: Awaiter, meter: Meter
    ) -> AbstractAsyncContextManager[Plan]:
        """Open the data, and go on from ``state``, or else from the start of ``epoch``."""
