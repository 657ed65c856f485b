"""Telling the user what went wrong.

These are the errors that aioloader raises, the log of those that it works around, and the helpers
that make names and counts fit for a message.
"""

import contextlib
import functools
import logging
import re
import sys
from collections.abc import Iterator


class AioloaderError(Exception):
    """The base of aioloader's own errors."""


class DataError(AioloaderError):
    """A file is damaged, cut short, changed or of another format."""

    def __str__(self) -> str:
        # The message quotes names and bytes from files, and may well be printed on a terminal.
        return printable(super().__str__())


class WorkerError(AioloaderError):
    """A worker process keeps dying, or cannot start."""


class StateError(AioloaderError):
    """A checkpoint cannot be made, or does not fit this loader."""


class StorageFailure(Exception):
    """Mixed into errors that are the storage's fault, which ``on_error="skip"`` never skips."""


_UNSENDABLE = "aioloader.unsendable"
_FINAL = "aioloader.final"
"""The attribute that marks an error as final. It is no identifier, so it hides none."""


def mark_final(error: Exception) -> Exception:
    """Mark an error that is never skipped, and that no slower way of reading would avoid."""
    vars(error)[_FINAL] = True
    return error


def is_final(error: Exception) -> bool:
    """Tell whether an error ends the pass, even under ``on_error="skip"``."""
    return isinstance(error, StorageFailure) or _FINAL in vars(error)


def mark_unsendable(error: Exception) -> None:
    """Mark an error as that of pickling a task or its result, which a thread would not meet."""
    vars(error)[_UNSENDABLE] = True


def is_unsendable(error: Exception) -> bool:
    return _UNSENDABLE in vars(error)


logger = logging.getLogger("aioloader.fallback")


def log_fallback(what: str, error: BaseException | None = None) -> None:
    """Log that an error was caught so that another way can be tried, at the DEBUG level.

    ``what`` says what is done in its place. By default the error is the one being handled.

    The slower way usually meets the same error and reports it better. Where it does not, this
    record is the only trace of a fault in the faster way, so the tests watch for it.
    """
    logger.debug(what, exc_info=error or sys.exception())


@contextlib.contextmanager
def logged_fallback(what: str, kind: type[Exception] = Exception) -> Iterator[None]:
    """Work like ``contextlib.suppress``, but pass the error to ``log_fallback``."""
    try:
        yield
    except kind:
        log_fallback(what)


def printable(text: str) -> str:
    """Escape whatever a terminal would act on or hide, line breaks included."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )


def without_logins(text: str) -> str:
    """Drop the user and the password from each URL in a message."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, such as ``1 row`` or ``1,024 rows``."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def function_name(function: object) -> str:
    """Return the name of a function, of the one inside a ``partial``, or of a callable's class."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", None)
    return printable(name if isinstance(name, str) else type(function).__name__)
