"""The type of a CSV column, which follows from every cell that it has in every file.

pyarrow would guess from the first rows, drop the zeros of ``007`` and round a long integer. Here
each cell is sorted into a form, and a column holds numbers only if its forms read in one way.
"""

import contextlib
import re
import reprlib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from aioloader._formats.csv.header import BLANK
from aioloader._formats.csv.rows import arrow_for_csv

Kind: TypeAlias = Literal["null", "bool", "int64", "float64", "string"]

_MINUS = "[-\u2212]"
_SIGN = "[-+\u2212]?"
_SPACES = "'\u2019 \xa0\u202f"
"""What parts the thousands under either decimal mark."""
_EXPONENT = r"[eE](-\d+|\+?0*([12]?\d?\d|30[0-8]))"
_LEADING = rf"{_SIGN}[1-9]\d{{0,2}}"


def _fraction(mark: str, other: str) -> str:
    plain = rf"{_SIGN}((0|[1-9]\d*)[{mark}]\d*|[{mark}]\d+)({_EXPONENT})?"
    return rf"{plain}|{_LEADING}([{other}{_SPACES}]\d{{3}})+[{mark}]\d+"


_FORMS = {
    # More digits after a plus sign make a telephone number.
    "whole": rf"{_MINUS}?(0|[1-9]\d{{0,14}})|\+(0|[1-9]\d{{0,5}})",
    "long with a mark": r"-?[1-9]\d{15,18}[.,]0*",
    "point or thousands": rf"{_LEADING}\.\d{{3}}",
    "point": _fraction(".", ","),
    "missing": r"|(?i:na|n/a|#n/a|<na>|null)|\\N",
    "comma or thousands": rf"{_LEADING},\d{{3}}",
    "comma": _fraction(",", "."),
    "float": rf"{_SIGN}(\d{_EXPONENT}|(?i:inf|infinity|nan))",
    "thousands by commas": rf"{_LEADING}(,\d{{3}}){{2,4}}",
    "thousands by points": rf"{_LEADING}(\.\d{{3}}){{2,4}}",
    "thousands by spaces": rf"{_LEADING}([{_SPACES}]\d{{3}}){{1,4}}",
    "bool": "(?i:true|false)",
    "long": r"-?[1-9]\d{15,18}",
    "code": r"[-+]?\d+|\d+(\.\d+){2,}",  # Dates, versions and addresses have several points.
    "odd number": r"[-+($€£¥ ]*[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?[-%$€£¥) ]*",
}
"""A cell has the first form whose pattern it matches, or else the form "text"."""

_PLAIN_WHOLE = r"-?(0|[1-9][0-9]{0,14})"
_PLAIN_POINT = re.compile(rf"{_PLAIN_WHOLE}\.([0-9]{{1,2}}|[0-9]{{4,30}})|0\.[0-9]{{3}}")
"""Some of the cells whose form is "point"."""
_NO_NEWS_AFTER = {"point": rf"^{_PLAIN_WHOLE}(\.[0-9]*)?$", "whole": f"^{_PLAIN_WHOLE}$"}
"""Once a column has had one of these forms, such cells can no longer change what it holds."""

_NEVER_NUMBERS = {"code", "odd number", "text"}
_AMBIGUOUS = {form for form in _FORMS if "thousands" in form}
_IMPOSSIBLE_WITH = {".": {"comma", "thousands by points"}, ",": {"point", "thousands by commas"}}
_FLOATS_WITH = {
    ".": {"float", "point", "point or thousands"},
    ",": {"float", "comma", "comma or thousands"},
}
_EXACT_IN_FLOAT = 1 << 53


class Cell(NamedTuple):
    row: int
    text: str


