"""The record of errors that are caught so that another way can be tried."""

import contextlib
import logging
import sys
from collections.abc import Iterator

logger = logging.getLogger("aioloader.fallback")


def log_fallback(what: str, error: BaseException | None = None) -> None:
    """Log ``what`` is done about an error, by default the one being handled, at the DEBUG level.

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
