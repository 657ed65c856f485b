"""Going through all the rows of a node in order, while later blocks are being fetched."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import Awaitable, Callable

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.layout import Layout
from aioloader._base.waiting import task_group
from aioloader._data.node import Node
from aioloader._storage.scheduler import current_scheduler, one_place_in_line


async def scan(node: Node, layout: Layout, visit: Callable[[Indices], Awaitable[None]]) -> None:
    """Await ``visit(keys)`` for each block in turn, with that block's bytes held.

    Where blocks are costly to fetch, one shuffle window of them is fetched at a time.
    """

    async def hold_and_visit(keys: Indices, before: asyncio.Event, done: asyncio.Event) -> None:
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(one_place_in_line())
            try:
                await stack.enter_async_context(node.hold(keys))
            except Exception:
                await before.wait()  # An error, too, comes in the order of the rows.
                raise
            await before.wait()
            await visit(keys)
        done.set()

    edges = itertools.accumulate(layout.block_rows[layout.block_rows > 0].tolist(), initial=0)
    visited = deque([asyncio.Event()])
    visited[0].set()
    with current_scheduler():  # Connections stay open from one block to the next.
        async with task_group() as group:
            for start, stop in itertools.pairwise(edges):
                if len(visited) > (layout.window if layout.costly else 1):
                    visited.popleft()
                    await visited[0].wait()
                visited.append(asyncio.Event())
                group.start_soon(hold_and_visit, np.arange(start, stop), visited[-2], visited[-1])
