"""Deciding which steps at the start of a pipeline run in worker processes."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from aioloader._workers import pool_can_run
from aioloader.mindspore import config
from aioloader.mindspore._steps import Map, Step

POOL_ROWS = 20_000
"""With no map, an epoch of fewer rows is over before worker processes would have started."""

TRANSFORM_POOL_ROWS = 256
"""From this many rows an epoch, MindSpore's own transforms repay the forking of workers."""


class StepPlacement(NamedTuple):
    """Where one pass runs its steps."""

    loader_steps: int
    """How many of the steps the loader runs. The rest run on its output, in this process."""
    workers: int = 0
    start_method: Literal["spawn", "fork"] = "spawn"


def place(steps: Sequence[Step], rows: int, parallelism: int) -> StepPlacement:
    maps = {number: step for number, step in enumerate(steps) if isinstance(step, Map)}
    if not maps:
        return StepPlacement(len(steps), parallelism if rows >= POOL_ROWS else 0)
    forks = config.get_multiprocessing_start_method() == "fork" and pool_can_run()
    if any(step.processes for step in maps.values()):
        return StepPlacement(len(steps), parallelism, "fork" if forks else "spawn")
    # MindSpore's C++ transforms hold the GIL when Python calls them, so only processes can spread
    # them over the cores. The user's functions stay in this process, whose state they may change.
    rest = list(itertools.dropwhile(lambda number: not maps[number].runs_users_code, maps))
    # A cache finds a row by its number, which only the loader knows.
    cached = any(maps[number].cache for number in rest)
    if not forks or rows < TRANSFORM_POOL_ROWS or len(rest) == len(maps) or cached:
        return StepPlacement(len(steps))
    return StepPlacement(rest[0] if rest else len(steps), parallelism, "fork")
