"""Which epoch comes next, and where the current one stands."""

import dataclasses

from aioloader._base.caller import Caller
from aioloader._base.errors import StateError
from aioloader._order import State
from aioloader._pipeline.engine import Pass
from aioloader._pipeline.plan import Planner
from aioloader._pipeline.settings import Settings


class Cursor:
    """Each pass is the next epoch, unless ``set_epoch`` or a loaded state says otherwise."""

    def __init__(self, planner: Planner, settings: Settings) -> None:
        self._planner = planner
        self._settings = settings
        self._pass: Pass | None = None
        self._epoch: int | None = 0
        """The next pass's, if it is not simply the one after the last."""
        self._chosen_at = 0
        """How many batches the last pass had delivered when that was chosen."""
        self._resume: State | None = None
        self._rolls_over = False
        self._loaded: State | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_pass": None, "_epoch": self._next_epoch()}

    def set_epoch(self, epoch: int) -> None:
        resume = self._resume
        if resume is not None and resume.epoch != epoch:
            # A sampler's own generator carries on from the end of the epoch before.
            follows = resume.done and epoch == resume.epoch + 1
            start = resume.at_epoch(epoch, self._settings.world_size)
            self._resume = dataclasses.replace(start, source=resume.source) if follows else None
        self._epoch, self._rolls_over = epoch, False
        self._chosen_at = 0 if self._pass is None else self._pass.outbox.taken

    def load(self, state: State) -> None:
        state = self._planner.accept(state)
        if self._pass is not None:
            self._pass.stop("a state was loaded")
        self._pass, self._epoch, self._resume, self._loaded = None, state.epoch, state, state
        self._rolls_over = state.position > 0 or state.done

    def next_pass(self, caller: Caller) -> Pass:
        epoch = self._next_epoch()
        start = self._start_of(epoch)
        self._pass = Pass(epoch, start, caller, rolls_over=self._rolls_over)
        self._epoch, self._resume, self._rolls_over = None, None, False
        return self._pass

    def state(self) -> State:
        current = self._pass
        if current is None or (self._epoch is not None and current.outbox.taken == self._chosen_at):
            epoch = self._next_epoch()
            return self._start_of(epoch) or self._planner.start(epoch)
        if not self._settings.in_order and current.outbox.taken and not current.complete:
            return _end_of_unordered(current)
        # A source with a state of its own has been read ahead, so that state is past the start.
        return current.state() or dataclasses.replace(
            self._planner.start(current.epoch), source=None
        )

    def _next_epoch(self) -> int:
        if self._epoch is not None:
            return self._epoch
        assert self._pass is not None
        return self._pass.epoch + 1

    def _start_of(self, epoch: int) -> State | None:
        if self._resume is not None:
            return self._resume
        last = self._pass
        interrupted = last is not None and not last.complete and self._settings.in_order
        if last and interrupted and (start := self._planner.carried_over(last.state(), epoch)):
            return start
        if self._loaded is None:
            return None
        return self._loaded.at_epoch(epoch, self._settings.world_size)


def _end_of_unordered(pass_: Pass) -> State:
    """Return the state after the last batch, which may be taken before the stages have ended."""
    planned, last = pass_.outbox.planned
    if last is not None and pass_.outbox.taken == planned and (state := last.after()).done:
        return state
    raise StateError(
        "With in_order=False there is no position in mid-epoch. Save the state "
        "between epochs, or pass in_order=True."
    )
