"""The errors that aioloader raises."""


class AioloaderError(Exception):
    """The base of aioloader's own errors."""


class DataError(AioloaderError):
    """A file is damaged, cut short, changed or of another format."""


class WorkerError(AioloaderError):
    """A worker process keeps dying, or cannot start."""


class StateError(AioloaderError):
    """A checkpoint cannot be made, or does not fit this loader."""


class StorageFailure(Exception):
    """Mixed into errors that are the storage's fault, which ``on_error="skip"`` never skips."""
