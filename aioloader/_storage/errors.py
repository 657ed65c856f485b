"""Errors that are the storage's fault. Each is a familiar type, pickles and holds no secret."""

from aioloader._base.errors import DataError, StorageFailure, printable


class _Escaped(OSError, StorageFailure):
    """An error whose message is escaped, as a name from a listing must not drive a terminal."""

    def __str__(self) -> str:
        return printable(super().__str__())


class NotFoundError(FileNotFoundError, _Escaped):
    """There is no such file or object."""


class DeniedError(PermissionError, _Escaped):
    """The file system or the server refuses access."""


class FolderError(IsADirectoryError, _Escaped):
    """A folder was given in place of files."""


class ChangedError(DataError, StorageFailure):
    """A file is no longer the version that was opened."""


class StorageError(_Escaped):
    """A disk is full or failing, or a server cannot deliver."""


class NoRoomError(ValueError, StorageFailure):
    """The cache is too small for what must be in it at one time."""


def changed(name: str, how: str) -> ChangedError:
    return ChangedError(
        f"{name} has changed since it was opened: {how}. Open the dataset again to read it."
    )


def from_os_error(error: OSError, path: str) -> OSError:
    """Return the storage failure that stands for a failed call on a local file."""
    if isinstance(error, StorageFailure):
        return error
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return NotFoundError(error.errno, "No such file", path)
    kind = DeniedError if isinstance(error, PermissionError) else StorageError
    return kind(error.errno, error.strerror, path)


def check_range(name: str, size: int, start: int, length: int) -> None:
    if start < 0 or length < 0 or start + length > size:
        raise DataError(
            f"{name} is cut short or damaged: {length} bytes are needed at offset {start}, "
            f"but it has {size} bytes."
        )
