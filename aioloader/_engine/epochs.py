"""Which epoch comes next, and where the current one stands."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from aioloader._base.settings import Settings
from aioloader._data.script_epochs import epoch_of_script, note_pass
from aioloader._engine.epoch_pass import EpochPass, EpochStart
from aioloader._engine.planner import Planner
from aioloader._engine.ranks import holds_own_state
from aioloader._order import State
from aioloader._order.state import CursorState


class _Preview(NamedTuple):
    """A held pass that was started where the next one is to begin."""

    pass_: EpochPass
    start: State
    """The state before it, since it has read ahead in any iterable that has a state of its own."""


class EpochTracker:
    """Decides where each pass starts, and answers ``state_dict``.

    A loader owns one for its whole life, and calls it on the consumer's thread. It is in one of
    three states:

    - Following a pass. The next pass is the epoch after that one's.
    - An epoch is chosen, by ``set_epoch`` or because none has run. The next pass starts it.
    - A state is loaded. The next pass goes on from there, and later ones keep its shuffle mode
      and ``shard_by``.

    Unless the loader was given an epoch or a state, an epoch that the script has set on its own
    dataset or sampler is the next one.

    Steps that are skipped between passes are only counted, and the next pass skips them. To say
    where that leads, or what its first batch is, the loader starts a held pass: a *preview*.
    """

    def __init__(self, planner: Planner, settings: Settings) -> None:
        self._planner = planner
        self._settings = settings
        self._pass: EpochPass | None = None
        self._chosen_epoch: int | None = 0
        self._taken_when_chosen = 0
        """How many batches the latest pass had delivered when the epoch was chosen."""
        self._resume_from: State | None = None
        self._cursor_at_start: CursorState | None = None
        """The own state in which the pass before the latest left its iterable."""
        self._rolls_over = False
        self._last_loaded: State | None = None
        self._to_skip = 0
        self._is_epoch_set = False
        """Whether ``set_epoch`` chose the next pass, which then never rolls over."""
        self._preview: _Preview | None = None
        self.is_new = True
        """Whether no pass has begun, and nobody has chosen an epoch or loaded a state."""

    @property
    def has_pass(self) -> bool:
        """Whether a pass has begun since a state was last loaded."""
        return self._pass is not None

    def __getstate__(self) -> dict[str, object]:
        start = self.next_start()
        own: dict[str, object] = {
            "_pass": None,
            "_preview": None,
            "_chosen_epoch": start.epoch,
            "_to_skip": start.skip,
        }
        if start.state is not None and start.state.is_endless:
            own["_resume_from"] = start.state
        return {**vars(self), **own}

    def set_epoch(self, epoch: int) -> None:
        epoch = self._planner.epoch_of(epoch)
        self._keep_skip_into(epoch)
        resume, self.is_new = self._resume_from, False
        if resume is not None and resume.epoch != epoch:
            # A sampler's own generator carries on from the end of the epoch before.
            follows = resume.done and epoch == resume.epoch + 1
            start = resume.at_epoch(epoch, self._settings.world_size)
            self._resume_from = (
                dataclasses.replace(start, cursor=resume.cursor) if follows else None
            )
        self._chosen_epoch, self._rolls_over, self._is_epoch_set = epoch, False, True
        self._taken_when_chosen = 0 if self._pass is None else self._pass.output.passed

    def load(self, state: State) -> None:
        """Go on from a state, or raise ``StateError`` and change nothing."""
        to_skip, state = state.skip, self._planner.accept(dataclasses.replace(state, skip=0))
        self._end_preview()
        self._to_skip, self._is_epoch_set = to_skip, False
        if self._pass is not None:
            self._pass.stop("a state was loaded")
        self._pass, self._chosen_epoch, self.is_new = None, state.epoch, False
        self._resume_from = self._last_loaded = state
        # A rank whose own share is used up must wait for the epoch to end on the others.
        is_one_of_several = state.rank is not None and state.world_size > 1
        self._rolls_over = state.done or (state.position > 0 and not is_one_of_several)

    def next_start(self) -> EpochStart:
        """Return where the next pass is to begin."""
        epoch = self._next_epoch()
        state, to_skip = self._state_to_start(epoch), self._steps_to_skip()
        rolls_over = self._rolls_over or (to_skip > 0 and not self._is_epoch_set)
        return EpochStart(epoch, state, rolls_over, to_skip)

    def _steps_to_skip(self) -> int:
        """Return the steps skipped between passes, and those that the last had no room for."""
        last = self._pass
        if last is None or self._resume_from is not None or not last.steps.to_skip:
            return self._to_skip
        goes_on = last.complete or self._planner.goes_on_after_a_stop
        return self._to_skip + (last.steps.to_skip if goes_on else 0)

    def next_state(self) -> State:
        """Return the state that the next pass starts from. It may open the dataset."""
        start = self.next_start()
        state, to_skip = start.state, start.skip
        preview = self.preview(start) if to_skip else None
        if preview is not None:
            preview.finish_skipping()
            reached, to_skip = preview.place()
            state = reached or state
        return dataclasses.replace(state or self._planner.start(start.epoch), skip=to_skip)

    # Skipping and looking ahead.

    @property
    def running_pass(self) -> EpochPass | None:
        """The pass that gives the next batch, unless that is one which has not begun."""
        current = self._pass
        if current is None or not current.is_running:
            return None
        return None if self._is_chosen() and not self._planner.node.traits.is_endless else current

    @property
    def has_steps_to_skip(self) -> bool:
        """Whether a pass that has not begun is to skip some steps."""
        return self.running_pass is None and self._steps_to_skip() > 0

    def skip(self, steps: int) -> None:
        """Move past steps of the running pass, or else of the next."""
        if self.running_pass is not None:
            self.running_pass.steps.skip(steps)
            return
        self._to_skip += steps
        if self._preview is not None:
            self._preview.pass_.steps.skip(steps)

    def begin_preview(self, start: EpochStart, begin: Callable[[], EpochPass]) -> EpochPass:
        """Return a new preview, which ``begin`` starts at ``next_start()``."""
        before = start.state or self._planner.start(start.epoch)
        self._end_preview()
        self._preview = _Preview(begin(), before)
        return self._preview.pass_

    def preview(self, start: EpochStart) -> EpochPass | None:
        """Return the preview, if it is still that of this ``next_start()``. It may have stopped."""
        if self._preview is None or self._preview.start.epoch != start.epoch:
            return None
        pass_ = self._preview.pass_
        if pass_.rolls_over != start.rolls_over:
            if pass_.start.epoch != start.epoch or pass_.complete:
                return None
            pass_.rolls_over = start.rolls_over
        return pass_

    def _keep_skip_into(self, epoch: int) -> None:
        """If the preview has skipped on into this later epoch, make the next pass start there.

        A script chooses the epoch that ``state_dict`` gave it. Without this, the steps that led
        there would be skipped once more, from that epoch's start.
        """
        if self._preview is None or self._preview.start.epoch == epoch:
            return
        start = self.next_start()
        preview = self.preview(start) if start.skip else None
        if preview is None:
            return
        reached, _ = preview.place()
        if reached is not None and reached.epoch == epoch:
            self.go_on_from(preview)
            self._preview = _Preview(preview, reached)

    def _end_preview(self) -> None:
        if self._preview is not None:
            self._preview.pass_.stop("the loader has moved")
            self._preview = None

    def go_on_from(self, skipped: EpochPass) -> None:
        """Make the next pass go on from where this one was skipped to, within the same epoch."""
        state, self._to_skip = skipped.place()
        assert state is not None
        self._resume_from, self._chosen_epoch = state, state.epoch
        self._rolls_over, self._is_epoch_set = False, True

    # Passes.

    def follow(self, pass_: EpochPass) -> None:
        """Note that this pass has begun at ``next_start()``."""
        self._preview, self._to_skip, self._is_epoch_set = None, 0, False
        note_pass(self._planner.epoch_holders, pass_.start.epoch)
        last = self._pass.state() if self._pass is not None and self._pass.complete else None
        self._cursor_at_start = None if last is None else last.cursor
        self._pass, self.is_new = pass_, False
        self._chosen_epoch, self._resume_from, self._rolls_over = None, None, False

    def state(self) -> State:
        """Return the state after the batches delivered. It may open the dataset."""
        current = self._pass
        if current is None or self._to_skip or self._is_chosen():
            return self.next_state()
        current.finish_skipping()
        if current.complete and current.steps.to_skip:
            return self.next_state()
        state, to_skip = current.place()
        if state is None:
            state = self._planner.start(current.start.epoch)
            # An iterable has been read ahead by now, so its own state is no longer the start's.
            if not state.is_endless or holds_own_state(state):
                state = dataclasses.replace(state, cursor=self._cursor_at_start)
        return dataclasses.replace(state, skip=to_skip) if to_skip else state

    def cursor(self) -> CursorState | None:
        """Return the sources' places, which a state no longer has at the end of an epoch."""
        saved = self.state().cursor
        return saved if saved is not None or self._pass is None else self._pass.cursor_at_end

    def _is_chosen(self) -> bool:
        """Tell whether an epoch was chosen after the latest batch."""
        assert self._pass is not None
        return (
            self._chosen_epoch is not None and self._pass.output.passed == self._taken_when_chosen
        )

    def _next_epoch(self) -> int:
        if self._chosen_epoch is not None and not self.is_new:
            return self._chosen_epoch
        last = 0 if self._pass is None else self._pass.start.epoch
        if (scripts := epoch_of_script(self._planner.epoch_holders, last)) is None:
            return self._planner.epoch_of(last + (self._pass is not None))
        if self._planner.epoch_of(scripts) != scripts:
            raise ValueError(
                f"A dataset in this mix was set to epoch {scripts}, but a mix is one endless "
                "epoch, and sets its datasets to 0. Give the dataset another method for that."
            )
        return scripts

    def _state_to_start(self, epoch: int) -> State | None:
        if self._resume_from is not None:
            return self._resume_from
        if self._preview is not None and self._planner.reads_users_iterable:
            before = self._preview.start
            if before.epoch == epoch:
                return before
            moved = before.at_epoch(epoch, self._settings.world_size)
            return dataclasses.replace(moved, cursor=before.cursor)
        last, loaded = self._pass, self._last_loaded
        interrupted = last is not None and not last.complete and self._settings.in_order
        if last and interrupted and (start := self._planner.carried_over(last.state, epoch)):
            return dataclasses.replace(start, fills=bool(loaded and loaded.fills))
        if loaded is None:
            return None
        return loaded.at_epoch(epoch, self._settings.world_size)
