"""What a format must say about itself to be scanned, indexed and streamed."""

import functools
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from aioloader._base.errors import DataError
from aioloader._formats.source import Row

Sample = dict[str, Any]


class BadRow(Exception):
    """Why some bytes are not one sample. Whoever knows where they lie makes it a DataError."""


class RecordFormat(ABC):
    """A format's rules. An instance finds the rows of one file, fed in pieces of any size.

    Rows tile the file: the first starts at 0, and each reaches to the next or to the end. So
    if every row parses as exactly one sample, the index that led to them was right.
    """

    format: ClassVar[str]
    """The format's name in the registry."""
    kind: ClassVar[str]
    """The format's name in messages and in stored indexes."""
    text: ClassVar[bool]
    """Whether the file is text, whose rows have line numbers and which may be in UTF-16."""
    max_row_bytes: ClassVar[int]

    def __init__(self, name: str) -> None:
        self.name = name
        self.position = 0
        self.starts = array("q")
        """Where rows start. A reader may remove those that it has used."""
        self.lines = array("q")
        self.schema: dict[str, str] = {}
        """The first sample's columns."""

    @abstractmethod
    def feed(self, data: bytes) -> None:
        """Note the rows that start in the next bytes."""

    @abstractmethod
    def finish(self) -> None:
        """Note the end of the file, or raise if it should not end here."""

    def skip(self, most: int) -> int:
        """Pass over coming bytes that ``feed`` would not look at, and return how many."""
        return 0

    @staticmethod
    @abstractmethod
    def parse(row: bytes, columns: Sequence[str] | None) -> Sample:
        """Return one row's sample, or raise ``BadRow``."""

    @classmethod
    def parser(cls, columns: Sequence[str] | None) -> Callable[[Row], Sample]:
        """Return the function that makes samples of a stream's rows."""
        return functools.partial(cls._parse_streamed, columns)

    @classmethod
    def _parse_streamed(cls, columns: Sequence[str] | None, row: Row) -> Sample:
        content, _, name, number = row
        try:
            return cls.parse(content, columns) if isinstance(content, bytes) else content
        except BadRow as reason:
            where = place(name, number, number if cls.text else None)
            raise DataError(f"Cannot read {where}: {reason}.") from None

    def check_length(self, length: int) -> None:
        if length > self.max_row_bytes:
            raise DataError(
                f"{self.name} has a sample of over {self.max_row_bytes >> 20:,} MiB, the most "
                f"that is read from {self.kind}. It may be damaged, or of another format."
            )


def project(sample: Sample, columns: Sequence[str]) -> Sample:
    try:
        return {column: sample[column] for column in columns}
    except KeyError as error:
        raise BadRow(f"it has no column {error}, only {list(sample)[:50]}") from None


def place(name: str, row: int, line: int | None) -> str:
    return f"sample {row} of {name}" if line is None else f"line {line} of {name}"
