"""The raw part of rows: one MessagePack map each, decoded many rows at a time."""

import functools
import operator
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import numpy as np

from aioloader._base.arrays import Array, Bytes
from aioloader._formats.common import map_in_threads
from aioloader._formats.mindrecord.header import PREFIX, Readable
from aioloader._formats.mindrecord.offsets import Indexed
from aioloader._formats.mindrecord.schema import Field, Malformed
from aioloader._formats.mindrecord.walk import words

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
        if field.numeric:
            with np.errstate(over="ignore"):  # A float32 field may hold any double.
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
