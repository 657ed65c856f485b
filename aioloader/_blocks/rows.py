"""Reading scattered rows of many blocks at once.

A shuffled batch takes a row or two from each of dozens of blocks, so even one array operation for
each block would cost more than the copying. The blocks are all in this process's memory, and are
therefore read by address, as if they were one array with gaps.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from aioloader._base.arrays import Array, Bytes, Indices, edges_of, grouped
from aioloader._base.errors import DataError
from aioloader._base.mapping import Window
from aioloader._base.native import gather_ranges, gather_rows
from aioloader._blocks import codec
from aioloader._blocks.entry import SampleBlock, token_bytes

_START, _END, _EDGES, _RECORDS, _FIRST_TABLE = range(5)
"""What ``SampleBlock.addresses`` begins with. Each column then has its table and its values."""
# MessagePack's marks. That of a short list has its length in the low four bits.
_SHORT_LIST, _LIST_16, _LIST_32, _INTEGER_16 = 0x90, 0xDC, 0xDD, 0xCD


class JoinedValues(NamedTuple):
    """The values that some rows have in one column, end to end and in their own type."""

    values: Array
    lengths: Indices
    tag: int

    def each(self) -> list[Any]:
        spans = itertools.pairwise(edges_of(self.lengths).tolist())
        arrays = [self.values[start:stop] for start, stop in spans]
        return arrays if self.tag == codec.ARRAY else list(map(codec.FROM_COLUMN[self.tag], arrays))


class StoredRows:
    """Some rows of blocks that have the same columns. It keeps the blocks in memory.

    ``owners`` gives each row's block, by its place in ``blocks``.
    """

    def __init__(self, blocks: Sequence[SampleBlock], owners: Indices, rows: Indices) -> None:
        self.columns = blocks[0].header.columns
        joined = b"".join([block.addresses for block in blocks])
        addresses = np.frombuffer(joined, np.int64).reshape(len(blocks), -1)
        low, high = int(addresses[:, _START].min()), int(addresses[:, _END].max())
        self._memory = np.asarray(Window(low, high - low, blocks, writable=False))
        self._addresses, self._rows = (addresses - low).take(owners, axis=0), rows

    def table(self, column: int) -> tuple[Indices, Indices]:
        """Return the start and the length of each row's value in a column, or -1 if it has none."""
        return self._pairs(self._addresses[:, _FIRST_TABLE + 2 * column] + 16 * self._rows)

    def tokens(
        self, column: int, places: Indices | slice, starts: Indices, sizes: Indices
    ) -> Array:
        """Join ranges of a column, one for each row at these places, in their stored type."""
        about, addresses = self.columns[column], self._addresses[places]
        width = token_bytes(about)
        starts = addresses[:, _FIRST_TABLE + 2 * column + 1] + starts * width
        data = self._ranges(addresses, starts, sizes * width)
        return data.view(about.stored).reshape(-1, *about.shape)

    def fields(self) -> dict[str, JoinedValues | Sequence[Any]] | None:
        """Return the samples by field, or ``None`` unless they are dicts with the same names."""
        items, rows = _by_item(*self._records()), len(self._rows)
        if not items or items[0].count(codec.DICT) < rows:
            return None
        fields: dict[str, JoinedValues | Sequence[Any]] = {}
        for names, values in zip(items[1::2], items[2::2], strict=True):
            name = names[0]
            if type(name) is not str or names.count(name) < rows:
                return None
            if list not in set(map(type, values)):
                fields[name] = values
            elif _is_in_a_column(values[0]) and values.count(values[0]) == rows:
                fields[name] = self._joined(*values[0][1:])
            else:
                fields[name] = self._decoded(values)
        return fields

    def samples(self) -> list[Any]:
        """Return the samples, with ``None`` for each that failed."""
        fields = self.fields()
        if not fields:
            data, starts = self._records()
            return self._decoded(_as_a_list(data, len(starts)))
        columns = [one.each() if isinstance(one, JoinedValues) else one for one in fields.values()]
        items = map(zip, itertools.repeat(list(fields)), zip(*columns, strict=True))
        return list(map(dict, items))

    def _records(self) -> tuple[Bytes, Indices]:
        """Return the rows' records end to end, and where each starts."""
        starts, stops = self._pairs(self._addresses[:, _EDGES] + 8 * self._rows)
        data = self._ranges(self._addresses, self._addresses[:, _RECORDS] + starts, stops - starts)
        return data, edges_of(stops - starts)[:-1]

    def _decoded(self, values: Sequence[Any]) -> list[Any]:
        """Decode one tagged value of each row."""
        arrays: dict[int, list[Array]] = {}
        decoded: list[Any] = []

        def array_in(column: int) -> Array:
            if column not in arrays:
                arrays[column] = self._joined(column, codec.ARRAY).each()
            return arrays[column][len(decoded)]

        for value in values:
            decoded.append(codec.decode(value, array_in))
        return decoded

    def _joined(self, column: int, tag: int) -> JoinedValues:
        starts, lengths = np.maximum(self.table(column), 0)
        values = self.tokens(column, slice(None), starts, lengths)
        return JoinedValues(values.astype(self.columns[column].dtype, copy=False), lengths, tag)

    def _pairs(self, starts: Indices) -> tuple[Indices, Indices]:
        pairs = np.empty((len(starts), 2), "<i8")
        _check_inside(self._addresses, starts, 16)
        gather_rows(self._memory, starts, pairs.view(np.uint8))
        return pairs[:, 0], pairs[:, 1]

    def _ranges(self, addresses: Indices, starts: Indices, sizes: Indices) -> Bytes:
        _check_inside(addresses, starts, sizes)
        return gather_ranges(self._memory, starts, sizes)


