"""Reading a source from start to end, in bounded memory."""

from collections.abc import Iterator
from typing import Any

import anyio.to_thread
import numpy as np

from aioloader._base.waiting import run_blocking
from aioloader._data.files import FileNode

_RUN_ROWS = 1024
_RUN_BYTES = 16 << 20
_WEIGHED_ROWS = 64
"""Weighing every row of a run would take as long as reading it."""


class SourceReader:
    """Reads a source in runs of rows, whose length follows the size of the rows read last."""

    def __init__(self, source: FileNode) -> None:
        self._source = source
        self._size = 1

    def blocks(self) -> Iterator[range]:
        start = 0
        for rows in self._source.layout().block_rows.tolist():
            yield range(start, start + rows)
            start += rows

    def runs(self, rows: range) -> Iterator[range]:
        while rows:
            run, rows = rows[: self._size], rows[self._size :]
            yield run

    def read(self, rows: range) -> list[Any]:
        indices = np.arange(rows.start, rows.stop)

        async def fetch_and_read() -> list[Any]:
            async with self._source.hold(indices):
                return await anyio.to_thread.run_sync(self._source.read_rows, indices)

        costly = self._source.layout().costly
        samples = run_blocking(fetch_and_read) if costly else self._source.read_rows(indices)
        weighed = samples[:: 1 + len(samples) // _WEIGHED_ROWS]
        fitting = _RUN_BYTES * len(weighed) // _weight(weighed)
        self._size = max(1, min(fitting, 2 * self._size, _RUN_ROWS))
        return samples

    def __iter__(self) -> Iterator[Any]:
        for block in self.blocks():
            for run in self.runs(block):
                yield from self.read(run)


def _weight(value: object) -> int:
    """Return about how many bytes a value takes."""
    if isinstance(value, str | bytes):
        return 32 + len(value)
    if isinstance(value, dict):
        return 32 + sum(map(_weight, value.values()))
    if isinstance(value, list):
        numbers = not value or isinstance(value[0], int | float)
        return 32 + (32 * len(value) if numbers else sum(map(_weight, value)))
    return 32 + getattr(value, "nbytes", 0)
