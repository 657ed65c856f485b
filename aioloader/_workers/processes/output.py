"""Carrying what a worker prints, writes and logs to where the script would have put it, once.

A fork inherits buffers that are not flushed yet, and would write them a second time. A worker ends
by SIGKILL, which loses what it has not flushed. A notebook's streams and the script's log handlers
work only in the script's process, so the worker sends those messages to the pool.
"""

import contextlib
import io
import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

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
        buffer.raw.write = len  # It reports success, and writes nothing.
        file.flush()
        del buffer.raw.write
    _inherited.append(file)


def forward_output(send: Callable[[bytes], None]) -> None:
    """Replace each standard stream that is no file, as in a notebook, by calls of ``send``."""
    for fd, name in _STREAMS.items():
        stream = getattr(sys, name)
        if stream is not None and not _is_plain(stream):
            _replaced.append(stream)
            buffer = io.BufferedWriter(_Forwarder(fd, send))
            text = io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True)
            setattr(sys, name, text)


def deliver_output(message: bytes) -> None:
    """Write what a worker has printed to this process's stream of the same name."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        getattr(sys, _STREAMS[message[0]]).write(message[1:].decode(errors="replace"))


def _writes_to_descriptor(file: Any) -> bool:
    buffer = getattr(file, "buffer", file)
    return isinstance(getattr(buffer, "raw", None), io.FileIO) and bool(buffer.writable())


def _is_plain(stream: Any) -> bool:
    """Return whether a stream does nothing but write to a descriptor."""
    if type(stream) is not io.TextIOWrapper or "write" in vars(stream):  # Loggers patch it.
        return False
    return isinstance(getattr(stream.buffer, "raw", stream.buffer), io.FileIO)


class _Forwarder(io.RawIOBase):
    """Sends what is written, after one byte that names the stream."""

    def __init__(self, fd: int, send: Callable[[bytes], None]) -> None:
        self._fd = fd
        self._send = send

    def fileno(self) -> int:
        return self._fd

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._send(bytes([self._fd]) + bytes(data))
        return len(data)


# Log records.

_PLAIN = (str, bytes, int, float, bool, type(None))


class LogSetup(NamedTuple):
    """What a worker must know of the script's loggers. The root's name is empty."""

    levels: dict[str, int]
    handled: set[str]
    """The loggers that have handlers."""
    prints: bool
    """Whether any of those writes to standard output or standard error."""
    disabled_up_to: int
    captures_warnings: bool

    @classmethod
    def current(cls) -> Self:
        loggers = _loggers()
        return cls(
            {name: one.level for name, one in loggers.items() if one.level or not name},
            {name for name, one in loggers.items() if _real_handlers(one)},
            any(_prints(handler) for one in loggers.values() for handler in one.handlers),
            logging.root.manager.disable,
            logging._warnings_showwarning is not None,  # type: ignore[attr-defined]
        )

    def forward(self, send: Callable[[bytes], None]) -> None:
        """Make this process ``send`` its records, for ``deliver_log``.

        It adds no handler to the root, since ``basicConfig`` in a worker would then do nothing.
        """
        logging.disable(self.disabled_up_to)
        if self.captures_warnings:
            logging.captureWarnings(True)
        for name, level in self.levels.items():
            logging.getLogger(name).setLevel(level)
        # Those that a fork or an import has copied. They are kept, since closing one may write.
        copies = {name: logging.getLogger(name).handlers for name in self.handled}
        for name in copies:
            logging.getLogger(name).handlers = []
        handle_here = logging.Logger.callHandlers
        pid = os.getpid()

        def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
            own = [handler for one in _lineage(logger) for handler in _real_handlers(one)]
            script_has_one = "" in copies or any(one.name in copies for one in _lineage(logger))
            # A worker that has set up logging for itself keeps it, unless that would print twice.
            would_print_twice = script_has_one and all(map(_prints, own))
            is_in_a_child = os.getpid() != pid  # It must not write to the worker's connection.
            if is_in_a_child or (own and not would_print_twice):
                return handle_here(logger, record)
            # The root's handler is left out, since a bare ``logging.info`` adds one unasked.
            if not self.prints and any(one not in logging.root.handlers for one in own):
                handle_here(logger, record)
            try:
                send(_packed(record))
            except Exception:
                logging.Handler().handleError(record)

        logging.Logger.callHandlers = call_handlers  # type: ignore[method-assign,assignment]


def deliver_log(message: bytes) -> None:
    """Hand a worker's record to this process's handlers."""
    record = logging.makeLogRecord(pickle.loads(message))
    # The worker has judged its level already, and may have been told to log more than the script.
    logging.getLogger(record.name).handle(record)


def _loggers() -> dict[str, logging.Logger]:
    known = logging.root.manager.loggerDict.copy()
    named = {name: one for name, one in known.items() if isinstance(one, logging.Logger)}
    return {**named, "": logging.root}


def _lineage(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


def _real_handlers(logger: logging.Logger) -> list[logging.Handler]:
    return [one for one in logger.handlers if not isinstance(one, logging.NullHandler)]


def _prints(handler: logging.Handler) -> bool:
    return isinstance(handler, logging.StreamHandler) and handler.stream in (sys.stdout, sys.stderr)


def _packed(record: logging.LogRecord) -> bytes:
    # Formatters of structured logs expect a dict to stay one.
    message = record.msg if type(record.msg) is dict and not record.args else record.getMessage()
    fields = {**vars(record), "msg": message, "args": None, "exc_info": None}
    if record.exc_info:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    return pickle.dumps(_plain(fields))


def _plain(value: Any) -> Any:
    """Turn into text whatever the script's process might fail to unpickle."""
    if type(value) is dict:
        return {_plain(key): _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value if type(value) in _PLAIN or isinstance(value, np.number) else str(value)
