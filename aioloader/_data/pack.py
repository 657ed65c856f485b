"""``pack``: rows of one length. Its cursor decides what each holds, and its node cuts the tokens.

Indexed samples are measured from a cache or from a token file's index, and a row's key only lists
its pieces. Other samples are measured once, as they pass, and a row's key carries its tokens.
"""

import functools
import numbers
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from aioloader._base.arrays import Allocate, Array, Indices, grouped, ranges
from aioloader._base.coroutines import FailedSample
from aioloader._base.native import gather_ranges
from aioloader._base.waiting import hold_together
from aioloader._blocks import Measured, Skipped
from aioloader._blocks.documents import (
    CLEAR_MARGIN,
    Columns,
    Cut,
    Documents,
    Pieces,
    copy_margins,
    documents_of,
)
from aioloader._collate.padding import check_fill_values, fill_value, holding
from aioloader._data import sequences
from aioloader._data.blocks import Reading
from aioloader._data.cursor import EPOCH, KEY, LENGTH, PART, START, Cursor, Run, Scope
from aioloader._data.display import keywords_text
from aioloader._data.fitted_rows import STOP, GroupCursor, Row, RowEntry, SplitCursor
from aioloader._data.flat_map import BlockStep, Outputs, about_row
from aioloader._data.keys import Keys, SampleContext, as_list, source_salt
from aioloader._data.mix import cursor_by_source, from_source, sources_of
from aioloader._data.node import Identity, Node, Prefetched, Traits
from aioloader._data.reading import describe
from aioloader._data.source import Measuring, SourceCursor, source_cursor
from aioloader._data.source_column import source_columns, without_source_columns
from aioloader._order.fitting import BestFit
from aioloader._order.state import CursorState, GroupState, SplitState, changed, full_name

_INT64 = np.dtype(np.int64)
_NEIGHBOURS = 256
"""The tokens on each side of a carried piece that travel too, to show if labels are shifted."""
_LEAST_BLOCK_ROWS = 128

Tokens = Sequence[Mapping[str, Array]]
"""For each piece, its columns."""


@dataclass(frozen=True)
class PackOptions:
    """The arguments of ``pack``."""

    length: int
    columns: Columns
    split: bool
    pad: Mapping[str, Any] | None


class PackedRowKey(NamedTuple):
    """The key of one packed row."""

    number: int
    """Its place among the rows of its epoch."""
    pieces: bytes
    """For each piece, as ``int64``: its part, that part's epoch, and the fields of ``Pieces``."""
    reading: Reading
    """The loader's own. In a mix, ``salt`` stands for the name of the packed source."""
    tokens: Tokens = ()
    """Where the samples have no index, the tokens that the pieces are ranges of."""

    def __index__(self) -> int:
        return self.number


def packed(
    documents: Node,
    length: int,
    columns: Sequence[str] | None,
    split: bool,
    pad: Mapping[str, Any] | None,
    weigh: str | None,
) -> Node:
    """Check the arguments of ``pack``, and return its node."""
    if documents.traits.is_packed:
        raise TypeError("These rows are packed already. Pack each source once.")
    if documents.traits.is_mixed and weigh != "samples":
        raise ValueError(
            "The weights of a mix that is packed afterwards would count documents, not tokens. "
            "To weigh tokens, pack each source and mix those. To weigh documents, pass "
            'weigh="samples".'
        )
    if weigh is not None and not documents.traits.is_mixed:
        raise ValueError("weigh is for packing a mix, and this data has no weights.")
    if isinstance(length, bool) or not isinstance(length, numbers.Integral) or length < 1:
        raise ValueError(f"pack() needs a length of 1 token or more, not {length!r}.")
    if columns is not None and (isinstance(columns, str) or not columns):
        raise TypeError(f'columns must be a list of names, such as ["input_ids"], not {columns!r}.')
    if pad is not None and not isinstance(pad, Mapping):
        raise TypeError(f'pad maps columns to fill values, as in {{"input_ids": {pad!r}}}.')
    check_fill_values(pad or {})
    names = None if columns is None else tuple(dict.fromkeys(columns))
    options = PackOptions(int(length), Columns(names), bool(split), dict(pad) if pad else None)
    return PackNode(documents, options)


