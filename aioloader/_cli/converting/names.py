"""Column names that MindRecord accepts: ASCII letters, digits and underscores."""

import itertools
import re
import unicodedata
from collections.abc import Sequence

_VALID = re.compile(r"\w+", re.ASCII)


def field_names(columns: Sequence[str]) -> dict[str, str]:
    """Give each column a distinct name. One that is valid already is never changed."""
    taken = {column for column in columns if _VALID.fullmatch(column)}
    names = {}
    for position, column in enumerate(columns, 1):
        name = column
        if not _VALID.fullmatch(column):
            stem = _simplified(column) or f"column_{position}"
            numbered = (f"{stem}_{number}" for number in itertools.count(2))
            name = next(name for name in itertools.chain([stem], numbered) if name not in taken)
            taken.add(name)
        names[column] = name
    return names


def _simplified(column: str) -> str:
    letters = (c for c in unicodedata.normalize("NFKD", column) if not unicodedata.combining(c))
    return "_".join(_VALID.findall("".join(letters)))
