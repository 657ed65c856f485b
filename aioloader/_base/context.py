"""The loader's storage settings, in a context variable so that they pass through users' code."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar, Token
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from aioloader._base.coroutines import CoroutineRunner

T = TypeVar("T")


@dataclass(slots=True)
class IOStats:
    """Counts what storage has done for one loader."""

    bytes_fetched: int = 0
    cache_hits: int = 0
    retries: int = 0
    blocked: float = 0.0
    """The seconds that synchronous code has waited for storage."""

    def add(self, other: "IOStats") -> None:
        self.bytes_fetched += other.bytes_fetched
        self.cache_hits += other.cache_hits
        self.retries += other.retries


class Workers(Protocol):
    """A running loader's workers, as the code that prepares blocks for its batches sees them."""

    loop: asyncio.AbstractEventLoop
    """The loader's loop, which is the only one that may give them work."""
    local: bool
    """Whether they are on this machine, and so share its caches."""
    size: int
    in_process: bool
    """Whether they are threads of this process, and so see what it has in memory."""

    async def call(self, function: Callable[[], T]) -> T:
        """Have a worker call a function that pickles and needs no dataset."""


@dataclass(frozen=True, slots=True)
class IOContext:
    """The settings under which data is being read. The defaults hold outside a loader."""

    loader: object = None
    """Identifies the loader, in its pipeline and in every thread that it starts."""
    stats: IOStats | None = None
    concurrency: int = 64
    """The most reads that may be in flight."""
    skips: bool = False
    """Whether the loader leaves failing samples out."""
    async_consumer: bool = False
    """Whether the batches go to ``async for``, whose loop must not be kept from the GIL."""
    mmap_allowed: bool = False
    """Whether files may be memory-mapped.

    Touching a mapped file that was cut short is a SIGBUS, so this is true only in a worker
    whose job would be run again without maps.
    """
    may_compute: bool = True
    """Whether a missing block may be computed here. Threads that copy leave it to the pool."""
    coroutines: "CoroutineRunner | None" = None
    """Runs users' coroutines on the consumer's loop."""
    workers: Workers | None = None
    """The loader's workers, once they have their program. ``current_workers`` returns them."""


_OUTSIDE_A_LOADER = IOContext()
_CURRENT: ContextVar[IOContext] = ContextVar("aioloader.io", default=_OUTSIDE_A_LOADER)

io_context = _CURRENT.get
restore_io_context = _CURRENT.reset


def update_io_context(**changes: Any) -> Token[IOContext]:
    """Change some settings for the current task or thread, and for those that it starts."""
    return _CURRENT.set(replace(_CURRENT.get(), **changes))


def current_workers() -> Workers | None:
    """Return the workers of the loader whose loop is running, if there are any yet.

    A context is also inherited by users' coroutines and by a loader inside a loader. Those run on
    other loops, and so do their own work.
    """
    workers = io_context().workers
    if workers is None or workers.loop is not asyncio.get_running_loop():
        return None
    return workers


def io_stats() -> IOStats:
    """Return the current loader's counters, or throwaway ones outside a loader."""
    return io_context().stats or IOStats()


# Decryption is noticed in the same way, even behind a user's own dataset or inside a map.
_KEYS: ContextVar[set[bytes]] = ContextVar("aioloader.decryption")
_for_all_threads: dict[int, set[bytes]] = {}


@contextlib.contextmanager
def noting_decryption(keys: set[bytes], *, all_threads: bool) -> Iterator[None]:
    """Add to ``keys`` the key of each encrypted set whose rows are read meanwhile.

    That covers this context, or with ``all_threads`` the whole process.
    """
    token = _KEYS.set(keys)
    if all_threads:
        _for_all_threads[id(token)] = keys
    try:
        yield
    finally:
        _for_all_threads.pop(id(token), None)
        _KEYS.reset(token)


def note_decryption(*keys: bytes) -> None:
    """Report that rows are being read under these keys."""
    noted = _KEYS.get(None)
    if noted is not None:
        noted.update(keys)
    for noted in list(_for_all_threads.values()):
        noted.update(keys)
