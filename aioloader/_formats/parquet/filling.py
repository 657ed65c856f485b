"""``fill=``, which gives a column's nulls a value as its row groups are decoded."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from aioloader._formats.parquet.arrow import arrow, dtype_of, plain, tensor_shape
from aioloader._formats.parquet.schema import ColumnType
from aioloader._formats.parquet.values import unwrap


def plain_fill(fill: Mapping[str, Any] | None) -> dict[str, Any]:
    """Check the argument, and return it sorted and with Python's values in place of NumPy's."""
    if fill is None:
        return {}
    if not isinstance(fill, Mapping) or not all(isinstance(name, str) for name in fill):
        raise TypeError(f'fill maps columns to the value of a null, as in {{"age": {fill!r}}}.')
    return {name: _plain_value(name, fill[name]) for name in sorted(fill)}


def _plain_value(name: str, value: Any) -> Any:
    if value is None:
        raise ValueError(f"fill must give column {name!r} a value, and None is a null itself.")
    is_numbers = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return value.tolist() if is_numbers else value


def filled_type(name: str, kind: ColumnType, value: Any) -> ColumnType:
    """Return a column's type once it is filled, or raise if that cannot hold the value."""
    pa = arrow()
    try:
        if kind.description == "null":  # No file has a value in it.
            return ColumnType.of(pa.scalar(value).type)
        stored = _as_array(value, kind.to_arrow()).to_pylist()
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise cannot_hold(name, kind.description, value) from error
    # pyarrow cuts off a fraction in silence.
    if isinstance(value, float) and isinstance(stored[0], int) and stored[0] != value:
        raise cannot_hold(name, kind.description, value)
    return kind


def cannot_hold(name: str, description: str, value: Any) -> ValueError:
    return ValueError(f"Column {name!r} is {description}, which cannot hold the fill {value!r}.")


def fill_nulls(column: Any, value: Any) -> Any:
    """Return a column with this value in place of its nulls."""
    if not column.null_count:
        return column
    pa, values = arrow(), unwrap(column)
    # Unlike fill_null, take works on every type in every version of pyarrow.
    is_valid = values.is_valid().to_numpy(zero_copy_only=False)
    places = np.where(is_valid, np.arange(len(values)), len(values))
    filled = pa.concat_arrays([values, _as_array(value, column.type)]).take(places)
    if tensor_shape(column.type) is not None:
        return pa.ExtensionArray.from_storage(column.type, filled)
    return filled


def _as_array(value: Any, kind: Any) -> Any:
    """Return a column of this type, or of the type behind it, that holds this value alone."""
    pa = arrow()
    if tensor_shape(kind) is not None:
        value = np.ravel(value).tolist()
    kind = plain(kind)
    if (dtype := dtype_of(kind)) is not None and dtype.kind == "f":
        return pa.array(np.array([value + 0.0], dtype))  # Old versions take no other float16.
    return pa.array([value], kind)
