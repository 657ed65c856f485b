"""Random access to the rows of CSV files.

Opening reads every cell once, since the last may decide a column's type, and notes where each row
group starts. A compressed or transcoded file can only be read from its start, so it is one group.
"""

import codecs
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import anyio
import msgspec
from anyio import to_thread

from aioloader._base.errors import DataError, printable
from aioloader._base.layout import BLOCK_BYTES
from aioloader._base.work import yielding
from aioloader._data.files import DependsOn
from aioloader._dataset import Dataset
from aioloader._formats.catalog import Advance, BadIndex
from aioloader._formats.csv.cells import ColumnSurvey, FileColumn, agreed_kind, converted
from aioloader._formats.csv.header import (
    HEAD_BYTES,
    Header,
    count_lines,
    looks_like_csv,
    read_header,
)
from aioloader._formats.csv.rows import Part, RowCutter, arrow_for_csv
from aioloader._formats.decoding import Decoder, decode
from aioloader._formats.registry import Columns, Format, Options, register
from aioloader._formats.tables.columns import ColumnType, blaming
from aioloader._formats.tables.node import Extent, Summary
from aioloader._formats.tables.nulls import Nulls
from aioloader._formats.tables.scanned import (
    GroupPlace,
    ScannedGroup,
    ScannedNode,
    TableIndex,
    TableIndexer,
)
from aioloader._storage.cache.api import CacheLike
from aioloader._storage.protocol import File, Files
from aioloader._storage.storage import Storage

logger = logging.getLogger("aioloader")


