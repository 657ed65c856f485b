"""The part of an entry's name that stands for the maps, which all blocks of a dataset share."""

import hashlib
import logging
import threading
import warnings
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, TypeVar

from aioloader._base.fingerprint import fingerprint, identity, keep_identity
from aioloader._data.node import Node
from aioloader._storage.cache.api import Cache

T = TypeVar("T")

logger = logging.getLogger("aioloader")

KIND = "samples"
"""What an entry's name has after its digest."""

_running_maps = threading.Lock()


def step_of(node: Node) -> tuple[str, Any] | None:
    """Return what a node does to each sample, or ``None`` if it only passes them on."""
    return node.identity().step


def steps_in(node: Node) -> list[tuple[str, Any]]:
    """Return a tree's steps, each once, so that one more part with the same maps changes none."""
    steps = filter(None, map(step_of, node.walk()))
    return list({label_of(step): step for step in steps}.values())


def label_of(step: tuple[str, Any]) -> object:
    """Return what equal steps share, without calling any ``__eq__`` of the user's."""
    kind, value = step
    return kind, value if isinstance(value, str | MethodType) else id(value)


def identify_maps(node: Node, run_maps: Callable[[], T]) -> tuple[bytes | None, T]:
    """Return a digest of a tree's maps, and what ``run_maps`` returns.

    Where nothing can stand for them, it warns and gives ``None``. What the maps do to themselves
    in ``run_maps``, such as loading a tokenizer, is left out of this digest and of later ones.
    """
    steps = steps_in(node)
    with _running_maps:
        stable = fingerprint(steps, environment=True) == fingerprint(steps, environment=True)
        code = identity(steps, environment=True)
        result = run_maps()
        keep_identity(steps, code, environment=True)
    if not stable:
        warn_of_no_identity("these maps have")
    return code if stable else None, result


def present_identity(node: Node, before: bytes) -> bytes | None:
    """Return the digest of maps that had ``before``, or ``None`` if nothing stands for them now."""
    steps = steps_in(node)
    with _running_maps:
        code = identity(steps, environment=True)
        return code if code == before or code == identity(steps, environment=True) else None


def digest_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def warn_of_no_identity(what: str) -> None:
    warnings.warn(
        f"cache() cannot tell when {what} changed, so other runs and ranks will not reuse these "
        'samples. Pass key="any name", and change it whenever they would change.',
        stacklevel=1,
    )


def log_if_missed(cache: Cache, names: Iterable[str], digest: str) -> None:
    """Say so if a folder has cached samples but none of these maps, which may be a surprise."""
    digests = {name.partition("-")[0] for name in names}
    if digests and digest not in digests:
        logger.warning(
            "The cache in %s has other samples, but none for these maps, so they are computed "
            "now. If the samples have not changed, cache(key=...) would keep them.",
            cache.path,
        )
