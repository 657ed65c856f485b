"""Cutting a CSV file into parts of whole rows, and having pyarrow split each into cells.

pyarrow does not say where a row is, and it reads an unclosed quote to the end of the file without a
word. So the ends of rows are found here, by a pattern that takes only well-formed ones.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from aioloader._base.errors import DataError
from aioloader._base.libraries import require
from aioloader._formats.csv.header import (
    BAD_QUOTE,
    BLANK,
    Header,
    check_text,
    count_lines,
    line_error,
)
from aioloader._formats.tables.columns import arrow, from_numbers, from_texts
from aioloader._formats.tables.values import numbers_of

_PART_BYTES = 512 << 10
"""Row groups are made of parts, so saved states depend on this size."""
_LONGEST_ROW = 256 << 20
_OPEN_QUOTED = rb'"[^"]*+(?:""[^"]*+)*'


@functools.cache
def arrow_for_csv() -> Any:
    """Return pyarrow, with its CSV and compute modules loaded."""
    for module in ("pyarrow.csv", "pyarrow.compute"):
        require(module, extra="parquet", purpose="Reading CSV")
    return arrow()


class Part(NamedTuple):
    """Some whole lines of a file."""

    size: int
    """Their plain bytes."""
    columns: list[Any]
    """Their cells, as an array of strings for each column. Empty rows are left out."""


class RowCutter:
    """Takes a file's plain bytes from the start of a row, and gives them back as parts.

    Where it cuts does not depend on the pieces in which the bytes arrive.
    """

    def __init__(self, name: str, header: Header, first_line: int) -> None:
        self._name, self._header, self._line = name, header, first_line
        self._buffer = bytearray()
        self._window = _PART_BYTES
        mark = re.escape(header.delimiter.encode())
        cell = rb'(?>%s"|[^"%s\r\n][^%s\r\n]*+|)' % (_OPEN_QUOTED, mark, mark)
        cells = rb"(?>(?:%s%s%s)*)" % (cell, mark, b" ?+" if header.spaced else b"")
        self._rows = re.compile(rb"(?>%s%s[\r\n])*" % (cells, cell))
        self._start_of_row = re.compile(rb"%s(?:%s|%s)" % (cells, cell, _OPEN_QUOTED))
        self._spaced_cell = re.compile(rb"(?:(?<=%s) |(?<![^%s\r\n]))(%s)" % (mark, mark, cell))

    def feed(self, data: bytes) -> Iterator[Part]:
        self._buffer += data
        while len(self._buffer) > self._window:
            window = bytes(self._buffer[: self._window])
            end = self._end_of_rows(window)
            if end:
                yield self._take(end + (self._buffer[end - 1 : end + 1] == b"\r\n"))
            elif self._has_quotes(window) and not self._start_of_row.fullmatch(window):
                raise self._error(0, BAD_QUOTE)
            elif self._window >= _LONGEST_ROW:
                raise self._error(0, "its row has over 256 MiB. It may lack a closing quote")
            else:
                self._window *= 2

    def finish(self) -> Iterator[Part]:
        while self._buffer:
            end = self._end_of_rows(bytes(self._buffer) + b"\n")
            if not end:
                raise self._error(0, BAD_QUOTE)
            yield self._take(min(end, len(self._buffer)))

    def _has_quotes(self, data: bytes) -> bool:
        return self._header.quotes and b'"' in data

    def _end_of_rows(self, data: bytes) -> int:
        """Return where the whole and well-formed rows at the start of these bytes end."""
        if not self._has_quotes(data):
            return max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        match = self._rows.match(data, _end_of_plain_rows(data, self._header.delimiter))
        assert match is not None  # It matches no rows too.
        return match.end()

    def _take(self, end: int) -> Part:
        data = bytes(self._buffer[:end])
        del self._buffer[:end]
        self._window = _PART_BYTES
        check_text(self._name, data, self._line)
        lines = self._without_spaces(data) if self._header.spaced else data
        columns = _without_empty_rows(self._split(lines))
        self._refuse_second_header(lines, columns)
        self._line += count_lines(data)
        return Part(end, columns)

    def _without_spaces(self, data: bytes) -> bytes:
        if self._has_quotes(data):
            return self._spaced_cell.sub(rb"\1", data)
        delimiter = self._header.delimiter.encode()
        return data.replace(delimiter + b" ", delimiter)

    def _split(self, data: bytes) -> list[Any]:
        pa, header = arrow_for_csv(), self._header
        ragged: list[Any] = []

        def note_ragged(row: Any) -> str:
            if row.text.strip(BLANK + header.delimiter) and not ragged:
                ragged.append(row)
            return "skip"

        # A thread of pyarrow's lets go of the buffer, perhaps while Python exits. So it is a copy.
        buffer = pa.allocate_buffer(len(data) + 1)
        memoryview(buffer).cast("B")[:] = data + b"\n"
        names = list(map(str, range(len(header.names))))
        table = pa.csv.read_csv(
            pa.BufferReader(buffer),
            pa.csv.ReadOptions(use_threads=False, block_size=len(buffer) + 1, column_names=names),
            pa.csv.ParseOptions(
                delimiter=header.delimiter,
                quote_char='"' if header.quotes else False,
                newlines_in_values=True,
                invalid_row_handler=note_ragged,
            ),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
        if ragged:
            raise self._ragged(data, ragged[0])
        return [_whole(column) for column in table.columns]

    def _refuse_second_header(self, data: bytes, columns: list[Any]) -> None:
        names = self._header.names
        # A lone column may hold its own name, and numbered columns their own numbers.
        if len(names) == 1 or "0" in names[:2]:
            return
        if len(_rows_equal_to(names, columns)):
            pattern = b"".join(rb'[ "]*%s[ "]*.?' % re.escape(name.encode()) for name in names)
            found = re.search(pattern, data)
            lines = count_lines(data[: found.start()]) if found else 0
            raise self._error(lines, "it repeats the header. Delete it")

    def _ragged(self, data: bytes, row: Any) -> DataError:
        header = self._header
        found = re.search(rb"(?<![^\r\n])%s(?![^\r\n])" % re.escape(row.text.encode()), data)
        reason = (
            f"it has {row.actual_columns} cell(s), and line {header.line} has "
            f"{len(header.names)}. Quote cells that hold {header.delimiter!r}, delete any title or "
            "footer, or pass another delimiter= (--delimiter)"
        )
        if len(header.names) == 1:
            reason += ", such as ';' for numbers with decimal commas"
        return self._error(count_lines(data[: found.start()]) if found else 0, reason)

    def _error(self, lines_before: int, reason: str) -> DataError:
        return line_error(self._name, self._line + lines_before, reason)


def _end_of_plain_rows(data: bytes, delimiter: str) -> int:
    """Return where the last whole row ends if every quote before it encloses a cell, and else 0.

    Quotes then open and close in turn, which arrays show many times as fast as the pattern.
    """
    codes = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(codes == ord('"'))
    end = data.rfind(b"\n")
    count = int(quotes.searchsorted(end))
    while count % 2:  # This line ends inside a cell.
        end = data.rfind(b"\n", 0, int(quotes[count - 1]))
        count = int(quotes.searchsorted(end))
    opening, closing = quotes[0:count:2], quotes[1:count:2]
    is_edge = np.zeros(256, bool)
    is_edge[list(b'"\r\n' + delimiter.encode())] = True  # A doubled quote closes and opens.
    neighbours = np.concatenate([opening[opening > 0] - 1, closing + 1])
    return end + 1 if is_edge[codes[neighbours]].all() else 0


def _whole(column: Any) -> Any:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _rows_equal_to(cells: list[str], columns: list[Any]) -> Any:
    """Return the numbers of the rows that hold these cells, but for blanks around them."""
    compute = arrow_for_csv().compute
    rows = np.arange(len(columns[0]))
    for cell, column in zip(cells, columns, strict=True):
        if not len(rows):
            break
        candidates = column if len(rows) == len(column) else column.take(from_numbers(rows))
        is_equal = compute.equal(compute.utf8_trim(candidates, BLANK), _scalar(cell))
        rows = rows[numbers_of(is_equal, np.dtype(bool))]
    return rows


def _scalar(text: str) -> Any:
    return from_texts([text])[0]


def _without_empty_rows(columns: list[Any]) -> list[Any]:
    empty = _rows_equal_to([""] * len(columns), columns)
    if not len(empty):
        return columns
    is_kept = np.ones(len(columns[0]), bool)
    is_kept[empty] = False
    if len(columns) == 1:
        # pyarrow has left out the empty lines. A lone column's missing value is written as "".
        is_quoted = arrow_for_csv().compute.equal(columns[0], _scalar(""))
        is_kept |= numbers_of(is_quoted, np.dtype(bool))
    mask = from_numbers(is_kept)
    return [column.filter(mask) for column in columns]
