"""The default way to turn a list of samples into a batch."""

import copy
import dataclasses
import functools
import itertools
import operator
import struct
from collections.abc import (
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from typing import Any, NoReturn, TypeAlias

import numpy as np

from aioloader._base.arrays import Allocate, Array
from aioloader._collate.tree import SCALARS, cast_columns, copied

_DTYPES: dict[type, np.dtype[Any]] = {
    bool: np.dtype(bool),
    int: np.dtype(np.int64),
    float: np.dtype(np.float64),
    complex: np.dtype(np.complex128),
}
_NUMBERS = (int, float, complex, np.number, np.bool_)
_LARGE_ROW_BYTES = 16 << 10
"""Rows from this size on are copied one by one into the memory that the consumer will see."""
_EARLY_ROW_BYTES = 64 << 10
"""Rows from this size on are copied there as soon as they are read."""
_EXACT_IN_FLOAT = 1 << 53
"""A ``float64`` holds every integer up to this one, and only some beyond it."""
_MOST_AXES = 32
_PAD_THEM = "Make them alike in a map, or pass a collate_fn, such as aioloader.PadCollate()."
_WHOLE = object()
"""The field of a sample that is itself an array."""

_Stacks: TypeAlias = dict[Any, tuple[Array, list[Array]]]
"""For each field, its stack and the rows that are filled."""


def default_collate(batch: Sequence[Any]) -> Any:
    """Turn a list of samples into one batch of the same structure.

    Numbers and arrays are stacked into a new array. Strings, bytes and other objects stay in a
    list. Mappings, named tuples, dataclasses and tuples are collated field by field, and so are
    a list of arrays and a list that is the sample itself. Any other list is one value: numbers,
    nested too, are stacked with the batch first, and text and records stay a list for each sample.

    Samples that differ in shape or keys raise a ``ValueError`` that names the field and both.
    So does an integer that would be rounded because it shares its field with floats.
    """
    return Collator()(batch)


@dataclasses.dataclass(slots=True)
class Collator:
    """Collates as ``default_collate`` does, with the loader's memory and names for samples.

    ``path`` in its methods is the keys and positions that lead from a sample to the field at hand.
    """

    allocate: Allocate = np.empty
    name: Callable[[int], str] = "sample {}".format
    stacks: "EarlyStacks | None" = None
    owns_samples: bool = False
    """Whether the samples were made for this batch alone, so that it may keep their lists."""

    def __call__(self, samples: Sequence[Any]) -> Any:
        if len(samples) == 0:
            raise ValueError("Cannot collate an empty batch.")
        try:
            return self.column(samples, ())
        except RecursionError:  # All the samples are as deep as the first, or they would differ.
            raise ValueError(
                f"Cannot collate {self.name(0)}: it is nested too deeply, or it holds itself. "
                "Pick its fields in a map, or pass a collate_fn."
            ) from None

    def cast(self, batch: Any, dtypes: Mapping[Any, np.dtype[Any]]) -> Any:
        """Give the columns of a batch that this has collated the dtypes that their files have."""
        return cast_columns(batch, dtypes)

    def column(self, values: Sequence[Any], path: tuple[Any, ...]) -> Any:
        """Collate the values that the samples have in one field."""
        first, kinds = values[0], set(map(type, values))
        kind = type(first)
        if len(kinds) == 1:
            if kind in _DTYPES:
                return self._numbers(values, path, _DTYPES[kind])
            if kind is str or kind is bytes:
                return list(values)
        else:
            families = set(map(_family, kinds))
            if type(None) in kinds and len(families) == 2:
                return list(values)  # A missing value leaves nothing to stack.
            if len(families) > 1:
                self._differ(values, path, "type", lambda one: _family(type(one)))
        family = _family(kind)
        if family == "array":
            numbers = all(issubclass(one, _NUMBERS) for one in kinds)
            stacked = self._numbers(values, path, None) if numbers else self._arrays(values, path)
            self._check_exact(values, stacked, path)
            return stacked
        if family == "mapping":
            return self._mappings(values, path)
        if family == "sequence":
            if path and any(issubclass(one, list) for one in kinds):
                return self._lists(values, path)
            return self._sequences(values, path)
        if dataclasses.is_dataclass(first):
            return self._dataclasses(values, path)
        if isinstance(first, Coroutine):
            raise TypeError(
                f"Nothing awaits the coroutines in {field_name(path)}. Make the map or __getitem__ "
                "that returns them an `async def`, which a lambda is not."
            )
        return list(values)

    def _numbers(
        self, values: Sequence[Any], path: tuple[Any, ...], dtype: np.dtype[Any] | None
    ) -> Array:
        try:
            return np.array(values, dtype)
        except OverflowError:
            exact = np.array(values, object)
            if exact.min() >= 0 and exact.max() < 1 << 64:
                return np.array(values, np.uint64)
            raise ValueError(
                f"Cannot collate {field_name(path)}: an integer is beyond 64 bits. Make it a "
                "float or a string in a map, or pass a collate_fn."
            ) from None

    def _arrays(self, values: Sequence[Any], path: tuple[Any, ...]) -> Array:
        try:
            first = np.asarray(values[0])
        except (TypeError, RuntimeError) as error:  # A bfloat16 tensor, or one on a GPU.
            raise TypeError(
                f"Cannot collate {field_name(path)} into a NumPy array: {error}. Convert it in a "
                "map, pass a collate_fn such as torch.utils.data.default_collate, or use "
                "aioloader.torch.DataLoader."
            ) from error
        if first.nbytes < _LARGE_ROW_BYTES and not first.dtype.hasobject:
            try:
                return np.array(values)  # For small rows, one call beats a loop and a copy.
            except ValueError:
                self._differ(values, path, "shape", np.shape, advice=_PAD_THEM)
        stack = None if self.stacks is None else self.stacks.stack_of(values)
        if stack is not None:
            return stack
        arrays = [np.asarray(value) for value in values]
        if any(array.shape != first.shape for array in arrays):
            self._differ(arrays, path, "shape", np.shape, advice=_PAD_THEM)
        dtype = np.result_type(*{array.dtype for array in arrays})
        stacked = self.allocate((len(arrays), *first.shape), dtype)
        for row, array in enumerate(arrays):
            stacked[row, ...] = array
        return stacked

    def _check_exact(self, values: Sequence[Any], stacked: Array, path: tuple[Any, ...]) -> None:
        """Raise if an integer among ``values`` has changed in becoming a float in ``stacked``.

        NumPy makes floats of integers beside floats, and of ``int64`` beside ``uint64``.
        """
        dtype = stacked.dtype
        if dtype.char not in "dD":  # Only float64 and complex128 are made of 64-bit integers.
            return
        if all(getattr(one, "dtype", None) is dtype for one in values):
            return
        large = (np.abs(stacked.real) >= _EXACT_IN_FLOAT).any(axis=tuple(range(1, stacked.ndim)))
        for row in np.flatnonzero(large).tolist():
            value = values[row]
            if not isinstance(value, list | tuple):
                value = np.asarray(value)
            given = np.array(value, object)
            # A row of ``stacked`` may have padding at its end.
            for before, after in zip(given.flat, stacked[row].ravel().tolist(), strict=False):
                # Python compares an integer with a float exactly, and NumPy does not.
                if isinstance(before, int | np.integer) and int(before) != after:
                    raise ValueError(
                        f"Cannot collate {field_name(path)}: its values only fit together as "
                        f"floats, which would round {before} in {self.name(row)}. Give them one "
                        "type in a map, or pass a collate_fn."
                    )

    def _mappings(self, values: Sequence[Any], path: tuple[Any, ...]) -> Any:
        first = values[0]
        # Among dicts of one size, a key that differs shows as a KeyError, which costs nothing.
        are_same_size_dicts = type(first) is dict and len(set(map(len, values))) == 1
        if not are_same_size_dicts and any(value.keys() != first.keys() for value in values):
            self._differ(values, path, "keys", set)
        try:
            columns = [list(map(operator.itemgetter(key), values)) for key in first]
        except KeyError:
            self._differ(values, path, "keys", set)
        fields = {
            key: self.column(column, (*path, key))
            for key, column in zip(first, columns, strict=True)
        }
        if type(first) is dict or not isinstance(first, MutableMapping):
            return fields
        twin = copy.copy(first)
        twin.update(fields)
        return twin

    def _lists(self, values: Sequence[Any], path: tuple[Any, ...]) -> Any:
        """Collate a field whose values are lists, by what the whole batch has in them."""
        lengths = set(map(len, values))
        are_plain = set(map(type, values)) == {list}
        joined = joined_numbers(values) if are_plain and len(lengths) == 1 else None
        if joined is not None:
            return joined.reshape(len(values), -1)
        kinds = _kinds_within(values)
        if not kinds or not all(issubclass(kind, _NUMBERS) for kind in kinds):
            if any(_family(kind) == "array" and not issubclass(kind, _NUMBERS) for kind in kinds):
                return self._sequences(values, path)
            if self.owns_samples:
                return list(values)
            # The batch would otherwise share its lists with a dataset in memory.
            if are_plain and SCALARS.issuperset(map(type, itertools.chain.from_iterable(values))):
                return list(map(list.copy, values))
            return [copied(value) for value in values]
        dtype = _DTYPES.get(next(iter(kinds))) if len(kinds) == 1 else None
        try:
            stacked = self._numbers(values, path, dtype)
        except ValueError:
            self._check_shapes(values, path)
            raise
        if len(kinds) > 1:
            self._check_exact(values, stacked, path)
        return stacked

    def _check_shapes(self, values: Sequence[Any], path: tuple[Any, ...]) -> None:
        """Raise if these lists of numbers do not all have one shape."""
        if len(set(map(len, values))) > 1:
            self._differ(values, path, "length", len, advice=_PAD_THEM)
        shapes = []
        for row, value in enumerate(values):
            try:
                shapes.append(np.shape(value))
            except ValueError:
                raise ValueError(
                    f"Cannot collate {field_name(path)}: in {self.name(row)} its inner lists have "
                    "unequal lengths, and PadCollate pads only the outer one. Make them alike in "
                    "a map, or pass a collate_fn."
                ) from None
        if len(set(shapes)) > 1:
            self._differ(values, path, "shape", np.shape, advice=_PAD_THEM)

    def _sequences(self, values: Sequence[Any], path: tuple[Any, ...]) -> Any:
        first = values[0]
        if len(set(map(len, values))) > 1:
            self._differ(values, path, "length", len, advice=_PAD_THEM)
        names = getattr(first, "_fields", range(len(first)))
        fields = [
            self.column(column, (*path, name))
            for name, column in zip(names, zip(*values, strict=True), strict=True)
        ]
        if hasattr(first, "_fields"):
            return first._make(fields)
        return tuple(fields) if isinstance(first, tuple) else fields

    def _dataclasses(self, values: Sequence[Any], path: tuple[Any, ...]) -> Any:
        # A copy, since __init__ and __post_init__ were written for one sample.
        twin = copy.copy(values[0])
        for field in dataclasses.fields(twin):
            column = [getattr(value, field.name) for value in values]
            object.__setattr__(twin, field.name, self.column(column, (*path, field.name)))
        return twin

    def _differ(
        self,
        values: Sequence[Any],
        path: tuple[Any, ...],
        what: str,
        of: Callable[[Any], Any],
        advice: str = "Make them alike in a map, or pass a collate_fn.",
    ) -> NoReturn:
        """Raise an error that names the first sample, and one for which ``of`` differs from it."""
        seen = [of(value) for value in values]
        odd = next((at for at, one in enumerate(seen) if one != seen[0]), None)
        if odd is None:
            raise ValueError(f"Cannot collate {field_name(path)}. Pass a collate_fn.")
        raise ValueError(
            f"Cannot collate {field_name(path)}: {self.name(0)} has {what} {seen[0]}, but "
            f"{self.name(odd)} has {what} {seen[odd]}. {advice}"
        ) from None


def joined_numbers(lists: Sequence[list[Any]]) -> Array | None:
    """Return the items of lists as one array, if all are ints of 64 bits or all are floats."""
    kind = type(next(itertools.chain.from_iterable(lists), None))
    if kind is not int and kind is not float:
        return None
    items: list[Any] = functools.reduce(operator.iadd, lists, [])
    if operator.countOf(map(type, items), kind) != len(items):
        return None
    joined = np.empty(len(items), _DTYPES[kind])
    try:  # This is several times as quick as NumPy's own conversion.
        struct.Struct(f"={len(items)}{'q' if kind is int else 'd'}").pack_into(
            joined.data, 0, *items
        )
    except struct.error:
        return None
    return joined


def _kinds_within(values: Sequence[Any]) -> set[type]:
    """Return the types of all that these lists hold, through any lists and plain tuples in them."""
    found: set[type] = set()
    for _ in range(_MOST_AXES):
        kinds = set(map(type, itertools.chain.from_iterable(values)))
        inner = {kind for kind in kinds if kind is tuple or issubclass(kind, list)}
        found |= kinds - inner
        if not inner:
            return found
        # By identity, or a list that holds itself twice would double at each level.
        items = itertools.chain.from_iterable(values)
        values = list({id(item): item for item in items if type(item) in inner}.values())
    raise RecursionError


def _family_of(kind: type) -> str:
    """Return the name of a group of types. Values can share a column if their groups match."""
    if issubclass(kind, str | bytes):
        return "text"
    if issubclass(kind, _NUMBERS) or hasattr(kind, "__array__"):
        return "array"
    if issubclass(kind, tuple | list):
        return "sequence"
    if issubclass(kind, Mapping):
        return "mapping"
    if dataclasses.is_dataclass(kind) or kind is type(None):
        return kind.__name__
    return "object"


_family: Callable[[type], str] = functools.lru_cache(maxsize=256)(_family_of)


def field_name(path: tuple[Any, ...]) -> str:
    """Return the words for a field in an error, such as ``field 'boxes'[0]``."""
    if not path:
        return "the samples"
    return f"field {path[0]!r}" + "".join(f"[{step!r}]" for step in path[1:])


class EarlyStacks:
    """The arrays of one batch, filled row by row while its samples are read.

    A large array is then still in the processor's cache when it is copied, and its memory is free
    for the next sample.

    The first sample decides which fields have a stack. A later value of another shape or dtype
    stays where it is, so that collation can convert it or report it.
    """

    def __init__(self, allocate: Allocate, rows: int) -> None:
        self._allocate = allocate
        self._rows = rows
        self._stacks: _Stacks | None = None

    def filling(self, samples: Iterator[Any]) -> Iterator[Any]:
        """Yield ``add(sample)`` for each sample. It is free if the first has no large array."""
        if self._stacks is None:
            yield self.add(next(samples))
        if self._stacks:
            samples = map(self.add, samples)
        yield from samples

    def add(self, sample: Any) -> Any:
        """Return the sample, with its large arrays replaced by rows of the stacks."""
        if self._stacks is None:
            arrays = ((field, self.as_array(value)) for field, value in _fields(sample))
            self._stacks = {
                field: (self._stack_like(array), []) for field, array in arrays if _is_large(array)
            }
        return self._moved(sample, self._stacks) if self._stacks else sample

    def as_array(self, value: Any) -> Any:
        """Return the value. A subclass returns an array that views it, if it is a tensor."""
        return value

    def stack_of(self, values: Sequence[Any]) -> Array | None:
        """Return the stack whose rows are exactly these values."""
        for stack, rows in (self._stacks or {}).values():
            if len(values) == len(rows) == len(stack) and all(map(operator.is_, values, rows)):
                return stack
        return None

    def _stack_like(self, first: Array) -> Array:
        return self._allocate((self._rows, *first.shape), first.dtype)

    def _moved(self, sample: Any, stacks: _Stacks) -> Any:
        kind = type(sample)
        fields = sample.copy() if kind is dict else dict(_fields(sample))
        for field, (stack, rows) in stacks.items():
            value, row = self.as_array(fields.get(field)), stack[len(rows)]
            if type(value) is np.ndarray and value.shape == row.shape and value.dtype == row.dtype:
                row[...] = value
                fields[field] = row
                rows.append(row)
        if kind is dict:
            return fields
        if kind in (tuple, list):
            return kind(fields.values())
        return fields[_WHOLE]


def _fields(sample: Any) -> Iterable[tuple[Any, Any]]:
    if type(sample) is dict:
        return sample.items()
    return enumerate(sample) if type(sample) in (tuple, list) else [(_WHOLE, sample)]


def _is_large(value: Any) -> bool:
    numeric = type(value) is np.ndarray and value.dtype.kind in "biufc"
    return numeric and value.nbytes >= _EARLY_ROW_BYTES
