"""Collating sequences of unequal length, by padding them to the batch's longest."""

import itertools
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from aioloader._base.arrays import Array, edges_of
from aioloader._collate.collate import Collator, field_name, joined_numbers
from aioloader._collate.tree import Ragged, cast_columns

_IGNORED_LABEL = -100
"""The target that torch's cross-entropy loss leaves out."""
_LONG_ROW = 256
"""From this mean length on, copying each row is quicker than copying them all through a mask."""
_DTYPE_AND_AXES = operator.attrgetter("dtype", "ndim")


def fill_value(name: Any, values: Mapping[Any, Any] | None) -> Any:
    """Return what a column is padded with: its entry in ``values``, -100 for ``labels``, or 0."""
    if values is not None and name in values:
        return values[name]
    return _IGNORED_LABEL if name == "labels" else 0


def check_fill_values(values: Mapping[Any, Any]) -> None:
    for name, value in values.items():
        if not isinstance(value, numbers.Number | np.bool_):
            raise TypeError(f"The fill value of {name!r} must be a number, not {value!r}.")


class PadCollate:
    """A ``collate_fn`` like the default, which pads arrays and lists of numbers to the longest.

    Padding goes at the end of a value's first axis, and its other axes must agree. A field keeps
    its dtype if that can hold the fill value, and is widened to 64 bits if not.

    Args:
        values: Fill values by key, or by position in a tuple. The default is 0, and -100 for
            ``labels``. A sample that is itself an array counts as ``input_ids``.
        multiple_of: Rounds each padded length up to a multiple of this.
    """

    def __init__(self, values: Mapping[Any, Any] | None = None, *, multiple_of: int = 1) -> None:
        if values is not None and not isinstance(values, Mapping):
            raise TypeError(f"values must map fields to fill values: {{'input_ids': {values!r}}}.")
        check_fill_values(values or {})
        if not isinstance(multiple_of, int | np.integer) or multiple_of < 1:
            raise ValueError(f"multiple_of must be an integer from 1 up, not {multiple_of!r}.")
        self._values, self._multiple_of = dict(values or {}), int(multiple_of)

    def __call__(self, batch: Sequence[Any]) -> Any:
        return PaddingCollator(self)(batch)

    def __repr__(self) -> str:
        return f"PadCollate({self._values!r}, multiple_of={self._multiple_of})"


