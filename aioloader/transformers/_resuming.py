"""Counting a run's steps, and saving and resuming the loader's place among them.

The trainer resumes by working out an epoch and a batch from its global step, and then reading and
dropping the batches before that. Here the checkpoint holds the loader's state instead, and the
trainer's count is worked out from that state. So nothing is replayed, and the batch size may
change.
"""

import functools
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length

from aioloader._base.errors import StateError
from aioloader._controls import Position
from aioloader._engine.devices import as_tensors
from aioloader._gathering import merged_with_other_ranks
from aioloader._loader import DataLoader
from aioloader.transformers._base import BeforeTrainer

STATE_FILE = "loader_state.json"

_PART_OF_A_BATCH = "sequence_parallel"
"""The state file's key for the steps that sequence parallelism has made of the next batch."""


class TrainLoader(DataLoader):
    """A loader that can say where a state stands in the trainer's own count of steps."""

    check_batch: Callable[[Any], None] | None = None
    """Sees each batch on the trainer's thread, and may change it or raise to refuse it."""

    def __init__(self, dataset: Any, **options: Any) -> None:
        self._collate_here: Callable[[Any], Any] | None = None
        """The trainer's collator, if it runs on the trainer's thread and not in the loader."""
        builds_batches_elsewhere = "executor" in options or "batch_map" in options
        if options["num_workers"] == 0 and not builds_batches_elsewhere:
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
        """How many of that batch's steps were delivered, or 0 once all were."""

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
        if self._taken:
            return self._before, self._taken
        return self._loader.state_dict(), 0

    def _batches(self) -> Iterator[Any]:
        before = self._loader.state_dict()
        for batch in self._loader:
            self._before = before
            before = self._loader.state_dict()
            yield batch


class _RunSize(NamedTuple):
    """What ``Trainer.set_initial_training_values`` returns, in its order."""

    epochs: int
    updates_per_epoch: int
    examples: int
    train_samples: int
    total_batch_size: int
    steps_in_epoch: int
    max_steps: int
    """The optimizer's updates in the whole run, those before a checkpoint included."""


class _Saved(NamedTuple):
    """Where a checkpoint stands."""

    state: dict[str, Any]
    skip: int
    """The steps that were taken of the batch after ``state``, under sequence parallelism."""
    global_step: int

    @property
    def position(self) -> Position:
        return Position.of(self.state)


