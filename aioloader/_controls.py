"""All that the trainers' integrations know of a loader.

``_lightning``, ``transformers`` and ``accelerate`` use a loader's public members, its three
"for trainers" members, this file and ``_dataset_parts.py``.
They never look at a planner, a node or a stored state's
fields, so those can change without them.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from aioloader._base.settings import Settings, whole_number
from aioloader._data.stream import feeds_of, tree_before_version_4, tree_of
from aioloader._engine.arguments import check_against_dataset, reads_own_share
from aioloader._engine.epochs import EpochTracker
from aioloader._engine.planner import Planner
from aioloader._engine.ranks import (
    GivenRanks,
    for_this_rank,
    holds_own_state,
    is_one_ranks,
    with_rank,
    without_rank,
)
from aioloader._order import Shuffle, State
from aioloader._order.stored_states import from_stored, to_stored

_WAYS_TO_EQUAL_STEPS = (
    "Make the data endless, with repeat() or a mix that has no max_epochs, and stop after a number "
    'of steps. Or add take(rows) to that, for epochs of one length. Or pass shard_by="row", under '
    "which every rank reads all the data and keeps its rows."
)


def users_iterable(dataset: Any) -> Any:
    """Return the user's iterable that a stream reads, or ``None`` for any other data."""
    node = tree_of(dataset)
    if node.traits.is_indexed or node.traits.is_mixed:
        return None
    return next((feed.iterable for feed in feeds_of(node).values()), None)


class Share(NamedTuple):
    """One data-parallel rank of a job."""

    rank: int
    world_size: int


class Position:
    """A place in a loader's data. It is cheap to take at every batch, unlike a ``state_dict``."""

    def __init__(self, state: State) -> None:
        self._state = state

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> Self:
        """Return the position in a loader's ``state_dict``, or raise ``StateError``."""
        return cls(from_stored(saved))

    @staticmethod
    def is_in(saved: Mapping[str, Any]) -> bool:
        """Return whether a state is from our ``DataLoader``, and not from another kind."""
        return "order" in saved

    @property
    def epoch(self) -> int:
        return self._state.epoch

    @property
    def has_begun(self) -> bool:
        """Whether the position is past the start of its epoch."""
        return bool(self._state.position or self._state.done)

    @property
    def done(self) -> bool:
        """Whether the epoch's last batch was delivered."""
        return self._state.done

    @property
    def is_endless(self) -> bool:
        return self._state.is_endless

    @property
    def share(self) -> Share | None:
        """Whose position this is, if each of several ranks reads a share and has its own."""
        state = self._state
        if state.rank is None or state.world_size == 1:
            return None
        return Share(state.rank, state.world_size)

    @property
    def outlasts_its_epoch(self) -> bool:
        """Whether the next pass depends on more of this position than the number of its epoch."""
        return self.is_endless or holds_own_state(self._state)

    def is_in_step_with(self, other: "Position") -> bool:
        """Return whether two ranks' positions are from the same step of the same job."""
        own: dict[str, Any] = {"rank": None, "cursor": None, "can_replay": True}
        return dataclasses.replace(self._state, **own) == dataclasses.replace(other._state, **own)


