"""Sends a request: gets obstore's client for it, tries again after a fault, and gives up.

obstore's own retries are switched off. They can be neither counted nor logged, and they cannot
renew an expired redirect or move to a bucket's region, which a ``Service`` does between attempts.
"""

import asyncio
import logging
import math
import os
import random
import sys
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from aioloader._base.context import io_context, io_stats
from aioloader._base.errors import StorageFailure
from aioloader._base.forked_obstore import revive_obstore
from aioloader._base.libraries import require
from aioloader._storage.errors import StorageError
from aioloader._storage.remote import plain_http, refusals, stores
from aioloader._storage.remote.address import Address
from aioloader._storage.remote.refusals import Refusal, RequestFailed, is_panic
from aioloader._storage.remote.stores import StoreSpec
from aioloader._storage.scheduler import current_scheduler, go_online, when_idle

T = TypeVar("T")

logger = logging.getLogger("aioloader")

_FEW_RETRIES = 3
_RETRIES_BEFORE_ANY_ANSWER = 8
_MOST_RECOVERIES = 2
"""How often in a row a service may relocate an object before a refusal counts as a failure."""

_started_in: int | None = None
"""The process in which obstore was last used. Its threads do not survive a fork."""


async def retrying(address: Address, send: Callable[[StoreSpec, str], Awaitable[T]]) -> T:
    """Return ``send(spec, key)`` for an object, which is located anew for each attempt."""
    retries, recoveries = _Retries(address), 0
    while True:
        located = await retries.attempt(lambda: address.service.locate(address))
        if isinstance(located, Refusal):
            await retries.wait_or_raise(located)
            continue
        outcome = await retries.attempt(lambda: send(*located))  # noqa: B023
        if not isinstance(outcome, Refusal):
            address.service.has_answered = True
            return outcome
        spec, key = located
        if recoveries < _MOST_RECOVERIES and await address.service.recover(address, spec, outcome):
            recoveries += 1
            continue
        if outcome.status in (429, 503) and retries.is_lasting:
            outcome = outcome._replace(retry_after=await _ask_how_long(address, spec, key))
        await retries.wait_or_raise(outcome)
        recoveries = 0


async def retrying_plain(address: Address, send: Callable[[], Awaitable[T]]) -> T:
    """Return ``send()``, which asks about an object without obstore."""
    retries = _Retries(address)
    while True:
        outcome = await retries.attempt(send)
        if not isinstance(outcome, Refusal):
            address.service.has_answered = True
            return outcome
        await retries.wait_or_raise(outcome)


class _Retries:
    """The attempts at one request."""

    def __init__(self, address: Address) -> None:
        self._address, self._config = address, address.options.retry
        limit = self._config.get("retry_timeout", address.service.retry_seconds)
        self._deadline = time.monotonic() + limit
        self._failures = 0

    @property
    def is_lasting(self) -> bool:
        """Whether the fault has outlasted the first short pauses, and more retries are allowed."""
        return _FEW_RETRIES <= self._failures < self._config.get("max_retries", math.inf)

    async def attempt(self, send: Callable[[], Awaitable[T]]) -> T | Refusal:
        """Return the result, or why it failed. obstore's error is dropped, with its secrets."""
        pause = self._address.service.resume_at - time.time()
        if pause > 0:
            await asyncio.sleep(min(pause, self._deadline - time.monotonic()))
        try:
            return await send()
        except (StorageFailure, ImportError):
            raise
        except BaseException as error:
            if isinstance(error, Exception) or refusals.is_panic(error):
                return refusals.understand(error, self._address.scrub)
            # A cancellation's traceback can live long, and would keep the connections open.
            traceback.clear_frames(error.__traceback__)
            raise

    async def wait_or_raise(self, refusal: Refusal) -> None:
        """Pause before the next attempt, or raise the user's error if there is to be none."""
        address, service = self._address, self._address.service
        self._failures += 1
        service.has_answered |= bool(refusal.status)
        left = self._deadline - time.monotonic()
        asked = refusal.retry_after or 0
        if not refusal.retryable or self._failures > self._allowed(refusal) or left <= asked:
            raise refusals.error_for(address.name, refusal, self._failures)
        if asked:
            service.resume_at = max(service.resume_at, time.time() + asked)
        pause = min(max(asked, _backoff(self._config, self._failures)), left)
        io_stats().retries += 1
        logger.warning("%s: %s. Trying again in %.1f s.", address.name, refusal.reason, pause)
        await asyncio.sleep(pause)

    def _allowed(self, refusal: Refusal) -> float:
        """Return how many retries a request that fails in this way gets."""
        if "max_retries" in self._config:
            return self._config["max_retries"]
        if self._address.service.has_answered:
            return _FEW_RETRIES if self._address.optional and not refusal.retry_after else math.inf
        # Before a server has ever answered, a mistake in the settings is likelier than an outage.
        mistakes = {refusals.CANNOT_CONNECT: _FEW_RETRIES, refusals.NO_CREDENTIALS: 1}
        return mistakes.get(refusal.reason, _RETRIES_BEFORE_ANY_ANSWER)


async def _ask_how_long(address: Address, spec: StoreSpec, key: str) -> float | None:
    """Repeat a throttled request without obstore to read ``Retry-After``, once for all tasks."""
    service = address.service
    url = service.probe_url(spec, key)
    if url is None:
        return None
    with current_scheduler() as scheduler:
        async with scheduler.single_flight(f"the pause of {address.host}"):
            pause = service.resume_at - time.time()
            if pause > 0:  # Another task has just asked.
                return pause
            headers = {"Range": "bytes=0-0", **spec.headers}
            try:
                reply = await plain_http.send("GET", url, headers, address.options, most=0)
            except RequestFailed as error:
                logger.debug("Cannot read Retry-After: %s.", error.refusal.reason)
                return None
            return reply.retry_after


def _backoff(config: dict[str, float], failures: int) -> float:
    growth = config.get("base", 2) ** min(failures - 1, 64)
    pause = min(config.get("init_backoff", 0.1) * growth, config.get("max_backoff", 10))
    # The global generator may be the user's, seeded.
    return pause * random.SystemRandom().uniform(0.5, 1)


async def request(address: Address, send: Callable[[Any, str], Awaitable[T]]) -> T:
    """Return ``send(store, key)`` for an object, with retries."""

    async def attempt(spec: StoreSpec, key: str) -> T:
        return await send(await store_for(address, spec), key)

    return await retrying(address, attempt)


async def store_for(address: Address, spec: StoreSpec) -> Any:
    """Return the client for a spec. Making one reads certificates, so a thread does that."""
    global _started_in
    if _started_in is None:
        when_idle.append(_hang_up)
    elif _started_in != os.getpid():
        if sys.platform != "linux":
            raise StorageError(
                f"Cannot download {address.name} in a process that was forked after downloads "
                'began, where obstore would hang. Start this process with "spawn" or "forkserver".'
            )
        revive_obstore()
    _started_in = os.getpid()
    go_online()
    store = spec.kept()
    if store is None:
        with current_scheduler() as scheduler:
            # Otherwise each waiting request would start a thread.
            async with scheduler.single_flight("a new client"):
                store = spec.kept()
                if store is None:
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
