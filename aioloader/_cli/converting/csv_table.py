"""CSV files with the same columns, as input to ``convert``.

A column holds numbers only if every one of its cells can be read as a number in one way.
"""

import math
import re
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from aioloader._base.errors import DataError, counted
from aioloader._cli.converting.csv_file import CsvFile
from aioloader._cli.converting.table import EXACT_IN_FLOAT, INT64, Survey
from aioloader._cli.terminal import progress
from aioloader._data.files import check_columns
from aioloader._formats.mindrecord import Field
from aioloader._storage.protocol import File


class CsvTable:
    """The ``InputTable`` of CSV files that have the same columns."""

    def __init__(
        self,
        files: Sequence[File],
        columns: Sequence[str] | None,
        *,
        delimiter: str | None,
        decimal: str | None,
        encoding: str | None,
    ) -> None:
        self.files = [file.name for file in files]
        self._files = [CsvFile(file, delimiter, encoding) for file in files]
        first = self._files[0]
        for file in self._files:
            if columns is not None:
                check_columns(columns, _names(file), file.name)
                continue
            odd = (set(file.header) ^ set(first.header)) - {""}
            if odd:
                raise DataError(
                    f"Only one of {first.name} and {file.name} has the column {min(odd)!r}. "
                    "Choose those that all have with --columns."
                )
        semicolons = any(file.delimiter == ";" for file in self._files)
        names = columns or [name for file in self._files for name in _names(file)]
        self._unnamed = set(names) - set(first.header) - set(columns or ())
        self._columns = {name: _CsvColumn(decimal, semicolons=semicolons) for name in names}
        self._place = ""

    def survey(self) -> Survey:
        rows = 0
        with progress("Reading", None) as bar:
            for cells in self._rows():
                for column, cell in zip(self._columns.values(), cells, strict=True):
                    column.see(cell, self._place)
                rows += 1
                bar.update()
        self._drop_unnamed()
        columns = self._columns.items()
        fields = {name: Field(name, column.settle(rows)) for name, column in columns}
        return Survey(
            rows, fields, [f"Column {name!r} {c.remark}." for name, c in columns if c.remark]
        )

    def samples(self) -> Iterator[dict[str, Any]]:
        for cells in self._rows():
            pairs = zip(self._columns.items(), cells, strict=True)
            yield {name: column.stored(cell) for (name, column), cell in pairs}

    def locate(self, index: int) -> str:
        return self._place

    def _drop_unnamed(self) -> None:
        """Drop the empty unnamed columns that spreadsheets save, and refuse any with values."""
        for name in sorted(self._unnamed):
            if not self._columns[name].filled:
                del self._columns[name]
            elif name != next(iter(self._columns)):
                file = next(file for file in self._files if name in _names(file))
                raise DataError(
                    f"Column {_names(file).index(name) + 1} of {file.name} has values, but no name "
                    f"on line {file.header_line}. Name it, and keep the header to one line."
                )

    def _rows(self) -> Iterator[list[str]]:
        for file in self._files:
            positions = {name: position for position, name in enumerate(_names(file))}
            wanted = [positions.get(name) for name in self._columns]
            for line, cells in file.rows():
                self._place = f"line {line} of {file.name}"
                yield ["" if position is None else cells[position] for position in wanted]


def _names(file: CsvFile) -> list[str]:
    """Name each column that has no name after its position."""
    names = list(file.header)
    for position, name in enumerate(names):
        if not name:
            name = f"column_{position + 1}"
            while name in names:
                name += "_"
            names[position] = name
    return names


# More digits after a plus sign make a telephone number.
_WHOLE = re.compile(r"-?(0|[1-9]\d{0,18})|\+(0|[1-9]\d{0,5})", re.ASCII)
_NOT_FINITE = re.compile(r"[-+]?inf(inity)?|nan", re.ASCII | re.IGNORECASE)
_LOOKS_NUMERIC = re.compile(r"[-+($€£¥ ]*[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?[-%$€£¥) ]*")
_THREE_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_TO_ASCII = {0x2212: "-", 0x2019: "'", 0xA0: " ", 0x202F: " "} | {
    wide: chr(wide - 0xFEE0) for wide in range(0xFF0B, 0xFF1A)
}


class _Cell(NamedTuple):
    """A cell's text and where it is, to quote in a note."""

    place: str
    text: str


