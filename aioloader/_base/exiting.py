"""Keeping Python from ending while one of our daemon threads is inside a library.

Python stops such a thread when it next asks for the GIL. In C++, as in pyarrow or torch, that
aborts the process. A closed loader does not wait for work that it has abandoned, so the exit must.
"""

import atexit
import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(eq=False)
class _Block:
    patience: float
    deadline: float | None = None
    """It is set by the first wait, so that several waits do not add up."""


_running: set[_Block] = set()


@contextlib.contextmanager
def delaying_exit(seconds: float) -> Iterator[None]:
    """Make Python's exit wait until the block has ended, for this long at most."""
    _running.add(block := _Block(seconds))
    try:
        yield
    finally:
        _running.discard(block)


@atexit.register
def wait_for_libraries() -> None:
    """Block until the ``delaying_exit`` blocks that are running now have ended, or are overdue."""
    began = time.monotonic()
    for block in _running.copy():
        block.deadline = block.deadline or began + block.patience
        while block in _running and time.monotonic() < block.deadline:
            time.sleep(0.005)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
