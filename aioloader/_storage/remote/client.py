"""obstore's clients in this process: made off the loop, and dropped when no loader needs them."""

import os
import sys
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from aioloader._base.context import io_context
from aioloader._base.forked_obstore import revive_obstore
from aioloader._base.libraries import require
from aioloader._storage.errors import StorageError
from aioloader._storage.remote import stores
from aioloader._storage.remote.address import Address
from aioloader._storage.remote.refusals import is_panic
from aioloader._storage.remote.retries import retrying
from aioloader._storage.remote.stores import StoreSpec
from aioloader._storage.scheduler import current_scheduler, go_online, when_idle

T = TypeVar("T")

_started_in: int | None = None


async def request(address: Address, send: Callable[[Any, str], Awaitable[T]]) -> T:
    """Return ``send(store, key)`` for an object, with retries."""

    async def attempt(spec: StoreSpec, key: str) -> T:
        return await send(await store_for(address, spec), key)

    return await retrying(address, attempt)


async def store_for(address: Address, spec: StoreSpec) -> Any:
    global _started_in
    if _started_in not in (None, os.getpid()):
        if sys.platform != "linux":
            raise StorageError(
                f"Cannot download {address.name} in a process that was forked after downloads "
                'began, where obstore would hang. Start this process with "spawn" or "forkserver".'
            )
        revive_obstore()
    _started_in = os.getpid()
    go_online()
    if (store := spec.kept()) is None:
        with current_scheduler() as scheduler:
            # Otherwise each waiting request would start a thread.
            async with scheduler.single_flight("a new client"):
                if (store := spec.kept()) is None:
                    store = await scheduler.on_disk(_make_store, address, spec)
    return store


def _make_store(address: Address, spec: StoreSpec) -> Any:
    require("obstore.store", extra="remote", purpose=f"Reading {address.name}")
    try:
        return spec.store()
    except BaseException as error:
        if not isinstance(error, Exception) and not is_panic(error):
            raise
        problem = "obstore rejects an option" if is_panic(error) else address.scrub(str(error))
    raise StorageError(f"Check the URL {address.name} and its storage_options: {problem}")


def _hang_up() -> None:
    # A worker keeps its connections for the next miss, and they end with it.
    if not io_context().mmap_allowed:
        stores.hang_up()


when_idle.append(_hang_up)