def packs_in(root: Node) -> "list[PackNode]":
    return [node for node in root.walk() if isinstance(node, PackNode)]


def warn_if_each_rank_maps_all(root: Node, stacklevel: int) -> None:
    """Warn of indexed data that has maps before ``pack``, and no cache for the ranks to share."""
    for pack in packs_in(root):
        for source in () if pack.carries_tokens else pack.parts:
            if source.traits.steps and not source.traits.shares_cache:
                warnings.warn(
                    "Every rank runs the maps before pack() on all the data, since all need its "
                    'lengths. Put .cache("/some/folder") before pack(), and ranks share that work.',
                    stacklevel=stacklevel + 1,
                )
                return


class _MeasuredDocuments(BlockStep):
    """The samples of data with no index, each as its block's tokens and its row among them."""

    def __init__(self, inner: Node, options: PackOptions) -> None:
        super().__init__(inner)
        self._options = options

    def describe(self) -> str:
        return self.inner.describe()

    def identity(self) -> Identity:
        return Identity()

    def block_rows(self, scope: Scope) -> int:
        return max(super().block_rows(scope), _LEAST_BLOCK_ROWS)

    def work(self, samples: list[Any]) -> tuple[Documents, dict[int, Any]]:
        failed = {
            row: one for row, one in enumerate(samples) if isinstance(one, Skipped | FailedSample)
        }
        usable = [Skipped("", True) if row in failed else one for row, one in enumerate(samples)]
        return documents_of(usable, self._options.columns, about_row), failed

    async def outputs(self, result: tuple[Documents, dict[int, Any]], keys: Keys) -> Outputs:
        (lengths, failures, tokens), failed = result
        options = self._options
        samples: list[Any] = []
        for row, length in enumerate(lengths.tolist()):
            if row in failed:
                samples.append(failed[row])
            elif length < 0:
                samples.append(FailedSample(ValueError(failures[row])))
            elif length > options.length and not options.split:
                samples.append(FailedSample(ValueError(_too_long(length, options.length))))
            else:
                samples.append([(tokens, row)] if length else [])
        return Outputs(samples, lengths)


def _too_long(length: int, limit: int) -> str:
    return (
        f"A sample of {length} tokens does not fit a row of {limit}, and split=False keeps samples "
        'whole. Cut it in a map, or pass split=True or on_error="skip".'
    )


