"""The steps of a pass that are planned and not yet delivered, for ``skip`` and ``explain``."""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from aioloader._base.waiting import Notifier
from aioloader._engine.dispatcher import OutputQueue
from aioloader._engine.tasks import PlannedBatch, PlannedRange


class Steps:
    """Stands between a pass's plan and its stages, and lets the consumer see and skip what comes.

    A planned step is first *unsent*, and then *sent* to the stages, which build it. Skipping a sent
    step has the output drop it. Any later one is passed over as soon as it is planned, so nothing
    is fetched or built for it. Either way the plan is never restarted, and so a user's iterable or
    sampler is read only once.

    A pass that ``is_held`` sends nothing. It only looks ahead for a loop that has not begun.

    ``next_to_send`` runs on the loader's loop, and the rest on the consumer's thread.
    """

    def __init__(self, output: OutputQueue, to_skip: int, *, in_order: bool, is_held: bool) -> None:
        self._output, self._in_order = output, in_order
        self.is_held = is_held
        self.is_watched = False
        """Whether the consumer waits, on the output's ``arrivals``, for steps to be planned."""
        self.to_skip = to_skip
        """How many steps that are not planned yet are to be skipped."""
        self.passed_over = 0
        """How many steps were skipped without being sent."""
        self.error: Exception | None = None
        """What planning has raised."""
        self.on_release: Callable[[], Awaitable[None]] | None = None
        """What a held pass has put off until it sends its first step."""
        self.on_end: Callable[[int], None] | None = None
        """Is told how many steps were sent, when an epoch has no more."""
        self._unsent: Sequence[PlannedBatch] = ()
        self._sent: deque[tuple[int, Sequence[PlannedBatch]]] = deque()
        """The groups that have steps still to be delivered, each with the number of its first."""
        self._sent_count = 0
        self._last_skipped: PlannedBatch | None = None
        self._deferred: list[Callable[[], object]] = []
        self._lock, self._changed = threading.RLock(), Notifier()

    async def next_to_send(
        self, plan: Callable[[int], Awaitable[Sequence[PlannedBatch]]], count: int, at_a_time: int
    ) -> Sequence[PlannedBatch]:
        """Return at most ``count`` steps that are not skipped, and none only at the epoch's end.

        ``plan`` gives the next steps, and is asked for up to ``at_a_time`` while skipping.
        """
        try:
            while not self._unsent or self.is_held:
                if self._unsent:
                    await self._changed.until(lambda: not (self.is_held and self._unsent))
                elif not await self._plan_more(plan, max(count, min(self.to_skip, at_a_time))):
                    assert self.on_end is not None
                    self.on_end(self._sent_count)
                    return []
            if self.on_release is not None:
                call, self.on_release = self.on_release, None
                await call()
            with self._lock:
                steps = self._send()
            # The consumer may have skipped them all meanwhile.
            return steps or await self.next_to_send(plan, count, at_a_time)
        except Exception as error:
            self.error = error
            raise
        finally:
            self._tell_consumer()

    async def _plan_more(
        self, plan: Callable[[int], Awaitable[Sequence[PlannedBatch]]], count: int
    ) -> bool:
        planned = await plan(count)
        with self._lock:
            self._unsent = planned
            self._pass_over()
        if planned and (self.is_held or not self._unsent):
            self._tell_consumer()
            await asyncio.sleep(0)  # A long skip must leave the loop free, and be cancellable.
        return bool(planned)

    def _tell_consumer(self) -> None:
        if self.is_watched:  # A consumer that only waits for a batch is spared the wake-up.
            self._output.arrivals.notify()

    def _send(self) -> Sequence[PlannedBatch]:
        steps, self._unsent = self._unsent, ()
        sent = self._sent
        while sent and sent[0][0] + len(sent[0][1]) <= self._output.passed:
            sent.popleft()
        sent.append((self._sent_count, steps))
        self._sent_count += len(steps)
        return steps

    def _still_to_come(self, most: int) -> list[Sequence[PlannedBatch]]:
        """Return the next steps that are sent, and neither delivered nor skipped, in groups."""
        start = self._output.passed
        groups = (
            steps[max(0, start - first) : start + most - first]
            for first, steps in self._sent
            if first < start + most
        )
        return [steps for steps in groups if steps]

    def _pass_over(self) -> None:
        count = min(self.to_skip, len(self._unsent))
        # Once a pass is stopped its place must stand, since the next pass may go on from there.
        if count and not self._output.ended:
            self._note_skipped(self._unsent[:count])
            self._unsent = self._unsent[count:]
            self._output.skip_until = self._sent_count
            self.to_skip, self.passed_over = self.to_skip - count, self.passed_over + count

    def _note_skipped(self, steps: Sequence[PlannedBatch]) -> None:
        self._last_skipped = steps[-1]
        if isinstance(steps, PlannedRange):
            calls = steps.on_delivered or ()
        else:
            calls = [step.on_delivered for step in steps if step.on_delivered is not None]
        for on_delivered in calls:
            # A held pass may never be used, and the one that replaces it needs a generator's items.
            if self.is_held:
                self._deferred.append(on_delivered)
            else:
                on_delivered()

    def skip(self, count: int) -> None:
        """Move past the next steps. It does not wait for those that are not planned yet."""
        with self._lock:
            waiting = self._still_to_come(count)
            dropped = sum(map(len, waiting))
            for steps in waiting if self._in_order else ():
                self._note_skipped(steps)
            if dropped:
                self._output.skip_until = self._output.passed + dropped
            self.to_skip += count - dropped
            self._pass_over()
        self._output.room.notify()
        self._changed.notify()

    def release(self) -> None:
        """Let a held pass go on, now that its loop has begun."""
        with self._lock:
            self.is_held = False
            for call in self._deferred:
                call()
            self._deferred.clear()
        self._changed.notify()

    def forget(self) -> None:
        """Let go of the samples that a stopped pass had planned. It is safe in a finalizer."""
        self._sent = deque()

    def upcoming(self) -> PlannedBatch | None:
        """Return the step that is delivered next, if it is planned."""
        with self._lock:
            waiting = self._still_to_come(1)
            if waiting:
                return waiting[0][0]
            return self._unsent[0] if self._unsent and not self.to_skip else None

    def place(self) -> tuple[PlannedBatch | None, int]:
        """Return the last step that was delivered or skipped, and how many are still to skip."""
        with self._lock:
            output = self._output
            is_skipped = self._last_skipped is not None and output.taken <= output.skip_until
            return self._last_skipped if is_skipped else output.last_taken, self.to_skip
