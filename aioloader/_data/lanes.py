"""Reading again what a step had in hand when its rank's own state was saved."""

from collections.abc import Callable
from dataclasses import replace

import msgspec
from anyio import to_thread

from aioloader._base.arrays import Indices
from aioloader._data.cursor import LENGTH, START, Cursor, Run, Scope
from aioloader._order import State
from aioloader._order.shares import chained
from aioloader._order.state import ChainState, CursorState, Lane, changed

MakeInput = Callable[[Scope, CursorState | None], Cursor]
MarkUsed = Callable[[Indices, Lane, int], None]
"""Is given the table of a lane's entries, the lane and its epoch, and notes in it what is used."""


def input_cursor(
    make: MakeInput, scope: Scope, saved: CursorState | None, mark_used: MarkUsed | None = None
) -> Cursor:
    """Return the cursor that a step takes from, which gives a saved state's lanes first."""
    if isinstance(saved, ChainState):
        return LanesCursor(make, scope, saved, mark_used)
    return make(scope, saved)


class LanesCursor(Cursor):
    """Gives the entries of some lanes, and then those of the main cursor.

    Each lane has a cursor of its own for a moment, which stands where the old rank's stood. What
    the step had used of an entry is in the table's ``START`` column.
    """

    is_share = True

    def __init__(
        self, make: MakeInput, scope: Scope, saved: ChainState, mark_used: MarkUsed | None
    ) -> None:
        self._make, self._scope, self._mark_used = make, scope, mark_used
        self._main = make(scope, saved.main)
        self._lanes, self.has_lanes = list(saved.lanes), True
        self._first_lane: Run | None = None
        self.epoch = self._main.epoch
        if scope.shared.is_loading:
            # A lane that no longer fits the data is refused now, and not in the middle of a step.
            for lane in saved.lanes:
                input_cursor(make, replace(scope, is_lane=True), lane.state, mark_used)

    def header(self) -> State:
        return self._main.header()

    def state(self) -> CursorState:
        main = self._main.state()
        assert main is not None
        return chained(self._lanes, main)

    def next_epoch(self) -> None:
        self._main.next_epoch()
        self.epoch, self.ended = self._main.epoch, False

    async def take(self, count: int, least: int | None = None) -> Run:
        """With a ``least`` of 1, the run is all of one epoch: one lane's, or the main cursor's."""
        runs, taken = [Run.empty(self.state())], 0
        while taken < (least or count) and not self.ended:
            if self._lanes:
                runs.append(await self._from_lane(count - taken))
            else:
                runs.append(await self._main.take(count - taken))
            taken += len(runs[-1])
            self.ended = self._main.ended and not self._lanes
        return Run.joined(runs)

    async def _from_lane(self, count: int) -> Run:
        lane, *later = self._lanes
        if self._first_lane is None:
            self._first_lane = await self._read(lane)
        run, main = self._first_lane.after(lane.taken).first(count), self._main.state()
        assert main is not None

        def lanes_after(taken: int) -> list[Lane]:
            if lane.taken + taken == lane.count:
                return later
            return [msgspec.structs.replace(lane, taken=lane.taken + taken), *later]

        self._lanes = lanes_after(len(run))
        if self._lanes is later:
            self._first_lane, self.has_lanes = None, bool(later)
        return Run.of(run.table, lambda taken: chained(lanes_after(taken), main), run.entries)

    async def _read(self, lane: Lane) -> Run:
        scope = replace(self._scope, is_lane=True, background=self._scope.background.inner())
        try:
            cursor = await to_thread.run_sync(
                input_cursor, self._make, scope, lane.state, self._mark_used
            )
            run = await cursor.take(lane.count)
        finally:
            scope.background.cancel()
        table = run.table.copy()
        if len(run) < lane.count or lane.length not in (0, table[0, LENGTH]):
            what = "A sample had another length when the state was saved"
            raise changed(f"{what}, so the tokenizer or the data differs", scope.name)
        if self._mark_used is None:
            table[0, START] = lane.used
        else:
            self._mark_used(table, lane, cursor.epoch)
        return Run.of(table, run.state, run.entries)
