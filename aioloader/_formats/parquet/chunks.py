"""The descriptions of column chunks, which make up nearly all of a large footer.

A footer has one for each leaf column in each row group. Parsing one in Python takes ten times as
long as matching it, so a regular expression reads those of the usual form.
"""

import functools
import re
from collections.abc import Sequence

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._formats.parquet import thrift

TYPE, CODEC, VALUES, PAGE_BYTES, STORED_BYTES, START, NULLS = range(7)
"""The columns of a table of chunks.

``PAGE_BYTES`` is the size of the pages once decompressed. ``NULLS`` is -1 if they were not counted.
"""

# The numbers of fields in the format's ColumnChunk, ColumnMetaData and Statistics.
_OFFSET, _METADATA, _ENCRYPTION = 2, 3, 8
_ENCODINGS, _PATH, _DICTIONARY_START, _STATISTICS = 2, 3, 11, 12
_NULL_COUNT = 3
_KEPT = (1, 4, 5, 6, 7, 9)
"""The fields that become the first columns of the table."""
_ABSENT = -1
_ENCODED_ABSENT = thrift.i64(_ABSENT)[1]

_MAX_COUNT = 1 << 44
_VALUE_BYTES = np.array([1, 4, 8, 8, 4, 8, 8, 8])
"""The least that a value of each physical type is taken to need once decoded."""


def read_chunk(data: bytes, at: int) -> tuple[bytes | None, int]:
    """Return the numbers that ``as_table`` takes of the description at this offset, and its end.

    The numbers are still encoded. They are ``None`` if the chunk is encrypted or not described.
    """
    if match := usual_form().match(data, at):
        return b"".join(match.groups(_ENCODED_ABSENT)), match.end()
    chunk, end = thrift.read_struct(data, at)
    if _METADATA not in chunk or _ENCRYPTION in chunk:
        return None, end
    fields = chunk[_METADATA]
    nulls = fields.get(_STATISTICS, {}).get(_NULL_COUNT, _ABSENT)
    numbers = (*(fields[n] for n in _KEPT), fields.get(_DICTIONARY_START, _ABSENT), nulls)
    return b"".join(thrift.i64(number)[1] for number in numbers), end


def as_table(numbers: bytes, rows: Indices, leaves: int, data_end: int) -> Indices:
    """Return the checked chunks of row groups that have rows, by row group and leaf column."""
    table = thrift.read_integers(numbers).reshape(len(rows), leaves, len(_KEPT) + 2)
    start, dictionary = table[..., START], table[..., -2]
    np.copyto(start, dictionary, where=(dictionary > 0) & (dictionary < start))
    table = np.delete(table, -2, axis=-1)
    if (
        ((table[..., :NULLS] < 0) | (table[..., :NULLS] >= _MAX_COUNT)).any()
        or (table[..., TYPE] >= len(_VALUE_BYTES)).any()
        or (table[..., VALUES] < rows[:, None]).any()
    ):
        raise ValueError("a column's size is damaged")
    if (start + table[..., STORED_BYTES] > data_end).any():
        raise ValueError("a column lies outside the file")
    return table


def decoded_bytes(table: Indices) -> Indices:
    """Estimate each chunk's size once decoded. Saved orders depend on it, so it is fixed."""
    # Dictionaries and runs make even the uncompressed pages smaller than their values.
    values = table[..., VALUES] * _VALUE_BYTES[table[..., TYPE]]
    sizes: Indices = np.maximum(table[..., PAGE_BYTES], values)
    return sizes


def encode_chunk(numbers: Sequence[int]) -> bytes:
    """Describe a row of the table again, with the fields that a reader needs and no others."""
    kind, codec, *counts = numbers[:NULLS]
    fields = dict(
        zip(_KEPT, (*map(thrift.i32, (kind, codec)), *map(thrift.i64, counts)), strict=True)
    )
    fields[_ENCODINGS] = fields[_PATH] = thrift.structs([])
    metadata = thrift.struct(dict(sorted(fields.items())))
    return thrift.struct({_OFFSET: thrift.i64(0), _METADATA: metadata})[1]


@functools.cache
def usual_form() -> re.Pattern[bytes]:
    """Match a ColumnChunk as the common writers lay it out, with no text over 64 bytes.

    A field starts with one byte: the rise of its number in the high half, and its type in the
    low half. A short list starts with its length and its items' type, in the same way.

    Every list is matched by its stated length, and every struct up to its stop byte. A match can
    therefore end only where the Thrift reader would, and any other form falls back on that reader.
    """

    def one_of(*choices: str) -> str:
        return f"(?:{'|'.join(choices)})"

    def head(*kinds: int) -> str:
        return "[" + "".join(rf"\x{n:x}{kind:x}" for n in range(1, 16) for kind in kinds) + "]"

    integer = r"[\x80-\xff]{0,9}[\x00-\x7f]"
    kept = f"({integer})"
    text = one_of(*(rf"\x{n:02x}.{{{n}}}" for n in range(65)))
    integers = one_of(*(rf"[\x{n:x}5\x{n:x}6](?:{integer}){{{n}}}" for n in range(9)))
    path = one_of(*(rf"\x{n}8{text}{{{n}}}" for n in range(1, 6)))
    counts = one_of(*(rf"\x{n}c(?:(?:\x15{integer})*\x00){{{n}}}" for n in range(1, 5)))
    number = head(5, 6) + integer
    statistics = one_of(head(8) + text, number, head(1, 2), head(9) + integers) + r"*\x00"
    before_nulls = one_of(r"\x36", rf"(?:\x18{text}){{2}}\x16")  # Nothing, or max and min
    pattern = (
        rf"(?:\x26{integer}\x1c|\x3c)"  # file_offset, and the start of the ColumnMetaData
        rf"\x15{kept}\x19{integers}\x19{path}"  # type, encodings, path_in_schema
        rf"\x15{kept}\x16{kept}\x16{kept}\x16{kept}"  # codec, num_values and the two sizes
        rf"\x26{kept}(?!\x16)(?:\x26{kept})?"  # data_page_offset, dictionary_page_offset
        rf"(?:[\x1c\x3c]{before_nulls}{kept}{statistics})?"  # statistics with a null_count
        rf"{one_of(head(12) + statistics, head(9) + counts, number)}*\x00"
        rf"(?:{number})*\x00"  # The places of the page indexes
    )
    return re.compile(pattern.encode(), re.DOTALL)
