"""What the first lines of a CSV file say: its delimiter, its columns and where its rows start.

pyarrow must be told all of that, so Python's own reader is tried on those lines.
"""

import codecs
import contextlib
import csv
import io
import re
import reprlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from aioloader._base.errors import DataError
from aioloader._formats.csv.first_row import sign_of_data
from aioloader._formats.decoding import as_text

HEAD_BYTES = 1 << 20
BLANK = " \t\xa0\ufeff\x1a"
"""What an empty cell may hold. The last two are left where files have been joined."""
BAD_QUOTE = (
    "a quoted cell does not end with its closing quote. Close it, and write each quote inside a "
    'cell twice (""). If quotes are plain text in this file, pass quotes=False (--no-quotes)'
)

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 200
_HINT = re.compile(r'"?sep=([\x01-\x7f])"?\s*', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_WORKBOOK_STARTS = (b"PK\3\4", b"\xd0\xcf\x11\xe0")
_FOREIGN_STARTS = {b"PAR1": "a Parquet", b"ARROW1": "an Arrow", b"\x93NUMPY": "a NumPy"}


class Header(msgspec.Struct, frozen=True):
    """How to read the rows of one file."""

    delimiter: str
    spaced: bool
    """Whether a space follows each delimiter."""
    quotes: bool
    names: list[str]
    """A name for each cell of a row. Some may be empty."""
    line: int
    """The line that has the names, or the first row of a file that has none."""
    end: int
    """The offset of the first row in the plain bytes."""
    title: str = ""
    """The first line of what stands above the names."""


class _Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """How many cells it has, less the empty ones at the end."""
        count = len(self.cells)
        while count and not self.cells[count - 1]:
            count -= 1
        return count


def line_error(name: str, line: int, reason: str) -> DataError:
    return DataError(f"Cannot read line {line} of {name}: {reason}.")


def count_lines(data: bytes) -> int:
    """Return how many lines end in these bytes."""
    if b"\r" not in data:
        return data.count(b"\n")
    return data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")


def check_text(name: str, data: bytes, first_line: int) -> None:
    """Raise ``DataError`` unless these lines are text in UTF-8."""
    try:
        data.decode()
    except UnicodeDecodeError as error:
        reason = (
            f"the byte {data[error.start]:#x} is not UTF-8. Pass the file's encoding= "
            "(--encoding), such as cp1252 for a Western spreadsheet, or gbk"
        )
        raise line_error(name, first_line + count_lines(data[: error.start]), reason) from None
    if b"\0" in data:
        reason = "it holds a NUL. If it is text, pass its encoding= (--encoding), such as utf-16-le"
        raise line_error(name, first_line + count_lines(data[: data.index(b"\0")]), reason)


def read_header(
    name: str, start: bytes, delimiter: str | None, quotes: bool, has_names: bool | None
) -> Header:
    """Return the header of a file, given all its plain bytes or more than ``HEAD_BYTES``.

    ``has_names`` is the user's word on whether a line names the columns.
    """
    _refuse_foreign(name, start)
    lines = start[:HEAD_BYTES].splitlines(keepends=True)
    text = start[:HEAD_BYTES].decode(errors="replace")
    texts = io.StringIO(text, newline="").readlines()
    if "\ufeff" in text:
        texts = [line.removeprefix("\ufeff") for line in texts]
    hint = _HINT.fullmatch(texts[0]) if texts else None
    if hint:  # Excel reads and writes the delimiter on a line of its own.
        delimiter, texts[0] = delimiter or hint[1], "\n"
    is_whole = len(start) <= HEAD_BYTES
    marks = delimiter or [mark for mark in _DELIMITERS if mark == "," or mark in text]
    samples = {mark: _sample(texts, mark, quotes, is_whole) for mark in marks}
    delimiter = _choose_delimiter(name, samples)
    rows = samples[delimiter]
    if not rows:
        if not is_whole or "".join(texts).strip(BLANK + _DELIMITERS + '"\r\n'):
            raise DataError(f"{name} does not start with a line of column names of under 1 MiB.")
        return Header(delimiter, False, quotes, [], 0, len(start))
    if has_names is False:
        first = rows[0]
        end = len(b"".join(lines[: first.line - 1]))
        if start.startswith(codecs.BOM_UTF8, end):
            end += len(codecs.BOM_UTF8)
        names = [f"column_{number + 1}" for number in range(len(first.cells))]
        spaced = _is_spaced(texts[first.line - 1], delimiter)
        return Header(delimiter, spaced, quotes, names, first.line, end)
    titles = _count_titles(name, rows)
    header, *below = rows[titles:]
    head = b"".join(lines[: header.last_line])
    check_text(name, head, 1)
    if quotes:
        _check_quotes(name, header, texts, delimiter)
    if has_names is None:
        _refuse_data_as_names(name, header, below)
    _refuse_repeated_name(name, header)
    names = header.cells
    # Some writers end only the rows with a delimiter, or only the header.
    if below and header.filled <= len(below[0].cells) and below[0].filled <= len(names):
        names = (names + [""] * len(below[0].cells))[: len(below[0].cells)]
    spaced = _is_spaced(texts[header.line - 1], delimiter)
    title = texts[rows[0].line - 1].rstrip(f"{delimiter}\r\n") if titles else ""
    return Header(delimiter, spaced, quotes, names, header.line, len(head), title)


def looks_like_csv(head: bytes) -> bool:
    """Return whether a file starts with several lines of text that a delimiter splits evenly."""
    text = as_text(head)
    if "\0" in text or text.lstrip().startswith(("{", "[")):
        return False
    lines = io.StringIO(text, newline="").readlines()
    for mark in _DELIMITERS:
        rows = _sample(lines, mark, True, text.endswith("\n"))
        width, count = _usual_width(rows)
        if width > 1 and count == len(rows) > 1:
            return True
    return False


def _refuse_foreign(name: str, start: bytes) -> None:
    if start.startswith(_WORKBOOK_STARTS):
        raise DataError(f"{name} is a workbook or a zip file. Save it as CSV.")
    for magic, kind in _FOREIGN_STARTS.items():
        if start.startswith(magic) and b"\0" in start:
            raise DataError(f"{name} is {kind} file, not CSV.")
    if re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', start):
        raise DataError(f"{name} holds JSON, not CSV.")


def _sample(texts: Sequence[str], delimiter: str, quotes: bool, is_whole: bool) -> list[_Row]:
    """Return the first rows that are not empty, as this delimiter would split them."""
    reader = csv.reader(
        texts,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=delimiter != " ",
    )
    rows: list[_Row] = []
    line = 1
    with contextlib.suppress(csv.Error):  # A cell is too long for it. The rows before will do.
        for cells in reader:
            if len(rows) == _SAMPLE_ROWS or (reader.line_num == len(texts) and not is_whole):
                break
            if "".join(cells).strip(BLANK + _DELIMITERS):
                rows.append(_Row(line, reader.line_num, [cell.strip(BLANK) for cell in cells]))
            line = reader.line_num + 1
    return rows


def _usual_width(rows: Sequence[_Row]) -> tuple[int, int]:
    """Return the commonest number of cells in a row, and how many rows have it."""
    widths = Counter(len(row.cells) for row in rows)
    return widths.most_common(1)[0] if rows else (1, 0)


def _choose_delimiter(name: str, samples: dict[str, list[_Row]]) -> str:
    usual = {mark: _usual_width(rows) for mark, rows in samples.items()}
    splitting = [mark for mark in samples if usual[mark][0] > 1]
    even = [mark for mark in splitting if usual[mark][1] == len(samples[mark])]
    if "\t" in even:  # Text is full of commas, but has no tab in every line by chance.
        return "\t"
    if len(even) > 1:
        raise DataError(
            f"Both {even[0]!r} and {even[1]!r} split the lines of {name} evenly. "
            "Pass the right one as delimiter= (--delimiter)."
        )
    if splitting:
        return max(splitting, key=lambda mark: (mark in even, usual[mark][1], usual[mark][0]))
    in_header = [mark for mark, rows in samples.items() if rows and len(rows[0].cells) > 1]
    return (in_header or list(samples))[0]


def _count_titles(name: str, rows: Sequence[_Row]) -> int:
    """Return how many of the rows stand above the header, or raise if that is in doubt."""
    width, _ = _usual_width(rows)
    widest = max(row.filled for row in rows)

    def is_too_short(row: _Row) -> bool:
        return width > 1 and (row.filled == 1 < widest or len(row.cells) < min(width, widest))

    titles = next((n for n, row in enumerate(rows) if not is_too_short(row)), 0)
    if not titles:
        return 0
    # The short row may be the header itself, of one column whose cells hold the delimiter.
    header, *below = rows[titles:]
    are_names = not any(map(_NUMBER.fullmatch, header.cells))
    is_set_apart = header.line > rows[titles - 1].last_line + 1
    columns = zip(*(row.cells for row in below), strict=False)
    has_numbers = any(all(map(_NUMBER.fullmatch, column)) for column in columns)
    if are_names and (is_set_apart or has_numbers):
        return titles
    raise line_error(
        name,
        rows[0].line,
        "it has fewer cells than later lines, so it looks like a title. Delete the lines above "
        "the column names, or name every column. If there is one column, of text or of numbers "
        "with decimal commas, pass a delimiter= (--delimiter) that it does not hold, such as ';'",
    )


def _check_quotes(name: str, header: _Row, texts: Sequence[str], delimiter: str) -> None:
    """Refuse a header with an unclosed quote, which would take the rows for part of a name."""
    lines = texts[header.line - 1 : header.last_line]
    try:
        next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        raise line_error(name, header.line, BAD_QUOTE) from None


def _is_spaced(line: str, delimiter: str) -> bool:
    return 0 < line.count(delimiter) == line.count(f"{delimiter} ")


def _refuse_data_as_names(name: str, header: _Row, below: Sequence[_Row]) -> None:
    sign = sign_of_data(header.cells, [row.cells for row in below])
    if sign is not None:
        reason = (
            f"it looks like data and not like column names, since it has {reprlib.repr(sign)}. "
            "If the file has no header, pass header=False (--no-header). If these are the names, "
            "pass header=True (--header)"
        )
        raise line_error(name, header.line, reason)


def _refuse_repeated_name(name: str, header: _Row) -> None:
    names = [cell for cell in header.cells if cell]
    [(commonest, count)] = Counter(names).most_common(1)
    if count > 1:
        raise line_error(name, header.line, f"{count} columns are named {commonest!r}. Rename one")
