"""``DatasetCache``: rows that the processes of one user on one machine share."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from aioloader._base.errors import log_fallback
from aioloader._base.libraries import require
from aioloader.mindspore import _checks, _entries
from aioloader.mindspore._cells import Row
from aioloader.mindspore._sqlite_store import Key, SqliteStore

_NONCE = 12


class CacheStat(NamedTuple):
    num_mem_cached: int
    num_disk_cached: int
    avg_cache_sz: int


class DatasetCache:
    """Keeps rows for ``MindDataset(cache=)`` and ``map(cache=)``. There is no server to start.

    Processes that give one ``session_id`` share its rows, which outlive them. ``size`` bounds the
    memory in MiB, and 0 allows half of the memory-backed folder. Rows beyond that go to disk if
    ``spilling``, and are otherwise computed again. The other arguments are only checked.
    """

    def __init__(
        self,
        session_id: int,
        size: int = 0,
        spilling: bool = False,
        hostname: str | None = None,
        port: int | None = None,
        num_connections: int | None = None,
        prefetch_size: int | None = None,
    ) -> None:
        self.session_id = _checks.integer("session_id", session_id, 1, 2**32 - 1)
        self.size = _checks.integer("size", size, 0, 2**64 - 1)
        _checks.typed("spilling", spilling, bool)
        _checks.optional("hostname", hostname, str)
        self.spilling = spilling
        self.hostname = hostname
        self.port = _checks.optional_integer("port", port, 1025, 65535)
        self.num_connections = _checks.optional_integer("num_connections", num_connections, 1)
        self.prefetch_size = _checks.optional_integer("prefetch_size", prefetch_size, 1)

    def get_stat(self) -> CacheStat:
        """Count the session's rows in memory and on disk, and give their mean size in bytes."""
        counts, sizes = zip(*(store.usage() for store in self._stores()), strict=True)
        return CacheStat(counts[0], sum(counts[1:]), sum(sizes) // max(1, sum(counts)))

    def _stores(self) -> list[SqliteStore]:
        name, ours = f"session-{self.session_id}.v1", f"aioloader-sessions-{os.getuid()}"
        candidates = (os.environ.get("XDG_RUNTIME_DIR", ""), "/dev/shm")
        memory = next((c for c in candidates if os.access(c, os.W_OK)), tempfile.gettempdir())
        limit = min(self.size << 20 or 2**63, shutil.disk_usage(memory).total // 2)
        stores = [SqliteStore(os.path.join(memory, ours), name, limit)]
        if self.spilling:
            disk = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
            stores.append(SqliteStore(os.path.join(disk, ours), f"{name}.spill", None))
        return stores

    def _namespace(self, pipeline: object, secrets: Iterable[bytes | None]) -> "CacheNamespace":
        """Return the part of the cache that holds one pipeline's rows.

        ``secrets`` are the keys of its files. If any has one, the rows are stored encrypted.
        """
        name = hashlib.sha256(repr(pipeline).encode()).digest()[:16]
        keys = sorted({secret for secret in secrets if secret})
        encryption_key = hashlib.sha256(name + repr(keys).encode()).digest() if keys else None
        return CacheNamespace(self._stores(), name, encryption_key)


@dataclass(frozen=True)
class CacheNamespace:
    """The cached rows of one pipeline, in stores that are tried in turn: memory, then disk."""

    stores: Sequence[SqliteStore]
    name: bytes
    encryption_key: bytes | None

    def fetch(self, keys: Sequence[Key], compute: Callable[[Any], Iterable[Row]]) -> Iterator[Row]:
        """Yield the row of each key. ``compute`` is given the missing keys, and is read lazily."""
        entries: dict[Key, bytes] = {}
        for store in self.stores:
            if missing := [key for key in keys if key not in entries]:
                entries |= store.get(self.name, missing)
        rows = [self._decode(entries[key]) if key in entries else None for key in keys]
        missing = list(dict.fromkeys(k for k, row in zip(keys, rows, strict=True) if row is None))
        computed, fresh = iter(compute(missing) if missing else ()), dict[Key, bytes]()
        for key, row in zip(keys, rows, strict=True):
            if row is None and key not in fresh:
                row = next(computed)
                fresh[key] = self._encode(row)
                if len(fresh) == len(missing):
                    self._store(fresh)
            # A key that repeats gets a copy, since a later map may change its row in place.
            yield row or self._decode(fresh[key]) or ()

    def _store(self, entries: dict[Key, bytes]) -> None:
        for store in self.stores:
            entries = store.put(self.name, entries) if entries else {}

    def _encode(self, row: Row) -> bytes:
        entry = _entries.encode(row)
        if self.encryption_key is None:
            return entry
        nonce = os.urandom(_NONCE)
        return nonce + bytes(self._cipher().encrypt(nonce, entry, None))

    def _decode(self, entry: bytes) -> Row | None:
        if self.encryption_key is not None:
            try:
                entry = self._cipher().decrypt(entry[:_NONCE], entry[_NONCE:], None)
            except (_crypto("exceptions").InvalidTag, ValueError):
                log_fallback("A cached row cannot be decrypted, so it is computed again.")
                return None
        return _entries.decode(entry)

    def _cipher(self) -> Any:
        return _crypto("hazmat.primitives.ciphers.aead").AESGCM(self.encryption_key)


def _crypto(module: str) -> Any:
    return require(f"cryptography.{module}", extra="crypto", purpose="Caching encrypted data")
