"""What the formats share: finding rows, choosing columns and working on many files at once."""

import hashlib
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import TypeVar

import numpy as np
from anyio import from_thread, to_thread

from aioloader._base.arrays import Indices
from aioloader._base.context import io_context
from aioloader._base.errors import DataError, printable
from aioloader._base.native import find_runs
from aioloader._base.waiting import task_group
from aioloader._storage.protocol import File

T = TypeVar("T")
R = TypeVar("R")

# Data may expand to this many bytes, plus this many times its stored size.
_FREE_BYTES = 512 << 20
_MAX_RATIO = 500
_PROBE_BYTES = 16 << 10
_PROBES = 4
_THREADS = 4
"""This many threads overlap waits for a slow disk. With a quick one, they fight over the GIL."""
_SLOW_SECONDS = 0.03


def expansion_limit(stored: int) -> int:
    """Return the most bytes that this many stored ones may decode to."""
    return _FREE_BYTES + _MAX_RATIO * stored


def check_expansion(name: str, stored: int, decoded: int) -> None:
    """Refuse a decompression bomb: data that expands further than real data does."""
    limit = expansion_limit(stored)
    if decoded > limit:
        raise DataError(
            f"{name} expands from {stored:,} bytes to more than {limit:,}, which looks like "
            "damage or a decompression bomb. If it is sound, store it in smaller pieces or "
            "without compression."
        )


def check_columns(wanted: Sequence[str], present: Collection[str], where: str) -> None:
    """Raise ``ValueError`` for the first wanted column that is not present."""
    for column in wanted:
        if column not in present:
            raise ValueError(
                f"{printable(where)} has no column {column!r}. It has {list(present)}."
            )


def run_of(edges: Indices, indices: Indices) -> Indices:
    """Return the run that each index falls in."""
    return find_runs(edges[1:], indices)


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
    pending, results = enumerate(items), {}

    def work(alone: bool) -> None:
        began, cpu = time.perf_counter(), time.thread_time()
        for place, item in pending:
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


def in_order_met(numbers: Indices) -> list[int]:
    """Return the distinct numbers, unsorted, so that shuffled batches start on different blocks."""
    return list(dict.fromkeys(numbers.tolist()))


def cut_at(file: File, edges: Indices) -> File:
    """Return the file, set to be downloaded in pieces that never cross these offsets."""
    return file.restricted(list(zip(edges[:-1].tolist(), np.diff(edges).tolist(), strict=True)))
