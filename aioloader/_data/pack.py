"""``pack``: rows of one length. Its cursor decides what each holds, and its node cuts the tokens.

Indexed samples are measured from a cache or from a token file's index, and a row's key only lists
its pieces. Other samples are measured once, as they pass, and a row's key carries its tokens.
"""

import contextlib
import functools
import itertools
import numbers
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from anyio import to_thread

from aioloader._base import native
from aioloader._base.arrays import Allocate, Array, Indices, edges_of, grouped, ranges
from aioloader._base.coroutines import FailedSample
from aioloader._base.waiting import hold_together
from aioloader._blocks import Measured, Skipped
from aioloader._blocks.documents import (
    CLEAR_MARGIN,
    Columns,
    Cut,
    Documents,
    Pieces,
    Tokens,
    copy_margins,
    documents_of,
    joined_cuts,
    token_ranges,
)
from aioloader._collate.padding import check_fill_values, fill_value, holding
from aioloader._data import sequences
from aioloader._data.blocks import Reading, is_in_memory, varies
from aioloader._data.cursor import EPOCH, KEY, LENGTH, PART, START, Cursor, Entries, Run, Scope
from aioloader._data.display import keywords_text
from aioloader._data.fitted_rows import STOP, GroupCursor, Rows, SplitCursor
from aioloader._data.flat_map import BlockStep, Outputs, about_row, any_failed, has_failed
from aioloader._data.keys import Keys, KeyTable, SampleContext, source_salt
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


@dataclass(frozen=True)
class PackOptions:
    """The arguments of ``pack``."""

    length: int
    columns: Columns
    split: bool
    pad: Mapping[str, Any] | None


class _RowContents(NamedTuple):
    """What the keys of some packed rows refer to."""

    pieces: Indices
    """For each piece: its part, that part's epoch, and the fields of ``Pieces``."""
    reading: Reading
    """The loader's own. In a mix, ``salt`` stands for the name of the packed source."""
    tokens: Tokens | None = None
    """Where the samples have no index, the tokens that the pieces are ranges of, piece by piece."""


class PackedRows(KeyTable):
    """The keys of packed rows.

    A line of the table has a row's place in its epoch, its first piece, and its number of pieces.
    """

    shared: _RowContents

    @classmethod
    def new(cls, numbers: Indices, edges: Indices, contents: _RowContents) -> Self:
        return cls(np.stack([numbers, edges[:-1], edges[1:] - edges[:-1]], axis=1), contents)

    @classmethod
    def of(cls, keys: Keys) -> "PackedRows":
        """Return a table of keys that may be single ones."""
        return keys if isinstance(keys, PackedRows) else cls.joined([key.row for key in keys])

    @property
    def counts(self) -> Indices:
        return self.table[:, 2]

    def places(self) -> Indices:
        """Return where the rows' pieces are in ``shared``."""
        return ranges(self.table[:, 1], self.counts)

    def pieces(self) -> Indices:
        return self.shared.pieces.take(self.places(), axis=0)

    def tolist(self) -> list["PackedRowKey"]:
        numbers = self.table[:, 0].tolist()
        return [PackedRowKey(number, self[at : at + 1]) for at, number in enumerate(numbers)]

    def compacted(self) -> Self:
        return self.merged([self])

    @classmethod
    def merged(cls, tables: Sequence[Self]) -> Self:
        numbers, _, counts = np.concatenate([one.table for one in tables]).T
        pieces = np.concatenate([one.pieces() for one in tables])
        contents = tables[0].shared._replace(pieces=pieces)
        if contents.tokens is not None:
            cuts, first = [], 0
            for one in tables:
                assert one.shared.tokens is not None
                places = one.places()
                lengths = one.shared.pieces[places, LENGTH]
                whole = Pieces(places, lengths, np.zeros_like(places), lengths)
                for cut in one.shared.tokens.cut(whole):
                    cuts.append(cut._replace(places=first + cut.places))
                first += len(places)
            contents = contents._replace(tokens=Tokens.of(cuts, pieces[:, LENGTH]))
        return cls.new(numbers, edges_of(counts), contents)


