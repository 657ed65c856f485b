"""Encoding a sample as its row's two payloads. A value is stored as it is, or refused."""

import functools
import math
import reprlib
import struct
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from aioloader._base.arrays import Array
from aioloader._formats.mindrecord.header import PREFIX, Field, parse_schema
from aioloader._formats.mindrecord.integers import compress

_RAW_FILLER = {"id": 0}
_BLOB_FILLER = bytes(4)
_BYTES = (bytes, bytearray, memoryview)
_LIMITS = {"int32": 1 << 31, "int64": 1 << 63}
_SINGLE = struct.Struct("<f")


class EncodedRow(msgspec.Struct, gc=False):
    """A sample as the two payloads that are stored, with its scalars for the index."""

    fields: tuple[Field, ...]
    """The schema under which it was encoded."""
    scalars: Mapping[str, Any]
    raw: bytes
    blob: bytes


class RowEncoder:
    """Encodes samples under one schema. It picks each field's conversion once, not for each row."""

    def __init__(self, fields: tuple[Field, ...], *, compressed: bool) -> None:
        self.fields = fields
        self._names = {field.name for field in fields}
        self._steps = [
            (field.name, field.in_blob, _converter(field, compressed)) for field in fields
        ]
        self._fixed = [field for field in fields if field.shape and -1 not in field.shape]

    def encode(self, sample: Mapping[str, Any]) -> EncodedRow:
        """Encode a sample, or raise a ``ValueError`` that names the field which does not fit."""
        self._check_keys(sample)
        scalars, blobs = {}, []
        for name, in_blob, convert in self._steps:
            if in_blob:
                blobs.append(convert(sample[name]))
            else:
                scalars[name] = convert(sample[name])
        if len(blobs) > 1:
            blobs = [part for blob in blobs for part in (len(blob).to_bytes(PREFIX, "big"), blob)]
        raw = msgspec.msgpack.encode(scalars or _RAW_FILLER)
        return EncodedRow(self.fields, scalars, raw, b"".join(blobs) if blobs else _BLOB_FILLER)

    def widened(self, sample: Mapping[str, Any]) -> tuple[Field, ...]:
        """Let an inferred array vary along the one axis where this sample differs.

        Rows do not store their shape, so those already written stay valid. If nothing differs,
        the result is ``fields`` itself.
        """
        if not self._fixed:
            return self.fields
        self._check_keys(sample)
        if all(_widened(field, sample[field.name]) is field for field in self._fixed):
            return self.fields
        return tuple(_widened(field, sample[field.name]) for field in self.fields)

    def _check_keys(self, sample: Mapping[str, Any]) -> None:
        if type(sample) is dict and sample.keys() == self._names:
            return
        _check_mapping(sample)
        for field in self.fields:
            if field.name not in sample:
                raise ValueError(f"The sample lacks field {field.name!r}.")
        if len(sample) > len(self.fields):
            extra = next(name for name in sample if name not in self._names)
            names = ", ".join(field.name for field in self.fields)
            raise ValueError(f"Field {extra!r} is not in the schema, which has: {names}.")


def _converter(field: Field, compressed: bool) -> Callable[[Any], Any]:
    """Return what turns a field's value into its stored form. A plain value passes as it is."""
    limit = _LIMITS.get(field.type, 0)

    def integer(value: object) -> object:
        return value if type(value) is int and -limit <= value < limit else _scalar(field, value)

    def double(value: object) -> object:
        return value if type(value) is float else _scalar(field, value)

    def text(value: object) -> object:
        return value if type(value) is str and value.isascii() else _scalar(field, value)

    def array(value: object) -> bytes:
        flat = _array(field, value)
        return compress(flat) if compressed and field.integer else flat.tobytes()

    if field.shape is not None:
        return array
    if field.type == "bytes":
        return functools.partial(_bytes, field)
    if field.type == "float32":
        return functools.partial(_scalar, field)
    return {"string": text, "float64": double}.get(field.type, integer)


def infer_fields(sample: Mapping[str, Any]) -> tuple[Field, ...]:
    """Return the narrowest schema that holds this sample's types without loss."""
    _check_mapping(sample)
    return parse_schema({name: _declare(name, value) for name, value in sample.items()})


