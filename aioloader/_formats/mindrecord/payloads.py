"""Decoding the two payloads of MindRecord rows, many rows at a time.

The blob holds a row's bytes and array fields. It is its length and then a payload. With one blob
field, the payload is that field's value. With several, each value follows a big-endian length of
its own. The raw payload holds the other fields, as one MessagePack map.
"""

import functools
import math
import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np

from aioloader._base.arrays import Allocate, Array, Bytes, Indices
from aioloader._formats.mindrecord.header import PREFIX, Field, Malformed, Readable
from aioloader._formats.mindrecord.integers import element_counts, expand
from aioloader._formats.mindrecord.offsets import Indexed, words
from aioloader._storage.bulk import map_in_threads
from aioloader._storage.protocol import FileSet, Spans

_SHORT_ROW = 2048
"""Up to this size, copying rows once more costs less than a separate read of each field."""


@dataclass(frozen=True)
class Blobs:
    """Reads the blob fields of one schema. Every length is checked before it is used."""

    files: FileSet
    fields: Sequence[Field]
    """All the blob fields, in stored order."""
    compressed: bool
    """Whether integer arrays are stored as ``integers`` describes."""

    def payload_size(self) -> int | None:
        """Return the size of every row's payload, if the schema fixes it."""
        sizes = [self.fixed_size(field) for field in self.fields]
        if not sizes or not all(sizes):
            return None
        return sum(sizes) + (PREFIX * len(sizes) if len(sizes) > 1 else 0)

    def check_lengths(self, payloads: Spans) -> None:
        """Raise ``Malformed`` unless the length stored before each payload is its span's."""
        stored = self._lengths(payloads.file, payloads.start - PREFIX, "<i8")
        if np.count_nonzero(stored != payloads.length):
            raise Malformed("its stored length is not the one that the schema gives")

    def split(self, payloads: Spans, wanted: Collection[str]) -> Iterator[tuple[Field, Spans]]:
        """Yield each wanted field with the spans of its values in these payloads."""
        if len(self.fields) == 1:
            yield self.fields[0], payloads
            return
        file, start, left = payloads
        missing = len(wanted)
        for field in self.fields:
            if left.min() < PREFIX:
                raise Malformed(f"it ends before field {field.name!r}")
            length = self._lengths(file, start, ">i8").astype(np.int64)
            start, left = start + PREFIX, left - PREFIX
            wrong = length != left if field is self.fields[-1] else (length < 0) | (length > left)
            if np.count_nonzero(wrong):
                raise Malformed(f"the length of field {field.name!r} does not fit the row")
            if field.name in wanted:
                yield field, Spans(file, start, length)
                missing -= 1
                if not missing:
                    return
            start, left = start + length, left - length

    def cells(self, field: Field, spans: Spans) -> list[bytes] | list[Array]:
        """Return each row's value of one field."""
        if not field.numeric:
            return self.files.read(spans)
        if self._is_compressed(field):
            data = self.files.join(spans)
            counts = element_counts(data, spans.length)
            flat = np.empty(sum(counts.tolist()), field.dtype)
            expand(data, spans.length, counts, flat)
        else:
            counts = _counts(field, spans.length)
            flat = self.files.join(spans).view(field.dtype)
        if len(counts) == 1:
            return [flat.reshape(field.shape_of(len(flat)))]
        firsts = counts.cumsum() - counts
        shapes = {count: field.shape_of(count) for count in set(counts.tolist())}
        return [
            flat[first : first + count].reshape(shapes[count])
            for first, count in zip(firsts.tolist(), counts.tolist(), strict=True)
        ]

    def column(self, field: Field, spans: Spans, allocate: Allocate) -> list[bytes] | Array | None:
        """Return one field of all rows, stacked, or ``None`` if their shapes differ."""
        if not field.numeric:
            return self.files.read(spans)
        if self._is_compressed(field):
            return _expanded(field, self.files.join(spans), spans.length, allocate)
        if (spans.length != spans.length[0]).any():
            return None
        rows, count = len(spans.file), int(_counts(field, spans.length[:1])[0])
        out = allocate((rows, *field.shape_of(count)), field.dtype)
        if count:
            self.files.gather(spans.file, spans.start, out.reshape(rows, count).view(np.uint8))
        return out

    def _is_compressed(self, field: Field) -> bool:
        return self.compressed and field.integer

    def fixed_size(self, field: Field) -> int:
        """Return the bytes that a field takes in every row, or 0 if they may vary."""
        if field.shape is None or -1 in field.shape or self._is_compressed(field):
            return 0
        return math.prod(field.shape) * field.dtype.itemsize

    def _lengths(self, file: Indices, start: Indices, dtype: str) -> Array:
        out = np.empty((len(file), PREFIX), np.uint8)
        self.files.gather(file, start, out)
        return out.view(dtype).ravel()


