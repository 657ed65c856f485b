"""What the consumer's thread does under ``start_method="fork"``."""

import contextlib
from collections.abc import Callable

from aioloader._pipeline.indexed import IndexedPlanner
from aioloader._pipeline.plan import Planner
from aioloader._workers import Crew, Program


def forker(
    crew: Crew, planner: Planner, program: Callable[[], Program]
) -> Callable[[], None] | None:
    """Return the function that forks a crew, if it is one that needs that."""
    if (fork_crew := getattr(crew, "fork", None)) is None:
        return None

    def fork() -> None:
        # The length is taken here, since ``__len__`` too may use a handle of this thread's.
        if isinstance(planner, IndexedPlanner):
            with contextlib.suppress(Exception):  # It may need set_epoch. Planning tries again.
                planner._pinned = planner._layout()
        fork_crew(program())

    return fork
