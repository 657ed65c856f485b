"""The training loader for Accelerate."""

from collections.abc import Iterator
from typing import Any

from aioloader._loader import DataLoader
from aioloader.accelerate._prepared import (
    PreparedLoader,
    batch_size_per_rank,
    picked,
    with_defaults,
)
from aioloader.accelerate._saved_shares import SavedShares


def train_loader(
    accelerator: Any, dataset: Any, batch_size: int = 1, shuffle: Any = None, **options: Any
) -> DataLoader:
    """Return a loader of this rank's share, with batches on the accelerator's device.

    Its state is part of ``accelerator.save_state`` and ``load_state``, and
    ``accelerator.accumulate`` steps the optimizer on an epoch's last batch. As with torch's
    loader, ``len(loader)`` counts the batches of all ranks before ``accelerator.prepare``, and this
    rank's after it. The other arguments are those of ``aioloader.DataLoader``.
    """
    config = accelerator.parallelism_config
    if config is not None and config.sp_enabled:
        raise ValueError(
            "train_loader cannot feed sequence parallelism, since Accelerate splits the sequences "
            "of torch's loaders only. Use aioloader.transformers.TrainerMixin, or torch's loader."
        )
    options = with_defaults(accelerator, options)
    if options.get("batch_sampler") is None:
        batch_size = batch_size_per_rank(accelerator, batch_size, options["world_size"])
    loader = _TrainLoader(dataset, batch_size, shuffle, **options)
    loader._attach(accelerator, even_batches=accelerator.even_batches)
    loader._controls.refuse_unequal_steps()
    SavedShares(accelerator, loader)
    return loader


class _TrainLoader(PreparedLoader):
    """A loader under which a schedule that is sized from it lasts for the whole training.

    Accelerate moves a prepared scheduler once for each process at every step, because it expects
    the schedule's size to come from a loader that is not sharded yet. Ours is sharded from the
    start, so there are two cases:

    - The script reads ``len`` before ``prepare``. It then gets the unsharded length.
    - The script sizes its schedule from this rank's steps: from ``len`` after ``prepare``, or from
      ``count_steps``. The schedulers that it prepares afterwards are made to move once a step.
    """

    _has_started = False
    _gave_unsharded_length = False
    _older_schedulers: list[Any] | None = None
    """The schedulers prepared before this rank's steps were counted, or ``None`` until then."""
    _step_samples = 0
    """How many samples this rank's latest batch has."""
    _step_repeats = 0
    """How many of those, at the end of the batch, only even out the ranks."""

    def __len__(self) -> int:
        steps = super().__len__()
        if not self._awaits_prepare():
            self._note_count()
            return steps
        self._gave_unsharded_length = True
        processes = self.accelerator.num_processes
        if self._controls.is_iterated or self._controls.world_size != processes:
            return int(steps * processes)  # The data has no exact length for a single rank.
        return self._controls.unsharded_length()

    def count_steps(self) -> int:
        # Where there is a length, the base class would ask our own __len__, which may be unsharded.
        steps = super().count_steps() if self._controls.has_uneven_epochs else super().__len__()
        self._note_count()
        return steps

    def __iter__(self) -> Any:
        self._controls.refuse_unequal_steps()  # A loaded state may have changed how ranks share.
        if not self._has_started:
            self._refuse_unprepared_scheduler()
        self._has_started = True
        self._pace_schedulers()
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        # All ranks must agree on the last batch, and a stream's end is found by reading ahead.
        knows_end = self._controls.knows_last_batch
        has_peers = self.accelerator.num_processes > 1
        with self._reporting():
            samples_before, repeats_before = self._delivered()
            for batch in super().__iter__():
                self.end_of_dataloader = knows_end and self._controls.position().done
                samples, repeats = self._delivered()
                self._step_samples = samples - samples_before
                self._step_repeats = repeats - repeats_before
                samples_before, repeats_before = samples, repeats
                # Only the last batch can have repeats, and only if there are other ranks.
                with self._gathering(stands_in=self.end_of_dataloader and has_peers):
                    yield self._checked(batch)

    def _without_repeats(self, values: Any) -> Any:
        from accelerate.utils import gather_object

        real = self._step_samples - self._step_repeats
        is_real = gather_object([place < real for place in range(self._step_samples)])
        if len(values) != len(is_real):  # They are not one for each sample, as a mean loss is not.
            return values
        return picked(values, [place for place, kept in enumerate(is_real) if kept])

    def _awaits_prepare(self) -> bool:
        """Return whether ``prepare`` is still to come, and will make a scheduler move faster."""
        accelerator = self.accelerator
        if accelerator._models or accelerator._optimizers or self._has_started:
            return False
        if accelerator.num_processes == 1 or accelerator.split_batches:
            return False
        return bool(accelerator.step_scheduler_with_optimizer)

    def _note_count(self) -> None:
        """Note that the script has this rank's steps, and may size later schedules from them."""
        if self._older_schedulers is None:
            self._older_schedulers = list(self.accelerator._schedulers)

    def _pace_schedulers(self) -> None:
        """Make the schedulers that were sized from this rank's steps move once a step."""
        if self._older_schedulers is None or self._gave_unsharded_length:
            return
        for scheduler in self.accelerator._schedulers:
            if scheduler not in self._older_schedulers:
                scheduler.split_batches = True  # This is all that the flag means to a scheduler.

    def _refuse_unprepared_scheduler(self) -> None:
        if not self._gave_unsharded_length or self.accelerator._schedulers:
            return
        optimizers = self.accelerator._optimizers
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        if any("initial_lr" in group for group in groups):  # Each of torch's schedulers sets it.
            raise ValueError(
                "len(loader) was read before accelerator.prepare, when it counts the batches of "
                "all ranks, but the scheduler was not prepared, so it may be too long for this "
                "rank. Pass the scheduler to prepare, or read len(loader) only after prepare."
            )