class Arguments(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the user has said of the files. All else is found in them."""

    encoding: str = "utf-8"
    delimiter: str | None = None
    decimal: str | None = None
    quotes: bool = True
    header: bool | None = None

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"{self.encoding!r} is not a known text encoding.") from None
        mark = self.delimiter
        if mark is not None and (len(mark) != 1 or not mark.isascii() or mark in '"\r\n\0'):
            raise ValueError(f"delimiter must be one ASCII character, such as ';', not {mark!r}.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {self.decimal!r}.")
        if not isinstance(self.header, bool | None):  # To pandas, 0 means that there is one.
            raise ValueError(f"header must be True, False or None, not {self.header!r}.")

    def decoder(self, file: File) -> Decoder:
        is_utf8 = codecs.lookup(self.encoding).name in ("utf-8", "utf-8-sig")
        return Decoder(file.name, file.size, text=True, encoding=None if is_utf8 else self.encoding)


class CsvIndex(TableIndex, frozen=True, kw_only=True, tag="csv"):
    arguments: Arguments
    encoded: bool
    """Whether the stored bytes are compressed, or in another encoding than UTF-8."""
    header: Header
    columns: dict[str, FileColumn]


class _Scan:
    """Takes one file's plain bytes, and notes its row groups and what each column holds."""

    def __init__(self, file: File, arguments: Arguments) -> None:
        self._file, self._arguments = file, arguments
        self._start = b""
        """The first bytes, until there are enough to find the header in."""
        self._cutter: RowCutter | None = None
        self._groups: list[GroupPlace] = []
        self._rows = self._position = 0
        self._group_row = self._group_start = 0
        """Where the row group that is still open begins."""

    def feed(self, pieces: Iterator[bytes]) -> bool:
        """Take the next piece, and return whether there was one."""
        piece = next(pieces, None)
        if piece is None:
            return False
        if self._cutter is not None:
            self._see(self._cutter.feed(piece))
        else:
            self._start += piece
            if len(self._start) > HEAD_BYTES:
                self._begin()
        return True

    def finish(self, encoded: bool) -> CsvIndex:
        self._see((self._cutter or self._begin()).finish())
        self._close_group()
        if encoded and self._rows:
            self._groups = [GroupPlace(self._rows, self._position, [(0, self._file.size)])]
        columns = self._named_columns()
        return CsvIndex(
            stored_bytes=self._file.size,
            names=list(columns),
            groups=self._groups,
            arguments=self._arguments,
            encoded=encoded,
            header=self._header,
            columns=columns,
        )

    def _begin(self) -> RowCutter:
        name, arguments = self._file.name, self._arguments
        header = read_header(
            name, self._start, arguments.delimiter, arguments.quotes, arguments.header
        )
        self._header = header
        self._surveys = [ColumnSurvey(position) for position in range(len(header.names))]
        self._position = self._group_start = header.end
        self._cutter = RowCutter(name, header, count_lines(self._start[: header.end]) + 1)
        self._see(self._cutter.feed(self._start[header.end :]))
        return self._cutter

    def _see(self, parts: Iterator[Part]) -> None:
        for size, columns in parts:
            for survey, column in yielding(zip(self._surveys, columns, strict=True)):
                survey.see(column, self._rows)
            self._rows += len(columns[0])
            self._position += size
            if self._position - self._group_start >= BLOCK_BYTES:
                self._close_group()

    def _close_group(self) -> None:
        rows, size = self._rows - self._group_row, self._position - self._group_start
        if rows:
            self._groups.append(GroupPlace(rows, size, [(self._group_start, size)]))
        self._group_row, self._group_start = self._rows, self._position

    def _named_columns(self) -> dict[str, FileColumn]:
        """Return the columns, without the empty and unnamed ones that spreadsheets save."""
        header, columns = self._header, {}
        for position, (name, survey) in enumerate(zip(header.names, self._surveys, strict=True)):
            if not name and survey.is_blank:
                continue
            if not name and position:
                raise DataError(
                    f"Column {position + 1} of {self._file.name} has values, but no name on line "
                    f"{header.line}. Name it, and keep the header to one line, with no title."
                )
            if not name:  # Pandas writes its index so.
                name = "column_1"
                while name in header.names:
                    name += "_"
            columns[name] = survey.settle(self._arguments.decimal, header.delimiter)
        return columns


class _CsvIndexer(TableIndexer[CsvIndex]):
    index_type = CsvIndex
    way_to_spare_downloads = "Run `aioloader index` on them once."

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self.tag = f"CSV index with {msgspec.json.encode(arguments).decode()}"

    async def scan(self, file: File, limiter: anyio.CapacityLimiter, advance: Advance) -> CsvIndex:
        scan, decoder = _Scan(file, self._arguments), self._arguments.decoder(file)

        async def step(pieces: Iterator[bytes]) -> None:
            while await to_thread.run_sync(scan.feed, pieces, limiter=limiter):
                pass

        with blaming(file.name):
            await decode(file, decoder, step, keep=True, advance=advance)
            return await to_thread.run_sync(scan.finish, decoder.encoded, limiter=limiter)

    async def load(self, data: bytes, file: File) -> CsvIndex:
        index = await super().load(data, file)
        if index.arguments != self._arguments:
            raise BadIndex("it was written with other arguments, such as encoding or delimiter")
        return index


@dataclass(frozen=True)
class CsvGroup(ScannedGroup[CsvIndex]):
    def restricted(self) -> tuple[File, list[Extent]]:
        if self.index.fingerprint and not self.index.encoded:
            return super().restricted()
        return self.file, self.extents()  # The scan has left the file's own blocks in the cache.

    def scanned_tables(self) -> Iterator[tuple[int, Mapping[str, Any]]]:
        for _, cells in self._parts():
            table = {}
            for name, kind in self.types.items():
                column = self.index.columns[name]
                table[name] = converted(cells[column.position], kind.description, column)
            if len(cells[0]):
                yield len(cells[0]), table

    def _parts(self) -> Iterator[Part]:
        # The scan has passed these lines, so only a file that has changed since has a bad one.
        cutter = RowCutter(self.where, self.index.header, 1)
        for piece in self._decoded_rows() if self.index.encoded else self.stored_pieces():
            yield from cutter.feed(piece)
        yield from cutter.finish()

    def _decoded_rows(self) -> Iterator[bytes]:
        decoder, header_left = self.index.arguments.decoder(self.file), self.index.header.end
        plain = (piece for stored in self.stored_pieces() for piece in decoder.feed(stored))
        for piece in itertools.chain(plain, decoder.finish()):
            yield piece[header_left:]
            header_left = max(0, header_left - len(piece))


class CsvNode(ScannedNode[CsvIndex]):
    """The rows of CSV files, which may differ in their delimiters and their order of columns."""

    depends_on = DependsOn.OWN_FILE_AND_TYPES
    format = "csv"
    group_type = CsvGroup

    def __init__(
        self,
        pattern: Files,
        columns: Columns,
        storage: Storage,
        *,
        summary: Summary | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(pattern, columns, storage, summary=summary)
        self.indexer = _CsvIndexer(Arguments(**arguments))

    def agree(
        self, indexes: Sequence[tuple[str, CsvIndex]], names: Sequence[str]
    ) -> tuple[dict[str, ColumnType], Nulls]:
        first, first_index = indexes[0]
        if not first_index.names:
            raise DataError(f"{first} is empty.")
        titled = [(file, index.header) for file, index in indexes if index.header.title]
        for file, header in titled[:1]:
            logger.warning(
                "The columns of %s are named on line %d. The title above it is left out: %r",
                printable(file),
                header.line,
                header.title[:100],
            )
        types, nulls = {}, Nulls()
        for name in names:
            columns = [(file, index.columns[name]) for file, index in indexes]
            kind, remark = agreed_kind(columns)
            if remark:
                logger.warning("Column %r stays text: %s.", name, printable(remark))
            if any(column.has_nulls for _, column in columns):
                nulls.found.add((name,))
            types[name] = ColumnType.of(arrow_for_csv().type_for_alias(kind))
        return types, nulls


CSV = register(
    Format("csv", CsvNode, suffixes="csv|tsv", recognises=looks_like_csv, index="sidecar")
)


def read_csv(
    files: Files,
    *,
    columns: Columns = None,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    decimal: str | None = None,
    quotes: bool = True,
    header: bool | None = None,
    cache: CacheLike = None,
    storage_options: Options = None,
) -> Dataset:
    """Read CSV or TSV files, compressed or not, a row to a sample. It needs the ``parquet`` extra.

    A column holds integers, floats or booleans if all its cells in all the files do, but for empty
    ones, which are ``None``. Any other is text, unchanged, so codes such as ``007`` stay exact.

    Args:
        encoding: The files' encoding, if it is not UTF-8, UTF-16 or UTF-32.
        delimiter: What parts the cells, if each file's first lines do not show which of comma,
            semicolon, tab and bar it is.
        decimal: The decimal mark, ``"."`` or ``","``, for numbers such as ``1,234``.
        quotes: Whether a cell may be enclosed in ``"``. If not, that is a character as any other.
        header: Whether a first row names the columns. If not, they are ``column_1`` and so on. By
            default it does, but a file whose first row looks like data is refused.
    """
    # Only the arguments that differ from their defaults are printed, and name cached samples.
    given = msgspec.to_builtins(Arguments(encoding, delimiter, decimal, bool(quotes), header))
    return CSV.dataset(files, columns, cache, storage_options, **given)