class Controls:
    """A loader's share of the data and its place in it, which a trainer may read and change.

    A loader owns one for its whole life, and it is used on the consumer's thread. It does not
    refer to the loader, so a trainer that holds it keeps no worker alive.

    ``settings``, ``planner`` and ``epochs`` are for ``DataLoader`` alone. The rest is for trainers.
    """

    def __init__(
        self,
        dataset: Any,
        settings: Settings,
        given_ranks: GivenRanks,
        *,
        shuffle: Shuffle,
        sampler: Any,
        batch_sampler: Any,
        worker_options: Mapping[str, Any],
    ) -> None:
        self._node, self._older_node = tree_of(dataset), tree_before_version_4(dataset)
        self._has_older_order = False
        self._worker_options = worker_options
        self._shuffle, self._sampler, self._batch_sampler = shuffle, sampler, batch_sampler
        self._ranks_share_one_model = False
        self._loaded: tuple[State, State | None] | None = None
        """The latest state that was loaded, and what this rank's next pass then started from."""
        self._plan(settings)
        self.given_ranks = None if self.planner.has_users_sampler else given_ranks
        """The ranks that the user passed, or ``None`` where the loader needs no share."""

    def _plan(self, settings: Settings) -> None:
        self.settings = settings
        order = self._shuffle, self._sampler, self._batch_sampler
        check_against_dataset(self._node, settings, *order)
        is_read_whole = settings.world_size > 1 and not reads_own_share(self._node, settings)
        if self._node.traits.is_packed and is_read_whole:
            from aioloader._data.pack import warn_if_each_rank_maps_all

            warn_if_each_rank_maps_all(self._node, stacklevel=4)
        self.planner = Planner(self._node, settings, *order, self._worker_options)
        self.epochs = EpochTracker(self.planner, settings)

    # What kind of order it is.

    @property
    def is_endless(self) -> bool:
        """Whether there are no epochs, and each pass goes on where the last one stopped."""
        return self._node.traits.is_endless

    @property
    def is_iterated(self) -> bool:
        """Whether a stream or a user's sampler gives the order.

        Then two passes cannot run at once, and only reading ahead finds the last batch.
        """
        return self.planner.is_iterated

    @property
    def knows_last_batch(self) -> bool:
        """Whether the position is ``done`` on all ranks as soon as the last batch is delivered."""
        if not self.is_iterated:
            return self.in_order
        return self.in_order and self._known_rows() is not None

    def _known_rows(self) -> int | None:
        """Return the rows in an epoch of data with no index, if its own steps decide that."""
        node = self.planner.node
        if node.traits.is_indexed or node.traits.reads_users_iterable:
            return None
        try:
            return node.rows_in_a_pass()
        except TypeError:
            return None

    @property
    def has_uneven_epochs(self) -> bool:
        """Whether epochs end, but only ``count_steps`` can tell after how many steps."""
        return self.planner.must_count_steps and not self.planner.is_iterated

    @property
    def data_follows_epochs(self) -> bool:
        """Whether a dataset has ``set_epoch``, so that a copy at another epoch would disturb it."""
        return any(hasattr(dataset, "set_epoch") for dataset in self.planner.user_objects)

    @property
    def in_order(self) -> bool:
        """Whether batches come in order. If not, there is no position in mid-epoch."""
        return self.settings.in_order

    # The share of this rank.

    @property
    def world_size(self) -> int:
        return self.settings.world_size

    @property
    def share(self) -> Share:
        return Share(self.settings.rank, self.settings.world_size)

    def take_share(self, rank: int, world_size: int, close: Callable[[], None]) -> None:
        """Plan for these ranks, from the epoch or the state at which the next pass would start.

        ``close`` is the loader's. It is called if the share changes, since workers know the old.
        """
        if (rank, world_size) != self.share:
            self._plan_again(close, rank=rank, world_size=world_size)

    def even_out_steps(self, close: Callable[[], None]) -> None:
        """Share out by row where steps would be unequal, or refuse if the user chose otherwise."""
        if self.settings.shard_by is None and self._may_end_at_different_steps():
            self._plan_again(close, shard_by="row")
        self.refuse_unequal_steps()

    def refuse_unequal_steps(self) -> None:
        """Raise ``ValueError`` if one rank's data may end while others wait for it in a step."""
        if not self._may_end_at_different_steps():
            return
        ways_out = _WAYS_TO_EQUAL_STEPS
        state = self.epochs.next_start().state
        if state is not None and state.is_in_mid_epoch:
            ways_out += " An epoch goes on as it was shared out, so finish this one on one rank."
        raise ValueError(
            f"Each of the {self.world_size} ranks reads its own share of this finite data, so "
            f"they may take different numbers of steps, and the job would hang. {ways_out}"
        )

    def _may_end_at_different_steps(self) -> bool:
        node = self.planner.node
        if self.world_size == 1 or node.traits.is_indexed or node.traits.is_endless:
            return False
        if node.traits.picks_by_place:
            return False  # It counts the rows of the whole job.
        state = self.epochs.next_start().state
        if state is None:
            return self.planner.shares_by_default
        # A state from before version 4 has no rank. Its job goes on as it always has, since it
        # cannot change its ranks, and a refusal would strand it.
        return state.rank is not None

    def _plan_again(self, close: Callable[[], None], **changes: Any) -> None:
        was_new, (epoch, state, _, to_skip) = self.epochs.is_new, self.epochs.next_start()
        if self._loaded is not None and state is self._loaded[1]:
            state = self._loaded[0]  # A merged state was dealt for ranks that were not the job's.
        close()
        self._plan(dataclasses.replace(self.settings, **changes))
        if state is not None:
            self._load(dataclasses.replace(state, skip=0))
        elif not was_new:
            self.epochs.set_epoch(epoch)
        self.epochs.skip(to_skip)

    def fit_to_job(self, *, even_batches: bool, ranks_share_one_model: bool) -> None:
        """Tell a new loader what its trainer knows about the job.

        Args:
            even_batches: Fill short ranks even if the data is not shuffled. Gathering tensors of
                unequal sizes hangs, and trainers gather their metrics at every step.
            ranks_share_one_model: All of the job's ranks take the same batches, so one rank's
                state holds for all.
        """
        self._ranks_share_one_model = ranks_share_one_model
        # No pass has read the settings yet, and planning again would repeat the planner's warnings.
        object.__setattr__(self.settings, "fills_ranks", even_batches)

    def unsharded_length(self) -> int:
        """Return the steps of an epoch if one rank read all the data."""
        whole = copy.copy(self)
        whole._plan(dataclasses.replace(self.settings, rank=0, world_size=1))
        return whole.planner.length()

    # The place in the data.

    @property
    def is_new(self) -> bool:
        """Whether no pass has begun, and nobody has chosen an epoch or loaded a state."""
        return self.epochs.is_new

    @property
    def has_pass(self) -> bool:
        """Whether a pass has begun since a state was last loaded."""
        return self.epochs.has_pass

    @property
    def next_epoch(self) -> int:
        return self.epochs.next_start().epoch

    def set_epoch(self, epoch: int) -> None:
        self.epochs.set_epoch(whole_number("epoch", epoch, 0))

    def position(self) -> Position:
        """Return the position after the batches delivered. It may open the dataset."""
        return Position(self.epochs.state())

    def next_position(self) -> Position:
        """Return the position that the next pass starts from. It may open the dataset."""
        return Position(self.epochs.next_state())

    def go_back_to(self, position: Position) -> None:
        """End the pass, and make the next one start from an earlier position of this loader."""
        self.epochs.load(position._state)

    def start_anew(self) -> None:
        """Forget every pass, epoch and state, as if the loader had just been built."""
        self._plan(self.settings)

    def steps_taken(self, position: Position, length: int | None = None) -> int:
        """Return the steps of its epoch before a position, at this loader's global batch size.

        The position may be from a run with another size. Given the loader's ``length``, the count
        is such that the steps that are left make up that length. Under a sampler or a stream,
        which decides how long the epoch is, it may be one too few.
        """
        state, step_size = position._state, self.settings.rows * self.settings.world_size
        rows = self._known_rows()
        if rows is None and state.order in set(Shuffle):
            rows = state.rows
        if length is None or rows is None:
            return state.position // step_size
        steps_left, rest = divmod(rows - state.position, step_size)
        if rest and not self.settings.drop_last:
            steps_left += 1
        return length - steps_left

    # Saving and loading.

    def is_this_ranks_own(self, position: Position) -> bool:
        """Return whether a position holds only for this rank, so that each must save its own."""
        if self._ranks_share_one_model:
            return False
        sampler = self._batch_sampler if self._sampler is None else self._sampler
        return is_one_ranks(position._state, self.given_ranks, sampler)

    def state_dict(self, position: Position) -> dict[str, Any]:
        """Return the state from which ``load_state_dict`` goes on at a position."""
        state = dataclasses.replace(position._state, filters_at_open=self._has_older_order)
        if self.is_this_ranks_own(position):
            state = with_rank(state)
        return to_stored(state)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go on from a state, or from this rank's among all ranks'. Raise ``StateError`` if not."""
        saved = for_this_rank(saved)
        state = from_stored(saved)
        if state.filters_at_open and self._older_node is not None and not self._has_older_order:
            self._node, self._has_older_order = self._older_node, True
            self._plan(self.settings)
        names_its_rank = saved["version"] >= 3  # Earlier versions do not say which rank saved them.
        needs_rank = names_its_rank and self.is_this_ranks_own(Position(state))
        self._load(without_rank(state, needs_one=needs_rank))

    def _load(self, state: State) -> None:
        self.epochs.load(state)
        self._loaded = state, self.epochs.next_start().state