class PackNode(Node):
    """Rows of one length, cut from the samples of one dataset, or of each source of a mix."""

    def __init__(self, documents: Node, options: PackOptions) -> None:
        self.documents = documents
        self._marks = source_columns(documents)
        """By source, the columns that its mix adds. A packed row has them for each token."""
        self._marked = frozenset(name for columns in self._marks.values() for name in columns)
        if self._marked:
            documents = documents.then(lambda one: without_source_columns(one, self._marked))
            names = tuple(name for name in options.columns.names or () if name not in self._marked)
            options = replace(options, columns=Columns(names or None))
        self.options = options
        sources = dict(sources_of(documents))
        self.carries_tokens = not all(source.traits.is_indexed for source in sources.values())
        if self.carries_tokens:
            self.names = [""]
            self.parts = (_MeasuredDocuments(documents, options),)
        else:
            self.names = list(sources)
            self.parts = tuple(
                sequences.sliceable(one, options.columns) for one in sources.values()
            )
        self.traits = replace(
            Traits.of(self.parts),
            is_indexed=False,
            is_endless=documents.traits.is_endless,
            is_mixed=documents.traits.is_mixed,
            is_packed=True,
            regroups=True,
            gathers=True,
            reads_in_bulk=False,
            is_concatenated=False,
        )

    def describe(self) -> str:
        options = self.options
        arguments = {
            "columns": options.columns.names and list(options.columns.names),
            "split": None if options.split else False,
            "pad": options.pad,
            "weigh": "samples" if self.traits.is_mixed else None,
        }
        return f"{self.documents.describe()}.pack({options.length}{keywords_text(arguments)})"

    def identity(self) -> Identity:
        return Identity(step=("pack", self.options))

    def around(self, step: Callable[[Node], Node]) -> Node:
        return PackNode(step(self.documents), self.options)

    def rows_in_a_pass(self) -> int:
        if self.traits.is_endless:
            return self.documents.rows_in_a_pass()
        raise TypeError(
            "The number of packed rows varies by epoch, so this loader has no len(). "
            "loader.count_steps() measures the data and returns the coming epoch's steps."
        )

    def worker_part(self) -> Node:
        twin = super().worker_part()
        if twin is not self:
            vars(twin)["documents"] = Prefetched()  # It may hold what only this process has.
        return twin

    # Planning, in the loader's process.

    def cursor(self, scope: Scope, saved: CursorState | None) -> Cursor:
        length, split = self.options.length, self.options.split
        fits = isinstance(saved, SplitState if split else GroupState) and saved.length == length
        # A place among joined tokens holds for any length, unless a step above had a row in hand.
        fits |= split and isinstance(saved, SplitState) and not scope.is_lane
        if saved is not None and not fits:
            call = f"pack({length})" if split else f"pack({length}, split=False)"
            raise changed(f"The state was not saved with {call}", scope.name)
        assert isinstance(saved, SplitState | GroupState | None)
        scope.shared.row_tokens = max(scope.shared.row_tokens, length)
        tolerance = scope.settings.tolerance(is_share=False)
        reading = Reading(scope.settings.seed, scope.epoch, scope.salt(0), tolerance)

        sources: dict[str, SourceCursor] = {}

        def make_documents(scope: Scope, place: CursorState | None) -> Cursor:
            if self.carries_tokens:
                return self.parts[0].cursor(scope, place)
            made = {} if scope.is_lane and sources else sources
            make = functools.partial(self._source_cursor, made, reading)
            return cursor_by_source(self.documents, scope, place, make)

        marks = {full_name(scope.name, name): one for name, one in self._marks.items()}
        make_key = functools.partial(_key_with_tokens, reading, marks)
        if not self.carries_tokens:
            names = [full_name(scope.name, name) for name in self.names if name]
            make_key = functools.partial(_key_of_pieces, reading, names)
        if split:
            assert not isinstance(saved, GroupState)
            return SplitCursor(length, make_documents, sources, make_key, scope, saved)
        assert not isinstance(saved, SplitState)
        grouping, fitting = f"pack({length}, split=False)", BestFit(length)
        return GroupCursor(fitting, make_documents, make_key, scope, saved, grouping=grouping)

    def _source_cursor(
        self,
        made: dict[str, SourceCursor],
        reading: Reading,
        _: Node,
        scope: Scope,
        saved: CursorState | None,
    ) -> Cursor:
        """Return the cursor that measures the next part, and add it to those that are ``made``."""
        part, options = len(made), self.options
        node = self.parts[part]

        async def measure(keys: Indices, epoch: int) -> Measured:
            own = self._reading_of(reading, part, epoch)
            return await sequences.measure(node, keys, options.columns, own)

        limit = None if options.split else options.length
        measuring = Measuring(measure, sequences.varies(node), limit, _too_long, for_pack=True)
        made[self.names[part]] = cursor = source_cursor(node, scope, saved, measuring, part)
        return cursor

    def _reading_of(self, reading: Reading, part: int, epoch: int) -> Reading:
        """Return how one part's samples are drawn in one of its epochs."""
        if not reading.salt and not self.names[part]:
            return reading
        return reading._replace(salt=source_salt(self.names[part], epoch, reading.salt))

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        rows = [] if self.carries_tokens else as_list(keys)
        groups = self._groups(_table_of(rows), rows[0].reading) if rows else ()
        return hold_together([sequences.hold_pieces(*group[1:]) for group in groups])

    # Building, in a worker.

    def name_of(self, key: PackedRowKey) -> Any:
        return key.number

    def locate(self, key: PackedRowKey) -> str | None:
        return f"a packed row that starts with {self._name_piece(_table_of([key])[0])}"

    def origins(self, key: PackedRowKey, trace: Any) -> list[dict[str, Any]]:
        """A row that carries its tokens has a trace: its pieces, and the trace of each."""
        pieces = _table_of([key])
        pieces, traces = trace or (pieces, [None] * len(pieces))
        origins = []
        for piece, own in zip(pieces.tolist(), traces, strict=True):
            part = 0 if self.carries_tokens else piece[PART]
            for one in from_source(self.names[part], self.parts[part].origins(piece[KEY], own)):
                origins.append({**one, "start": piece[START], "stop": piece[STOP]})
        return origins

    def _name_piece(self, piece: Indices) -> str:
        part = 0 if self.carries_tokens else int(piece[PART])
        source = f" of the source {self.names[part]!r}" if self.names[part] else ""
        return describe(self.parts[part], int(piece[KEY])) + source

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        for row in as_list(keys):
            yield {name: column[0] for name, column in self.gather([row], np.empty).items()}

    def gather(self, keys: Keys, allocate: Allocate) -> dict[str, Array]:
        rows, length = as_list(keys), self.options.length
        table, reading = _table_of(rows), rows[0].reading
        carried = [tokens for row in rows for tokens in row.tokens]
        if carried:
            table = table.copy()
            table[:, PART] = np.arange(len(table))  # Each piece is read from tokens of its own.
        cut = functools.partial(self._cuts, reading, carried)
        counts = np.array([len(row.pieces) for row in rows]) // table[0].nbytes
        sizes = table[:, STOP] - table[:, START]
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
        for name, cuts in cut(table).items():
            dtypes = {_INT64 if one.dtype.kind in "iu" else one.dtype for one in cuts}
            shape, fill = cuts[0].tokens.shape[1:], fill_value(name, self.options.pad)
            batch[name] = new_column(holding(fill, np.result_type(*dtypes)), shape, fill)
            joined[name] = _in_order(cuts, sizes)
            batch[name].reshape(-1, *shape)[places] = joined[name]
        if "labels" in batch:
            # Nothing before it in the row may predict a piece's first token.
            shifted_later = origins[self._labels_are_copies(joined, table, cut)]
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
        self,
        columns: Mapping[str, Array],
        table: Indices,
        cut: Callable[[Indices], dict[str, list[Cut]]],
    ) -> Array:
        """Tell for each piece whether its labels are its tokens, for the model to shift."""
        lengths, sizes = table[:, LENGTH], table[:, STOP] - table[:, START]
        ignored = fill_value("labels", self.options.pad)
        margins = copy_margins(columns, sizes, ignored)
        if margins.min() >= CLEAR_MARGIN:
            return margins > 0
        first_labels = columns["labels"][np.cumsum(sizes) - sizes].reshape(len(sizes), -1)
        matters = (first_labels != ignored).any(axis=1)
        if (unclear := matters & (np.abs(margins) < CLEAR_MARGIN) & (sizes < lengths)).any():
            whole = table[unclear]
            whole[:, START], whole[:, STOP] = 0, lengths[unclear]
            cuts = cut(whole)
            documents = {name: _in_order(own, lengths[unclear]) for name, own in cuts.items()}
            margins[unclear] = copy_margins(documents, lengths[unclear], ignored)
        return margins > 0

    def _groups(
        self, table: Indices, reading: Reading
    ) -> Iterator[tuple[Indices, Node, Pieces, Reading]]:
        """Yield the pieces of each part and epoch, after their places in the table."""
        for label, places in grouped(table[:, EPOCH] * len(self.parts) + table[:, PART]):
            epoch, part = divmod(label, len(self.parts))
            pieces = Pieces(*table[places, KEY:].T.copy())
            yield places, self.parts[part], pieces, self._reading_of(reading, part, epoch)

    def _cuts(self, reading: Reading, carried: Tokens, table: Indices) -> dict[str, list[Cut]]:
        """Return each column's tokens, or raise if the samples do not have the same columns."""
        columns: dict[str, list[Cut]] = defaultdict(list)
        for place, (part, *_, start, stop) in enumerate(table.tolist() if carried else ()):
            for name, tokens in carried[part].items():
                columns[name].append(Cut(name, np.array([place]), tokens[start:stop], tokens.dtype))
        for places, part, pieces, own in () if carried else self._groups(table, reading):
            for one in sequences.cut(part, pieces, self.options.columns, own):
                columns[one.column].append(one._replace(places=places[one.places]))
        for one in () if carried else self._cuts_of_marks(table):
            columns[one.column].append(one)
        for name, cuts in columns.items():
            shape = cuts[0].tokens.shape[1:]
            alike = np.zeros(len(table), bool)
            alike[np.concatenate([c.places for c in cuts if c.tokens.shape[1:] == shape])] = True
            if not alike.all():
                has, lacks = map(self._name_piece, table[[alike.argmax(), alike.argmin()]])
                raise ValueError(
                    f"pack() found the column {name!r}, of shape {('tokens', *shape)}, in {has}, "
                    f"but not in {lacks}. Give every sample the same per-token columns, with the "
                    "tokens on the first axis, or name the common ones in columns=."
                )
        names = self.options.columns.names
        wanted = [*names, *sorted(self._marked)] if names else sorted(columns)
        return {name: columns[name] for name in wanted}

    def _cuts_of_marks(self, table: Indices) -> Iterator[Cut]:
        """Yield the columns that mixes add to indexed samples, with a value for each token."""
        for part, places in grouped(table[:, PART]) if self._marks else ():
            size = int((table[places, STOP] - table[places, START]).sum())
            for column, value in self._marks.get(self.names[part], {}).items():
                yield Cut(column, places, np.full(size, value, _INT64), _INT64)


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