class PaddingCollator(Collator):
    """Collates one batch as the default does, but for the values that have a length."""

    def __init__(
        self, options: PadCollate, name: Callable[[int], str] = "sample {}".format
    ) -> None:
        super().__init__(name=name)
        self._fill_values, self._multiple_of = options._values, options._multiple_of
        self._fills_used: dict[tuple[Any, ...], Any] = {}

    def cast(self, batch: Any, dtypes: Mapping[Any, np.dtype[Any]]) -> Any:
        """Give a batch's columns these dtypes, or wider ones where padding needs them."""
        wide_enough = dict(dtypes)
        for key, dtype in dtypes.items():
            if (key,) in self._fills_used:
                wide_enough[key] = holding(self._fills_used[key,], dtype)
        return cast_columns(batch, wide_enough)

    def padded(self, column: Ragged | Array, path: tuple[Any, ...]) -> Array | None:
        """Pad a whole column at once, or return ``None`` if its values must be looked at."""
        items = column.items if isinstance(column, Ragged) else column
        if items.dtype.kind not in "biufc" or not items.size:
            return None
        fill = self._fill_for(path)
        dtype = holding(fill, items.dtype)
        if dtype.kind == "f" and items.dtype.kind != "f":  # An integer may be rounded.
            return None
        if isinstance(column, np.ndarray):
            rows, length, *shape = column.shape
            if dtype == column.dtype and not length % self._multiple_of:
                return column
            padded = np.full((rows, self._rounded(length), *shape), fill, dtype)
            padded[:, :length] = column
            return padded
        edges = column.edges
        lengths = edges[1:] - edges[:-1]
        longest = self._rounded(int(lengths.max()))
        padded = np.full((len(lengths), longest, *items.shape[1:]), fill, dtype)
        if items.size < _LONG_ROW * len(lengths):
            padded[np.arange(longest, dtype=np.int32) < lengths.astype(np.int32)[:, None]] = items
        else:
            for row, (start, end) in enumerate(itertools.pairwise(edges.tolist())):
                padded[row, : end - start] = items[start:end]
        return padded

    def _fill_for(self, path: tuple[Any, ...]) -> Any:
        fill = fill_value(path[-1] if path else "input_ids", self._fill_values)
        self._fills_used[path] = fill
        return fill

    def _rounded(self, length: int) -> int:
        return length + -length % self._multiple_of

    def column(self, values: Sequence[Any], path: tuple[Any, ...]) -> Any:
        kinds, padded = set(map(type, values)), None
        if kinds == {list}:
            padded = self._padded_lists(values, path)
        elif kinds == {np.ndarray}:
            padded = self._padded_vectors(values, path)
        if padded is not None:
            return padded
        if not all(_has_length(value, nested=bool(path)) for value in values):
            return super().column(values, path)
        arrays = [self._as_array(value, row, path) for row, value in enumerate(values)]
        if any(array.dtype.kind not in "biufc" for array in arrays):
            return super().column(values, path)
        # Empty values decide the dtype only if all are empty, and an empty list never does.
        typed = [one for one, value in zip(arrays, values, strict=True) if type(value) is not list]
        deciding = [array for array in arrays if len(array)] or typed
        like = deciding[0] if deciding else np.empty(0, np.int64)
        dtype = np.result_type(like.dtype, *{array.dtype for array in deciding})
        fill, longest = self._fill_for(path), self._rounded(max(map(len, arrays)))
        padded = np.full((len(arrays), longest, *like.shape[1:]), fill, holding(fill, dtype))
        for row, array in enumerate(arrays):
            if not len(array):
                continue
            if array.shape[1:] != like.shape[1:]:
                raise ValueError(
                    f"Cannot pad {field_name(path)}: {self.name(row)} has shape {array.shape} and "
                    f"another has {like.shape}, but only the first axis may differ. Transpose or "
                    "resize them in a map."
                )
            padded[row, : len(array)] = array
        self._check_exact(values, padded, path)
        return padded

    def _padded_lists(self, lists: Sequence[list[Any]], path: tuple[Any, ...]) -> Array | None:
        """Pad lists of one type of number, which is the common case, with no look at each."""
        items = joined_numbers(lists)
        if items is None:
            return None
        return self.padded(Ragged(items, edges_of(list(map(len, lists)))), path)

    def _padded_vectors(self, arrays: Sequence[Array], path: tuple[Any, ...]) -> Array | None:
        """Do the same for arrays of one axis and one dtype that can hold the fill value."""
        dtype = arrays[0].dtype
        alike = operator.countOf(map(_DTYPE_AND_AXES, arrays), (dtype, 1))
        if alike < len(arrays) or dtype.kind not in "biuf" or not dtype.isnative:
            return None
        fill, longest = self._fill_for(path), self._rounded(max(map(len, arrays)))
        if holding(fill, dtype) != dtype:
            return None
        padded = np.full((len(arrays), longest), fill, dtype)
        for row, array in enumerate(arrays):
            padded[row, : len(array)] = array
        return padded

    def _as_array(self, value: Any, row: int, path: tuple[Any, ...]) -> Array:
        try:
            return np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:  # Ragged, bfloat16 or on a GPU.
            raise ValueError(
                f"Cannot pad {field_name(path)}: in {self.name(row)} it does not convert to a "
                f"NumPy array ({error}). Convert it in a map, or pass a collate_fn of your own."
            ) from error


def _has_length(value: Any, *, nested: bool) -> bool:
    """Tell whether a value is an array with an axis, or a list that seems to hold numbers.

    With ``nested``, a list of lists counts too. Without it, that is a sample of several fields.
    """
    if not isinstance(value, list):
        return hasattr(value, "__array__") and getattr(value, "ndim", 0) > 0
    if not nested:
        return all(isinstance(item, numbers.Number | np.bool_) for item in value)
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, list | numbers.Number) or hasattr(value, "__array__")


def holding(fill: Any, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return ``dtype`` if it can hold ``fill``, and a wider one if not."""
    if dtype.kind in "fc" or fill == 0:
        return dtype
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not float(fill).is_integer():
        return np.dtype(np.float64)
    return dtype if low <= int(fill) <= high else np.result_type(dtype, np.int64)
