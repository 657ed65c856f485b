"""Requests through obstore: its clients, our retries, and errors that hold no secret."""

import logging
import os
import random
import re
import time
import traceback
from collections.abc import Awaitable, Callable
from datetime import timedelta
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar

from aioloader._base.context import io_context, io_stats
from aioloader._base.deferred import asyncio
from aioloader._base.extras import require
from aioloader._storage.errors import DeniedError, NotFoundError, StorageError
from aioloader._storage.remote import stores
from aioloader._storage.remote.address import Address
from aioloader._storage.scheduler import current_scheduler, go_online, when_idle

T = TypeVar("T")

logger = logging.getLogger("aioloader")

_RETRIES = 8
_RETRIES_TO_CONNECT = 3
"""Before a server has ever answered, a mistyped address is likelier than an outage."""

_ELSEWHERE = "Serve the file from another server, or download it first"
_LASTING_FAULTS = {
    "RangeNotSupported|NotPartial": f"the server ignores Range requests. {_ELSEWHERE}",
    "Content-Length Header missing": f"the server sends no Content-Length. {_ELSEWHERE}",
    "error following redirect": "the server redirects too many times",
    "InvalidCertificate": "the server's TLS certificate is not trusted",
}

_started_in: int | None = None


class Refusal(NamedTuple):
    """What is safe to keep of one of obstore's errors, whose text quotes signatures."""

    status: int
    reason: str
    passing: bool


class RefusedError(StorageError):
    """A server's final answer, other than 401, 403 or 404."""

    status = 0


async def request(
    address: Address, send: Callable[[Any, str], Awaitable[T]], *, first: bool = False
) -> T:
    """Return ``send(store, key)``, with retries."""

    async def attempt() -> T:
        return await send(*await store_for(address))

    return await retrying(address, attempt, first=first)


async def retrying(
    address: Address, attempt: Callable[[], Awaitable[T]], *, first: bool = False
) -> T:
    """Return ``attempt()``, tried again with backoff after a fault that may pass."""
    retry, began, attempts = address.options.retry, time.monotonic(), 0
    while True:
        try:
            return await attempt()
        except (StorageError, ImportError):  # No client could be made.
            raise
        except Exception as error:
            refusal = _understand(error, address)
        except BaseException as error:
            # A cancellation's traceback can live long, and would keep the connections open.
            traceback.clear_frames(error.__traceback__)
            raise
        # Raised out here, so that the original is not chained to it.
        attempts += 1
        unreachable = first and refusal.reason.startswith("cannot connect")
        allowed = retry.get("max_retries", _RETRIES_TO_CONNECT if unreachable else _RETRIES)
        late = time.monotonic() - began > _seconds(retry.get("retry_timeout", 180))
        if not refusal.passing or attempts > allowed or late:
            raise _failure(address, refusal, attempts)
        pause = _backoff(retry.get("backoff", {}), attempts)
        io_stats().retries += 1
        logger.warning("%s: %s. Trying again in %.1f s.", address.name, refusal.reason, pause)
        await asyncio.sleep(pause)


def _seconds(value: timedelta | float) -> float:
    return value.total_seconds() if isinstance(value, timedelta) else value


def _backoff(config: dict[str, Any], attempts: int) -> float:
    growth = float(config.get("base", 2)) ** min(attempts - 1, 64)
    pause = _seconds(config.get("init_backoff", 0.1)) * growth
    pause = min(pause, _seconds(config.get("max_backoff", 10)))
    # The global generator may be the user's, seeded.
    return float(pause * random.SystemRandom().uniform(0.5, 1))


def _understand(error: Exception, address: Address) -> Refusal:
    text, kind = str(error), type(error).__name__
    if match := re.search(r"status code: (\d{3})", text):
        status = int(match[1])
        phrase = next((known.phrase for known in HTTPStatus if known == status), "")
        code = re.search(r"<Code>([A-Za-z]{1,60})</Code>", text)
        reason = f"the server answered {status} {phrase}".strip() + (
            f" ({code[1]})" if code else ""
        )
        return Refusal(status, reason, status in (408, 429) or (status >= 500 and status != 501))
    if isinstance(error, FileNotFoundError):
        return Refusal(404, "it was not found", False)
    if kind in ("PermissionDeniedError", "UnauthenticatedError"):
        return Refusal(403, "access was denied", False)
    for pattern, reason in _LASTING_FAULTS.items():
        if re.search(pattern, text):
            return Refusal(0, reason, False)
    if match := re.search(r"kind: (Connect|Timeout|Request|Interrupted|Decode|Body)\b", text):
        reasons = {"Connect": "cannot connect to the server", "Timeout": "the reply stalled"}
        return Refusal(0, reasons.get(match[1], "the reply was cut short"), True)
    return Refusal(0, address.scrub(text) or kind, False)


def _failure(address: Address, refusal: Refusal, attempts: int) -> OSError:
    if refusal.status in (404, 410):
        return NotFoundError(f"There is no object at {address.name}: {refusal.reason}.")
    if refusal.status in (401, 403):
        return DeniedError(
            f"Access to {address.name} is denied: {refusal.reason}. Check the keys in "
            "storage_options, and that a signed URL has not expired."
        )
    tries = f" after {attempts} attempts" if attempts > 1 else ""
    verb = "reach" if refusal.passing else "use"
    message = f"Cannot {verb} {address.name}{tries}: {refusal.reason}."
    if refusal.passing:
        return StorageError(message)
    error = RefusedError(message)
    error.status = refusal.status
    return error


async def store_for(address: Address) -> tuple[Any, str]:
    global _started_in
    if _started_in not in (None, os.getpid()):
        raise StorageError(
            f"Cannot download {address.name} in a process that was forked after downloads began, "
            "where obstore would hang. Use aioloader's DataLoader, or start this process with "
            '"spawn" or "forkserver".'
        )
    _started_in = os.getpid()
    go_online()
    spec, key = address.split()
    if (store := spec.kept()) is None:
        with current_scheduler() as scheduler:
            async with scheduler.single_flight(
                "a new client"
            ):  # Or each waiting request would start a thread.
                if (store := spec.kept()) is None:
                    store = await scheduler.on_disk(_make_store, address, spec)
    return store, key


def _make_store(address: Address, spec: stores.StoreSpec) -> Any:
    require("obstore.store", extra="remote", purpose=f"Reading {address.name}")
    try:
        return spec.store()
    except Exception as error:
        problem = address.scrub(str(error))
    raise StorageError(f"Check the URL {address.name} and its storage_options: {problem}")


def _hang_up() -> None:
    # A worker keeps its connections for the next miss, and they end with it.
    if not io_context().mmap_allowed:
        stores.hang_up()


when_idle.append(_hang_up)
