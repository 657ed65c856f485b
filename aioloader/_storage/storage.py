"""A dataset's way to its bytes."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO

from anyio import to_thread

from aioloader._storage.cache import Cache
from aioloader._storage.derived import Derived
from aioloader._storage.local import LocalFile, replacing
from aioloader._storage.localset import LocalSet
from aioloader._storage.patterns import Files, as_texts, find_local
from aioloader._storage.protocol import File, FileSet


class Storage:
    def __init__(
        self, cache: Cache | None = None, options: Mapping[str, Any] | None = None
    ) -> None:
        self._cache = cache
        self._cwd = os.getcwd()

    async def find(self, files: Files) -> list[File]:
        texts = as_texts(files)
        return await to_thread.run_sync(
            lambda: [file for text in texts for file in find_local(text, self._cwd)]
        )

    def fileset(self, files: Sequence[File]) -> FileSet:
        return LocalSet([file for file in files if isinstance(file, LocalFile)])

    def derived(self, origin: File, tag: str, produce: Callable[[BinaryIO], None]) -> Derived:
        return Derived(origin, produce)

    async def recall(self, origin: File, tag: str) -> bytes | None:
        return None

    async def remember(self, origin: File, tag: str, data: bytes) -> None:
        return None

    def check_room(self, needed_bytes: int, what: str) -> None:
        if self._cache and needed_bytes > self._cache.max_bytes:
            raise ValueError(f"{what} needs {needed_bytes} bytes; max_bytes is too small.")


async def publish(origin: File, name: str, data: bytes) -> None:
    def write(path: str) -> None:
        with replacing(path) as file:
            file.write(data)

    assert isinstance(origin, LocalFile)
    await to_thread.run_sync(write, origin.beside(name))