def _key_of_pieces(reading: Reading, names: Sequence[str], row: Row, documents: Run) -> RowEntry:
    """Return a row's key, and if a mix is packed, the source of each document that starts in it."""
    pieces = row.pieces
    parts = pieces[pieces[:, START] == 0, PART].tolist() if names else ()
    key = PackedRowKey(row.number, pieces.tobytes(), reading)
    return RowEntry(key, [names[part] for part in parts])


def _key_with_tokens(
    reading: Reading, marks: Mapping[str, Mapping[str, int]], row: Row, documents: Run
) -> RowEntry:
    """Like ``_key_of_pieces``, but each piece becomes a range of the tokens that go with it."""
    entries, pieces = documents.entries(row.places), row.pieces.copy()
    assert entries.values is not None
    names: list[str] = []
    if entries.sources is not None:
        for at in np.flatnonzero(pieces[:, START] == 0).tolist():
            names += entries.sources[at]

    firsts = np.maximum(pieces[:, START] - _NEIGHBOURS, 0)
    lasts = np.minimum(pieces[:, STOP] + _NEIGHBOURS, pieces[:, LENGTH])
    tokens = []
    for value, first, last in zip(entries.values, firsts.tolist(), lasts.tolist(), strict=True):
        (block, place), _ = value
        tokens.append(block.cut(place, first, last))
    pieces[:, LENGTH] = lasts - firsts
    for at, sources in enumerate(entries.sources or ()) if marks else ():
        for source in sources:
            for column, value in marks.get(source, {}).items():
                tokens[at][column] = np.full(pieces[at, LENGTH], value, _INT64)
    pieces[:, START:] -= firsts[:, None]
    key = PackedRowKey(row.number, pieces.tobytes(), reading, tokens)
    return RowEntry(key, names, (row.pieces, entries.traces))
