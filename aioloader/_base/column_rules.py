"""What a format says of its columns' nulls, so that collation gives each column one type."""

import enum
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np


class Holds(enum.Enum):
    """What a column holds that no array can express."""

    NULL_SCALARS = enum.auto()
    """Integers or booleans, of which some are null. Every batch has a list."""
    NULL_LISTS = enum.auto()
    """Lists of numbers, of which some are null. Every batch has a list, unless it is padded."""
    UNCOUNTED = enum.auto()
    """Either of those, if it has a null, which is not known. A batch with one is refused."""
    NESTED_LISTS = enum.auto()
    """Lists of lists of numbers. A sample has a list of arrays, which is yet one value."""


Rule: TypeAlias = "Holds | np.dtype[Any] | Rules | None"
"""A dtype is that of floats or times, whose nulls become NaN or NaT. A mapping is a struct's."""

Rules: TypeAlias = Mapping[str, Rule]


def is_uncounted(rule: Rule) -> bool:
    """Return whether a column's type in a batch depends on nulls that nobody has counted."""
    if isinstance(rule, Mapping):
        return any(map(is_uncounted, rule.values()))
    return rule is Holds.UNCOUNTED
