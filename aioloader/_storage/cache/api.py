"""The public ``Cache`` class."""

import numbers
import os

from aioloader._storage.errors import NoRoomError

FOLDER = "aioloader-v1"


class Cache:
    """Downloaded and decompressed blocks, kept in ``path`` from one run to the next.

    It holds at most ``max_bytes``, and drops the least recently used blocks first. Any number
    of datasets and processes may share it, and any of them may be killed at any moment. It
    deletes no file but its own, and touches no disk until a block is needed. Only its owner can
    read a new cache, until they ``chmod`` its folder.
    """

    def __init__(self, path: str | os.PathLike[str], max_bytes: int) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"A cache's path must be a folder's path, not {path!r}.")
        whole = isinstance(max_bytes, numbers.Real) and max_bytes % 1 == 0  # 50e9 is welcome.
        if isinstance(max_bytes, bool) or not whole:
            raise TypeError(f"max_bytes must be a whole number of bytes, not {max_bytes!r}.")
        if max_bytes <= 0:
            raise ValueError(f"max_bytes must be positive, not {max_bytes}.")
        if "://" in os.fspath(path):
            raise ValueError("A cache's path must be a local folder, not a URL.")
        path = os.path.expanduser(path)
        self.path = os.path.normpath(path) if os.path.isabs(path) else os.path.abspath(path)
        self.max_bytes = int(max_bytes)

    def __repr__(self) -> str:
        return f"Cache({self.path!r}, max_bytes={self.max_bytes})"

    def _settle(self) -> str:
        """Return the path, which from now on every copy of this object agrees on."""
        return self.path

    def _folder(self) -> str:
        return f"{self.path}/{FOLDER}"

    def _known_folder(self) -> str | None:
        """Return the folder if finding it takes no I/O."""
        return self._folder()

    def _limit(self, adding: int) -> int:
        """Return the most bytes that the cache may hold, as this many are added. It blocks."""
        return self.max_bytes

    def _require_window(self, needed_bytes: int, data: str) -> None:
        advice = "Raise it, or pass Shuffle.PARTIAL with a smaller shuffle_window."
        self._require(needed_bytes, f"the shuffle window of {data}", advice)

    def _require(self, needed_bytes: int, what: str, advice: str = "Raise it.") -> None:
        if needed_bytes > self.max_bytes:
            raise NoRoomError(
                f"{what[:1].upper()}{what[1:]} does not fit the cache in {self.path}: max_bytes "
                f"is {self.max_bytes}, and at least {needed_bytes} bytes are needed. {advice}"
            )


def unbounded_cache(path: str | os.PathLike[str]) -> Cache:
    """Return a cache that evicts nothing, and so is bounded only by its disk."""
    return Cache(path, 1 << 62)
