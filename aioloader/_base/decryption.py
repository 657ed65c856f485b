"""Noticing that rows were decrypted, even behind a user's own dataset or inside a map."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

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
