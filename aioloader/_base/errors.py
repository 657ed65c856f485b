"""The errors that aioloader raises."""

from aioloader._base.text import printable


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
