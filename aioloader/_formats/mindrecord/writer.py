"""The public writer."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import anyio
import anyio.lowlevel
from anyio import to_thread

from aioloader._formats.mindrecord.schema import parse_schema
from aioloader._formats.mindrecord.setwriter import SetWriter, shard_names

# Encoding a smaller sample on the loop takes less time than handing it to a thread.
_INLINE_BYTES = 128 << 10
_ROWS_PER_TURN = 16


class MindRecordWriter:
    """Writes a MindRecord set that MindSpore can read too. Use it in ``with`` or ``async with``.

    The files appear when the block ends without an error. Until then, and after an error or a
    kill, earlier files stay as they were. Memory does not grow with the data.

    Args:
        path: The data file. With several shards, each adds its number to this name.
        schema: Such as ``{"label": {"type": "int32"}, "x": {"type": "float32", "shape": [-1]}}``.
            With ``None``, the first sample gives the types, and an array may vary along one axis.
        shards: The number of data files, up to 1000. Samples go to each in turn.
        overwrite: Whether to replace files that exist, instead of raising ``FileExistsError``.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        schema: Mapping[str, Mapping[str, Any]] | None = None,
        *,
        shards: int = 1,
        overwrite: bool = False,
    ) -> None:
        shard_names(path, shards)
        if schema is not None:
            parse_schema(schema)
        self._create = partial(
            SetWriter.create, Path(path), schema, shards=shards, overwrite=overwrite
        )
        self._set: SetWriter | None = None
        self._turn = anyio.Lock(fast_acquire=True)
        self._calls = 0

    def write(self, sample: Mapping[str, Any]) -> None:
        """Add a sample, or raise ``ValueError`` naming the field that does not fit.

        A refused sample leaves no trace, and the writer stays usable.
        """
        self._entered().write(sample)

    async def awrite(self, sample: Mapping[str, Any]) -> None:
        """Like ``write``, but never blocks the loop. If it is cancelled, the sample is not added.

        Tasks may share a writer. Their samples are added in the order of the calls.
        """
        async with self._turn:
            writer = self._entered()
            self._calls += 1
            if writer.full:
                await to_thread.run_sync(writer.flush)
            elif self._calls % _ROWS_PER_TURN == 0:
                await anyio.lowlevel.checkpoint()
            if _is_large(sample):
                writer.add(await to_thread.run_sync(writer.encode, sample))
            else:
                writer.add(writer.encode(sample))

    def __enter__(self) -> Self:
        self._set = self._create()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        writer, self._set = self._entered(), None
        if error_type is None:
            writer.commit()
        else:
            writer.abort()

    async def __aenter__(self) -> Self:
        self._set = await to_thread.run_sync(self._create)
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with anyio.CancelScope(shield=True):
            async with self._turn:
                await to_thread.run_sync(self.__exit__, error_type)

    def _entered(self) -> SetWriter:
        if self._set is None:
            raise RuntimeError("A MindRecordWriter works only inside `with` or `async with`.")
        return self._set


def _is_large(sample: object) -> bool:
    return isinstance(sample, Mapping) and sum(map(_size, sample.values())) > _INLINE_BYTES


def _size(value: object) -> int:
    if isinstance(value, list | tuple):
        # An element of a list costs about as much to convert as 64 bytes of an array.
        return len(value) * max(_size(value[0]), 64) if value else 0
    return len(value) if isinstance(value, str | bytes | bytearray) else getattr(value, "nbytes", 0)