class _NumberFormat:
    """Tries a column's cells as numbers that are written with one decimal mark."""

    def __init__(self, mark: str, *, ambiguous: bool) -> None:
        self.floats = False
        self.proven = False
        """Whether a cell has the mark where it cannot separate thousands."""
        self.doubt: _Cell | None = None
        """The first cell that is another number, or none, if the mark is the other one."""
        self.inexact: _Cell | None = None
        self._mark, self._ambiguous = mark, ambiguous
        point, group = re.escape(mark), "[,' ]" if mark == "." else "[.' ]"
        self._fraction = re.compile(
            rf"[-+]?(((0|[1-9]\d*){point}\d*|{point}\d+)([eE][-+]?\d+)?|\d[eE][-+]?\d+)", re.ASCII
        )
        self._grouped = re.compile(
            rf"[-+]?[1-9]\d{{0,2}}({group})\d{{3}}(\1\d{{3}})*({point}\d+)?", re.ASCII
        )

    def parse(self, text: str) -> int | float | None:
        match = self._grouped.fullmatch(text)
        if match:
            text = text.replace(match[1], "")
        if _WHOLE.fullmatch(text):
            return int(text) if int(text) in INT64 else None
        if self._fraction.fullmatch(text):
            number = float(text.replace(",", "."))
            return number if math.isfinite(number) else None
        return float(text) if _NOT_FINITE.fullmatch(text) else None

    def fits(self, text: str, place: str) -> bool:
        number = self.parse(text)
        if number is None:
            return False
        if isinstance(number, float):
            self.floats = True
        elif abs(number) > EXACT_IN_FLOAT:
            self.inexact = self.inexact or _Cell(place, text)
        if not self.proven:
            either = _THREE_DECIMALS.fullmatch(text)
            self.proven = self._mark in text and not either
            if (either and self._ambiguous) or self._grouped.fullmatch(text):
                self.doubt = self.doubt or _Cell(place, text)
        return True


class _CsvColumn:
    """Works out whether a CSV column holds numbers, and then converts its cells.

    Call ``see`` with each cell, then ``settle``, and then ``stored`` with each cell again.
    Semicolons separate the cells where the decimal mark is a comma, so there both marks are
    tried. Elsewhere ``1,5`` may as well be a list.
    """

    def __init__(self, decimal: str | None, *, semicolons: bool) -> None:
        self.remark = ""
        self.filled = 0
        marks = decimal or (".," if semicolons else ".")
        self._formats = [_NumberFormat(mark, ambiguous=len(marks) > 1) for mark in marks]
        self._mark_given = bool(decimal)
        self._numeric = 0
        self._not_a_number = _Cell("", "")
        self._chosen: _NumberFormat | None = None

    def see(self, cell: str, place: str) -> None:
        text = _tidy(cell)
        if not text:
            return
        self.filled += 1
        self._numeric += len(text) < 64 and bool(_LOOKS_NUMERIC.fullmatch(text))
        if self._formats:
            self._formats = [format for format in self._formats if format.fits(text, place)]
            if not self._formats:
                self._not_a_number = _Cell(place, text)

    def settle(self, rows: int) -> str:
        """Return the column's type, and leave a ``remark`` if that may come as a surprise."""
        if not self._formats or not self._numeric:
            if 2 * self._numeric >= self.filled > 0:
                self._stay_text(self._not_a_number, self._why_not(self._not_a_number.text))
            return "string"
        format, gaps = self._formats[0], rows - self.filled
        if format.doubt and not (format.proven or self._mark_given):
            reason = "which can be read in two ways. For numbers, pass --decimal '.' or ','"
            return self._stay_text(format.doubt, reason)
        if (format.floats or gaps) and format.inexact:
            return self._stay_text(format.inexact, "which a float would round")
        self._chosen = format
        if gaps:
            self.remark = f"has {counted(gaps, 'empty cell')}, so it is float64 with NaN there"
        return "float64" if format.floats or gaps else "int64"

    def stored(self, cell: str) -> object:
        if self._chosen is None:
            return cell
        text = _tidy(cell)
        return self._chosen.parse(text) if text else math.nan

    def _why_not(self, text: str) -> str:
        if re.match(r"[-+]?0\d", text):
            return "whose leading zero a number would lose"
        if text.lstrip("-").isdecimal():
            return "which is beyond 64-bit integers"
        if not self._mark_given and _NumberFormat(",", ambiguous=False).parse(text) is not None:
            return "which is a number only with --decimal ','"
        return "which is not a plain number. For numbers, correct or empty such cells"

    def _stay_text(self, cell: _Cell, reason: str) -> str:
        self.remark = f"stays text: {cell.place} has {reprlib.repr(cell.text)}, {reason}"
        return "string"


def _tidy(cell: str) -> str:
    text = cell.strip()
    return text if text.isascii() else text.translate(_TO_ASCII)
