"""Telling the batches that a fit loop has trained on from those that it has only taken."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

StateT = TypeVar("StateT")


class FollowedPass(Generic[StateT]):
    """One pass of a loader that feeds a fit loop, with the states before its latest batches.

    It is used on the consumer's thread, and does not keep the fit loop alive.
    """

    def __init__(self, fit_loop: Any) -> None:
        self._fit_loop = weakref.ref(fit_loop)
        self.before: deque[StateT] = deque(maxlen=2)
        """The states before the latest batches of the pass."""
        self.ahead = 0
        """How many delivered batches Lightning holds for later steps."""

    @property
    def fit_loop(self) -> Any:
        """The fit loop, or ``None`` once it is gone."""
        return self._fit_loop()

    @property
    def is_unused(self) -> bool:
        """Whether Lightning has taken this pass's first batch ahead, and no other."""
        return self.ahead == len(self.before) == 1

    @property
    def is_over(self) -> bool:
        """Whether Lightning's epoch has ended, as ``limit_train_batches`` may make it early."""
        progress = self.fit_loop.epoch_loop.batch_progress
        ended = progress.is_last_batch or progress.current.ready >= self.fit_loop.max_batches
        return ended and not (self.is_unused or self._is_in_step)

    def untrained(self) -> StateT | None:
        """Return the state before the first batch that is delivered and not trained on, if any."""
        count = min(self.ahead + self._is_in_step, len(self.before))
        return self.before[-count] if count else None

    def follow(self, batches: Iterator[Any], state: Callable[[], StateT]) -> Iterator[Any]:
        """Yield the batches, and remember the state before each."""
        fetcher = self.fit_loop._data_fetcher
        prefetches = hasattr(fetcher, "prefetch_batches") and fetcher.length is None
        del fetcher  # It holds this generator, which must end as soon as Lightning drops it.
        before = state()
        for batch in batches:
            self.ahead = int(prefetches)
            self.before.append(before)
            before = state()
            yield batch
        self.ahead = 0

    @property
    def _is_in_step(self) -> bool:
        steps = self.fit_loop.epoch_loop.batch_progress.current
        return bool(steps.ready > steps.processed)


def failing(error: Exception) -> Iterator[Any]:
    """Return an iterator that raises an error which arose while a fit loop called ``iter()``.

    If ``iter()`` itself raises, Lightning's teardown fails too, and hides the error.
    """
    raise error
    yield
