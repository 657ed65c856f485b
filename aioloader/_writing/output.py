"""The consumer's side of a job: gathering encoded batches into parts, and committing each."""

import contextlib
import functools
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any

from aioloader._base.bars import progress_bar
from aioloader._base.errors import DataError
from aioloader._writing.formats import BadRow, Chunk, Columns, Format, PartWriter
from aioloader._writing.ledger import Ledger, Receipt
from aioloader._writing.units import Agenda, LaneEnd, Step, Unit

_COMMITS_AHEAD = 2
"""So many parts may wait for the disk or the bucket, before the batches have to wait too."""


class _Part:
    """The part of one unit, from its first row until it is committed or abandoned."""

    def __init__(self, unit: Unit, ledger: Ledger, format: Format) -> None:
        self.unit, self.rows, self._folder = unit, 0, ledger.folder
        self._drafts: list[IO[bytes]] = []
        self._begin = functools.partial(format.writer, ledger.stem(unit.place), self._new_draft)
        self.writer: PartWriter | None = None

    def add(self, chunk: Chunk, columns: Columns) -> None:
        if self.writer is None:
            self.writer = self._begin()
        self.writer.add(chunk, columns.types)
        self.rows += chunk.rows

    def discard(self) -> None:
        if self.writer is not None:
            self.writer.abandon()
        for draft in self._drafts:
            self._folder.discard(draft)

    def _new_draft(self) -> IO[bytes]:
        self._drafts.append(self._folder.draft())
        return self._drafts[-1]


class Output:
    """Turns one rank's batches into parts. One thread at a time calls it, and every call blocks.

    A thread of its own completes and commits the parts in order, so that ``fn`` does not wait for
    an upload. Memory is flat, since a part grows in a draft on a disk.
    """

    def __init__(self, agenda: Agenda, format: Format) -> None:
        self._agenda, self._ledger, self._format = agenda, agenda.ledger, format
        self._columns: Columns | None = None
        self._part: _Part | None = None
        self._committer = ThreadPoolExecutor(1, "aioloader-write")
        self._commits: deque[Future[None]] = deque()
        self._bar: Any = None
        self.written = 0

    def add(self, step: Step, chunk: Chunk | BadRow | None, name_row: Callable[[int], str]) -> None:
        """Store what came of a step, which may be nothing. Every unit before its own has ended."""
        self._commit_until(step.unit)
        if self._part is None:
            self._part = _Part(step.unit, self._ledger, self._format)
        try:
            if isinstance(chunk, BadRow):
                raise chunk
            if chunk is not None:
                self._store(self._part, chunk, name_row)
        except BadRow as error:
            row, reason = error.args
            raise DataError(f"Cannot write {name_row(row)}: {reason}.") from None
        self._show_progress(len(step.keys))
        if step.is_last:
            self._commit_next()

    def finish(self) -> bool:
        """Commit what is left once the pass has ended. Return whether the whole job is finished."""
        self._commit_until(None)
        self._wait_for_commits(0)
        return self._ledger.finish()

    def close(self) -> None:
        """Wait for the parts that are whole, and drop the one that is not."""
        if self._part is not None:
            self._part.discard()
        if self._bar is not None:
            self._bar.close()
        self._committer.shutdown()

    def _store(self, part: _Part, chunk: Chunk, name_row: Callable[[int], str]) -> None:
        if self._columns is None:
            self._columns = self._ledger.columns_so_far()
        for name, type, row in chunk.types:
            self._columns.add(name, type, functools.partial(name_row, row))
        with self._ledger.folder.naming_errors():
            part.add(chunk, self._columns)

    def _commit_until(self, unit: Unit | None) -> None:
        units = self._agenda.units
        while units and units[0] is not unit:
            self._commit_next()

    def _commit_next(self) -> None:
        self._wait_for_commits(_COMMITS_AHEAD - 1)
        item = self._agenda.units.popleft()
        if isinstance(item, LaneEnd):
            self._commits.append(self._committer.submit(self._ledger.end_lane, *item))
            return
        part, self._part = self._part or _Part(item, self._ledger, self._format), None
        columns = dict(self._columns.known) if self._columns and part.rows else {}
        receipt = Receipt(part.rows, columns, item.before, item.after)
        self._commits.append(self._committer.submit(self._commit, part, receipt))
        self.written += part.rows

    def _commit(self, part: _Part, receipt: Receipt) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(part.discard)
            stack.enter_context(self._ledger.folder.naming_errors())
            drafts = {} if part.writer is None else part.writer.close()
            self._ledger.commit(part.unit.place, receipt, drafts)

    def _wait_for_commits(self, most_left: int) -> None:
        while self._commits and (len(self._commits) > most_left or self._commits[0].done()):
            self._commits.popleft().result()

    def _show_progress(self, rows: int) -> None:
        if self._bar is None:
            if self._ledger.rank != 0 or not (sys.stderr and sys.stderr.isatty()):
                return  # Even a hidden bar would cost the import of tqdm.
            options = {"desc": "Writing", "unit": " rows", "unit_scale": True}
            self._bar = progress_bar(total=self._agenda.inputs, **options)
        self._bar.update(rows)
