"""Getting over the loss of a held entry that its reader cannot make, as one of awaited samples.

A pin is no guard against damage, a deleted folder, or a machine that does not see the pin.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from aioloader._storage.cache.index import doubt_pinned_entries
from aioloader._storage.errors import StorageError
from aioloader._storage.scheduler import filling_an_entry

T = TypeVar("T")

MOST_LOSSES = 10
"""How often an entry is made for one read. Another machine may evict it as soon as it is made."""


class LostEntryError(StorageError):
    """An entry is missing, and only a hold can make it again."""


async def read_held(
    hold: Callable[[], AbstractAsyncContextManager[object]], read: Callable[[], Awaitable[T]]
) -> T:
    """Return ``read()`` from inside a hold, which is made anew if an entry of it is lost."""
    try:
        async with hold():
            return await read()
    except LostEntryError:
        return await read_after_loss(hold, read)


async def read_after_loss(
    hold: Callable[[], AbstractAsyncContextManager[object]], read: Callable[[], Awaitable[T]]
) -> T:
    """Return ``read()`` from inside a new hold, which does not wait for room a second time."""
    losses = 1
    while True:
        doubt_pinned_entries()
        try:
            with filling_an_entry():
                async with hold():
                    return await read()
        except LostEntryError:
            losses += 1
            if losses == MOST_LOSSES:
                raise
