"""Noticing that rows were decrypted, even behind a user's own dataset or inside a map."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_KEYS: ContextVar[set[bytes]] = ContextVar("aioloader.decryption")


@contextlib.contextmanager
def noting_decryption(keys: set[bytes]) -> Iterator[None]:
    """Add to ``keys`` the key of each encrypted set whose rows are read meanwhile."""
    token = _KEYS.set(keys)
    try:
        yield
    finally:
        _KEYS.reset(token)


def note_decryption(*keys: bytes) -> None:
    """Report that rows are being read under these keys."""
    if (noted := _KEYS.get(None)) is not None:
        noted.update(keys)
