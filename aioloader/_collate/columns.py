"""Operations on gathered batches, which are one column or a dict or tuple of columns.

A column is an array or a list with one entry a row.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from aioloader._base.arrays import Allocate, Indices
from aioloader._collate.tree import fields_of, with_fields


def interleave(batches: Sequence[Any], rows: Sequence[Indices], allocate: Allocate) -> Any | None:
    """Merge batches into one, in which ``batches[i]`` fills ``rows[i]``.

    Return ``None`` if they differ in structure, shape or dtype.
    """
    first = batches[0]
    if any(type(batch) is not type(first) for batch in batches):
        return None
    if isinstance(first, np.ndarray):
        if any((one.shape[1:], one.dtype) != (first.shape[1:], first.dtype) for one in batches):
            return None
        merged = allocate((sum(map(len, rows)), *first.shape[1:]), first.dtype)
        for batch, places in zip(batches, rows, strict=True):
            merged[places] = batch
        return merged
    if isinstance(first, list):
        values = list(itertools.chain(*batches))
        if not all(isinstance(value, str | bytes) for value in values):
            return None  # Collating the rows together might have stacked them.
        return [values[at] for at in np.argsort(np.concatenate(rows)).tolist()]
    fields = [fields_of(batch) or {} for batch in batches]
    if not fields[0] or any(one.keys() != fields[0].keys() for one in fields):
        return None
    columns = {key: interleave([one[key] for one in fields], rows, allocate) for key in fields[0]}
    return None if any(one is None for one in columns.values()) else with_fields(first, columns)


def cast_columns(batch: Any, dtypes: Mapping[Any, np.dtype[Any]]) -> Any:
    """Return a batch whose array columns have the dtypes that are given for them."""
    if not dtypes or (columns := fields_of(batch)) is None:
        return batch
    cast = {
        key: column.astype(dtypes[key], copy=False)
        for key, column in columns.items()
        if isinstance(column, np.ndarray) and key in dtypes
    }
    return with_fields(batch, {**columns, **cast})
