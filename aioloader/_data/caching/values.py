"""One sample as plain MessagePack data and back, so that nothing is ever unpickled.

``None``, booleans, floats, 64-bit integers, valid text and bytes stand for themselves. Every other
value is a list that starts with one of the tags below.
"""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from aioloader._base.arrays import Array

LIST, TUPLE, DICT, ARRAY, SCALAR, TENSOR, INTEGER, COMPLEX, BYTEARRAY, COLUMN = range(10)
SURROGATES = 10
"""Text that UTF-8 cannot hold, such as half of an emoji or a file's undecodable name."""

_THEMSELVES = frozenset({type(None), bool, float, bytes})
_NUMBERS = (int, float, np.number, np.bool_)
_EXACT_LISTS = {int: np.int64, float: np.float64, bool: np.bool_}


class Numbers(NamedTuple):
    """An array or a list of numbers, which a block keeps in a column."""

    array: Array
    tag: int | None
    """The kind of value that the array gives back exactly, if any."""


def as_numbers(value: Any) -> Numbers | None:
    """Return a value as a column would keep it, or ``None`` if it does not belong in one."""
    if type(value) in (list, tuple):
        kinds = set(map(type, value))
        exact = _EXACT_LISTS.get(next(iter(kinds))) if len(kinds) == 1 else None
        if not exact and not all(issubclass(kind, _NUMBERS) for kind in kinds):
            return None
        try:
            array = np.array(value, exact)
        except OverflowError:
            return None
        tag = (LIST if type(value) is list else TUPLE) if exact else None
    elif isinstance(value, np.ndarray) and not hasattr(value, "mask"):
        array, tag = np.asarray(value), ARRAY
    elif _is_tensor(value):
        array, tag = value.numpy(force=True), TENSOR
    else:
        return None
    return Numbers(array, tag) if array.ndim and array.dtype.kind in "biuf" else None


def is_valid_text(text: str) -> bool:
    """Tell whether UTF-8 can hold a text."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return False
    return True


def encode(value: Any) -> Any:
    """Return plain data for a value, or raise ``TypeError`` if it cannot be stored."""
    kind = type(value)
    if kind in _THEMSELVES:
        return value
    if kind is str:
        return value if is_valid_text(value) else [SURROGATES, value.encode(errors="surrogatepass")]
    if kind is int:
        return value if -(1 << 63) <= value < 1 << 64 else [INTEGER, hex(value)]
    if kind in (list, tuple):
        return [LIST if kind is list else TUPLE, *map(encode, value)]
    if isinstance(value, Mapping):
        return [DICT, *(encode(one) for item in value.items() for one in item)]
    if isinstance(value, np.ndarray | np.generic) and not hasattr(value, "mask"):
        if not value.dtype.hasobject and not value.dtype.names:
            tag = ARRAY if isinstance(value, np.ndarray) else SCALAR
            array = np.asarray(value)
            return [tag, array.dtype.str, array.shape, array.tobytes()]
    elif _is_tensor(value):
        return [TENSOR, encode(value.numpy(force=True))]
    elif kind is complex:
        return [COMPLEX, value.real, value.imag]
    elif kind is bytearray:
        return [BYTEARRAY, value]
    what = f"an array of {value.dtype}" if kind is np.ndarray else f"a {kind.__name__}"
    raise TypeError(
        f"cache() cannot store {what}. It stores arrays, numbers, text, bytes, and lists, tuples "
        "and dicts of those. Convert the value in a map before cache(), or make it in one after."
    )


def decode(data: Any, column: Callable[[int], Array]) -> Any:
    """Return the value that ``encode`` was given. ``column`` has this sample's ``Numbers``."""
    if type(data) is not list:
        return data
    tag, *rest = data
    if tag == COLUMN:
        array = column(rest[0])
        if rest[1] in (LIST, TUPLE):
            return array.tolist() if rest[1] == LIST else tuple(array.tolist())
        return array if rest[1] == ARRAY else _as_tensor(array)
    if tag in (ARRAY, SCALAR):
        if (dtype := np.dtype(rest[0])).hasobject:
            raise ValueError("An array holds objects.")
        array = np.ndarray(rest[1], dtype, bytearray(rest[2]))
        return array if tag == ARRAY else array[()]
    items = [decode(one, column) for one in rest]
    return _FROM_ITEMS[tag](items)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _as_tensor(array: Array) -> Any:
    return importlib.import_module("torch").from_numpy(array)


_FROM_ITEMS: dict[int, Callable[[list[Any]], Any]] = {
    LIST: list,
    TUPLE: tuple,
    DICT: lambda items: dict(zip(items[::2], items[1::2], strict=True)),
    TENSOR: lambda items: _as_tensor(items[0]),
    INTEGER: lambda items: int(items[0], 16),
    COMPLEX: lambda items: complex(*items),
    BYTEARRAY: lambda items: bytearray(items[0]),
    SURROGATES: lambda items: items[0].decode(errors="surrogatepass"),
}
