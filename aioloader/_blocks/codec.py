"""Arrays and other Python values in MessagePack, so that nothing stored is ever unpickled.

``None``, booleans, floats, 64-bit integers, valid text and bytes stand for themselves. Every other
value is a list that starts with one of the tags below. Stored samples, and the digests that name
them, depend on these forms: a tag may be added, but none may change.
"""

import decimal
import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from aioloader._base.arrays import Array

LIST, TUPLE, DICT, ARRAY, SCALAR, TENSOR, INTEGER, COMPLEX, BYTEARRAY = range(9)
COLUMN = 9
"""Numbers that a block keeps in one of its columns. The column's number and a tag follow."""
SURROGATES = 10
"""Text that UTF-8 cannot hold, such as half of an emoji or a file's undecodable name."""
DECIMAL = 11

_THEMSELVES = frozenset({type(None), bool, float, bytes})


class UnstorableError(TypeError):
    """A value has no stored form. The message names its kind, as in ``a set``."""


def pack(value: Any) -> bytes:
    """Return the bytes of a value, which ``unpack`` gives back with the same types."""
    return _to_bytes(encode(value))


def unpack(data: bytes | memoryview) -> Any:
    return decode(_from_bytes(data))


def encode(value: Any) -> Any:
    """Return the tagged form of a value, or raise ``UnstorableError``."""
    kind = type(value)
    if kind in _THEMSELVES:
        return value
    if kind is str:
        if value.isascii() or is_valid_text(value):
            return value
        return [SURROGATES, value.encode(errors="surrogatepass")]
    if kind is int:
        if -(1 << 63) <= value < 1 << 64:
            return value
        return [INTEGER, hex(value)]
    if kind is list:
        return [LIST, *map(encode, value)]
    if kind is tuple:
        return [TUPLE, *map(encode, value)]
    if kind is dict or isinstance(value, Mapping):
        return [DICT, *map(encode, itertools.chain.from_iterable(value.items()))]
    if isinstance(value, np.ndarray | np.generic) and not hasattr(value, "mask"):
        if value.dtype.hasobject or value.dtype.names:
            raise UnstorableError(f"an array of {value.dtype}")
        array = np.asarray(value)
        tag = ARRAY if isinstance(value, np.ndarray) else SCALAR
        return [tag, array.dtype.str, array.shape, array.tobytes()]
    if is_tensor(value):
        return [TENSOR, encode(value.numpy(force=True))]
    if kind is complex:
        return [COMPLEX, value.real, value.imag]
    if kind is bytearray:
        return [BYTEARRAY, value]
    if kind is decimal.Decimal:
        return [DECIMAL, str(value)]
    article = "an" if kind.__name__.startswith(tuple("aeioAEIO")) else "a"
    raise UnstorableError(f"{article} {kind.__name__}")


def decode(data: Any, column: Callable[[int], Array] | None = None) -> Any:
    """Return the value that ``encode`` was given.

    In a block, ``column(number)`` gives this sample's numbers in that column.
    """
    if type(data) is not list:
        return data
    tag = data[0]
    if tag == ARRAY:
        return array_from(data[1], data[2], data[3])
    if tag == SCALAR:
        return array_from(data[1], data[2], data[3])[()]
    if tag == DECIMAL:
        return decimal.Decimal(data[1])
    if tag == COLUMN and column is not None:
        return FROM_COLUMN[data[2]](column(data[1]))
    return _FROM_ITEMS[tag]([decode(item, column) for item in data[1:]])


def array_from(dtype_name: str, shape: list[int], content: bytes) -> Array:
    """Return a writable array of these bytes."""
    dtype = np.dtype(dtype_name)
    if dtype.hasobject:  # Its bytes would be taken for addresses.
        raise ValueError("A stored array holds objects.")
    return np.ndarray(shape, dtype, bytearray(content))


def is_valid_text(text: str) -> bool:
    """Tell whether UTF-8 can hold a text."""
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def is_tensor(value: Any) -> bool:
    """Tell whether a value is one of torch's tensors, without importing torch."""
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
FROM_COLUMN: dict[int, Callable[[Array], Any]] = {
    ARRAY: lambda array: array,
    LIST: lambda array: array.tolist(),
    TUPLE: lambda array: tuple(array.tolist()),
    TENSOR: _as_tensor,
}

_to_bytes = msgspec.msgpack.Encoder().encode
_from_bytes = msgspec.msgpack.Decoder().decode


def plain_decimal(value: decimal.Decimal) -> msgspec.msgpack.Ext:
    """Wrap a decimal for ``pack_plain``, since msgspec would make it text."""
    return msgspec.msgpack.Ext(DECIMAL, str(value).encode())


def _wrap_array(value: Array | np.generic) -> msgspec.msgpack.Ext:
    start = _start_of_array(type(value) is np.ndarray, value.dtype, value.shape, value.nbytes)
    return msgspec.msgpack.Ext(ARRAY, start + value.tobytes())


@functools.lru_cache(4096)
def _start_of_array(
    is_array: bool, dtype: np.dtype[Any], shape: tuple[int, ...], size: int
) -> bytes:
    """Return what ``pack`` puts before an array's own bytes. Most of a column's rows share it."""
    whole = _to_bytes([ARRAY if is_array else SCALAR, dtype.str, shape, bytes(size)])
    return whole[: len(whole) - size]


def _unwrap(tag: int, data: memoryview) -> Any:
    if tag == DECIMAL:
        return decimal.Decimal(str(data, "ascii"))
    return decode(_from_bytes(data))


# Tagging every list and dict costs a Python call for each item. A reader's rows have no tuples to
# tell from lists, so msgspec walks them in compiled code, and only their arrays are tagged.
pack_plain = msgspec.msgpack.Encoder(enc_hook=_wrap_array).encode
"""Returns the bytes of lists and dicts of plain values and of arrays of numbers or times."""
unpack_plain = msgspec.msgpack.Decoder(ext_hook=_unwrap).decode
