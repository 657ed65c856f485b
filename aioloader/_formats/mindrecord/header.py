"""A data file's JSON header: the fields of its set, and the row groups that it describes."""

import functools
import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import msgspec
import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.errors import DataError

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
        fits = count % known == 0 if -1 in shape else count == known
        if not fits:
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


PREFIX = 8
"""The bytes of the length that comes before the header, each payload and each blob field."""

MAX_HEADER_SIZE = 128 << 20
MAX_PAGE_SIZE = 256 << 20

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]


class Readable(Protocol):
    """The part of a storage ``File`` that parsing needs. A writer's partial file has it too."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    @property
    def remote(self) -> bool: ...

    def read(self, start: int, length: int) -> bytes: ...


F_co = TypeVar("F_co", bound=Readable, covariant=True)
F = TypeVar("F", bound=Readable)


class Placement(msgspec.Struct, gc=False):
    """Where in a raw page one row group starts."""

    id: _Count
    offset: _Count


class Page(msgspec.Struct, gc=False):
    """One page's entry in the header."""

    page_type: Literal["BLOB_DATA", "RAW_DATA"]
    page_id: _Count
    page_size: _Count
    """The bytes of the page that are in use."""
    page_type_id: _Count
    """In a blob page, its row group."""
    start_row_id: _Count
    end_row_id: _Count
    row_group_ids: list[Placement] | None
    shard_id: int = 0


class Schema(msgspec.Struct):
    schema: dict[str, Any]
    blob_fields: list[str] | None = None
    desc: str = ""


class IndexField(msgspec.Struct):
    index_field: str
    schema_id: int = 0


class Header(msgspec.Struct):
    """A data file's JSON header, under MindSpore's own keys."""

    version: str
    header_size: Annotated[int, msgspec.Meta(gt=0, le=MAX_HEADER_SIZE)]
    page_size: Annotated[int, msgspec.Meta(gt=0, le=MAX_PAGE_SIZE)]
    schema: Annotated[list[Schema], msgspec.Meta(min_length=1, max_length=1)]
    shard_addresses: tuple[str, ...]
    page: list[Page] | None
    shard_id: int | None = None
    index_fields: list[IndexField] | None = None
    statistics: Any = None
    compression_size: int = 0

    def page_start(self, page_id: int) -> int:
        return self.header_size + page_id * self.page_size


_DECODER = msgspec.json.Decoder(Header)


@dataclass(frozen=True, eq=False)
class Shard(Generic[F_co]):
    """A data file whose header has been checked against itself and the file's size."""

    file: F_co
    header: Header
    fields: tuple[Field, ...]
    rows: Indices
    """The rows in each group."""
    raw: Indices
    """The (start, size) in the file of each group's raw parts."""
    blob: Indices
    """The (start, size) in the file of each group's blob parts."""

    @property
    def compressed(self) -> bool:
        """Whether integer arrays are stored compressed."""
        return self.header.version == "3.0"

    @property
    def index_fields(self) -> tuple[str, ...]:
        return tuple(entry.index_field for entry in self.header.index_fields or ())


def header_end(file: Readable, first: bytes) -> int:
    """Return where the header of a file that starts with these bytes ends."""
    if first.startswith(b"SQLite format 3\0"):
        raise DataError(
            f"{file.name} is a SQLite database, not a MindRecord data file. If it is the index "
            "of one, give that file's name, which has no '.db'."
        )
    if not first:
        raise DataError(f"{file.name} is empty, so it is not a MindRecord file.")
    end = PREFIX + int.from_bytes(first[:PREFIX], "little")
    if end > MAX_HEADER_SIZE or not first[PREFIX:].lstrip().startswith(b"{"):
        raise DataError(f"{file.name} is not a MindRecord file: it does not start with a header.")
    if end > file.size:
        raise DataError(f"{file.name} is cut short: it ends inside its header of {end} bytes.")
    return end


@functools.lru_cache(maxsize=1)
def _shared(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return one copy of equal lists: each of a set's 1,000 files names all of them."""
    return names


def parse_shard(file: F, text: bytes) -> Shard[F]:
    """Check a header's JSON. Nothing that the result describes lies outside the file."""
    try:
        header = _DECODER.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise DataError(f"{file.name} has a damaged header: {error}.") from None
    header.shard_addresses = _shared(header.shard_addresses)
    if header.version not in ("2.0", "3.0"):
        raise DataError(
            f"{file.name} is of MindRecord version {header.version!r}, not '2.0' or '3.0'."
        )
    try:
        fields = parse_schema(header.schema[0].schema)
    except ValueError as error:
        raise DataError(f"{file.name} has a schema that cannot be read. {error}") from None
    try:
        if PREFIX + len(text) > header.header_size:
            raise Malformed("it is longer than its own header_size")
        _check_pages(file, header)
        groups = np.array(_groups(header), dtype=np.int64).reshape(-1, 5)
    except Malformed as error:
        raise DataError(f"{file.name} has a damaged header: {error}.") from None
    return Shard(file, header, fields, groups[:, 0], groups[:, 1:3], groups[:, 3:])


def _check_pages(file: Readable, header: Header) -> None:
    pages = header.page or []
    if len({page.page_id for page in pages}) < len(pages):
        raise Malformed("two pages have one id")
    if any(page.page_size > header.page_size for page in pages):
        raise Malformed("a page uses more bytes than a page has")
    end = max((header.page_start(page.page_id) + page.page_size for page in pages), default=0)
    if end > file.size:
        raise DataError(f"{file.name} is cut short: it has {file.size} of its {end} bytes.")


def _groups(header: Header) -> list[tuple[int, ...]]:
    """Return the row count, raw region and blob region of each group, in row order."""
    raw = _raw_regions(header)
    groups: list[tuple[int, ...]] = []
    row = 0
    for page in header.page or []:
        if page.page_type != "BLOB_DATA":
            continue
        group, rows = page.page_type_id, page.end_row_id - page.start_row_id
        if page.start_row_id != row or rows < 0:
            raise Malformed(f"row group {group} does not go on from row {row}")
        if group not in raw:
            raise Malformed(f"no raw page holds row group {group}")
        raw_start, raw_size = raw.pop(group)
        if rows * PREFIX > min(raw_size, page.page_size) or (page.page_size and not rows):
            raise Malformed(f"the bytes of row group {group} cannot be its {rows} rows")
        if rows:
            start = header.page_start(page.page_id)
            groups.append((rows, raw_start, raw_size, start, page.page_size))
        row += rows
    if any(size for _, size in raw.values()):
        raise Malformed(f"no blob page holds row group {min(raw)}")
    return groups


def _raw_regions(header: Header) -> dict[int, tuple[int, int]]:
    regions = {}
    for page in header.page or []:
        if page.page_type != "RAW_DATA":
            continue
        places = sorted(page.row_group_ids or [], key=lambda place: place.offset)
        for place, after in itertools.pairwise([*places, Placement(0, page.page_size)]):
            if after.offset < place.offset:
                raise Malformed(f"row group {place.id} starts beyond the end of its page")
            start = header.page_start(page.page_id) + place.offset
            regions[place.id] = (start, after.offset - place.offset)
    return regions
