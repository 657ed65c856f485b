"""``filter`` on indexed data, which is decided once, at open, so that lengths stay known."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Indices
from aioloader._base.context import io_context
from aioloader._base.coroutines import CoroutineRunner, FailedSample
from aioloader._base.errors import DataError, function_name
from aioloader._base.layout import Layout
from aioloader._base.waiting import Once
from aioloader._data.keys import BatchContext, SampleContext
from aioloader._data.maps import mapped, require_callable
from aioloader._data.node import Node
from aioloader._data.reading import blame, read_in_process
from aioloader._data.routing import SubsetNode
from aioloader._data.scanning import scan
from aioloader._data.user import is_async

_ROWS_AT_A_TIME = 256


def predicate(fn: Callable[[Any], Any], columns: Sequence[str] | None) -> Callable[[Any], Any]:
    """Return a function from a sample to whether ``fn`` keeps it, async if ``fn`` is."""
    require_callable(fn, "filter")
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names, such as [{columns!r}].")

    def shown(sample: Any) -> Any:
        return sample if columns is None else {name: sample[name] for name in columns}

    async def awaited(sample: Any) -> bool:
        return bool(await fn(shown(sample)))

    keeps = awaited if is_async(fn) else lambda sample: bool(fn(shown(sample)))
    keeps.__name__, vars(keeps)["__wrapped__"] = function_name(fn), fn
    return keeps


class FilterNode(SubsetNode):
    """The subset that a predicate keeps. It sees the rows in order, in the opening process."""

    def __init__(self, inner: Node, fn: Callable[[Any], Any], columns: Sequence[str] | None):
        super().__init__(inner, [])
        self._predicate: Callable[[Any], Any] | None = predicate(fn, columns)
        self.name = function_name(fn)
        self._columns = columns
        self._opened = Once()
        self._judged: int | None = None

    def describe(self) -> str:
        return f"{self.parts[0].describe()}.filter({self.name})"

    async def open(self) -> None:
        await self._opened.run(self._apply_predicate)

    @property
    def is_open(self) -> bool:
        return self._opened.done

    def __len__(self) -> int:
        self.open_blocking()
        return super().__len__()

    def layout(self) -> Layout:
        # Judging again could be wrong: a predicate that drops duplicates would now drop all.
        if self._judged is not None and (rows := len(self.parts[0])) != self._judged:
            raise DataError(
                f"The dataset has {rows} samples, but had {self._judged} when filter({self.name}) "
                "judged them. Call that again whenever the samples change."
            )
        return super().layout()

    async def _apply_predicate(self) -> None:
        await super().open()
        if self._predicate is None:
            return
        inner = self.parts[0]
        narrow = None if self._columns is None else inner.select(self._columns)
        verdicts = mapped(inner if narrow is None else narrow, self._predicate)
        runner = io_context().coroutines or CoroutineRunner()
        kept: list[Indices] = []

        async def judge(block: Indices) -> None:
            edges = [*range(0, len(block), _ROWS_AT_A_TIME), len(block)]
            for start, stop in itertools.pairwise(edges):
                kept.append(await _kept(verdicts, block[start:stop], runner))

        layout = await to_thread.run_sync(inner.layout)
        await scan(verdicts, layout, judge)
        self._judged = layout.rows
        self.set_keys(np.concatenate(kept) if kept else [])
        self._predicate = None  # Workers need only the outcome, and the function may not pickle.


async def _kept(verdicts: Node, keys: Indices, runner: CoroutineRunner) -> Indices:
    context = SampleContext.of(BatchContext(), len(keys))
    results = await read_in_process(verdicts, keys, context, runner)
    for key, result in zip(keys.tolist(), results, strict=True):
        if isinstance(result, FailedSample):
            raise blame(result.error, verdicts, key)
    return keys.compress(results)
