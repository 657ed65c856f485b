"""Fetching batches from one copy of a dataset, and saving and restoring that copy's own state."""

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import msgspec
from torch.utils.data import DataLoader, IterableDataset, _DatasetKind, default_collate

from aioloader._data.iterables import is_stateful, source_state
from aioloader._data.keys import CURRENT_BATCH, BatchContext


class Snapshot(msgspec.Struct, forbid_unknown_fields=True):
    """What one copy of a dataset said about itself. Each worker has a copy."""

    dataset: dict[str, Any] | None = None
    """The dataset's ``state_dict()``, under the key "state"."""
    iterator: dict[str, Any] | None = None
    """Likewise for the iterator of an ``IterableDataset``."""
    unread: bool = False
    """Whether that iterator had given nothing yet, so that the state may be the last epoch's."""
    ended: bool = False
    """Whether this copy of an ``IterableDataset`` has no more samples in its epoch."""
    epoch_over: bool = False
    """Whether the loader has left that epoch, so that the copy is to be iterated anew."""
    replay: list[Any] = []
    """The batches delivered since: each one's keys or, for an ``IterableDataset``, its size."""
    error: str | None = None
    """What ``state_dict()`` raised, if it did."""


@dataclass
class BatchReader:
    """The part of a loader that turns an index, which is a key or a list of keys, into a batch."""

    dataset: Any
    batched: bool
    collate_fn: Callable[[Any], Any]
    drop_last: bool

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> Self:
        return cls(loader.dataset, loader._auto_collation, loader.collate_fn, loader.drop_last)

    @property
    def streams(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @functools.cached_property
    def stacks_early(self) -> bool:
        """Whether a batch is nothing but ``default_collate`` of one ``[]`` for each index."""
        in_bulk = getattr(self.dataset, "__getitems__", None)
        return self.batched and self.collate_fn is default_collate and not (self.streams or in_bulk)


class BatchDraws:
    """While it is entered, ``random_map`` draws for this batch of this pass.

    The draws follow from the base seed and the position alone, so they survive a resume and a
    worker's death, and leave the global generators as torch's loader would.
    """

    def __init__(self, base_seed: int, reuses: int, number: int) -> None:
        self._batch = BatchContext(base_seed, reuses, (number,))

    def __enter__(self) -> None:
        self._token = CURRENT_BATCH.set(self._batch)

    def __exit__(self, *_: object) -> None:
        CURRENT_BATCH.reset(self._token)


class Fetcher:
    """One epoch of one copy of a dataset, read by torch's own fetcher.

    ``stack`` takes the place of ``default_collate``. A snapshot is restored in the order that
    torchdata's ``StatefulDataLoader`` uses, since datasets are written for that: the dataset's
    state, then ``iter()``, then the iterator's state.
    """

    def __init__(
        self, reader: BatchReader, stack: Callable[[Any], Any], start: Snapshot | None = None
    ) -> None:
        self._reader, self._streams = reader, reader.streams
        self._collate = stack if reader.collate_fn is default_collate else reader.collate_fn
        self._unread, self._may_restart = True, False
        self._restored: Snapshot | None = None
        self.exhausted = False
        """Whether ``fetch`` has raised ``StopIteration`` at the end of an ``IterableDataset``."""
        if start is None:
            self._fetcher = self._create()
        else:
            self._restore(start)
        self.is_stateful = is_stateful(reader.dataset) or is_stateful(self._iterator)

    def fetch(self, index: Any) -> Any:
        may_restart = self._may_restart
        self._unread, self._may_restart, self._restored = False, False, None
        try:
            return self._fetcher.fetch(index)
        except StopIteration:
            if not may_restart:
                self.exhausted = self._streams
                raise
        # The stream was put back at the end of the last epoch, and has only now found that out.
        self._fetcher = self._create()
        return self.fetch(index)

    def snapshot(self) -> Snapshot | None:
        if self._restored is not None:  # A dataset may apply a loaded state only once it is read.
            return self._restored
        snapshot = snapshot_of(self._reader.dataset, self._iterator)
        if snapshot is not None and self._streams:
            snapshot.unread, snapshot.ended = self._unread, self.exhausted or self._fetcher.ended
        return snapshot

    @property
    def _iterator(self) -> Any:
        return self._fetcher.dataset_iter if self._streams else None

    def _create(self) -> Any:
        reader = self._reader
        kind = _DatasetKind.Iterable if self._streams else _DatasetKind.Map
        create: Any = _DatasetKind.create_fetcher
        return create(kind, reader.dataset, reader.batched, self._collate, reader.drop_last)

    def _restore(self, start: Snapshot) -> None:
        load_own_state(self._reader.dataset, start.dataset)
        collate, self._collate = self._collate, lambda samples: None
        self._fetcher, self._may_restart = self._create(), start.unread
        load_own_state(self._iterator, start.iterator)
        for keys in start.replay:
            self.fetch([None] * keys if self._streams and keys else keys)
        self._fetcher.collate_fn = self._collate = collate
        if self._streams and start.epoch_over:
            self._fetcher, self._unread, self._may_restart = self._create(), True, True
        elif not (start.epoch_over or (start.unread and self._unread)):
            self._fetcher.ended, self._restored = start.ended, start


class Snapshots:
    """The snapshots of a pass as of the batches that it has delivered, one for each worker."""

    def __init__(self, start: list[Snapshot | None], next_worker: int = 0) -> None:
        self.to_restore = start
        self.latest = copy.deepcopy(start)
        self.next_worker = next_worker
        """The worker whose copy of an ``IterableDataset`` gives the next batch."""
        self.take_now: Callable[[], Snapshot | None] | None = None
        """Asks the dataset itself, where there are no workers and nothing is read ahead."""

    def for_next_epoch(self) -> "Snapshots":
        """Return the snapshots of the next pass over the same copies of the dataset."""
        # A copy that was restored at its end has not been iterated since, and may still be there.
        at_end = [one is not None and one.ended and not one.epoch_over for one in self.to_restore]
        following = Snapshots([Snapshot(unread=True) if one else None for one in at_end])
        following.latest = after_epoch(self.latest)
        return following

    def current(self) -> list[Snapshot | None]:
        return self.latest if self.take_now is None else [self.take_now()]

    def record(self, worker: int, snapshot: Snapshot | None, replay: Any) -> None:
        """Note a worker's result. One that has no snapshot must be replayed on a resume."""
        self.next_worker = (worker + 1) % len(self.latest)
        if snapshot is not None:
            self.latest[worker] = snapshot
        elif (last := self.latest[worker]) is not None and not last.ended:
            last.replay.append(copy.copy(replay))


def snapshot_of(dataset: Any, iterator: Any = None) -> Snapshot | None:
    """Return ``None`` if neither the dataset nor its iterator can save a state."""
    if not (is_stateful(dataset) or is_stateful(iterator)):
        return None
    try:
        own = None if iterator is dataset else source_state(dataset)
        return Snapshot(own, source_state(iterator))
    except Exception as error:
        if isinstance(error, TypeError) and _needs_arguments(dataset):
            return None  # Some libraries' state_dict is part of another protocol.
        return Snapshot(error=f"{type(error).__name__}: {error}")


def _needs_arguments(dataset: Any) -> bool:
    try:
        inspect.signature(getattr(dataset, "state_dict", lambda: None)).bind()
    except TypeError:
        return True
    return False


def after_epoch(snapshots: list[Snapshot | None]) -> list[Snapshot | None]:
    """Return the same snapshots, for the next epoch to start from."""
    return [one and msgspec.structs.replace(one, epoch_over=True) for one in snapshots]


def load_own_state(owner: Any, saved: dict[str, Any] | None) -> None:
    """Give an object a copy of what ``source_state`` returned, if it can load one."""
    if saved is not None and "state" in saved and is_stateful(owner):
        owner.load_state_dict(copy.deepcopy(saved["state"]))