class FileColumn(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one column of one file holds."""

    position: int
    kind: Kind
    decimal: str = "."
    has_nulls: bool = False
    """Whether any cell is empty, or is a word for that, such as ``NA``."""
    inexact: Cell | None = None
    """The first integer that a float would round."""
    misfit: Cell | None = None
    """The cell that keeps the column from being numbers, if that may be a surprise."""
    why: str = ""


class ColumnSurvey:
    """Sees all the cells of one column of one file, and then says what the column holds."""

    def __init__(self, position: int) -> None:
        self._position = position
        self._first: dict[str, Cell] = {}
        """The first cell of each form. An integer is "long" only if a float would round it."""
        self._filled = self._texts = 0
        self.is_blank = True

    def see(self, column: Any, first_row: int) -> None:
        if "text" in self._first or not len(column):
            return
        compute = arrow_for_csv().compute
        self._filled += len(column)
        left = compute.utf8_trim(self._unusual(column, first_row), BLANK)
        self.is_blank &= len(left) == len(column)
        if not len(left):
            return
        self.is_blank &= not compute.max(compute.binary_length(left)).as_py()

        def note(form: str, cell: Any) -> None:
            if form not in self._first:
                row = first_row + compute.index(compute.utf8_trim(column, BLANK), cell).as_py()
                self._first[form] = Cell(row, cell.as_py()[:100])

        for form, pattern in _FORMS.items():
            matches = compute.match_substring_regex(left, f"^(?:{pattern})$")
            if not matches.true_count:
                continue
            if form == "long with a mark":  # These go on, to be sorted by their mark.
                for cell in _rounded(left.filter(matches))[:1]:
                    note("long", cell)
                continue
            matching, left = left.filter(matches), left.filter(compute.invert(matches))
            if form == "long":
                note(*_form_of_long(matching))
            else:
                note(form, matching[0])
            if form == "missing":
                self._filled -= len(matching)
            if not len(left):
                return
        note("text", left[0])
        self._texts = len(left)

    def _unusual(self, column: Any, first_row: int) -> Any:
        """Return the cells that may tell something new, which one pattern finds in most columns."""
        first = column[0].as_py()
        if _PLAIN_POINT.fullmatch(first):
            self._first.setdefault("point", Cell(first_row, first))
        compute = arrow_for_csv().compute
        for form, pattern in _NO_NEWS_AFTER.items():
            if form in self._first:
                return column.filter(compute.invert(compute.match_substring_regex(column, pattern)))
        return column

    def settle(self, decimal: str | None, delimiter: str) -> FileColumn:
        """Return what the column holds, given the decimal mark if the user has named one."""
        forms = self._first.keys() - {"missing"}
        has_nulls = "missing" in self._first
        if not forms:
            return FileColumn(self._position, "null", has_nulls=has_nulls)
        if forms == {"bool"}:
            return FileColumn(self._position, "bool", has_nulls=has_nulls)
        if "code" in forms or forms <= {"bool", "text"} or 2 * self._texts > self._filled:
            return FileColumn(self._position, "string")
        if forms & {*_NEVER_NUMBERS, "bool"}:
            why = "which is not a plain number. For numbers, correct or empty such cells"
            return self._stays_text({*_NEVER_NUMBERS, "bool"}, why)
        # Semicolons part the cells where the mark is a comma. Elsewhere 1,5 may as well be a list.
        may_be_comma = delimiter == ";"
        mark = decimal or ("," if may_be_comma and "comma" in forms else ".")
        if forms & _IMPOSSIBLE_WITH[mark]:
            other = "," if mark == "." else "."
            why = f"which is a number only with decimal={other!r} (--decimal {other!r})"
            return self._stays_text(_IMPOSSIBLE_WITH[mark], why)
        doubtful = _AMBIGUOUS if may_be_comma else _AMBIGUOUS - {"point or thousands"}
        if forms & doubtful and not (decimal or forms & {"point", "comma"}):
            why = "which can be read in two ways. For numbers, pass decimal='.' or ',' (--decimal)"
            return self._stays_text(doubtful, why)
        if not forms & _FLOATS_WITH[mark]:
            return FileColumn(self._position, "int64", mark, has_nulls, self._first.get("long"))
        if "long" in forms:
            return self._stays_text({"long"}, "which a float would round")
        return FileColumn(self._position, "float64", mark, has_nulls)

    def _stays_text(self, forms: set[str], why: str) -> FileColumn:
        misfit = min(cell for form, cell in self._first.items() if form in forms)
        return FileColumn(self._position, "string", misfit=misfit, why=why)


def _form_of_long(cells: Any) -> tuple[str, Any]:
    """Return the form of some integers of 16 to 19 digits, and the one that decides it."""
    pa = arrow_for_csv()
    sizes = pa.compute.abs(cells.cast(pa.decimal128(19)))
    largest = cells[pa.compute.index(sizes, pa.compute.max(sizes)).as_py()]
    try:
        cells.cast(pa.int64())
    except pa.ArrowInvalid:
        return "code", largest
    return "long" if abs(int(largest.as_py())) > _EXACT_IN_FLOAT else "whole", largest


def _rounded(cells: Any) -> Any:
    """Return those of some whole numbers, written as in ``12.0``, that a float would change."""
    pa = arrow_for_csv()
    digits = pa.compute.replace_substring_regex(cells, "[.,]0*", "")
    return cells.filter(pa.array([float(whole) != whole for whole in map(int, digits.to_pylist())]))


def agreed_kind(columns: Sequence[tuple[str, FileColumn]]) -> tuple[Kind, str]:
    """Return a column's type in a set of files, given each file's name and what it holds there.

    The second result says why it is text, if it looks like numbers.
    """
    first_with = {column.kind: name for name, column in reversed(columns)}
    kinds = first_with.keys() - {"null"}
    if kinds == {"int64", "float64"}:
        for name, column in columns:
            if column.inexact:
                return "string", _remark(name, column.inexact, "which a float would round")
        return "float64", ""
    if len(kinds) == 1 and kinds != {"string"}:
        return kinds.pop(), ""
    for name, column in columns:
        if column.misfit:
            return "string", _remark(name, column.misfit, column.why)
    return "string", ""


def _remark(name: str, cell: Cell, why: str) -> str:
    return f"row {cell.row} of {name} has {reprlib.repr(cell.text)}, {why}"


def converted(cells: Any, kind: str, column: FileColumn) -> Any:
    """Return some cells of a file's column as values of the type that the set has agreed on."""
    if kind == "string":
        return cells
    pa = arrow_for_csv()
    compute, wanted = pa.compute, pa.type_for_alias(kind)
    if column.decimal == ".":
        with contextlib.suppress(pa.ArrowInvalid):  # Most cells need nothing of what follows.
            return cells.cast(wanted)
    cells = compute.utf8_trim(cells, BLANK)
    if column.has_nulls:
        is_missing = compute.match_substring_regex(cells, f"^(?:{_FORMS['missing']})$")
        cells = compute.if_else(is_missing, pa.nulls(1, pa.string())[0], cells)
    thousands = "," if column.decimal == "." else "."
    cells = compute.replace_substring_regex(cells, rf"^\+|[{thousands}{_SPACES}]", "")
    cells = compute.replace_substring(cells, "\u2212", "-")
    return compute.replace_substring(cells, ",", ".").cast(wanted)
