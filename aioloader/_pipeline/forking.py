"""What the consumer's thread does under ``start_method="fork"``."""

import contextlib
from collections.abc import Callable

from aioloader._pipeline.indexed import IndexedPlanner
from aioloader._pipeline.plan import Planner
from aioloader._workers import Crew, Program, pool_can_run


def check_start_method(start_method: object, workers: int | None, executor: object) -> bool:
    """Tell whether the workers are to be forked, or raise if they cannot be."""
    if start_method not in ("spawn", "fork"):
        raise ValueError(f'start_method must be "spawn" or "fork", not {start_method!r}.')
    if start_method == "spawn":
        return False
    if executor is not None:
        raise ValueError("start_method is for our own pool. An executor starts its own workers.")
    if workers != 0 and not pool_can_run():
        raise ValueError(
            'start_method="fork" needs the shared-memory pool, which runs only on Linux with '
            "memfd_create. Leave it out, or pass num_workers=0."
        )
    return True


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