class ShortRows:
    """Reads short blobs of a fixed layout whole, and views them as a structured array."""

    def __init__(self, blobs: Blobs, size: int) -> None:
        self._files = blobs.files
        self._lengths = {"length": size.to_bytes(PREFIX, "little")}
        layout: list[tuple[Any, ...]] = [("length", f"V{PREFIX}")]
        for field in blobs.fields:
            if len(blobs.fields) > 1:
                name = f"length of {field.name}"
                self._lengths[name] = blobs.fixed_size(field).to_bytes(PREFIX, "big")
                layout.append((name, f"V{PREFIX}"))
            layout.append((f"field {field.name}", field.dtype, field.shape))
        self._record = np.dtype(layout)

    @staticmethod
    def suits(size: int) -> bool:
        return size <= _SHORT_ROW

    def columns(
        self, file: Indices, start: Indices, wanted: Collection[str], allocate: Allocate
    ) -> dict[str, Array]:
        """Return the wanted fields, stacked, of the blobs that start at these places."""
        data = self._files.join(Spans(file, start, np.full(len(file), self._record.itemsize)))
        records = np.ndarray(len(file), self._record, data)
        for name, length in self._lengths.items():
            if records[name].tobytes() != length * len(file):
                raise Malformed(f"its stored {name} is not the one that the schema gives")
        return {name: copied(records[f"field {name}"], allocate) for name in wanted}


def copied(values: Array, allocate: Allocate) -> Array:
    out = allocate(values.shape, values.dtype)
    out[...] = values
    return out


def _counts(field: Field, lengths: Indices) -> Indices:
    """Return the number of elements in uncompressed arrays of these sizes in bytes."""
    counts, spare = np.divmod(lengths, field.dtype.itemsize)
    if np.count_nonzero(spare):
        raise Malformed(f"field {field.name!r} is not a whole number of {field.type} elements")
    return counts


def _expanded(field: Field, data: Bytes, lengths: Indices, allocate: Allocate) -> Array | None:
    """Return these compressed arrays stacked, or ``None`` if their sizes differ."""
    counts = element_counts(data, lengths)
    if np.count_nonzero(counts != counts[0]):
        return None
    out = allocate((len(counts), *field.shape_of(int(counts[0]))), field.dtype)
    expand(data, lengths, counts, out.reshape(-1))
    return out


# The raw payloads.

# One step holds the GIL for about a millisecond.
_STEP_ROWS = 8192

_PYTHON_TYPES: dict[str, Any] = {
    "int32": Annotated[int, msgspec.Meta(ge=-(1 << 31), le=(1 << 31) - 1)],
    "int64": Annotated[int, msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)],
    "float32": float,
    "float64": float,
    "string": str,
}


def decode_scalars(
    fields: tuple[Field, ...], payloads: Bytes, rows: int
) -> dict[str, Array | list[str]]:
    """Return these columns of payloads that lie back to back. Other columns are skipped."""
    # With an array's tag in front, the whole batch is one call.
    message = b"".join((b"\xdd", rows.to_bytes(4, "big"), payloads.data))
    try:
        records = _decoder(fields).decode(message)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        reason = str(error).replace("$[0].", "").replace(" - at `$[0]`", "")
        raise Malformed(f"its scalar fields cannot be decoded ({reason})") from None
    columns: dict[str, Array | list[str]] = {}
    for place, field in enumerate(fields):
        values = map(operator.attrgetter(f"f{place}"), records)
        if field.type == "float32":
            with np.errstate(over="ignore"):  # It may hold any double.
                columns[field.name] = np.fromiter(values, field.dtype, rows)
        elif field.numeric:
            columns[field.name] = np.fromiter(values, field.dtype, rows)
        else:
            columns[field.name] = list(values)
    return columns


def decode_group(
    fields: tuple[Field, ...], file: Readable, start: int, edges: Array
) -> Iterator[tuple[range, dict[str, Array | list[str]]]]:
    """Read the group that has these edges, and yield its columns for a run of rows at a time."""
    for row in range(0, len(edges) - 1, _STEP_ROWS):
        run = edges[row : row + _STEP_ROWS + 1].astype(np.int64)
        chunk = file.read(start + int(run[0]), int(run[-1] - run[0]))
        payloads = _without_lengths(chunk, run[:-1] - run[0])
        yield range(row, row + len(run) - 1), decode_scalars(fields, payloads, len(run) - 1)


async def decode_every_row(fields: tuple[Field, ...], index: Indexed) -> dict[str, Array]:
    """Decode whole numeric columns, off the loop."""
    regions = index.regions
    columns = {field.name: np.empty(regions.rows, field.dtype) for field in fields}

    def fill(group: int) -> None:
        first = regions.first_row[group]
        for run, decoded in decode_group(fields, *regions.place(group), index.edges_of(group)):
            for name, values in decoded.items():
                columns[name][first + run.start : first + run.stop] = values

    await map_in_threads(fill, range(len(regions)))
    return columns


def _without_lengths(chunk: bytes, starts: Array) -> Bytes:
    keep = np.ones(len(chunk), np.uint8)
    words(keep, np.dtype(f"u{PREFIX}"))[starts] = 0
    return np.frombuffer(chunk, np.uint8)[keep.view(np.bool_)]


@functools.lru_cache(maxsize=64)
def _decoder(fields: tuple[Field, ...]) -> "msgspec.msgpack.Decoder[list[Any]]":
    # A field's own name need not be a valid attribute.
    record: Any = msgspec.defstruct(
        "Row",
        [(f"f{place}", _PYTHON_TYPES[field.type]) for place, field in enumerate(fields)],
        rename={f"f{place}": field.name for place, field in enumerate(fields)},
        gc=False,
    )
    return msgspec.msgpack.Decoder(list[record])
