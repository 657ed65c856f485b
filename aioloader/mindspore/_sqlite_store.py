"""One SQLite file of cache entries, whose locks and journal make it safe to share and to kill."""

import contextlib
import logging
import os
import sqlite3
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

_IDLE_SECONDS = 600
_KEYS_A_QUERY = 500
_SCHEMA = """
    PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS pipelines(name BLOB PRIMARY KEY, used REAL);
    CREATE TABLE IF NOT EXISTS entries(pipeline BLOB, key, entry BLOB, UNIQUE(pipeline, key));
"""

Key = int | bytes


@dataclass(frozen=True)
class SqliteStore:
    """A file that never grows past ``limit`` bytes. No connection outlives a call.

    A cache is only a saving, so a file that is full, busy or damaged acts as a miss.
    """

    folder: str
    name: str
    limit: int | None

    def get(self, pipeline: bytes, keys: Sequence[Key]) -> dict[Key, bytes]:
        found: dict[Key, bytes] = {}
        with self._errors_as_misses(), self._connect() as database:
            for start in range(0, len(keys), _KEYS_A_QUERY):
                some = keys[start : start + _KEYS_A_QUERY]
                query = "SELECT key, CAST(entry AS BLOB) FROM entries WHERE pipeline = ? AND key IN"
                found.update(
                    database.execute(f"{query} ({','.join('?' * len(some))})", [pipeline, *some])
                )
            if found:
                _touch(database, pipeline)
        return found

    def put(self, pipeline: bytes, entries: Mapping[Key, bytes]) -> dict[Key, bytes]:
        """Store what fits, evicting idle pipelines for it, and return the rest."""
        waiting = list(entries.items())
        with self._errors_as_misses(), self._connect() as database:
            if self.limit is not None:
                (page,) = database.execute("PRAGMA page_size").fetchone()
                database.execute(f"PRAGMA max_page_count = {max(1, self.limit // page)}")
            count = len(waiting)
            while waiting and count:
                if _insert(database, pipeline, waiting[:count]):
                    del waiting[:count]
                elif not _evict(database, pipeline):
                    count //= 2
        return dict(waiting)

    def usage(self) -> tuple[int, int]:
        """Return the number of entries, and their bytes."""
        count = size = 0
        with self._errors_as_misses(), self._connect() as database:
            query = "SELECT count(*), total(length(entry)) FROM entries"
            count, size = database.execute(query).fetchone()
        return count, int(size)

    @property
    def _path(self) -> str:
        return os.path.join(self.folder, self.name)

    @contextlib.contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        _make_private(self.folder)
        with contextlib.closing(sqlite3.connect(self._path, timeout=30)) as database:
            database.executescript(_SCHEMA)
            yield database

    @contextlib.contextmanager
    def _errors_as_misses(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code != sqlite3.SQLITE_FULL:
                logging.getLogger("aioloader").warning("Cache %s: %s", self._path, error)
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self._path)


def _make_private(folder: str) -> None:
    os.makedirs(folder, mode=0o700, exist_ok=True)
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
        raise PermissionError(f"DatasetCache needs {folder} to be this user's folder. Remove it.")


def _touch(database: sqlite3.Connection, pipeline: bytes) -> None:
    query, now = "SELECT 1 FROM pipelines WHERE name = ? AND used > ?", time.time()
    if not database.execute(query, (pipeline, now - _IDLE_SECONDS / 10)).fetchall():
        with database:
            database.execute("REPLACE INTO pipelines VALUES (?, ?)", (pipeline, now))


def _insert(database: sqlite3.Connection, pipeline: bytes, some: list[tuple[Key, bytes]]) -> bool:
    """Store all of these entries or, if they do not fit, none."""
    try:
        with database:
            database.execute("REPLACE INTO pipelines VALUES (?, ?)", (pipeline, time.time()))
            rows = ((pipeline, key, entry) for key, entry in some)
            database.executemany("REPLACE INTO entries VALUES (?, ?, ?)", rows)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_TOOBIG):
            raise
        return False
    return True


def _evict(database: sqlite3.Connection, keep: bytes) -> bool:
    """Drop pipelines that nobody has used lately, and tell whether there were any."""
    idle = "FROM pipelines WHERE name != ? AND used < ?"
    values = (keep, time.time() - _IDLE_SECONDS)
    with database:
        database.execute(f"DELETE FROM entries WHERE pipeline IN (SELECT name {idle})", values)
        return database.execute(f"DELETE {idle}", values).rowcount > 0
