"""Giving a column one type in every batch, whichever batches its nulls fall into.

A batch's own values cannot tell that other batches have nulls, so a format supplies a rule for
each column that needs one. Samples keep their ``None``.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from aioloader._base.column_rules import Holds, Rule, Rules
from aioloader._base.errors import DataError
from aioloader._collate.collate import field_name

_LISTED = (Holds.NULL_SCALARS, Holds.NULL_LISTS)


class _Unstacked:
    """Hides a value from collation, which would refuse it for its shape, until ``list_columns``."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def joined_rules(first: Rules, second: Rules) -> Rules:
    """Return the rules for batches that draw on two sets of files."""
    joined = dict(first)
    for name, rule in second.items():
        known = joined.get(name)
        if isinstance(known, Mapping) and isinstance(rule, Mapping):
            joined[name] = joined_rules(known, rule)
        elif known is None or _is_listed(rule):
            joined[name] = rule
    return joined


def changes_whole_batches(rule: Rule) -> bool:
    """Tell whether a rule makes a list of a batch that has no null, and would be an array."""
    if isinstance(rule, Mapping):
        return any(map(changes_whole_batches, rule.values()))
    return _is_listed(rule)


def prepare_samples(
    samples: Sequence[Any], rules: Rules, *, pads: bool, path: tuple[str, ...] = ()
) -> Sequence[Any]:
    """Return the samples with values that collate alike in every batch. Those given are unchanged.

    With ``pads``, a null list becomes an empty one.
    """
    for name, rule in rules.items():
        if rule is None or not all(type(one) is dict and name in one for one in samples):
            continue
        values = [sample[name] for sample in samples]
        prepared = prepare_values(values, rule, pads=pads, path=(*path, name))
        if prepared is not values:
            samples = [{**one, name: value} for one, value in zip(samples, prepared, strict=True)]
    return samples


def prepare_values(
    values: list[Any], rule: Rule, *, pads: bool, path: tuple[str, ...]
) -> Sequence[Any]:
    """Do as ``prepare_samples`` does, for the values of one column."""
    if isinstance(rule, np.dtype):
        return _with_nan(values, rule)
    if isinstance(rule, Holds):
        values = _as_arrays(values, rule, pads, path)
        if rule is Holds.NULL_LISTS and not pads and _are_ragged(values):
            return list(map(_Unstacked, values))
        return values
    # A map may have made something else of a struct.
    if rule is None or not all(_is_record(value, rule) for value in values):
        return values
    # Parquet itself stores a null struct as a null in each of its fields.
    records = [dict.fromkeys(rule) if value is None else value for value in values]
    return prepare_samples(records, rule, pads=pads, path=path)


def list_columns(batch: Any, rules: Rules, *, pads: bool) -> Any:
    """Turn into lists those arrays of a batch whose columns have nulls in other batches."""
    if type(batch) is not dict:
        return batch
    for name, rule in rules.items():
        column = batch.get(name)
        if isinstance(rule, Mapping):
            list_columns(column, rule, pads=pads)
        elif rule is Holds.NULL_SCALARS and isinstance(column, np.ndarray) and column.ndim == 1:
            batch[name] = column.tolist()
        elif rule is Holds.NULL_LISTS and isinstance(column, np.ndarray) and not pads:
            batch[name] = list(column)
        elif type(column) is list and column and type(column[0]) is _Unstacked:
            batch[name] = [one.value for one in column]
    return batch


def _is_listed(rule: Rule) -> bool:
    return isinstance(rule, Holds) and rule in _LISTED


def _are_ragged(values: list[Any]) -> bool:
    """Tell whether the lists and arrays of a column would not stack."""
    present = [value for value in values if value is not None]
    kinds = set(map(type, present))
    if kinds == {np.ndarray}:
        return len({array.shape for array in present}) > 1
    if kinds == {list}:
        try:
            np.shape(present)
        except ValueError:
            return True
    return kinds == {np.ndarray, list}


def _is_record(value: Any, fields: Rules) -> bool:
    return value is None or (type(value) is dict and value.keys() == fields.keys())


def _with_nan(values: list[Any], dtype: np.dtype[Any]) -> list[Any]:
    """Replace the nulls among floats with NaN, and those among times with NaT."""
    kinds = set(map(type, values))
    present = kinds - {type(None)}
    own_kinds = (float, np.floating) if dtype.kind == "f" else dtype.type
    if present == kinds or not all(issubclass(kind, own_kinds) for kind in present):
        return values
    if dtype.kind == "f":  # A map may have made NumPy's floats of them, which keep their width.
        float_type = present.pop() if len(present) == 1 else float
        missing = float_type("nan")
    else:
        missing = np.array("NaT", dtype)[()]
    return [missing if value is None else value for value in values]


def _as_arrays(values: list[Any], rule: Holds, pads: bool, path: tuple[str, ...]) -> list[Any]:
    """Prepare a column of lists for stacking, or refuse a null that no rule has foreseen."""
    kinds = set(map(type, values))
    if type(None) in kinds:
        if rule is Holds.UNCOUNTED:
            raise DataError(
                f"A null in {field_name(path)} fits no array, and earlier batches may have had "
                "one, since nothing has counted the files' nulls. Give the nulls a value with "
                "fill=. Or write the files with statistics, and their manifest again if they "
                "have one."
            )
        if rule is Holds.NULL_LISTS and pads:
            values = [[] if value is None else value for value in values]
    if pads or list not in kinds:  # PadCollate takes a list of arrays for one value already.
        return values
    is_nested = any(type(one) is list and one and type(one[0]) is np.ndarray for one in values)
    return list(map(_stacked, values)) if is_nested else values


def _stacked(value: Any) -> Any:
    """Return a list of arrays as one array, or as plain lists if their shapes differ."""
    if type(value) is not list:
        return value
    items = list(map(_stacked, value))
    if all(type(item) is np.ndarray for item in items) and len({one.shape for one in items}) < 2:
        return np.array(items)
    return [item.tolist() if type(item) is np.ndarray else item for item in items]