def _as_a_list(data: Bytes, count: int) -> list[Any]:
    """Decode so many values that follow each other in MessagePack."""
    head = bytes([_LIST_32]) + count.to_bytes(4, "big")
    values: list[Any] = msgspec.msgpack.decode(b"".join([head, data.data]))
    return values


def _by_item(data: Bytes, starts: Indices) -> list[list[Any]] | None:
    """Return the first item of every record, the second and so on, if all are lists of one length.

    The mark of each list is overwritten with that of a number, so all decode as one flat list. A
    list for each record would cost most of the time, much of it in the garbage collector.
    """
    mark = int(data[0])
    if mark & 0xF0 == _SHORT_LIST:
        length, head_bytes = mark & 0x0F, 1
    elif mark == _LIST_16:
        length, head_bytes = int.from_bytes(data[1:3].tobytes(), "big"), 3
    else:
        return None
    if any((data[starts + at] != data[at]).any() for at in range(head_bytes)):
        return None
    data[starts] = _INTEGER_16 if mark == _LIST_16 else 0
    flat = _as_a_list(data, len(starts) * (length + 1))
    return [flat[at :: length + 1] for at in range(1, length + 1)]


def _check_inside(addresses: Indices, starts: Indices, sizes: Indices | int) -> None:
    """Refuse a range that leaves its block, since what lies between the blocks is not ours."""
    if ((starts < addresses[:, _START]) | (sizes > addresses[:, _END] - starts)).any():
        raise DataError("A cache entry is not a block of samples. Delete the cache's folder.")


def _is_in_a_column(value: Any) -> bool:
    return type(value) is list and value[0] == codec.COLUMN


def stored_rows(
    blocks: Sequence[SampleBlock], owners: Indices, rows: Indices
) -> Iterator[tuple[Indices, StoredRows]]:
    """Divide rows by the columns that their blocks have. Yield the places and rows of each kind."""
    forms = [block.form for block in blocks]
    numbers = {form: number for number, form in enumerate(dict.fromkeys(forms))}
    if len(numbers) == 1:
        yield np.arange(len(rows)), StoredRows(blocks, owners, rows)
        return
    kinds = np.array([numbers[form] for form in forms], np.int64)
    for kind, places in grouped(kinds[owners]):
        is_alike = kinds == kind
        alike = list(itertools.compress(blocks, is_alike))
        yield places, StoredRows(alike, is_alike.cumsum()[owners[places]] - 1, rows[places])


def samples_in(blocks: Sequence[SampleBlock], owners: Indices, rows: Indices) -> list[Any]:
    """Return the samples in these blocks and rows, with a ``Skipped`` for each that failed."""
    samples: list[Any] = [None] * len(rows)
    for places, stored in stored_rows(blocks, owners, rows):
        if len(places) == len(rows):
            samples = stored.samples()
            break
        for place, sample in zip(places.tolist(), stored.samples(), strict=True):
            samples[place] = sample
    for owner, block in enumerate(blocks):
        if block.header.failures:
            for place in np.flatnonzero(owners == owner).tolist():
                samples[place] = block.header.failures.get(int(rows[place])) or samples[place]
    return samples
