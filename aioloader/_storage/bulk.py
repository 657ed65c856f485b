"""What the readers do with many files: working on them at once, hashing them and cutting them."""

import collections
import hashlib
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import numpy as np
from anyio import from_thread, to_thread

from aioloader._base.arrays import Indices
from aioloader._base.context import io_context
from aioloader._base.waiting import task_group
from aioloader._storage.protocol import File

T = TypeVar("T")
R = TypeVar("R")

_PROBE_BYTES = 16 << 10
_PROBES = 4
_THREADS = 4
"""This many threads overlap waits for a slow disk. With a quick one, they fight over the GIL."""
_SLOW_SECONDS = 0.03


async def map_concurrently(
    function: Callable[[T], Awaitable[R]], items: Sequence[T], *, most: int = 256
) -> list[R]:
    """Await ``function`` on each item, as many at once as the loader allows, keeping order."""
    results: dict[int, R] = {}
    waiting = enumerate(items)

    async def work() -> None:
        for number, item in waiting:
            results[number] = await function(item)

    async with task_group() as group:
        for _ in range(min(io_context().concurrency, most, len(items))):
            group.start_soon(work)
    return [results[number] for number in range(len(items))]


async def map_in_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Call ``function`` on each item off the loop, with one hop a thread, not one an item.

    One thread does it all, unless it turns out to be waiting most of the time.
    """
    results = {}
    # Without the GIL, threads that shared an iterator could each get the same item, or none.
    pending = collections.deque(enumerate(items))

    def work(alone: bool) -> None:
        began, cpu = time.perf_counter(), time.thread_time()
        while True:
            try:
                place, item = pending.popleft()
            except IndexError:
                return
            from_thread.check_cancelled()
            results[place] = function(item)
            busy = time.thread_time() - cpu
            if alone and time.perf_counter() - began > _SLOW_SECONDS + _THREADS * busy:
                return

    await to_thread.run_sync(work, True)
    async with task_group() as group:
        for _ in range(min(_THREADS, len(items) - len(results))):
            group.start_soon(to_thread.run_sync, work, False)
    return [results[place] for place in range(len(items))]


async def fingerprint(file: File) -> str:
    """Hash evenly spread probes of a file, from its first byte to its last.

    The probes cover a small file. Unlike a date or an ETag, the hash survives copying.
    """
    length = min(_PROBE_BYTES, file.size)
    starts = sorted({(file.size - length) * probe // (_PROBES - 1) for probe in range(_PROBES)})
    if file.remote:
        probes = await map_concurrently(lambda start: file.aread(start, length), starts)
    else:
        probes = await to_thread.run_sync(lambda: [file.read(start, length) for start in starts])
    return hashlib.sha256(b"".join(probes)).hexdigest()[:32]


def cut_at(file: File, edges: Indices) -> File:
    """Return the file, set to be downloaded in pieces that never cross these offsets."""
    return file.restricted(list(zip(edges[:-1].tolist(), np.diff(edges).tolist(), strict=True)))
