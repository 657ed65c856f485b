"""Bytes decoded once from a file."""

import contextlib
import io
from collections.abc import AsyncIterator, Callable, Sequence
from typing import BinaryIO

from anyio import to_thread

from aioloader._base.arrays import Indices
from aioloader._storage.failures import check_range
from aioloader._storage.protocol import File


class Derived:
    def __init__(self, origin: File, produce: Callable[[BinaryIO], None]) -> None:
        self._origin, self._produce = origin, produce
        self._data: bytes | None = None

    def _bytes(self) -> bytes:
        if self._data is None:
            buffer = io.BytesIO()
            self._produce(buffer)
            self._data = buffer.getvalue()
        return self._data

    @contextlib.asynccontextmanager
    async def hold(self) -> AsyncIterator[None]:
        await to_thread.run_sync(self._bytes)
        yield

    def size(self) -> int:
        return len(self._bytes())

    def read(self, start: int, length: int) -> bytes:
        check_range(self._origin.name, self.size(), start, length)
        return self._bytes()[start : start + length]

    def read_spans(
        self, starts: Indices | Sequence[int], lengths: Indices | Sequence[int]
    ) -> list[bytes]:
        return [self.read(int(a), int(n)) for a, n in zip(starts, lengths, strict=True)]
