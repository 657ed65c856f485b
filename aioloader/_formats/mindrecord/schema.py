"""The fields of a set: their types, their shapes, and which part of a row holds them."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

DTYPES: Mapping[str, np.dtype[Any]] = {
    "int32": np.dtype("<i4"),
    "int64": np.dtype("<i8"),
    "float32": np.dtype("<f4"),
    "float64": np.dtype("<f8"),
}
TYPES = (*DTYPES, "string", "bytes")

_NAME = re.compile(r"[0-9A-Za-z_]+")
_MAX_DIMENSIONS = 31  # A batch adds one, and NumPy 1 stops at 32.
_MAX_ELEMENTS = 1 << 31


class Malformed(Exception):
    """Says how some bytes break the format. A caller adds their place, in a ``DataError``."""


class Field(NamedTuple):
    """One column. ``shape`` is ``None`` for scalars, strings and bytes, and may hold one -1."""

    name: str
    type: str
    shape: tuple[int, ...] | None = None

    def __str__(self) -> str:
        return self.type if self.shape is None else f"{self.type}{list(self.shape)}"

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self.type]

    @property
    def numeric(self) -> bool:
        return self.type in DTYPES

    @property
    def integer(self) -> bool:
        return self.type in ("int32", "int64")

    @property
    def in_blob(self) -> bool:
        """Whether it lies in a row's blob part, not in its MessagePack part."""
        return self.shape is not None or self.type == "bytes"

    def shape_of(self, count: int) -> tuple[int, ...]:
        """Return the shape of this array field in a row where it has ``count`` elements."""
        shape = self.shape or ()
        known = abs(math.prod(shape))
        if count % known if -1 in shape else count != known:
            raise Malformed(f"field {self.name!r} is {self}, which cannot hold {count} elements")
        return tuple(count // known if size == -1 else size for size in shape)

    def declaration(self) -> dict[str, Any]:
        """Return this field as MindSpore declares it."""
        if self.shape is None:
            return {"type": self.type}
        return {"shape": list(self.shape), "type": self.type}


def parse_schema(declared: Mapping[str, Any]) -> tuple[Field, ...]:
    """Check a schema in MindSpore's form, and return its fields in stored (ASCII) order."""
    if not isinstance(declared, Mapping) or not declared:
        raise ValueError(
            'A schema is a dict with at least one field, such as {"label": {"type": "int32"}}.'
        )
    return tuple(sorted(_parse_field(name, entry) for name, entry in declared.items()))


def _parse_field(name: object, entry: object) -> Field:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"The field name {name!r} must be ASCII letters, digits and underscores.")
    if not isinstance(entry, Mapping) or "type" not in entry or set(entry) - {"type", "shape"}:
        raise ValueError(f'Field {name!r} must be a dict of "type" and, for an array, "shape".')
    kind = entry["type"]
    if not isinstance(kind, str) or kind not in TYPES:
        raise ValueError(f"Field {name!r} has the type {kind!r}, not one of {', '.join(TYPES)}.")
    if "shape" not in entry:
        return Field(name, kind)
    if kind not in DTYPES:
        raise ValueError(f"Field {name!r} is of type {kind}, which takes no shape.")
    if not _is_shape(entry["shape"]):
        raise ValueError(
            f"Field {name!r} has the shape {entry['shape']!r}. A shape is a list of up to "
            f"{_MAX_DIMENSIONS} positive sizes, one of which may be -1, and under 2**31 in all."
        )
    return Field(name, kind, tuple(entry["shape"]))


def _is_shape(shape: object) -> bool:
    return (
        isinstance(shape, list | tuple)
        and len(shape) <= _MAX_DIMENSIONS
        and all(type(size) is int and (size > 0 or size == -1) for size in shape)
        and shape.count(-1) <= 1
        and abs(math.prod(shape)) < _MAX_ELEMENTS
    )
