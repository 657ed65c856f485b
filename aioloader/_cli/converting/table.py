"""What ``convert`` sees of any input."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from aioloader._formats.mindrecord import Field

EXACT_IN_FLOAT = 1 << 53
"""A float64 holds every whole number up to this."""

INT64 = range(-(1 << 63), 1 << 63)


class Survey(NamedTuple):
    """What a first pass over the input has found."""

    rows: int
    fields: Mapping[str, Field]
    """By the input's own column names."""
    notes: Sequence[str]
    """Each way in which the output will differ from what a user may expect."""


class InputTable(Protocol):
    """Rows to convert, which are read twice: by ``survey``, and then by ``samples``."""

    @property
    def files(self) -> Iterable[str]:
        """The files that are read. Listing them may take a walk through a folder."""

    def survey(self) -> Survey:
        """Find the schema that fits every row, or raise an error that names one that cannot."""

    def samples(self) -> Iterator[Mapping[str, Any]]:
        """Yield each row as the survey's fields take it."""

    def locate(self, index: int) -> str:
        """Say where the latest sample, which has this index, came from."""