def _widened(field: Field, value: object) -> Field:
    if not field.shape or -1 in field.shape:
        return field
    given = _as_array(field.name, value).shape
    if given == field.shape or len(given) != len(field.shape):
        return field
    shape = tuple(a if a == b else -1 for a, b in zip(field.shape, given, strict=True))
    return field._replace(shape=shape) if shape.count(-1) == 1 else field


def _declare(name: str, value: object) -> dict[str, Any]:
    if isinstance(value, _BYTES):
        return {"type": "bytes"}
    if isinstance(value, str):
        return {"type": "string"}
    array = _as_array(name, value)
    kind, size = array.dtype.kind, array.dtype.itemsize
    if kind == "U" and not array.ndim:
        return {"type": "string"}
    if isinstance(value, list | tuple) and not array.size:
        raise ValueError(
            f"Field {name!r} is an empty list, from which no type can be inferred. Give a "
            "schema, or an empty array of the right dtype."
        )
    if kind == "f":
        declared = "float32" if size <= 4 else "float64"
    elif kind in "iu":
        declared = "int32" if np.can_cast(array.dtype, np.int32) else "int64"
    else:
        raise ValueError(
            f"Field {name!r} holds {_describe(value)}. MindRecord stores integers, floats, "
            "arrays of those, str and bytes."
        )
    if not array.ndim:
        return {"type": declared}
    return {"type": declared, "shape": [size or -1 for size in array.shape]}


def _check_mapping(sample: object) -> None:
    if not isinstance(sample, Mapping):
        raise TypeError(f"A sample is a dict of fields, not {type(sample).__name__}.")


def _bytes(field: Field, value: object) -> bytes:
    if not isinstance(value, _BYTES):
        raise _misfit(field, value)
    return bytes(value)


def _scalar(field: Field, given: object) -> int | float | str:
    value: Any = given
    if type(value) not in (int, float, str) and getattr(value, "ndim", None) == 0:
        value = value.item()
    try:
        if field.type == "string" and isinstance(value, str):
            return str.encode(value).decode()  # A lone surrogate has no UTF-8 form.
        if field.numeric and isinstance(value, int | float) and not isinstance(value, bool):
            return _number(field, value)
    except (OverflowError, UnicodeError):
        pass
    raise _misfit(field, given)


def _number(field: Field, value: int | float) -> int | float:
    if field.integer:
        if not isinstance(value, int) or not -_LIMITS[field.type] <= value < _LIMITS[field.type]:
            raise _misfit(field, value)
        return int(value)
    if field.type == "float32":
        return float(_SINGLE.unpack(_SINGLE.pack(float(value)))[0])
    return float(value)


def _array(field: Field, value: object) -> Array:
    """Return the elements in C order and the field's dtype. Only floats may be rounded."""
    array, shape = _as_array(field.name, value), field.shape or ()
    if array.shape != shape and (
        array.ndim != len(shape)
        or any(size not in (given, -1) for size, given in zip(shape, array.shape, strict=True))
    ):
        raise _misfit(field, array)
    if array.dtype == field.dtype:
        return array.ravel()
    # An empty list has no elements to give it a type.
    if array.dtype.kind not in ("iu" if field.integer and array.size else "iuf"):
        raise _misfit(field, array)
    with np.errstate(over="ignore"):
        cast = array.astype(field.dtype)
    changed = cast != array if field.integer else np.isinf(cast) != np.isinf(array)
    if changed.any():
        raise _misfit(field, array[changed].flat[0].item())
    return cast.ravel()


def _as_array(name: str, value: object) -> Array:
    try:
        return np.asarray(value)
    except (ValueError, TypeError) as error:
        raise ValueError(f"Field {name!r} is not a rectangular array: {error}") from None


def _misfit(field: Field, value: object) -> ValueError:
    return ValueError(f"Field {field.name!r} is {field}, which cannot hold {_describe(value)}.")


def _describe(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype}{list(value.shape)}"
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an int of about {round(math.log10(abs(value)))} digits"
    return f"the {type(value).__name__} {reprlib.repr(value)}"