class ResumingMixin(BeforeTrainer):  # type: ignore[misc]
    """The part of ``TrainerMixin`` that keeps the trainer's count in step with the loader.

    Its attributes describe the current call of ``train``, and are reset when that begins.
    """

    _train_loader: TrainLoader | None = None
    """The loader in use, or ``None`` if a subclass has supplied another kind."""
    _parallel_steps: SequenceParallelSteps | None = None
    _checkpoint: str | None = None
    _saved: _Saved | None = None
    _resume_at: tuple[int, int] | None = None
    """The epoch, and the batches already taken in it, that the loaded state stands for."""
    _rng_restored = False

    def _inner_training_loop(self, *args: Any, **options: Any) -> Any:
        self._checkpoint = options.get("resume_from_checkpoint")
        self._saved = self._resume_at = self._parallel_steps = None
        self._rng_restored = False
        try:
            return super()._inner_training_loop(*args, **options)
        finally:
            if self._train_loader is not None:
                self._train_loader.close()

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """Load the checkpoint's state, and count the epochs and steps that are left after it."""
        if not isinstance(dataloader, TrainLoader):
            self._train_loader = None
            return tuple(super().set_initial_training_values(args, dataloader))
        self._train_loader = dataloader
        self._saved = saved = self._read_checkpoint(dataloader)
        if saved is not None:
            dataloader.load_state_dict(saved.state)
            position = saved.position
            epoch = position.epoch + 1 if position.done else position.epoch
            self._resume_at = epoch, 0
        dataloader._controls.refuse_unequal_steps()
        if args.max_steps <= 0 and dataloader._controls.has_uneven_epochs:
            return self._counted_size(args, dataloader)
        size = _RunSize(*super().set_initial_training_values(args, dataloader))
        if saved is None or not has_length(dataloader):
            return size
        return self._resumed_size(args, self._train_loader, saved, size)

    def _resumed_size(
        self, args: Any, loader: TrainLoader, saved: _Saved, size: _RunSize
    ) -> _RunSize:
        """Choose where the trainer resumes, and correct the run's size for the steps before that.

        The trainer works its position out from the global step, which is wrong at another batch
        size. Here it comes from the loader's state.
        """
        steps_per_update = args.gradient_accumulation_steps
        epoch, batches = loader.epoch_and_steps(saved.position)
        steps = batches * self.get_sp_size() + saved.skip
        updates = steps // steps_per_update
        self._resume_at = epoch, updates * steps_per_update
        # This is how many more updates the earlier run took than this one would have, to get here.
        surplus = saved.global_step - (epoch * size.updates_per_epoch + updates)
        if args.max_steps > 0:
            epochs = math.ceil((size.max_steps - surplus) / size.updates_per_epoch)
            return size._replace(epochs=epochs)
        return size._replace(max_steps=size.max_steps + surplus)

    def _counted_size(self, args: Any, loader: TrainLoader) -> _RunSize:
        """Count the steps of each epoch of packed rows or buckets, for ``num_train_epochs``."""
        epochs = math.ceil(args.num_train_epochs)
        steps_per_update = args.gradient_accumulation_steps
        steps_per_batch = self.get_sp_size()
        saved = self._saved
        first_epoch = self._resume_at[0] if self._resume_at else 0
        max_steps = saved.global_step if saved else 0
        longest_epoch = 1
        for epoch in range(first_epoch, epochs):
            loader.start_epoch(epoch)
            steps = loader.count_steps() * steps_per_batch
            taken = 0
            if saved and saved.position.epoch == epoch:
                taken = loader._controls.steps_taken(saved.position) * steps_per_batch
            if saved and epoch == first_epoch:
                taken += saved.skip
            part_of_epoch = min(1, args.num_train_epochs - epoch)  # The last may be a fraction.
            wanted = math.ceil(steps * part_of_epoch)
            max_steps += math.ceil(max(0, wanted - taken) / steps_per_update)
            longest_epoch = max(longest_epoch, steps)
        # Counting has moved the loader, so it is put back.
        loader.start_epoch(0)
        if saved is not None:
            loader.load_state_dict(saved.state)
        # The trainer takes one length for all epochs, and ends a shorter one when its data does.
        updates_per_epoch = math.ceil(longest_epoch / steps_per_update)
        batch_size = self.get_total_train_batch_size(args)
        return _RunSize(
            epochs=epochs,
            updates_per_epoch=updates_per_epoch,
            examples=updates_per_epoch * batch_size,
            train_samples=max_steps * batch_size,
            total_batch_size=batch_size,
            steps_in_epoch=longest_epoch,
            max_steps=max_steps,
        )

    def _init_training_state(self, *args: Any, **options: Any) -> tuple[int, int]:
        """Return the epoch in which the training goes on, and the steps already taken in it."""
        epoch, taken = super()._init_training_state(*args, **options)
        if self._train_loader is None:
            return epoch, taken
        if self._resume_at is None:
            self._train_loader.start_epoch(epoch)
            return epoch, 0
        return self._resume_at

    def _prepare_for_training(self, *args: Any, **options: Any) -> tuple[Any, Any]:
        """Under sequence parallelism, replace DeepSpeed's adapter with one that can resume."""
        model, steps = super()._prepare_for_training(*args, **options)
        if self._train_loader is None or self.get_sp_size() == 1 or steps is self._train_loader:
            return model, steps
        adapt = functools.partial(self.accelerator.deepspeed_ulysses_dl_adapter, model=model)
        skip = self._saved.skip if self._saved else 0
        steps = SequenceParallelSteps(self._train_loader, adapt, self.get_sp_size(), skip)
        self._parallel_steps = self.callback_handler.train_dataloader = steps
        return model, steps

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Return the same loader, which is at its saved position already."""
        if self._train_loader is None:
            return super().get_resumed_dataloader(dataloader, num_batches)
        self._load_rng_state(self._checkpoint)  # The first batch's collator may draw from it.
        return dataloader

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Restore the generators only once, since a second time would undo the first draws."""
        if not self._rng_restored:
            super()._load_rng_state(checkpoint)
        self._rng_restored = self._train_loader is not None

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # It is written first, so that any checkpoint with a trainer's state has it.
        if self._train_loader is not None:
            state = self._state_to_save(self._train_loader)  # All ranks take part in this.
            if self.args.should_save:
                name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
                folder = Path(self._get_output_dir(trial=trial), name)
                folder.mkdir(parents=True, exist_ok=True)
                (folder / STATE_FILE).write_text(json.dumps(state))
        super()._save_checkpoint(model, trial)

    def _state_to_save(self, loader: TrainLoader) -> dict[str, Any]:
        if self._parallel_steps is None:
            return merged_with_other_ranks(loader.state_dict())
        state, skip = self._parallel_steps.position()
        state = merged_with_other_ranks(state)
        if not skip:
            return state
        return state | {_PART_OF_A_BATCH: {"steps": skip, "sizes": self._batch_sizes(loader)}}

    def _batch_sizes(self, loader: TrainLoader) -> dict[str, Any]:
        """Return the sizes that decide which samples the first steps of a batch have."""
        sizes = {"batch_size": loader.batch_size, "world_size": self.args.world_size}
        return sizes | {"sp_size": self.get_sp_size()}

    def _read_checkpoint(self, loader: TrainLoader) -> _Saved | None:
        if self._checkpoint is None or self.args.ignore_data_skip:
            return None
        progress = json.loads(Path(self._checkpoint, TRAINER_STATE_NAME).read_text())
        path = Path(self._checkpoint, STATE_FILE)
        if not path.exists():
            return _Saved(self._start_of(progress["epoch"], loader), 0, progress["global_step"])
        state = json.loads(path.read_text())
        part = state.pop(_PART_OF_A_BATCH, None)
        if part is not None and part["sizes"] != self._batch_sizes(loader):
            raise StateError(
                f"{self._checkpoint} was saved when sequence parallelism had trained on a part of "
                f"a batch, so it resumes only with {part['sizes']}. Resume with those, or from a "
                "step that is a multiple of sp_size in its epoch."
            )
        return _Saved(state, part["steps"] if part else 0, progress["global_step"])

    def _start_of(self, epoch: float, loader: TrainLoader) -> dict[str, Any]:
        """Return the state for a plain ``Trainer``'s checkpoint, if that is between two epochs."""
        # Of data with no length, the trainer's epoch is the part of max_steps that is done.
        if not (has_length(self.train_dataset) and float(epoch).is_integer()):
            raise StateError(
                f"{self._checkpoint} has no {STATE_FILE}, as it was saved without TrainerMixin, so "
                "the samples that are left of its epoch are unknown. Resume from the end of an "
                "epoch, finish this one with the plain Trainer, or set ignore_data_skip=True to "
                "start it again."
            )
        loader.start_epoch(int(epoch))
        return loader.state_dict()
