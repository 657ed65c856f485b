"""The rows of one CSV file, however a spreadsheet has saved it."""

import codecs
import collections
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator

from aioloader._base.errors import DataError
from aioloader._formats.decoding import Decoder
from aioloader._storage.protocol import File

_DELIMITERS = ",;\t|"
_BLANK = " \t\xa0\ufeff\x1a"
_READ_BYTES = 1 << 20
_LONGEST_LINE = 32 << 20
_SAMPLE_LINES = 200
_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_UNDECODED = re.compile("[\udc80-\udcff]")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")


class CsvFile:
    """Reads one CSV file. Every row has as many cells as ``header``, whose names may be empty."""

    def __init__(self, file: File, delimiter: str | None, encoding: str | None) -> None:
        self.name = file.name
        self._file, self._encoding = file, encoding
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))
        sample = list(itertools.islice(self._lines(), _SAMPLE_LINES))
        # Excel reads and writes the delimiter on a line of its own.
        hint = _HINT.fullmatch(sample[0]) if sample else None
        self._skipped = 1 if hint else 0
        self.delimiter = delimiter or (hint[1] if hint else self._detect(sample))
        first = next((line for line in sample[self._skipped :] if line.strip()), "")
        self._spaced = 0 < first.count(self.delimiter) == first.count(f"{self.delimiter} ")
        self.header_line, cells = next(self._records(), (0, []))
        self.header = [cell.strip(_BLANK) for cell in cells]
        self._check_header()

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row that is not empty, with the line on which it starts."""
        width, named = len(self.header), _filled(self.header)
        for line, cells in itertools.islice(self._records(), 1, None):
            if len(cells) != width:
                if len(cells) < named or _filled(cells) > width:
                    raise self._ragged(line, len(cells))
                cells = (cells + [""] * width)[:width]
            if named == 1 < _filled(cells):
                raise self._titled(self.header_line)
            if width > 1 and [cell.strip(_BLANK) for cell in cells] == self.header:
                raise self._error(line, "it repeats the header. Delete it")
            yield line, cells

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        lines = itertools.islice(self._lines(), self._skipped, None)
        reader = csv.reader(
            lines, delimiter=self.delimiter, skipinitialspace=self._spaced, strict=True
        )
        line = self._skipped + 1
        try:
            for cells in reader:
                if _filled(cells):
                    yield line, cells
                line = self._skipped + reader.line_num + 1
        except csv.Error:
            raise self._error(
                line,
                "a quoted cell does not end with its closing quote. Close it, and write each "
                'quote inside a cell twice ("")',
            ) from None

    def _lines(self) -> Iterator[str]:
        rest = ""
        numbers = itertools.count(1)
        for text in self._texts():
            # The last line may go on in the next piece, if only with the LF of a CRLF.
            *lines, rest = io.StringIO(rest + text, newline="").readlines() or [""]
            yield from map(self._checked, lines, numbers)
            if len(rest) > _LONGEST_LINE:
                raise self._error(next(numbers), "it is longer than a MindRecord row can be")
        if rest:
            yield self._checked(rest, next(numbers))

    def _checked(self, line: str, number: int) -> str:
        if number == 1 and line.startswith(("PK\3\4", "\udcd0\udccf\x11")):
            raise DataError(f"{self.name} is a workbook or a zip file. Save it as CSV.")
        match = None if line.isascii() else _UNDECODED.search(line)
        if match:
            raise self._error(
                number,
                f"the byte {ord(match[0]) & 0xFF:#x} is not {self._encoding or 'UTF-8'}. Pass "
                "the file's --encoding, such as cp1252 for a Western spreadsheet or gbk",
            )
        if "\0" in line:
            raise self._error(
                number, "it holds a NUL. If it is text, pass its --encoding, such as utf-16-le"
            )
        return line.removeprefix("\ufeff")

    def _texts(self) -> Iterator[str]:
        decoder = codecs.getincrementaldecoder(self._encoding or "utf-8")("surrogateescape")
        try:
            yield from map(decoder.decode, self._pieces())
            yield decoder.decode(b"", True)
        except UnicodeError as error:
            raise DataError(f"{self.name} is not {self._encoding}: {error}.") from None

    def _pieces(self) -> Iterator[bytes]:
        file = self._file
        decoder = Decoder(file.name, file.size, text=self._encoding is None)
        for start in range(0, file.size, _READ_BYTES):
            yield from decoder.feed(file.read(start, min(_READ_BYTES, file.size - start)))
        yield from decoder.finish()

    def _detect(self, sample: list[str]) -> str:
        widths = {mark: _widths(sample, mark) for mark in _DELIMITERS}
        splitting = [mark for mark in _DELIMITERS if widths[mark][0] > 1]
        even = [mark for mark in splitting if len(set(widths[mark])) == 1]
        if len(even) > 1:
            raise DataError(
                f"Both {even[0]!r} and {even[1]!r} split the lines of {self.name} evenly. "
                "Pass the right one as --delimiter."
            )
        if even:
            return even[0]
        cells = [text.strip(_BLANK + "\r\n") for text in sample]
        numeric = all(map(_NUMBER.fullmatch, list(filter(None, cells))[1:]))
        if numeric and not splitting and max(widths[","]) > 1:
            raise DataError(
                f"{self.name} has one column name, and commas in the numbers below it. If they are "
                "decimal commas, pass --delimiter ';'. If they part columns, name each column."
            )
        for mark in sorted(_DELIMITERS, key=lambda mark: mark == ","):
            [(usual, count)] = collections.Counter(widths[mark]).most_common(1)
            if widths[mark][0] == 1 < usual and count > 1 and not splitting:
                raise self._titled(next(n for n, text in enumerate(sample, 1) if text.strip()))
        return max(splitting or ",", key=lambda mark: widths[mark].count(widths[mark][0]))

    def _check_header(self) -> None:
        names = [name for name in self.header if name]
        if not names:
            raise DataError(f"{self.name} is empty.")
        # Pandas numbers the columns of a frame that has no names.
        numbered = len(names) > 1 and names == list(map(str, range(len(names))))
        if all(map(_NUMBER.fullmatch, names)) and not numbered:
            raise self._error(self.header_line, "it holds only numbers. Add a line of column names")
        [(name, count)] = collections.Counter(names).most_common(1)
        if count > 1:
            raise self._error(self.header_line, f"{count} columns are named {name!r}. Rename one")

    def _ragged(self, line: int, cells: int) -> DataError:
        return self._error(
            line,
            f"it has {cells} cell(s), and the header on line {self.header_line} has "
            f"{len(self.header)}. Quote cells that hold {self.delimiter!r}, delete any title or "
            "footer, or pass another --delimiter",
        )

    def _titled(self, line: int) -> DataError:
        return self._error(
            line,
            "it has one cell and later lines have more, so it looks like a title. Delete the "
            "lines above the column names. If there is one column, pass a --delimiter that it "
            "does not hold",
        )

    def _error(self, line: int, reason: str) -> DataError:
        return DataError(f"Cannot read line {line} of {self.name}: {reason}.")


def _filled(cells: list[str]) -> int:
    """Return how many cells there are, less the empty ones at the end."""
    count = len(cells)
    while count and not cells[count - 1].strip(_BLANK):
        count -= 1
    return count


def _widths(lines: Iterable[str], delimiter: str) -> list[int]:
    """Return the number of cells in each row that holds more than delimiters."""
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        return [len(row) for row in rows if "".join(row).strip(_BLANK + _DELIMITERS)] or [1]
    except csv.Error:
        return [1]
