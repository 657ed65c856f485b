"""The key of a packed row. It stands apart so that only workers that pack import the cache."""

from typing import NamedTuple

from aioloader._data.blocks import Reading


class PackedRowKey(NamedTuple):
    """The key of one packed row."""

    number: int
    """Its place among the rows of its epoch."""
    pieces: bytes
    """For each piece, as ``int64``: its part, that part's epoch, and the fields of ``Pieces``."""
    reading: Reading
    """The loader's own. In a mix, ``salt`` stands for the name of the packed source."""

    def __index__(self) -> int:
        return self.number
