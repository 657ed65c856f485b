"""Seeing to it that what a worker prints or writes arrives, once."""

import contextlib
import io
import sys
from collections.abc import Callable
from typing import Any

from aioloader._base.errors import logged_fallback
from aioloader._workers.holdings import held_by

_STREAMS = {1: "stdout", 2: "stderr"}
_BUFFERED_WRITERS = (io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)

_inherited: list[Any] = []
"""In a fork, the script's files that its workers may write to."""
_replaced: list[Any] = []
"""The streams that forwarding has replaced. They are kept, since closing one may write."""


def flush_output() -> None:
    """Flush what was written, which a fork would repeat, and the SIGKILL of a worker would lose."""
    for stream in (sys.stdout, sys.stderr, *_inherited):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # Absent, broken or closed.
            stream.flush()


def flush_before_fork(program: object) -> None:
    """Flush what the script has written, so that workers can read it and write after it.

    A notebook's streams and pipes are left, since flushing them may wait for another thread.
    """
    for stream in filter(_is_plain, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    with logged_fallback("The dataset changed as its files were sought.", RuntimeError):
        for file in held_by(program, _BUFFERED_WRITERS, brief=True):
            with contextlib.suppress(OSError, ValueError):
                if _writes_to_descriptor(file) and file.seekable():
                    file.flush()


def adopt(file: Any) -> None:
    """In a fork, have one of the script's open files flushed after each job."""
    if not _writes_to_descriptor(file):
        return
    buffer = getattr(file, "buffer", file)
    if not buffer.readable() or "a" in buffer.mode:
        # What waits in the buffers is the script's to write. This also frees the buffer's lock,
        # which the thread of a progress bar may have held.
        type(buffer).__init__(buffer, buffer.raw)
        buffer.raw.write = len
        file.flush()
        del buffer.raw.write
    _inherited.append(file)


def forward_output(send: Callable[[bytes], None]) -> None:
    """``send`` what is printed to a stream that is no file, as in a notebook, to ``deliver``."""
    for fd, name in _STREAMS.items():
        if (stream := getattr(sys, name)) is not None and not _is_plain(stream):
            _replaced.append(stream)
            buffer = io.BufferedWriter(_Forwarder(fd, send))
            text = io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True)
            setattr(sys, name, text)


def deliver(message: bytes) -> None:
    """Write what a worker has printed to this process's stream of the same name."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        getattr(sys, _STREAMS[message[0]]).write(message[1:].decode(errors="replace"))


def _writes_to_descriptor(file: Any) -> bool:
    buffer = getattr(file, "buffer", file)
    return isinstance(getattr(buffer, "raw", None), io.FileIO) and bool(buffer.writable())


def _is_plain(stream: Any) -> bool:
    """Tell whether a stream does nothing but write to a descriptor."""
    if type(stream) is not io.TextIOWrapper or "write" in vars(stream):  # Loggers patch it.
        return False
    return isinstance(getattr(stream.buffer, "raw", stream.buffer), io.FileIO)


class _Forwarder(io.RawIOBase):
    def __init__(self, fd: int, send: Callable[[bytes], None]) -> None:
        self._fd, self._send = fd, send

    def fileno(self) -> int:
        return self._fd

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._send(bytes([self._fd]) + bytes(data))
        return len(data)
