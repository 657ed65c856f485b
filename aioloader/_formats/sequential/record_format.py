"""What a format must say about itself to be scanned, indexed and streamed."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from aioloader._base.errors import DataError
from aioloader._data.stream_source import Row

Sample = dict[str, Any]

HOW_TO_DEREFERENCE = "Pack the files again with `tar --dereference --hard-dereference`."


class BadRow(Exception):
    """Says why some bytes are not one sample. A caller adds their place, in a ``DataError``."""


class RecordFormat(ABC):
    """The rules of a format whose rows follow each other, such as tar or JSON Lines.

    An instance finds the rows of one file, which it is fed in pieces of any size.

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
        self.has_links = False
        """Whether a row so far needs bytes from elsewhere in the file, which a stream has lost."""
        self.lines_seen = 0
        """How many lines of a text file have ended, blank ones included."""

    def enter(self, position: int, rows: int, lines: int) -> None:
        """Begin in the middle of the file, where a row starts after this many rows and lines."""
        self.position, self.lines_seen = position, lines

    @abstractmethod
    def feed(self, data: bytes) -> None:
        """Note the rows that start in the next bytes."""

    @abstractmethod
    def finish(self) -> None:
        """Note the end of the file, or raise if it should not end here."""

    def skip(self, most: int) -> int:
        """Pass over coming bytes that ``feed`` would not look at, and return how many."""
        return 0

    def links(self) -> Sequence[tuple[int, int, int]]:
        """Return each link in order: its row, and the start and length of the bytes it means."""
        return ()

    @staticmethod
    @abstractmethod
    def parse(row: bytes, columns: Sequence[str] | None) -> Sample:
        """Return one row's sample, or raise ``BadRow``."""

    @staticmethod
    def parse_together(rows: Sequence[bytes], columns: Sequence[str] | None) -> list[Sample] | None:
        """Return what ``parse`` would for each row, or ``None`` to have them parsed singly."""
        return None

    @staticmethod
    def parse_linked(row: bytes, columns: Sequence[str] | None, targets: Sequence[bytes]) -> Sample:
        """Like ``parse``, for a row with links. ``targets`` are the bytes that they mean."""
        raise BadRow("its index lists links, which this format does not have")

    def check_length(self, length: int) -> None:
        if length > self.max_row_bytes:
            raise DataError(
                f"{self.name} has a sample of over {self.max_row_bytes >> 20:,} MiB, the most "
                f"that is read from {self.kind}. It may be damaged, or of another format."
            )


@dataclass(frozen=True)
class RowParser:
    """Makes samples of a stream's rows, and says where a row came from."""

    record_format: type[RecordFormat]
    columns: Sequence[str] | None
    knows_types = False

    def parse(self, row: Row) -> Sample:
        content = row[0]
        if not isinstance(content, bytes):
            return content
        try:
            return self.record_format.parse(content, self.columns)
        except BadRow as reason:
            raise DataError(f"Cannot read {self.locate(row)}: {reason}.") from None

    def locate(self, row: Row) -> str:
        _, _, name, number = row
        return place(name, number, number if self.record_format.text else None)


def project(sample: Sample, columns: Sequence[str]) -> Sample:
    """Return these columns of a sample, or raise ``BadRow``."""
    try:
        return {column: sample[column] for column in columns}
    except KeyError as error:
        raise BadRow(f"it has no column {error}, only {list(sample)[:50]}") from None


def place(name: str, row: int, line: int | None) -> str:
    """Name a row for an error message, by its line if it has one."""
    return f"sample {row} of {name}" if line is None else f"line {line} of {name}"
