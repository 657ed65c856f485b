"""Cutting rows that were gathered together back into their batches."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np


def split(batch: Any, sizes: Sequence[int]) -> list[Any] | None:
    """Cut a gathered batch into batches of these sizes.

    Return ``None`` if they might differ from those that gathering each by itself would give.
    """
    edges = list(itertools.accumulate(sizes, initial=0))
    return _split(batch, list(itertools.starmap(slice, itertools.pairwise(edges))), edges[-1])


def _split(value: Any, runs: list[slice], rows: int) -> list[Any] | None:
    # Any other list may be a list of fields, or a column that is an array in some batches.
    if type(value) is np.ndarray or (type(value) is list and set(map(type, value)) <= {str, bytes}):
        return [value[run] for run in runs] if len(value) == rows else None
    if type(value) not in (dict, tuple) or not value:
        return None
    columns = []
    for field in value.values() if type(value) is dict else value:
        if (column := _split(field, runs, rows)) is None:
            return None
        columns.append(column)
    parts = list(zip(*columns, strict=True))
    return [dict(zip(value, part, strict=True)) for part in parts] if type(value) is dict else parts
