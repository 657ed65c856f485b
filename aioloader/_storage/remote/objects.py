"""The four things asked of a server: describe an object, send a range, list, and store."""

import os
from typing import Any

from aioloader._base.context import io_stats
from aioloader._base.layout import BLOCK_BYTES
from aioloader._storage.errors import (
    DeniedError,
    FolderError,
    NotFoundError,
    StorageError,
    changed,
)
from aioloader._storage.remote.address import Address
from aioloader._storage.remote.client import RefusedError, request, retrying, store_for
from aioloader._storage.remote.downloader_process import Ask, Fill
from aioloader._storage.remote.stores import ObjectVersion
from aioloader._storage.scheduler import current_scheduler


async def describe(address: Address) -> ObjectVersion:
    async def ask(**options: object) -> ObjectVersion:
        return (await _ask(address, Ask(options, -1), first=True))[0]

    if address.name.endswith("/") and not address.query:
        raise _folder_error(address)
    try:
        return await ask(head=True)
    except NotFoundError:
        if not address.is_web and await _has_children(address):
            raise _folder_error(address) from None
        raise
    except (DeniedError, RefusedError):
        pass  # A URL that is signed for GET refuses HEAD, as some servers do.
    try:
        return await ask(range=(0, 1))
    except RefusedError as error:
        if error.status != 416:  # An empty object has no first byte.
            raise
    return await ask()


async def download(address: Address, stamp: ObjectVersion, start: int, length: int) -> memoryview:
    """Return a range of exactly this version."""
    options = stamp.asking_for(start, length)

    async def send(store: Any, key: str) -> memoryview | None:
        reply = await store.get_async(key, options=options)
        same = stamp.matches(ObjectVersion.of(reply.meta))
        return memoryview(await reply.bytes_async()) if same else None

    try:
        data = await request(address, send)
    except RefusedError as error:
        if error.status != 416:
            raise
        data = None
    if data is None:
        raise changed(address.name, "the server now has another version")
    if len(data) != length:
        raise StorageError(f"{address.name}: the server sent {len(data)} bytes of {length}.")
    io_stats().bytes_fetched += length
    return data


async def download_small(address: Address) -> bytes | None:
    """Return whichever version is there in one request, unless it is larger than a block."""
    _, data = await _ask(address, Ask({}, BLOCK_BYTES))
    io_stats().bytes_fetched += len(data or b"")
    return data


async def download_into(
    draft: str, address: Address, stamp: ObjectVersion, start: int, length: int
) -> bool:
    """Have a courier make a draft whole. If none has, ``download`` will do, or say why."""
    errand = Fill(draft, stamp, start, length)
    try:
        done: bool = await retrying(address, lambda: _by_courier(address, errand))
    except RefusedError:
        return False
    io_stats().bytes_fetched += length * done
    return done


async def upload(address: Address, data: bytes) -> None:
    if address.is_web:
        raise StorageError(
            f"Cannot write {address.name}: HTTP is read-only. Write it beside the files where "
            "they are stored, through their path or their s3://, gs:// or az:// URL."
        )
    await request(address, lambda store, key: store.put_async(key, data))


async def _ask(
    address: Address, errand: Ask, *, first: bool = False
) -> tuple[ObjectVersion, bytes | None]:
    async def attempt() -> Any:
        if answer := await _by_courier(address, errand):
            return answer
        store, key = await store_for(address)
        reply = await store.get_async(key, options=errand.options)
        stamp = ObjectVersion.of(reply.meta)
        return stamp, bytes(await reply.bytes_async()) if stamp.size <= errand.most else None

    answer: tuple[ObjectVersion, bytes | None] = await retrying(address, attempt, first=first)
    return answer


async def _by_courier(address: Address, errand: Ask | Fill) -> Any:
    with current_scheduler() as scheduler:
        return scheduler.downloader is not None and await scheduler.downloader.run(address, errand)


async def _has_children(address: Address) -> bool:
    async def send(store: Any, key: str) -> bool:
        return bool(await anext(store.list(key, chunk_size=1), None))

    try:
        return await request(address, send)
    except OSError:
        return False


def _folder_error(address: Address) -> FolderError:
    example = os.path.join(address.name, "part-{00..15}.tar" if address.is_web else "*")
    return FolderError(f"{address.name} is a folder. Name the files in it, as in {example!r}.")
