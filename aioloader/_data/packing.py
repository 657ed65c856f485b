"""The node behind ``pack``. A planner decides what each row holds, and this cuts the tokens."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from aioloader._base.arrays import Allocate, Array, Indices, grouped, ranges
from aioloader._base.native import gather_ranges
from aioloader._base.waiting import hold_together
from aioloader._collate.padding import fill_value, holding
from aioloader._data import sequences
from aioloader._data.blocks import Reading
from aioloader._data.display import keywords_text, listed
from aioloader._data.keys import Keys, SampleContext, as_list, source_salt
from aioloader._data.labels import CLEAR_MARGIN, copy_margins
from aioloader._data.node import Identity, Node, Traits
from aioloader._data.packed_row_key import PackedRowKey
from aioloader._data.reading import describe
from aioloader._data.sequences import Columns, Cut, Pieces

_INT64 = np.dtype(np.int64)


@dataclass(frozen=True)
class PackOptions:
    """The arguments of ``pack``."""

    length: int
    columns: Columns
    split: bool
    pad: Mapping[str, Any] | None


class PackNode(Node):
    """Rows of one length, cut from the samples of one part, or of each source of a mix."""

    def __init__(self, sources: Mapping[str, Node], options: PackOptions) -> None:
        self.names, self.options = list(sources), options
        self.parts = tuple(sequences.sliceable(node, options.columns) for node in sources.values())
        below = Traits.of(self.parts)
        self.traits = replace(
            below, gathers=True, reads_in_bulk=False, is_concatenated=False, is_packed=True
        )

    def describe(self) -> str:
        return listed(self.parts, lambda part: part.describe()) + self.call_text()

    def call_text(self) -> str:
        options = self.options
        arguments = {
            "columns": options.columns.names and list(options.columns.names),
            "split": None if options.split else False,
            "pad": options.pad,
            "weigh": "samples" if any(self.names) else None,
        }
        return f".pack({options.length}{keywords_text(arguments)})"

    def identity(self) -> Identity:
        return Identity(step=("pack", self.options))

    @property
    def is_sized(self) -> bool:
        return False

    def name_of(self, key: PackedRowKey) -> Any:
        return key.number

    def locate(self, key: PackedRowKey) -> str | None:
        part, _, first = np.frombuffer(key.pieces, np.int64)[:3].tolist()
        return f"a packed row that starts with {self.name_document(part, first)}"

    def name_document(self, part: int, key: int) -> str:
        source = f" of the source {self.names[part]!r}" if self.names[part] else ""
        return describe(self.parts[part], key) + source

    def reading_of(self, reading: Reading, part: int, epoch: int) -> Reading:
        """Return how one part's samples are drawn in one of its epochs."""
        if not reading.salt and not self.names[part]:
            return reading
        return reading._replace(salt=source_salt(self.names[part], epoch, reading.salt))

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        rows = as_list(keys)
        groups = self._groups(_table_of(rows), rows[0].reading) if rows else ()
        return hold_together([sequences.hold_pieces(*group[1:]) for group in groups])

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        for row in as_list(keys):
            yield {name: column[0] for name, column in self.gather([row], np.empty).items()}

    def gather(self, keys: Keys, allocate: Allocate) -> dict[str, Array]:
        rows, length = as_list(keys), self.options.length
        table = _table_of(rows)
        counts = np.array([len(row.pieces) for row in rows]) // table[0].nbytes
        sizes = table[:, 5] - table[:, 4]
        before, first = np.cumsum(sizes) - sizes, np.repeat(np.cumsum(counts) - counts, counts)
        # Where each piece starts in the batch, with its rows laid end to end.
        origins = np.repeat(np.arange(len(rows)) * length, counts) + before - before[first]
        padded = int(sizes.sum()) < len(rows) * length
        places = ranges(origins, sizes) if padded else slice(None)

        def new_column(dtype: np.dtype[Any], shape: tuple[int, ...], fill: Any) -> Array:
            column = allocate((len(rows), length, *shape), dtype)
            if padded:
                column[...] = fill
            return column

        batch, joined = {}, {}
        for name, cuts in self._cuts(table, rows[0].reading).items():
            dtypes = {_INT64 if one.dtype.kind in "iu" else one.dtype for one in cuts}
            shape, fill = cuts[0].tokens.shape[1:], fill_value(name, self.options.pad)
            batch[name] = new_column(holding(fill, np.result_type(*dtypes)), shape, fill)
            joined[name] = _in_order(cuts, sizes)
            batch[name].reshape(-1, *shape)[places] = joined[name]
        if "labels" in batch:
            # Nothing before it in the row may predict a piece's first token.
            shifted_later = origins[self._labels_are_copies(joined, table, rows[0].reading)]
            labels = batch["labels"].reshape(-1, *batch["labels"].shape[2:])
            labels[shifted_later] = fill_value("labels", self.options.pad)
        for name, values in (
            ("position_ids", ranges(np.zeros_like(sizes), sizes)),
            ("segment_ids", np.repeat(np.arange(len(sizes)) - first + 1, sizes)),
        ):
            batch[name] = new_column(_INT64, (), 0)
            batch[name].reshape(-1)[places] = values
        return batch

    def _labels_are_copies(
        self, columns: Mapping[str, Array], table: Indices, reading: Reading
    ) -> Array:
        """Tell for each piece whether its labels are its tokens, for the model to shift."""
        lengths, sizes = table[:, 3], table[:, 5] - table[:, 4]
        ignored = fill_value("labels", self.options.pad)
        margins = copy_margins(columns, sizes, ignored)
        if margins.min() >= CLEAR_MARGIN:
            return margins > 0
        first_labels = columns["labels"][np.cumsum(sizes) - sizes].reshape(len(sizes), -1)
        matters = (first_labels != ignored).any(axis=1)
        if (unclear := matters & (np.abs(margins) < CLEAR_MARGIN) & (sizes < lengths)).any():
            whole = table[unclear]
            whole[:, 4], whole[:, 5] = 0, lengths[unclear]
            cuts = self._cuts(whole, reading)
            documents = {name: _in_order(own, lengths[unclear]) for name, own in cuts.items()}
            margins[unclear] = copy_margins(documents, lengths[unclear], ignored)
        return margins > 0

    def _groups(
        self, table: Indices, reading: Reading
    ) -> Iterator[tuple[Indices, Node, Pieces, Reading]]:
        """Yield the pieces of each part and epoch, after their places in the table."""
        for label, places in grouped(table[:, 1] * len(self.parts) + table[:, 0]):
            epoch, part = divmod(label, len(self.parts))
            pieces = Pieces(*table[places, 2:].T.copy())
            yield places, self.parts[part], pieces, self.reading_of(reading, part, epoch)

    def _cuts(self, table: Indices, reading: Reading) -> dict[str, list[Cut]]:
        """Return each column's tokens, or raise if the samples do not have the same columns."""
        columns: dict[str, list[Cut]] = defaultdict(list)
        for places, part, pieces, own in self._groups(table, reading):
            for one in sequences.cut(part, pieces, self.options.columns, own):
                columns[one.column].append(one._replace(places=places[one.places]))
        for name, cuts in columns.items():
            shape = cuts[0].tokens.shape[1:]
            alike = np.zeros(len(table), bool)
            alike[np.concatenate([c.places for c in cuts if c.tokens.shape[1:] == shape])] = True
            if not alike.all():
                has, lacks = (
                    self.name_document(*table[at, [0, 2]].tolist())
                    for at in (alike.argmax(), alike.argmin())
                )
                raise ValueError(
                    f"pack() found the column {name!r}, of shape {('tokens', *shape)}, in {has}, "
                    f"but not in {lacks}. Give every sample the same per-token columns, with the "
                    "tokens on the first axis, or name the common ones in columns=."
                )
        return {name: columns[name] for name in self.options.columns.names or sorted(columns)}


def _in_order(cuts: Sequence[Cut], sizes: Indices) -> Array:
    """Join the tokens of one column, with the pieces in the order of their places."""
    tokens = np.concatenate([one.tokens for one in cuts])
    order = np.concatenate([one.places for one in cuts])
    starts, width = np.empty_like(sizes), tokens[0].nbytes
    starts[order] = np.cumsum(sizes[order]) - sizes[order]
    joined = gather_ranges(tokens.reshape(-1).view(np.uint8), starts * width, sizes * width)
    return joined.view(tokens.dtype).reshape(tokens.shape)


def _table_of(rows: Sequence[PackedRowKey]) -> Indices:
    return np.frombuffer(b"".join([row.pieces for row in rows]), np.int64).reshape(-1, 6)
