"""Whether a CSV column holds numbers. It does only if every cell can be read one way."""

import math
import re
import reprlib

from aioloader._cli.converting.table import EXACT_IN_FLOAT, INT64
from aioloader._cli.terminal import counted

_WHOLE = re.compile(r"-?(0|[1-9]\d{0,18})|\+(0|[1-9]\d{0,5})", re.ASCII)
"""More digits after a plus sign make a telephone number."""
_NOT_FINITE = re.compile(r"[-+]?inf(inity)?|nan", re.IGNORECASE)
_LOOKS_NUMERIC = re.compile(r"[-+($€£¥ ]*[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?[-%$€£¥) ]*")  # noqa: RUF001
_THREE_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_MINUS = "\N{MINUS SIGN}"


class _Reading:
    """A column as numbers with one decimal mark, for as long as that fits."""

    def __init__(self, mark: str, *, grouped: bool) -> None:
        self.mark = mark
        self.misfit: tuple[str, str] | None = None
        self.fractions = False
        self.inexact: tuple[str, str] | None = None
        point, group = re.escape(mark), "[,' \xa0\u202f]" if mark == "." else "[.' \xa0\u202f]"
        self._fraction = re.compile(
            rf"[-+]?(((0|[1-9]\d*){point}\d*|{point}\d+)([eE][-+]?\d+)?|\d[eE][-+]?\d+)", re.ASCII
        )
        pattern = rf"[-+]?[1-9]\d{{0,2}}({group})\d{{3}}(\1\d{{3}})*({point}\d+)?"
        self._grouped = re.compile(pattern, re.ASCII) if grouped else None

    def parse(self, text: str) -> int | float | None:
        text = text.replace(_MINUS, "-")
        if self._grouped and (match := self._grouped.fullmatch(text)):
            text = text.replace(match[1], "")
        if _WHOLE.fullmatch(text):
            return int(text) if int(text) in INT64 else None
        if self._fraction.fullmatch(text):
            number = float(text.replace(",", "."))
            return number if math.isfinite(number) else None
        return float(text) if text.isascii() and _NOT_FINITE.fullmatch(text) else None

    def see(self, text: str, place: str) -> None:
        number = self.parse(text)
        if number is None:
            self.misfit = place, text
        elif isinstance(number, float):
            self.fractions = True
        elif abs(number) > EXACT_IN_FLOAT:
            self.inexact = self.inexact or (place, text)


class CsvColumn:
    """Call ``see`` with each cell, then ``settle``, and then ``stored`` with each again.

    Semicolons separate the cells where the decimal mark is a comma, so there either mark is
    tried. Separators of thousands are read only if the user has named the decimal mark.
    """

    def __init__(self, decimal: str | None, *, semicolons: bool) -> None:
        self.remark = ""
        self.filled = 0
        marks = decimal or (".," if semicolons else ".")
        self._readings = [_Reading(mark, grouped=bool(decimal)) for mark in marks]
        self._asked = bool(decimal)
        self._fitting = self._readings
        self._numeric = 0
        self._misfit = "", ""
        self._doubt: tuple[str, str] | None = None
        self._sure = len(marks) == 1
        self._chosen: _Reading | None = None

    def see(self, cell: str, place: str) -> None:
        if not (text := cell.strip()):
            return
        self.filled += 1
        self._numeric += len(text) < 64 and bool(_LOOKS_NUMERIC.fullmatch(text))
        for reading in self._fitting:
            reading.see(text, place)
            if reading.misfit:
                self._misfit = reading.misfit
                self._fitting = [other for other in self._fitting if other is not reading]
        if self._fitting and not self._sure and ("." in text or "," in text):
            self._sure = not _THREE_DECIMALS.fullmatch(text)
            self._doubt = None if self._sure else self._doubt or (place, text)

    def settle(self, rows: int) -> str:
        """Return the column's type, and leave a ``remark`` if that may come as a surprise."""
        if not self._fitting or not self._numeric:
            if 2 * self._numeric >= self.filled > 0:
                self._stay_text(self._misfit, self._why_not(self._misfit[1]))
            return "string"
        reading, gaps = self._fitting[0], rows - self.filled
        floats = reading.fractions or gaps
        if self._doubt:
            reason = "which may hold thousands or a fraction. For numbers, pass --decimal"
            return self._stay_text(self._doubt, f"{reason} '.' or ','")
        if floats and reading.inexact:
            return self._stay_text(reading.inexact, "which a float would round")
        self._chosen = reading
        if gaps:
            self.remark = f"has {counted(gaps, 'empty cell')}, so it is float64 with NaN there"
        return "float64" if floats else "int64"

    def stored(self, cell: str) -> object:
        if self._chosen is None:
            return cell
        return self._chosen.parse(text) if (text := cell.strip()) else math.nan

    def _why_not(self, text: str) -> str:
        if re.match(r"[-+]?0\d", text):
            return "whose leading zero a number would lose"
        marks = [mark for mark in ".," if _Reading(mark, grouped=True).parse(text) is not None]
        if marks and not self._asked:
            return f"which is a number only with --decimal {' or '.join(map(repr, marks))}"
        return "which is not a plain number. For numbers, correct or empty such cells"

    def _stay_text(self, example: tuple[str, str], reason: str) -> str:
        place, text = example
        self.remark = f"stays text: {place} has {reprlib.repr(text)}, {reason}"
        return "string"
