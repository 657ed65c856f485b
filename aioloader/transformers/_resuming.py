"""Counting a run's steps, and saving and resuming the loader's place among them."""

import functools
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length

from aioloader._base.errors import StateError
from aioloader._controls import Position
from aioloader.transformers._base import BeforeTrainer
from aioloader.transformers._train_loader import SequenceParallelSteps, TrainLoader

STATE_FILE = "loader_state.json"

_PART_OF_A_BATCH = "sequence_parallel"
"""The state file's key for the steps that sequence parallelism has made of the next batch."""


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
            self._resume_at = (position.epoch + 1 if position.done else position.epoch), 0
        if args.max_steps <= 0 and dataloader._controls.has_uneven_epochs:
            return self._counted_values(args, dataloader)
        values = tuple(super().set_initial_training_values(args, dataloader))
        if saved is None or not has_length(dataloader):
            return values
        # The trainer works its position out from the step, which is wrong at another batch size.
        epochs, updates_per_epoch, *counts, max_steps = values
        epoch, batches = self._train_loader.epoch_and_steps(saved.position)
        updates = (batches * self.get_sp_size() + saved.skip) // args.gradient_accumulation_steps
        self._resume_at = epoch, updates * args.gradient_accumulation_steps
        surplus = saved.global_step - (epoch * updates_per_epoch + updates)
        if args.max_steps > 0:
            epochs = math.ceil((max_steps - surplus) / updates_per_epoch)
        else:
            max_steps += surplus
        return epochs, updates_per_epoch, *counts, max_steps

    def _counted_values(self, args: Any, loader: TrainLoader) -> tuple[Any, ...]:
        """Count the steps of each epoch of packed rows or buckets, for ``num_train_epochs``."""
        epochs, per_update = math.ceil(args.num_train_epochs), args.gradient_accumulation_steps
        saved, steps_per_batch = self._saved, self.get_sp_size()
        first = self._resume_at[0] if self._resume_at else 0
        max_steps, most = saved.global_step if saved else 0, 1
        for epoch in range(first, epochs):
            loader.start_epoch(epoch)
            steps, taken = loader.count_steps() * steps_per_batch, 0
            if saved and saved.position.epoch == epoch:
                taken = loader._controls.steps_taken(saved.position) * steps_per_batch
            if saved and epoch == first:
                taken += saved.skip
            wanted = math.ceil(steps * min(1, args.num_train_epochs - epoch))
            max_steps += math.ceil(max(0, wanted - taken) / per_update)
            most = max(most, steps)
        loader.start_epoch(0)
        if saved is not None:
            loader.load_state_dict(saved.state)
        size, updates = self.get_total_train_batch_size(args), math.ceil(most / per_update)
        return epochs, updates, updates * size, max_steps * size, size, most, max_steps

    def _init_training_state(self, *args: Any, **options: Any) -> tuple[int, int]:
        epoch, taken = super()._init_training_state(*args, **options)
        if self._train_loader is None:
            return epoch, taken
        if self._resume_at is None:
            self._train_loader.start_epoch(epoch)
        return self._resume_at or (epoch, 0)

    def _prepare_for_training(self, *args: Any, **options: Any) -> tuple[Any, Any]:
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
        if not self._rng_restored:
            super()._load_rng_state(checkpoint)
        self._rng_restored = self._train_loader is not None

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # It is written first, so that any checkpoint with a trainer's state has it.
        if self._train_loader is not None and self.args.should_save:
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            folder = Path(self._get_output_dir(trial=trial), name)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_FILE).write_text(json.dumps(self._state_to_save(self._train_loader)))
        super()._save_checkpoint(model, trial)

    def _state_to_save(self, loader: TrainLoader) -> dict[str, Any]:
        if self._parallel_steps is None:
            return loader.state_dict()
        state, skip = self._parallel_steps.position()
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
