"""All that the trainers' integrations know of a loader and its dataset.

``_lightning``, ``transformers`` and ``accelerate`` use a loader's public members, its three
"for trainers" members, and this file. They never look at a planner, a node or a stored state's
fields, so those can change without them.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from aioloader._data.api import dataset_over, node_of
from aioloader._data.streams import Stream
from aioloader._data.user import is_indexed
from aioloader._engine.collation import Collation
from aioloader._engine.epochs import EpochTracker
from aioloader._engine.own_states import (
    for_this_rank,
    holds_own_state,
    is_one_ranks,
    with_rank,
    without_rank,
)
from aioloader._engine.planning.choice import choose_planner
from aioloader._engine.planning.iterated import IteratedPlanner
from aioloader._engine.ranks import GivenRanks
from aioloader._engine.settings import Settings, whole_number
from aioloader._order import Shuffle, State

if TYPE_CHECKING:
    from aioloader._data.composition import Composition


class Position:
    """A place in a loader's data. It is cheap to take at every batch, unlike a ``state_dict``."""

    def __init__(self, state: State) -> None:
        self._state = state

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> Self:
        """Return the position in a loader's ``state_dict``, or raise ``StateError``."""
        return cls(State.from_dict(saved))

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
        return self._state.order == "mix"

    @property
    def outlasts_its_epoch(self) -> bool:
        """Whether the next pass depends on more of this position than the number of its epoch."""
        return self.is_endless or holds_own_state(self._state)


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
    ) -> None:
        self._dataset = dataset
        self._shuffle, self._sampler, self._batch_sampler = shuffle, sampler, batch_sampler
        self._ranks_share_one_model = False
        self._plan(settings)
        has_users_sampler = self.is_iterated and is_indexed(dataset)
        self.given_ranks = None if has_users_sampler else given_ranks
        """The ranks that the user passed, or ``None`` where the loader needs no share."""

    def _plan(self, settings: Settings) -> None:
        self.settings = settings
        self.planner = choose_planner(
            self._dataset, settings, self._shuffle, self._sampler, self._batch_sampler
        )
        self.epochs = EpochTracker(self.planner, settings)

    # What kind of order it is.

    @property
    def is_endless(self) -> bool:
        """Whether there are no epochs, and each pass goes on where the last one stopped."""
        return self.planner.endless

    @property
    def is_iterated(self) -> bool:
        """Whether a stream or a user's sampler gives the order.

        Then two passes cannot run at once, and only reading ahead finds the last batch.
        """
        return isinstance(self.planner, IteratedPlanner)

    @property
    def has_uneven_epochs(self) -> bool:
        """Whether epochs end, but only ``count_steps`` can tell after how many steps."""
        return not self.planner.endless and self.planner.counter() is not None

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

    def take_share(self, rank: int, world_size: int, close: Callable[[], None]) -> None:
        """Plan for these ranks, from the epoch or the state at which the next pass would start.

        ``close`` is the loader's. It is called if the share changes, since workers know the old.
        """
        if (rank, world_size) == (self.settings.rank, self.settings.world_size):
            return
        was_new, start = self.epochs.is_new, self.epochs.next_start()
        close()
        self._plan(dataclasses.replace(self.settings, rank=rank, world_size=world_size))
        if start.state is not None:
            self.epochs.load(start.state)
        elif not was_new:
            self.epochs.set_epoch(start.epoch)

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
        if length is None or state.rows is None or state.order not in set(Shuffle):
            return state.position // step_size
        steps_left, rest = divmod(state.rows - state.position, step_size)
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
        state = position._state
        if self.is_this_ranks_own(position):
            state = with_rank(state)
        return state.to_dict()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go on from a state, or from this rank's among all ranks'. Raise ``StateError`` if not."""
        saved = for_this_rank(saved)
        state = State.from_dict(saved)
        names_its_rank = saved["version"] >= 3  # Earlier versions do not say which rank saved them.
        needs_rank = names_its_rank and self.is_this_ranks_own(Position(state))
        self.epochs.load(without_rank(state, needs_one=needs_rank))


# What trainers ask about a dataset, which may be ours or the user's own. Packing and mixing
# are imported on use, since most loaders need neither.


def is_packed_or_mixed(dataset: Any) -> bool:
    from aioloader._data.composed import ComposedDataset

    return isinstance(dataset, ComposedDataset)


def is_packed(dataset: Any) -> bool:
    """Return whether a dataset's rows, or those of a source in its mix, come from ``pack``."""
    return is_packed_or_mixed(dataset) and bool(dataset._node.traits.is_packed)


def has_index(dataset: Any) -> bool:
    """Return whether a dataset's samples can be read by index."""
    return is_indexed(dataset) and not is_packed_or_mixed(dataset)


def can_shuffle(dataset: Any) -> bool:
    return is_indexed(dataset) or Stream.of(dataset).files is not None


def users_iterable(dataset: Any) -> Any:
    """Return the user's iterable that a stream reads, or ``None`` for any other data."""
    return None if is_indexed(dataset) else Stream.of(dataset).iterable


def with_sources(dataset: Any, change: Callable[[Any], Any]) -> Any:
    """Return a mix with ``change(source)`` for each source, or else ``change(dataset)``.

    A source is never a mix, but it may be packed, and so may the result of ``change``.
    """
    from aioloader._data.composed import ComposedDataset
    from aioloader._data.composition import Mixture

    def changed(rows: "Composition") -> "Composition":
        if isinstance(rows, Mixture):
            sources = {name: changed(source) for name, source in rows.sources.items()}
            return dataclasses.replace(rows, sources=sources)
        result = change(_dataset_of(rows))
        return result._composition if isinstance(result, ComposedDataset) else node_of(result)

    if not isinstance(dataset, ComposedDataset):
        return change(dataset)
    return ComposedDataset(changed(dataset._composition))


def packs_in(dataset: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Yield each packed source of a dataset, with the datasets of the documents that it packs."""
    from aioloader._data.composition import Packed

    if is_packed(dataset):
        for rows in _sources_of(dataset._composition):
            if isinstance(rows, Packed):
                yield _dataset_of(rows), [_dataset_of(one) for one in _sources_of(rows.documents)]


def keep_documents_apart(dataset: Any, batch: Any) -> Any:
    """Finish a batch that was collated out of the loader's sight, as the loader would have."""
    if not is_packed(dataset):
        return batch
    return Collation(dataset._node, None).keep_documents_apart(batch)


def _sources_of(rows: "Composition") -> "list[Composition]":
    from aioloader._data.composition import Mixture

    return [source for _, source in rows.leaves()] if isinstance(rows, Mixture) else [rows]


def _dataset_of(rows: "Composition") -> Any:
    from aioloader._data.composed import ComposedDataset
    from aioloader._data.composition import Mixture, Packed

    return ComposedDataset(rows) if isinstance(rows, Packed | Mixture) else dataset_over(rows)
