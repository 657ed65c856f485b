"""``filter`` on indexed data: decided once, at open, so that lengths stay known."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.deferred import to_thread
from aioloader._base.once import Once
from aioloader._datasets.adapters import is_async
from aioloader._datasets.awaiting import AWAITER, Awaiter, Failed
from aioloader._datasets.combinators import Subset
from aioloader._datasets.dataset import Dataset
from aioloader._datasets.maps import mapped, require_callable
from aioloader._datasets.reading import blame
from aioloader._datasets.scope import Scope

_ROWS_AT_A_TIME = 256


def verdict(fn: Callable[[Any], Any], columns: Sequence[str] | None) -> Callable[[Any], Any]:
    """Return a map from a sample to whether ``fn`` keeps it."""
    require_callable(fn, "filter")
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names, such as [{columns!r}].")

    def shown(sample: Any) -> Any:
        return sample if columns is None else {name: sample[name] for name in columns}

    async def awaited(sample: Any) -> bool:
        return bool(await fn(shown(sample)))

    return awaited if is_async(fn) else lambda sample: bool(fn(shown(sample)))


class Filtered(Subset):
    def __init__(self, dataset: Any, fn: Callable[[Any], Any], columns: Sequence[str] | None):
        super().__init__(dataset, [])
        self._verdict: Callable[[Any], Any] | None = verdict(fn, columns)
        self._columns = columns
        self._opened = Once()

    def __len__(self) -> int:
        self._open_blocking()
        return super().__len__()

    @property
    def _is_open(self) -> bool:
        return self._opened.done

    async def open(self) -> None:
        await self._opened.run(self._decide)

    async def _decide(self) -> None:
        await super().open()
        inner, judge = self._parts[0], self._verdict
        if judge is None:
            return
        narrow = None if self._columns is None else inner._select(self._columns)
        verdicts = mapped(inner if narrow is None else narrow, judge, random=False)
        rows, awaiter = await to_thread.run_sync(len, inner), AWAITER.get(None) or Awaiter()
        runs = (
            np.arange(start, min(start + _ROWS_AT_A_TIME, rows))
            for start in range(0, rows, _ROWS_AT_A_TIME)
        )
        kept = [await _kept(verdicts, keys, awaiter) for keys in runs]
        self.indices = np.concatenate(kept) if kept else []
        self._verdict = None  # Workers need only the outcome, and the function may not pickle.


async def _kept(verdicts: Dataset, keys: Indices, awaiter: Awaiter) -> Indices:
    async with verdicts._hold(keys):
        results = await awaiter.samples(verdicts, keys, Scope())
    for key, result in zip(keys.tolist(), results, strict=True):
        if isinstance(result, Failed):
            raise blame(result.error, verdicts, key)
    return keys.compress(results)
