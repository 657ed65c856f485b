"""Which epoch comes next, and where the current one stands."""

import dataclasses

from aioloader._base.settings import Settings
from aioloader._data.script_epochs import epoch_of_script, note_pass
from aioloader._engine.epoch_pass import EpochPass, EpochStart
from aioloader._engine.own_states import holds_own_state
from aioloader._engine.planner import Planner
from aioloader._order import State
from aioloader._order.state import CursorState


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
        self.is_new = True
        """Whether no pass has begun, and nobody has chosen an epoch or loaded a state."""

    @property
    def has_pass(self) -> bool:
        """Whether a pass has begun since a state was last loaded."""
        return self._pass is not None

    def __getstate__(self) -> dict[str, object]:
        start = self.next_start().state
        resumes = {"_resume_from": start} if start is not None and start.is_endless else {}
        return {**vars(self), **resumes, "_pass": None, "_chosen_epoch": self._next_epoch()}

    def set_epoch(self, epoch: int) -> None:
        epoch = self._planner.epoch_of(epoch)
        resume, self.is_new = self._resume_from, False
        if resume is not None and resume.epoch != epoch:
            # A sampler's own generator carries on from the end of the epoch before.
            follows = resume.done and epoch == resume.epoch + 1
            start = resume.at_epoch(epoch, self._settings.world_size)
            self._resume_from = (
                dataclasses.replace(start, cursor=resume.cursor) if follows else None
            )
        self._chosen_epoch, self._rolls_over = epoch, False
        self._taken_when_chosen = 0 if self._pass is None else self._pass.output.taken

    def load(self, state: State) -> None:
        """Go on from a state, or raise ``StateError`` and change nothing."""
        state = self._planner.accept(state)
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
        return EpochStart(epoch, self._state_to_start(epoch), self._rolls_over)

    def next_state(self) -> State:
        """Return the state that the next pass starts from. It may open the dataset."""
        epoch, state, _ = self.next_start()
        return state or self._planner.start(epoch)

    def follow(self, pass_: EpochPass) -> None:
        """Note that this pass has begun at ``next_start()``."""
        note_pass(self._planner.epoch_holders, pass_.start.epoch)
        last = self._pass.state() if self._pass is not None and self._pass.complete else None
        self._cursor_at_start = None if last is None else last.cursor
        self._pass, self.is_new = pass_, False
        self._chosen_epoch, self._resume_from, self._rolls_over = None, None, False

    def state(self) -> State:
        """Return the state after the batches delivered. It may open the dataset."""
        current = self._pass
        chosen = self._chosen_epoch is not None
        if current is None or (chosen and current.output.taken == self._taken_when_chosen):
            return self.next_state()
        if (state := current.state()) is not None:
            return state
        start = self._planner.start(current.start.epoch)
        # An iterable has been read ahead by now, so its own state is no longer that of the start.
        if start.is_endless and not holds_own_state(start):
            return start
        return dataclasses.replace(start, cursor=self._cursor_at_start)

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
        last, loaded = self._pass, self._last_loaded
        interrupted = last is not None and not last.complete and self._settings.in_order
        if last and interrupted and (start := self._planner.carried_over(last.state, epoch)):
            return dataclasses.replace(start, fills=bool(loaded and loaded.fills))
        if loaded is None:
            return None
        return loaded.at_epoch(epoch, self._settings.world_size)
