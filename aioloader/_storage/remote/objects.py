"""What is asked of a server about one object: its version, a range of it, and to store it."""

import logging
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, TypeVar

from aioloader._base.context import io_stats
from aioloader._base.errors import printable
from aioloader._base.layout import BLOCK_BYTES
from aioloader._storage.errors import (
    ChangedError,
    DeniedError,
    FolderError,
    NotFoundError,
    StorageError,
    changed,
)
from aioloader._storage.remote.address import Address
from aioloader._storage.remote.downloader_process import FillRequest, VersionRequest
from aioloader._storage.remote.refusals import IGNORES_RANGES, RefusedError
from aioloader._storage.remote.retries import request, retrying, store_for
from aioloader._storage.remote.stores import ObjectVersion, StoreSpec
from aioloader._storage.scheduler import current_scheduler

T = TypeVar("T")

logger = logging.getLogger("aioloader")


async def describe(address: Address) -> ObjectVersion:
    """Return an object's current version."""
    if address.name.endswith("/") and not address.query:
        raise _folder_error(address)
    try:
        return await address.service.describe(address) or await _describe(address)
    except NotFoundError:
        if not (address.is_web or address.optional) and await _has_children(address):
            raise _folder_error(address) from None
        raise


async def _describe(address: Address) -> ObjectVersion:
    """Ask with HEAD, and with GET where HEAD is refused or claims that nothing is there."""

    async def ask(**options: object) -> ObjectVersion:
        return (await _ask(address, VersionRequest(options, most=-1)))[0]

    try:
        version = await ask(head=True)
        if version.size:
            address.service.head_is_honest = True
            return version
    except NotFoundError:
        if address.service.head_is_honest or not address.is_web:
            raise
    except (DeniedError, RefusedError) as error:  # A URL that is signed for GET refuses HEAD.
        logger.debug("%s Asking with GET.", error)
    try:
        return await ask(range=(0, 1))
    except RefusedError as error:
        # An empty object has no first byte.
        if error.status != 416 and IGNORES_RANGES not in str(error):
            raise
    return await ask()


async def download(address: Address, version: ObjectVersion, start: int, length: int) -> memoryview:
    """Return a range of exactly this version."""
    options = version.asking_for(start, length)

    async def send(store: Any, key: str) -> memoryview | None:
        expected = address.service.served_as(address, version)
        reply = await store.get_async(key, options=options)
        same = expected.matches(ObjectVersion.of(reply.meta))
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
    await address.service.describe(address)  # A listing may show at no cost that it is absent.
    _, data = await _ask(address, VersionRequest({}, BLOCK_BYTES))
    io_stats().bytes_fetched += len(data or b"")
    return data


async def download_into(
    path: str, address: Address, version: ObjectVersion, start: int, length: int
) -> bool:
    """Have the download process write an entry. If it fails, ``download`` tries again."""

    async def send(spec: StoreSpec, key: str) -> bool:
        job = FillRequest(path, address.service.served_as(address, version), start, length)
        return bool(await _in_download_process(address, spec, key, job))

    try:
        done = await retrying(address, send)
    except RefusedError as error:
        logger.debug("%s Asking from this process.", error)
        return False
    if done:
        io_stats().bytes_fetched += length
    return done


async def read_optional(origin: Address, name: str, read: Callable[[Address], Awaitable[T]]) -> T:
    """Return ``read`` of an object beside ``origin``. Any lasting refusal counts as its absence.

    An outage must not pass for absence, so after one failure the server has to answer about
    ``origin``, with all the usual retries, before the object is asked for a last time.
    """
    address = replace(origin.beside(name), optional=True)
    try:
        try:
            return await read(address)
        except StorageError as error:
            if isinstance(error, RefusedError):
                raise
        await describe(origin)
        return await read(address)
    except (StorageError, ChangedError) as error:
        if printable(address.name) not in str(error):
            raise
        logger.warning("%s Going on without it.", error)
        raise NotFoundError(f"There is no usable object at {address.name}.") from None


async def upload(address: Address, data: bytes) -> None:
    """Store a whole object. A store shows it only once all of it has arrived."""
    if address.is_web or address.scheme == "hf":
        raise StorageError(
            f"Cannot write {address.name}: HTTP is read-only. Write it beside the files where "
            "they are stored, through their path or their s3://, gs:// or az:// URL."
        )
    await request(address, lambda store, key: store.put_async(key, data))


async def _ask(address: Address, job: VersionRequest) -> tuple[ObjectVersion, bytes | None]:
    async def send(spec: StoreSpec, key: str) -> Any:
        answer = await _in_download_process(address, spec, key, job)
        if answer:
            return answer
        store = await store_for(address, spec)
        reply = await store.get_async(key, options=job.options)
        version = ObjectVersion.of(reply.meta)
        return version, bytes(await reply.bytes_async()) if version.size <= job.most else None

    answer: tuple[ObjectVersion, bytes | None] = await retrying(address, send)
    return answer


async def _in_download_process(
    address: Address, spec: StoreSpec, key: str, job: VersionRequest | FillRequest
) -> Any:
    """Return the job's result, or ``False`` if it is left to this process."""
    if address.options.provider is not None:  # The user's code may need the user's state.
        return False
    with current_scheduler() as scheduler:
        return scheduler.run_download is not None and await scheduler.run_download(spec, key, job)


async def _has_children(address: Address) -> bool:
    async def send(store: Any, key: str) -> bool:
        return bool(await anext(store.list(key, chunk_size=1), None))

    try:
        if address.scheme == "hf":
            return bool(await address.service.list_folder(address, deep=True))
        return await request(address, send)
    except OSError as error:
        logger.debug("Cannot tell whether %s is a folder: %s", address.name, error)
        return "invalid path" in str(error)  # obstore has met a key there that it rejects.


def _folder_error(address: Address) -> FolderError:
    example = os.path.join(address.name, "part-{00..15}.tar" if address.is_web else "*")
    return FolderError(f"{address.name} is a folder. Name the files in it, as in {example!r}.")
