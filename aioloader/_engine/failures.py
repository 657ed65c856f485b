"""What ``on_error="skip"`` and ``on_error="replace"`` make of batches in which samples failed.

A worker leaves failing samples out, and under ``"replace"`` fills their places if it can. The rest
depends on the batches before and after, so ``Review`` does it on the loader's loop, in order.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from aioloader._base.errors import DataError
from aioloader._base.settings import Settings
from aioloader._base.waiting import Notifier
from aioloader._data.blocks import RowBlocks
from aioloader._data.keys import key_at
from aioloader._data.node import Node
from aioloader._data.skips import MOST_FAILURES_IN_A_ROW, FailureRun, with_place
from aioloader._engine.dispatcher import Dispatcher
from aioloader._engine.ranks import sign_of_several_ranks
from aioloader._engine.tasks import BuiltBatch, Dropped, PlannedBatch, Task
from aioloader._order import derive_seed
from aioloader._workers import Failure

_Lender: TypeAlias = tuple[Task, Mapping[int, str]]
"""A task that has some good samples, and the positions of the others."""


class Review:
    """Sees each result of an epoch before it is delivered, and deals with its failed samples.

    It names them for the record, and ends the pass if too many come in a row. A step that has no
    sample left is dropped. If that would put ranks out of step, or under ``"replace"``, it is
    filled instead, from the first of these that applies:

    1. ``padded_sample``, under ``"skip"``.
    2. Stand-ins that are drawn from the whole dataset.
    3. The next batch that has a good sample, which a resumed loader would find too. The stages
       plan on for as long as it ``looks_ahead``.
    4. The latest batch that had one. It comes first under ``max_wait``, which bounds the wait.
    """

    def __init__(
        self,
        node: Node,
        settings: Settings,
        dispatcher: Dispatcher,
        fetch: Callable[[PlannedBatch], Awaitable[PlannedBatch]] | None,
        *,
        is_resumed: bool,
    ) -> None:
        self._node, self._settings, self._dispatcher = node, settings, dispatcher
        self._fetch = fetch
        """Awaits the coroutines of a batch, if the dataset has any."""
        # With a sampler of the user's, the ranks may be that sampler's affair.
        has_peers = settings.world_size > 1 or (settings.has_sampler and sign_of_several_ranks())
        self._fills = settings.replaces or bool(has_peers)
        self._can_draw = StandIns.can_be_drawn(node, settings)
        self._stand_ins: StandIns | None = None
        self._run = FailureRun(node)
        self._may_end = is_resumed
        """Whether the epoch has had a batch, in this pass or before its checkpoint."""
        self._last_error: BaseException | None = None
        self.borrows = self._fills and not self._can_draw
        """Whether a step is filled from its neighbours, which must then be single batches."""
        self._latest_lender: _Lender | None = None
        self._next_lender: _Lender | None = None
        self._later: deque[PlannedBatch] = deque()
        """The submitted batches that have been neither reviewed nor tried."""
        self._failures_ahead = 0
        self._seen = 0
        self._in_all: int | None = None
        self._submitted = Notifier()
        self.looks_ahead = False

    def expect(self, batches: Sequence[PlannedBatch]) -> None:
        """Note the batches that are being submitted."""
        if self.borrows:
            self._later += batches
        self._seen += len(batches)
        self.looks_ahead = False
        self._submitted.notify()

    def expect_in_all(self, count: int) -> None:
        """Note how many batches the epoch has, once all are planned."""
        self._in_all = count
        self._submitted.notify()

    async def __call__(self, built: BuiltBatch) -> BuiltBatch:
        """Return what to deliver in place of a result."""
        try:
            return await self._review(*built)
        except Exception as error:
            return BuiltBatch(built.planned, Failure(error))

    def passes_whole(self, results: list[Any]) -> bool:
        if any(type(result) is Failure or result[1] for result in results):
            return False
        self._run.length, self._may_end = 0, True
        return True

    def check_end(self) -> None:
        """Raise if failures have left the pass with nothing to deliver."""
        error, last_skip = self._last_error, self._dispatcher.stats.last_skip
        if error is None and last_skip is not None:  # A step before the batches left it out.
            error = DataError("Sample {!r} failed with {}".format(*last_skip))
        if error is None or self._may_end:
            return
        error.add_note("Failures left this pass with no batch, which on_error does not cover.")
        raise error

    async def _review(self, planned: PlannedBatch, result: Any) -> BuiltBatch:
        task, reasons = planned.task, _reasons_in(result)
        if any(one.task is task for one in self._later):
            while self._later.popleft().task is not task:
                pass  # That one was skipped, or is late under in_order=False.
        if reasons is None:
            return BuiltBatch(planned, result)
        is_emptied = isinstance(result, Failure)
        if reasons:
            planned = self._record(planned, reasons, result.error if is_emptied else None)
        elif len(task.keys):
            self._run.length = 0

        if not is_emptied:
            if self.borrows and len(reasons) < len(task.keys):
                self._latest_lender, self._next_lender = (task, reasons), None
                self._failures_ahead = 0
            size = len(task.keys) + task.pads
            if not self._settings.replaces:
                size -= len(reasons)
        elif self._fills:
            result, size = await self._fill(planned, result.error)
            if not self._settings.replaces:
                planned = planned._replace(padding=max(planned.padding, size))
        else:
            self._last_error = result.error
            return BuiltBatch(planned._replace(size=0, padding=0), Dropped())
        self._may_end = True
        return BuiltBatch(planned._replace(size=size), result)

    def _record(
        self, planned: PlannedBatch, reasons: Mapping[int, str], error: Exception | None
    ) -> PlannedBatch:
        """Return the batch with its failures among its skips, or raise if they are too many."""
        skips, before = list(planned.skips), -1
        for position in sorted(reasons):
            key, value = planned.input_at(position)
            if position > before + 1:
                self._run.length = 0
            self._run.add(reasons[position], key, value, error)
            reason = with_place(reasons[position], self._node, key, value)
            skips.append((self._node.name_of(key), reason))
            before = position
        if before + 1 < len(planned.task.keys):
            self._run.length = 0
        return planned._replace(skips=skips)

    async def _fill(self, planned: PlannedBatch, error: Exception) -> tuple[Any, int]:
        """Return a result for a step whose samples have all failed, and how many it has."""
        settings, task = self._settings, planned.task
        if settings.padded_sample is not None and not settings.replaces:
            pads = settings.rows if settings.pad_last else max(task.pads, 1)
            return await self._dispatcher.build(Task([], task.epoch, task.number, pads)), pads
        wanted = len(task.keys) if settings.replaces else 1
        lenders = self._drawn(task) if self._can_draw else self._neighbours()
        async with contextlib.aclosing(lenders):
            async for lender, failed in lenders:
                good = [at for at in range(len(lender.keys)) if at not in failed]
                # A bucket of long samples has fewer of them, and more would be over its budget.
                count = wanted if self._can_draw else min(wanted, len(lender.keys))
                filler = lender.picked(seeded_picks(settings.seed, task, good, count))
                filler = filler._replace(number=task.number, pads=task.pads)
                result = await self._dispatcher.build(filler)
                if not isinstance(result, Failure) or _reasons_in(result) is None:
                    return result, count + task.pads
        advice = "" if settings.replaces else " Pass padded_sample to keep the ranks in step."
        error.add_note(f"Every sample of this step failed, and no other could fill it.{advice}")
        raise error

    async def _drawn(self, task: Task) -> AsyncGenerator[_Lender, None]:
        """Yield tasks of stand-ins of which some are good, and give up after too many bad ones."""
        if self._stand_ins is None:
            self._stand_ins = StandIns(self._node, self._settings.seed, task.epoch)
        places = len(task.keys)
        count, tried = places if self._settings.replaces else 1, 0
        while tried < MOST_FAILURES_IN_A_ROW:
            draws = [(at % places, at // places) for at in range(tried, tried + count)]
            candidate = PlannedBatch(self._stand_ins.task(task, draws))
            if self._fetch is not None:
                candidate = await self._fetch(candidate)
            failed = await self._try(candidate)
            if len(failed) < count:
                yield candidate.task, failed
            tried += count
            count = min(2 * count, MOST_FAILURES_IN_A_ROW - tried)  # Each try may be slow.

    async def _neighbours(self) -> AsyncGenerator[_Lender, None]:
        """Yield the next batch that has a good sample, or else the latest."""
        if self._settings.max_wait is None or self._latest_lender is None:
            await self._find_next_lender()
        lender = self._next_lender or self._latest_lender
        if lender is not None:
            # Its samples were read before, so if they fail now it is by chance.
            for _ in range(DRAWS_FOR_A_PLACE):
                yield lender

    async def _find_next_lender(self) -> None:
        while self._next_lender is None and self._failures_ahead < MOST_FAILURES_IN_A_ROW:
            candidate = await self._next_submitted()
            if candidate is None:
                return
            failed = await self._try(candidate)
            if len(failed) < len(candidate.task.keys):
                self._next_lender = candidate.task, failed
            self._failures_ahead += len(failed)

    async def _next_submitted(self) -> PlannedBatch | None:
        def can_answer() -> bool:
            return bool(self._later) or self._seen == self._in_all

        if not can_answer():
            self.looks_ahead = True
            self._dispatcher.output.room.notify()
            await self._submitted.until(can_answer)
        return self._later.popleft() if self._later else None

    async def _try(self, candidate: PlannedBatch) -> Mapping[int, str]:
        """Build a batch only to learn which of its samples fail."""
        result = candidate.failure() or await self._dispatcher.build(candidate.task)
        reasons = _reasons_in(result)
        if reasons is None:
            raise result.error
        return reasons


def _reasons_in(result: Any) -> Mapping[int, str] | None:
    """Return why each failed sample of a result failed, or ``None`` for an error of the pass."""
    reasons: Mapping[int, str] | None = result.detail if isinstance(result, Failure) else result[1]
    return reasons


DRAWS_FOR_A_PLACE = 8
"""After this many stand-ins have failed, a place gets a copy of another sample of its batch."""
_NEAR_DRAWS = 4
_STAND_IN = 0x5354414E44
"""Sets these draws apart from all others that follow from the seed."""


class StandIns:
    """Chooses the index that takes a failing sample's place, from the seed and epoch alone."""

    def __init__(self, node: Node, seed: int, epoch: int) -> None:
        layout = node.layout()
        self.epoch = epoch
        self._seed, self._rows = seed, layout.rows
        self._blocks = RowBlocks(layout) if layout.costly else None

    @staticmethod
    def can_be_drawn(node: Node, settings: Settings) -> bool:
        """Tell whether any index of the dataset may be read, at any time.

        A sampler may keep to a part of the dataset, such as a training split. A cache would have
        to make a whole block for the one sample.
        """
        traits = node.traits
        return traits.is_indexed and not (settings.has_sampler or traits.is_cached)

    def draw(self, failed: int, attempt: int) -> int:
        number = derive_seed(self._seed, self.epoch, _STAND_IN, failed, attempt)
        if self._blocks is None or attempt >= _NEAR_DRAWS:
            return number % self._rows
        # The failing sample's block has been fetched already, and any other may be a download.
        (block,), _, _ = self._blocks.locate(np.array([failed]))
        near = self._blocks.keys(block)
        return int(near[number % len(near)])

    def task(self, instead_of: Task, draws: Sequence[tuple[int, int]]) -> Task:
        """Return a task that reads a stand-in for each pair of a position and an attempt."""
        failed = [key_at(instead_of.keys, position) for position, _ in draws]
        attempts = [attempt for _, attempt in draws]
        keys = np.fromiter(map(self.draw, failed, attempts), np.int64)
        # A random map must not give the stand-in the very augmentation that it has at its own turn.
        numbers = [key + 1 for key in failed]
        return Task(keys, instead_of.epoch, instead_of.number, draws=numbers)


def seeded_picks(seed: int, task: Task, among: Sequence[int], count: int) -> list[int]:
    """Return ``count`` of these positions, and none of them twice before all have come once."""
    order = sorted(among, key=lambda at: derive_seed(seed, task.epoch, _STAND_IN, task.number, at))
    return list(itertools.islice(itertools.cycle(order), count))
