"""Which columns a set of files has, and the type of each.

The files may give a column different types, of which one is made for the whole set. In this package
``kind`` is a pyarrow type. pyarrow is imported on first use.
"""

import base64
import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from aioloader._base.arrays import Array, arrow_dtype, edges_of
from aioloader._base.errors import AioloaderError, DataError, StorageFailure
from aioloader._base.libraries import link, require
from aioloader._data.files import check_columns


@functools.cache
def arrow() -> Any:
    """Return pyarrow, with its Parquet module loaded."""
    link("pyarrow", "_parquet")
    require("pyarrow.parquet", extra="parquet", purpose="Reading Parquet, Arrow or CSV")
    return require("pyarrow", extra="parquet", purpose="Reading Parquet, Arrow or CSV")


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
    types = arrow().types
    shape = tensor_shape(kind)
    kind = plain(kind)
    dtype = arrow_dtype(kind)
    if dtype is not None:
        return _name_of(dtype)
    if is_list(kind):
        shape = shape or (getattr(kind, "list_size", -1),)
        return f"{describe(kind.value_type)}{list(shape)}"
    if types.is_struct(kind):
        return "{" + ", ".join(f"{field.name}: {describe(field.type)}" for field in kind) + "}"
    if types.is_map(kind):
        return f"map[{describe(kind.key_type)}, {describe(kind.item_type)}]"
    name = str(kind)
    if "string" in name:  # Large strings and views give the same samples as plain ones.
        return "string"
    return "bytes" if "binary" in name else name


def element_dtype(kind: Any) -> np.dtype[Any] | None:
    """Return the dtype of a number, or of the numbers in a list."""
    kind = plain(kind)
    return element_dtype(kind.value_type) if is_list(kind) else arrow_dtype(kind)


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


class ColumnType(NamedTuple):
    """The type of a column."""

    description: str
    """The type in words. Types that give the same samples have the same description."""
    dtype: np.dtype[Any] | None
    """The dtype of its numbers, if it holds numbers or lists of them."""
    serialized: bytes

    @classmethod
    def of(cls, kind: Any) -> "ColumnType":
        # A table of thousands of columns has few types. Only the simplest are sure to hash.
        return _simple_type(kind) if type(kind) is arrow().DataType else _type_of(kind)

    @classmethod
    def parse(cls, encoded: str) -> "ColumnType":
        """Return the type whose ``serialized`` form this is, in Base64."""
        return cls.of(_deserialize(base64.b64decode(encoded)))

    @property
    def is_number(self) -> bool:
        """Whether each value is a single number or time."""
        return self.dtype is not None and self.description == _name_of(self.dtype)

    def encoded(self) -> str:
        """Return the text that ``parse`` takes."""
        return base64.b64encode(self.serialized).decode()

    def to_arrow(self) -> Any:
        return _deserialize(self.serialized)


def _type_of(kind: Any) -> ColumnType:
    serialized = arrow().schema([("", kind)]).serialize().to_pybytes()
    return ColumnType(describe(kind), element_dtype(kind), serialized)


_name_of = functools.lru_cache(64)(str)
_simple_type = functools.lru_cache(64)(_type_of)


@functools.lru_cache(256)
def _deserialize(serialized: bytes) -> Any:
    pa = arrow()
    return pa.ipc.read_schema(pa.py_buffer(serialized)).field(0).type


# One type across files that were written with different ones.


class FileColumns(NamedTuple):
    """The columns of one file, which stands for all that have the same."""

    file: str
    names: Sequence[str]
    types: Mapping[str, ColumnType]
    """The types of the columns that are read, at least."""


def agreed_names(
    files: Sequence[tuple[str, Sequence[str]]], wanted: Sequence[str] | None
) -> list[str]:
    """Return the columns that are read, given each file's name and columns. All must have them."""
    first_file, first = files[0]
    for file, names in files:
        if wanted is not None:
            check_columns(wanted, dict.fromkeys(names), file)
        elif set(names) != set(first):
            raise DataError(
                f"{file} has the columns {list(names)}, but {first_file} has {list(first)}. "
                "Name those that they share in columns=."
            )
    return list(first if wanted is None else wanted)


def agreed_types(
    files: Sequence[FileColumns], wanted: Sequence[str] | None
) -> dict[str, ColumnType]:
    """Return the type that each column that is read has in the whole set."""
    names = agreed_names([(one.file, one.names) for one in files], wanted)
    return {name: _unified(name, [(one.file, one.types[name]) for one in files]) for name in names}


def _unified(column: str, types: Sequence[tuple[str, ColumnType]]) -> ColumnType:
    """Return a type that holds the values of all these, by pyarrow's rules of promotion."""
    pa = arrow()
    typed_by, agreed = types[0]
    for name, kind in types:
        if kind.description == agreed.description:
            continue
        pair = [pa.schema([("", simplified(one.to_arrow()))]) for one in (agreed, kind)]
        try:
            wider = ColumnType.of(pa.unify_schemas(pair, promote_options="permissive")[0].type)
        except pa.ArrowException:
            raise DataError(
                f"Column {column!r} is {kind.description} in {name}, but {agreed.description} "
                f"in {typed_by}. Write it with one type, or leave it out of columns=."
            ) from None
        if wider.description != agreed.description:
            typed_by, agreed = name, wider
    return agreed


# The argument `fill=`, which gives the nulls of a column a value.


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
        stored = column_of(value, kind.to_arrow()).to_pylist()
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise cannot_hold(name, kind.description, value) from error
    # pyarrow cuts off a fraction in silence.
    if isinstance(value, float) and isinstance(stored[0], int) and stored[0] != value:
        raise cannot_hold(name, kind.description, value)
    return kind


def cannot_hold(name: str, description: str, value: Any) -> ValueError:
    return ValueError(f"Column {name!r} is {description}, which cannot hold the fill {value!r}.")


def column_of(value: Any, kind: Any) -> Any:
    """Return a column of this type, or of the type behind it, that holds this value alone."""
    pa = arrow()
    if tensor_shape(kind) is not None:
        value = np.ravel(value).tolist()
    kind = plain(kind)
    dtype = arrow_dtype(kind)
    if dtype is not None and dtype.kind == "f":
        return from_numbers(np.array([value + 0.0], dtype))
    is_integer = dtype is not None and dtype.kind in "iu" and type(value) is int
    if is_integer and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        return from_numbers(np.array([value], dtype))
    if kind == pa.string() and type(value) is str:
        return from_texts([value])
    return pa.array([value], kind)


# pyarrow's own `array` and `scalar` import pandas wherever that is installed, which takes a
# quarter of a second in each process. These two do without.


def from_numbers(numbers: Array) -> Any:
    """Return a flat array of numbers or booleans as a column."""
    pa = arrow()
    data = np.packbits(numbers, bitorder="little") if numbers.dtype.kind == "b" else numbers
    buffers = [None, pa.py_buffer(np.ascontiguousarray(data))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), buffers)


def from_texts(texts: Sequence[Any]) -> Any:
    """Return strings, or else bytes, as a column. There must be one at least."""
    pa, is_str = arrow(), type(texts[0]) is str
    encoded = list(map(str.encode, texts)) if is_str else texts
    edges = edges_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
    if edges[-1] >= 1 << 31:
        return pa.array(texts)
    buffers = [None, pa.py_buffer(edges.astype(np.int32)), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string() if is_str else pa.binary(), len(texts), buffers)
