"""Loading pyarrow, and naming its types and its errors."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from aioloader._base.errors import AioloaderError, DataError, StorageFailure
from aioloader._base.libraries import link, require


@functools.cache
def arrow() -> Any:
    """Return pyarrow, with its Parquet module loaded."""
    link("pyarrow", "_parquet")
    require("pyarrow.parquet", extra="parquet", purpose="Reading Parquet")
    return require("pyarrow", extra="parquet", purpose="Reading Parquet")


@contextlib.contextmanager
def blaming(where: str) -> Iterator[None]:
    """Turn the many errors that pyarrow raises on bad data into a ``DataError`` about ``where``."""
    try:
        yield
    except (AioloaderError, StorageFailure, ImportError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        if reason.startswith("Expected all lists to be of size"):
            reason += ". A null in a column of fixed-size lists needs pyarrow 26 or later."
        raise DataError(f"Cannot read {where}: {reason or type(error).__name__}") from None


def is_list(kind: Any) -> bool:
    types = arrow().types
    return bool(kind.num_fields == 1 and not types.is_struct(kind) and not types.is_map(kind))


def is_text(kind: Any) -> bool:
    return describe(kind) in ("string", "bytes")


def dtype_of(kind: Any) -> np.dtype[Any] | None:
    """Return the dtype of a type of number or time, and ``None`` for any other."""
    types = arrow().types
    if types.is_boolean(kind):
        return np.dtype(bool)
    if types.is_integer(kind) or types.is_floating(kind):
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        return np.dtype(f"{letter}{kind.bit_width // 8}")
    if types.is_timestamp(kind):
        return np.dtype(f"datetime64[{kind.unit}]")
    if types.is_date(kind):
        return np.dtype("datetime64[D]" if kind.bit_width == 32 else "datetime64[ms]")
    if types.is_duration(kind) or types.is_time(kind):
        return np.dtype(f"timedelta64[{kind.unit}]")
    return None


def plain(kind: Any) -> Any:
    """Return the type of the values behind an extension or a dictionary."""
    if hasattr(kind, "storage_type"):
        return plain(kind.storage_type)
    return plain(kind.value_type) if arrow().types.is_dictionary(kind) else kind


def tensor_shape(kind: Any) -> tuple[int, ...] | None:
    is_tensor = getattr(kind, "extension_name", "") == "arrow.fixed_shape_tensor"
    return tuple(kind.shape) if is_tensor else None


def describe(kind: Any) -> str:
    """Name a type so that two which give the same samples have the same name."""
    types, shape, kind = arrow().types, tensor_shape(kind), plain(kind)
    if (dtype := dtype_of(kind)) is not None:
        return str(dtype)
    if is_list(kind):
        shape = shape or (getattr(kind, "list_size", -1),)
        return f"{describe(kind.value_type)}{list(shape)}"
    if types.is_struct(kind):
        return "{" + ", ".join(f"{field.name}: {describe(field.type)}" for field in kind) + "}"
    if types.is_map(kind):
        return f"map[{describe(kind.key_type)}, {describe(kind.item_type)}]"
    name = str(kind)
    return "string" if "string" in name else "bytes" if "binary" in name else name


def element_dtype(kind: Any) -> np.dtype[Any] | None:
    """Return the dtype of a number, or of the numbers in a list."""
    kind = plain(kind)
    return element_dtype(kind.value_type) if is_list(kind) else dtype_of(kind)


def simplified(kind: Any) -> Any:
    """Return a type that gives the same samples, with no dictionary and no time zone in it."""
    if tensor_shape(kind) is not None:
        return kind
    pa, kind = arrow(), plain(kind)
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, simplified(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(simplified(kind.key_type), simplified(kind.item_type))
    if is_list(kind):
        return pa.list_(simplified(kind.value_type), getattr(kind, "list_size", -1))
    if is_text(kind):
        return pa.string() if describe(kind) == "string" else pa.binary()
    return pa.timestamp(kind.unit) if pa.types.is_timestamp(kind) else kind
