"""Carrying a worker's log records to the handlers of the script."""

import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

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
        """Make this process ``send`` its records, for ``deliver``.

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
        handle_here, pid = logging.Logger.callHandlers, os.getpid()

        def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
            own = [handler for one in _lineage(logger) for handler in _real_handlers(one)]
            script_has_one = "" in copies or any(one.name in copies for one in _lineage(logger))
            # A worker that has set up logging for itself keeps it, unless that would print twice.
            if os.getpid() != pid or (own and not (script_has_one and all(map(_prints, own)))):
                return handle_here(logger, record)
            # The root's handler is left out, since a bare ``logging.info`` adds one unasked.
            if not self.prints and any(one not in logging.root.handlers for one in own):
                handle_here(logger, record)
            try:
                send(_packed(record))
            except Exception:
                logging.Handler().handleError(record)

        logging.Logger.callHandlers = call_handlers  # type: ignore[method-assign,assignment]


def deliver(message: bytes) -> None:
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
