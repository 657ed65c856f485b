"""Applying a user's function to rows in order, on threads where that pays."""

import collections
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_SLOW_SECONDS = 300e-6
_SLOW_CALLS = 3


class ThreadMap:
    """Maps a function over items in order, moving to threads once its calls prove to be slow."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._slow_calls = 0

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        items = iter(items)
        if self._count == 1:
            yield from map(function, items)
            return
        if self._slow_calls < _SLOW_CALLS:
            for item in items:
                started = time.perf_counter()
                result = function(item)
                slow = time.perf_counter() - started > _SLOW_SECONDS
                self._slow_calls = self._slow_calls + 1 if slow else 0
                yield result
                if self._slow_calls == _SLOW_CALLS:
                    break
        yield from self._spread(function, items)

    def _spread(self, function: Callable[[T], R], items: Iterator[T]) -> Iterator[R]:
        running: collections.deque[Future[R]] = collections.deque()
        pool = ThreadPoolExecutor(self._count, "aioloader-map")
        try:
            for future in _submitted(pool, function, items):
                running.append(future)
                if len(running) > 2 * self._count:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def _submitted(
    pool: ThreadPoolExecutor, function: Callable[[T], R], items: Iterator[T]
) -> Iterator[Future[R]]:
    """Submit each item. An error from ``items`` becomes a last future, to keep its place."""
    try:
        for item in items:
            yield pool.submit(function, item)
    except Exception as error:
        failed: Future[R] = Future()
        failed.set_exception(error)
        yield failed
