"""Telling whether the first row of a CSV file is data, which would be lost if taken for names.

The standard library's ``Sniffer.has_header`` must always answer, and calls many a header of text
columns data. Here a row is data only on evidence.
"""

import itertools
import re
from collections.abc import Sequence

_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"}
_KINDS = {
    "number": re.compile(r"[-+\u2212]?[.,]?\d[\d.,]*([eE][-+]?\d+)?"),
    "boolean": re.compile("true|false", re.IGNORECASE),
    "date or time": re.compile(r"\d+[-/:]\d[-+\d/:.TZ ]*"),
    "url": re.compile(r"\w+://\S+"),
    "e-mail address": re.compile(r"\S+@\S+\.\w+"),
}
_FILE_NAME = re.compile(r"\S+(\.[A-Za-z]\w{1,3})")
_WHOLE = re.compile(r"-?\d{1,18}")
_YEAR = re.compile(r"(1[89]|20)\d\d")


def sign_of_data(first: Sequence[str], below: Sequence[Sequence[str]]) -> str | None:
    """Return a cell that shows the first row to be data like the rows below, if one does."""
    if _numbers_its_columns(first, below):
        return None
    # A header that comes again says nothing about the values.
    others = [row for row in below if row != first]
    signs = []
    for position, cell in enumerate(first):
        if cell.lower() in _MISSING:
            continue
        column = [row[position] for row in others if position < len(row)]
        values = [value for value in column if value.lower() not in _MISSING]
        shape, shapes = _shape(cell), set(map(_shape, values))
        if shape not in _KINDS and len(shapes) == 1 and shapes <= _KINDS.keys():
            return None  # A word above a column of numbers, or the like, is its name.
        is_category = cell in values and 2 * len(set(values)) <= len(values)
        is_among_numbers = shape == "number" and (not values or "number" in shapes)
        if is_category or is_among_numbers or (shape is not None and shapes == {shape}):
            signs.append(cell)
    if not signs and all(_shape(cell) == "number" for cell in first if cell):
        return next(filter(None, first), None)
    return signs[0] if signs else None


def _shape(cell: str) -> str | None:
    """Return what the values of a column may have in common, or ``None`` for plain words."""
    for kind, pattern in _KINDS.items():
        if pattern.fullmatch(cell):
            return kind
    file_name = _FILE_NAME.fullmatch(cell)
    if file_name:
        return file_name[1].lower()
    numbered = re.sub(r"\d+", "0", cell)  # Such as LJ001-0002.
    return numbered if "0" in numbered else None


def _numbers_its_columns(first: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Tell whether a row counts from 0, as pandas names columns, or in years, and no other does."""
    places = [at for at, cell in enumerate(first) if _WHOLE.fullmatch(cell)]
    numbers = [int(first[at]) for at in places]
    counts_from_0 = numbers == list(range(len(numbers)))
    if numbers and counts_from_0 and not first[0]:  # Pandas leaves its index without a name.
        return True
    steps = {later - earlier for earlier, later in itertools.pairwise(numbers)}
    if len(steps) != 1 or steps == {0}:
        return False
    pattern = _WHOLE if counts_from_0 else _YEAR

    def fits(row: Sequence[str]) -> bool:
        return all(at < len(row) and pattern.fullmatch(row[at]) for at in places)

    return fits(first) and not any(map(fits, below))