@dataclass(frozen=True)
class PackedRowKey:
    """The key of one packed row."""

    number: int
    """Its place among the rows of its epoch."""
    row: PackedRows = field(compare=False, repr=False)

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

    joins_blocks = True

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
        failed = {}
        if any_failed(samples):
            failed = {row: one for row, one in enumerate(samples) if has_failed(one)}
        usable = samples.copy()
        for row in failed:
            usable[row] = Skipped("", True)
        return documents_of(usable, self._options.columns, about_row), failed

    async def outputs(
        self, result: tuple[Documents, dict[int, Any]] | list[Any], keys: Keys
    ) -> Outputs:
        if isinstance(result, list):  # These are the samples up to one whose error ends the pass.
            result = await to_thread.run_sync(self.work, result)
        (lengths, failures, tokens), failed = result
        options = self._options
        samples: list[Any] = [[(tokens, row)] for row in range(len(lengths))]
        is_unusual = lengths <= 0
        if not options.split:
            is_unusual |= lengths > options.length
        for row in np.flatnonzero(is_unusual).tolist():
            length = int(lengths[row])
            if row in failed:
                samples[row] = failed[row]
            elif length:
                reason = failures[row] if length < 0 else _too_long(length, options.length)
                samples[row] = FailedSample(ValueError(reason))
            else:
                samples[row] = []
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
        below = Traits.of(self.parts)
        self.traits = replace(
            below,
            # Rows are copied out of blocks, which the workers have computed by then.
            needs_workers=False,
            has_block_work=below.has_block_work
            or (below.is_cached and not is_in_memory(documents)),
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
        make_entries = functools.partial(_entries_with_tokens, reading, marks)
        if not self.carries_tokens:
            names = [full_name(scope.name, name) for name in self.names if name]
            make_entries = functools.partial(_entries_of_pieces, reading, names)
        if split:
            assert not isinstance(saved, GroupState)
            return SplitCursor(length, make_documents, sources, make_entries, scope, saved)
        assert not isinstance(saved, SplitState)
        grouping, fitting = f"pack({length}, split=False)", BestFit(length)
        return GroupCursor(fitting, make_documents, make_entries, scope, saved, grouping=grouping)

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
        measuring = Measuring(measure, varies(node), limit, _too_long, for_pack=True)
        made[self.names[part]] = cursor = source_cursor(node, scope, saved, measuring, part)
        return cursor

    def _reading_of(self, reading: Reading, part: int, epoch: int) -> Reading:
        """Return how one part's samples are drawn in one of its epochs."""
        if not reading.salt and not self.names[part]:
            return reading
        return reading._replace(salt=source_salt(self.names[part], epoch, reading.salt))

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        if self.carries_tokens or not len(keys):
            return contextlib.nullcontext()
        rows = PackedRows.of(keys)
        groups = self._groups(rows.pieces(), rows.shared.reading)
        holds = [hold for group in groups for hold in sequences.holds(*group[1:])]
        return hold_together(holds) if holds else contextlib.nullcontext()

    # Building, in a worker.

    def name_of(self, key: PackedRowKey) -> Any:
        return key.number

    def locate(self, key: PackedRowKey) -> str | None:
        return f"a packed row that starts with {self._name_piece(key.row.pieces()[0])}"

    def origins(self, key: PackedRowKey, trace: Any) -> list[dict[str, Any]]:
        """A row that carries its tokens has a trace: its pieces, and the trace of each."""
        pieces = key.row.pieces()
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
        rows = PackedRows.of(keys)
        for at in range(len(rows)):
            batch = self.gather(rows[at : at + 1], np.empty)
            yield {name: column[0] for name, column in batch.items()}

    def gather(self, keys: Keys, allocate: Allocate) -> dict[str, Array]:
        rows, length = PackedRows.of(keys), self.options.length
        table = rows.pieces()
        if self.carries_tokens:
            table[:, PART] = rows.places()  # Each piece is read from tokens of its own.
        cut = functools.partial(self._cuts, rows.shared)
        sizes = table[:, STOP] - table[:, START]
        layout = _BatchLayout(sizes, rows.counts, length)

        batch, joined = {}, {}
        for name, cuts in cut(table).items():
            dtypes = {_INT64 if one.dtype.kind in "iu" else one.dtype for one in cuts}
            shape, fill = cuts[0].tokens.shape[1:], fill_value(name, self.options.pad)
            dtype = holding(fill, np.result_type(*dtypes))
            batch[name], joined[name] = (
                allocate((len(rows), length, *shape), dtype),
                _in_order(cuts, sizes),
            )
            layout.fill(batch[name].reshape(-1, *shape), joined[name], fill)
        if "labels" in batch:
            # Nothing before it in the row may predict a piece's first token.
            shifted_later = layout.origins()[self._labels_are_copies(joined, table, cut)]
            labels = batch["labels"].reshape(-1, *batch["labels"].shape[2:])
            labels[shifted_later] = fill_value("labels", self.options.pad)
        for name, fill_in in (("position_ids", layout.positions), ("segment_ids", layout.segments)):
            batch[name] = allocate((len(rows), length), _INT64)
            fill_in(batch[name].reshape(-1))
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
        labels = table[:, EPOCH] * len(self.parts) + table[:, PART]
        for label, places in grouped(labels):
            epoch, part = divmod(label, len(self.parts))
            pieces = Pieces(*table.take(places, axis=0)[:, KEY:].T.copy())
            yield places, self.parts[part], pieces, self._reading_of(reading, part, epoch)

    def _cuts(self, contents: _RowContents, table: Indices) -> dict[str, list[Cut]]:
        """Return each column's tokens, or raise if the samples do not have the same columns."""
        columns: dict[str, list[Cut]] = defaultdict(list)
        if contents.tokens is None:
            found = self._stored_cuts(contents.reading, table)
        else:
            found = contents.tokens.cut(Pieces(table[:, PART], *table[:, LENGTH:].T))
        for one in found:
            columns[one.column].append(one)
        for name, cuts in columns.items():
            if len(cuts[0].places) == len(table):
                continue
            # The error speaks of the first piece that has the column.
            cuts.sort(key=lambda one: one.places[0])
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

    def _stored_cuts(self, reading: Reading, table: Indices) -> Iterator[Cut]:
        """Yield the columns of indexed samples, and those that mixes add, for each token."""
        for places, node, pieces, own in self._groups(table, reading):
            for one in sequences.cut(node, pieces, self.options.columns, own):
                yield one._replace(places=places[one.places])
        for part, places in grouped(table[:, PART]) if self._marks else ():
            size = int((table[places, STOP] - table[places, START]).sum())
            for column, value in self._marks.get(self.names[part], {}).items():
                yield Cut(column, places, np.full(size, value, _INT64), _INT64)


class _BatchLayout:
    """Says where the pieces lie in a batch, with its rows laid end to end.

    The padding at the end of a row counts as one more run of tokens.
    """

    def __init__(self, sizes: Indices, counts: Indices, length: int) -> None:
        """``sizes`` has the tokens of each piece, and ``counts`` the pieces of each row."""
        self._length, row_edges = length, edges_of(counts)
        self._starts = edges_of(sizes)
        """Where each piece starts among the tokens of all, and their total."""
        self._is_padded = self._starts[-1] < len(counts) * length
        self._runs = sizes
        self._segments = np.arange(1, len(sizes) + 1) - np.repeat(row_edges[:-1], counts)
        if self._is_padded:
            padding = length - np.diff(self._starts[row_edges])
            self._runs = np.insert(sizes, row_edges[1:], padding)
            self._segments = np.insert(self._segments, row_edges[1:], 0)
            self._padding = ranges(np.arange(1, len(counts) + 1) * length - padding, padding)

    def origins(self) -> Indices:
        """Return where each piece starts."""
        return edges_of(self._runs)[:-1][self._segments > 0]

    def fill(self, column: Array, tokens: Array, fill: Any) -> None:
        """Write the pieces' joined tokens into a flat column."""
        if not self._is_padded:
            column[...] = tokens
            return
        # Any tokens will do for the padding, since it is overwritten.
        spare = np.zeros((self._length, *tokens.shape[1:]), tokens.dtype)
        starts = np.full(len(self._runs), len(tokens))
        starts[self._segments > 0] = self._starts[:-1]
        column[...] = token_ranges(np.concatenate([tokens, spare]), starts, self._runs)
        column[self._padding] = fill

    def positions(self, column: Indices) -> None:
        counting = np.arange(self._length, dtype=_INT64).view(np.uint8)
        native.gather_ranges(
            counting, np.zeros_like(self._runs), 8 * self._runs, column.view(np.uint8)
        )
        if self._is_padded:
            column[self._padding] = 0

    def segments(self, column: Indices) -> None:
        column[...] = np.repeat(self._segments.astype(np.int32), self._runs)  # It halves the copy.


def _in_order(cuts: Sequence[Cut], sizes: Indices) -> Array:
    """Join the tokens of one column, with the pieces in the order of their places."""
    order, tokens = joined_cuts(cuts)
    if (order[1:] > order[:-1]).all():
        return tokens
    starts = np.empty_like(sizes)
    starts[order] = edges_of(sizes[order])[:-1]
    return token_ranges(tokens, starts, sizes)


def _entries_of_pieces(reading: Reading, names: Sequence[str], rows: Rows, _: Run) -> Entries:
    """Return rows' keys, and if a mix is packed, the source of each document that starts there."""
    keys = PackedRows.new(rows.numbers, rows.edges, _RowContents(rows.pieces, reading))
    if not names:
        return Entries(keys)
    starts_here = rows.pieces[:, START] == 0
    begun = np.array(names, object)[rows.pieces[starts_here, PART]].tolist()
    spans = itertools.pairwise(edges_of(starts_here)[rows.edges].tolist())
    return Entries(keys, sources=[begun[start:stop] for start, stop in spans])


def _entries_with_tokens(
    reading: Reading, marks: Mapping[str, Mapping[str, int]], rows: Rows, documents: Run
) -> Entries:
    """Like ``_entries_of_pieces``, but each piece becomes a range of tokens that go with it."""
    _, values, _, sources, traces = documents.entries(rows.places)
    assert values is not None
    assert traces is not None
    pieces = rows.pieces.copy()
    firsts = np.maximum(pieces[:, START] - _NEIGHBOURS, 0)
    lasts = np.minimum(pieces[:, STOP] + _NEIGHBOURS, pieces[:, LENGTH])
    blocks, in_block = zip(*[sample for sample, _ in values], strict=True)
    wanted = Pieces(np.array(in_block), pieces[:, LENGTH], firsts, lasts)
    cuts = [
        one._replace(places=places[one.places])
        for _, places in grouped(np.fromiter(map(id, blocks), np.int64))
        for one in blocks[places[0]].cut(wanted.pick(places))
    ]
    if marks and sources:
        cuts += _cuts_of_marks(marks, sources, lasts - firsts)
    pieces[:, LENGTH] = lasts - firsts
    pieces[:, START:] -= firsts[:, None]
    contents = _RowContents(pieces, reading, Tokens.of(cuts, pieces[:, LENGTH]))

    spans = [slice(*span) for span in rows.spans()]
    begun: list[Sequence[str]] | None = None
    if sources:
        starts_here = (rows.pieces[:, START] == 0).tolist()
        by_row = (itertools.compress(sources[span], starts_here[span]) for span in spans)
        begun = [list(itertools.chain.from_iterable(names)) for names in by_row]
    return Entries(
        PackedRows.new(rows.numbers, rows.edges, contents),
        sources=begun,
        traces=[(rows.pieces[span], traces[span]) for span in spans],
    )


def _cuts_of_marks(
    marks: Mapping[str, Mapping[str, int]], sources: Sequence[Sequence[str]], sizes: Indices
) -> Iterator[Cut]:
    """Yield the columns that mixes add to pieces of these sources, with a value for each token."""
    numbers: dict[tuple[str, ...], int] = {}
    labels = [numbers.setdefault(tuple(names), len(numbers)) for names in sources]
    for _, places in grouped(np.array(labels, np.int64)):
        added: dict[str, int] = {}
        for source in sources[places[0]]:
            added.update(marks.get(source, {}))
        for column, value in added.items():
            yield Cut(column, places, np.full(sizes[places].sum(), value, _INT64), _INT64)
