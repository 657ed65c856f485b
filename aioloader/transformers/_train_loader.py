"""What the trainer iterates: the loader, or under sequence parallelism the parts of its batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from transformers.trainer_utils import has_length

from aioloader._controls import Position
from aioloader._engine.devices import as_tensors
from aioloader._loader import DataLoader


class TrainLoader(DataLoader):
    """A loader that can say where a state stands in the trainer's own count of steps."""

    check_batch: Callable[[Any], None] | None = None
    """Sees each batch on the trainer's thread, and may change it or raise to refuse it."""

    def __init__(self, dataset: Any, **options: Any) -> None:
        self._collate_here: Callable[[Any], Any] | None = None
        if options["num_workers"] == 0 and not options.keys() & {"executor", "batch_map"}:
            # A masking collator shares torch's generator with dropout, so it cannot run ahead.
            self._collate_here = options["collate_fn"]
            options |= {"collate_fn": list, "to_device": None}
        super().__init__(dataset, **options)

    @property
    def collate_fn(self) -> Callable[[Any], Any] | None:
        return self._collate_here or super().collate_fn

    def __iter__(self) -> Any:
        return map(self._finished, super().__iter__())

    def _finished(self, batch: Any) -> Any:
        if self._collate_here is not None:
            batch = as_tensors(self._collate_here(batch))
        if self.check_batch is not None:
            self.check_batch(batch)
        return batch

    def set_epoch(self, epoch: int) -> None:
        # With no length, a state may have nothing left in its epoch, and an empty pass would
        # end the training. Left alone, the loader goes on to the next epoch by itself.
        if has_length(self):
            super().set_epoch(epoch)

    def start_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, whether or not the loader has a length."""
        super().set_epoch(epoch)

    def epoch_and_steps(self, position: Position) -> tuple[int, int]:
        """Return the epoch in which a position goes on, and this loader's steps before it there."""
        length = len(self)
        taken = self._controls.steps_taken(position, length)
        if position.done or taken >= length:
            return position.epoch + 1, 0
        return position.epoch, taken


class SequenceParallelSteps:
    """The trainer's steps under DeepSpeed's sequence parallelism.

    DeepSpeed's adapter gathers a batch from each of a group's ``size`` ranks, and makes a step of
    each in turn. So the loader runs ahead of the training by up to ``size - 1`` steps. The adapter
    also ends an epoch only at the first step of the next, which is then lost, so each epoch gets a
    new one here.
    """

    def __init__(
        self, loader: TrainLoader, adapt: Callable[[Any], Iterable[Any]], size: int, skip: int
    ) -> None:
        self._loader, self._adapt, self._size = loader, adapt, size
        self._skip = skip
        """How many steps of the next batch were trained on before the checkpoint."""
        self._before: dict[str, Any] = {}
        """The loader's state before the batch whose steps are being taken."""
        self._taken = 0

    def __len__(self) -> int:
        return len(self._loader) * self._size

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        steps = enumerate(self._adapt(self._batches()), start=1)
        skip, self._skip = self._skip, 0
        for count, step in itertools.islice(steps, skip, None):
            self._taken = count % self._size
            yield step

    def position(self) -> tuple[dict[str, Any], int]:
        """Return the state to resume from, and how many steps to skip after it."""
        return (self._before, self._taken) if self._taken else (self._loader.state_dict(), 0)

    def _batches(self) -> Iterator[Any]:
        before = self._loader.state_dict()
        for batch in self._loader:
            self._before, before = before, self._loader.state_dict()
            yield batch
