"""What the commands print. Results go to stdout, and all else to stderr."""

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import TextIO

from tqdm import tqdm

from aioloader._base.errors import printable

KEY_VARIABLE = "AIOLOADER_KEY"


class Bar(tqdm):  # type: ignore[type-arg]
    # By default tqdm leaves a thread and a semaphore behind.
    monitor_interval = 0
    _lock = threading.RLock()


def progress(title: str, total: int | None, unit: str = "rows") -> Bar:
    """Return a bar that is drawn on a terminal only, and is wiped when it closes."""
    return Bar(desc=title, total=total, unit=f" {unit}", unit_scale=True, leave=False, disable=None)


def say(line: str = "") -> None:
    _write(sys.stdout, line)


def note(line: str) -> None:
    _write(sys.stderr, f"aioloader: {line}")


def say_table(rows: Sequence[tuple[str, str]]) -> None:
    width = min(max((len(printable(left)) for left, _ in rows), default=0), 100)
    for left, right in rows:
        say(f"  {printable(left):<{width}}  {right}")


def explain(error: BaseException) -> str:
    """Return an error as one line for a user of the command."""
    text = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    # A note of several lines is a worker's traceback.
    hints = [hint for hint in getattr(error, "__notes__", ()) if "\n" not in hint]
    if isinstance(error, OSError) and hints:
        text = " ".join([text.removesuffix(".") + ".", *hints])
    return text


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Print the library's warnings and retries as notes."""
    logger, handler = logging.getLogger("aioloader"), _Notes(logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: note(explain(Warning(message)))
            yield
    finally:
        logger.removeHandler(handler)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def _write(stream: TextIO, line: str) -> None:
    encoding = stream.encoding or "utf-8"
    Bar.write(printable(line).encode(encoding, "backslashreplace").decode(encoding), stream)
    stream.flush()
