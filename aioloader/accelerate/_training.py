"""The training loader for Accelerate."""

from typing import Any

from aioloader._loader import DataLoader
from aioloader.accelerate._prepared import (
    PreparedLoader,
    batch_size_per_rank,
    keep_batches_even,
    with_defaults,
)


def train_loader(
    accelerator: Any, dataset: Any, batch_size: int = 1, shuffle: Any = None, **options: Any
) -> DataLoader:
    """Return a loader of this rank's share, with batches on the accelerator's device.

    Its state is part of ``accelerator.save_state`` and ``load_state``, and
    ``accelerator.accumulate`` steps the optimizer on an epoch's last batch. A scheduler that is
    prepared after ``len(loader)`` or ``count_steps()`` was read counts this rank's steps, so it
    moves once for each step of the optimizer. The other arguments are those of
    ``aioloader.DataLoader``.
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
    loader._attach(accelerator)
    keep_batches_even(loader, accelerator)
    accelerator.register_for_checkpointing(loader)
    return loader


class _TrainLoader(PreparedLoader):
    _older_schedulers: list[Any] | None = None
    """The schedulers that were prepared before the steps were first counted, if they have been."""

    def __len__(self) -> int:
        steps = super().__len__()
        self._note_count()
        return steps

    def count_steps(self) -> int:
        steps = super().count_steps()
        self._note_count()
        return steps

    def __iter__(self) -> Any:
        self._pace_schedulers()
        # All ranks must agree on the last batch, and a stream's end is found by reading ahead.
        knows_end = self._settings.in_order and not self._is_iterated()
        with self._reporting():
            for batch in super().__iter__():
                self.end_of_dataloader = knows_end and self._epochs.state().done
                yield self._checked(batch)

    def _is_iterated(self) -> bool:
        return self._epochs.state().order in ("stream", "sampler")

    def _note_count(self) -> None:
        if self._older_schedulers is None:
            self._older_schedulers = list(self.accelerator._schedulers)

    def _pace_schedulers(self) -> None:
        """Make each schedule that was sized from this loader move once for each step.

        Accelerate moves a scheduler once for each process, because it expects a size from a
        loader that is not sharded yet. This one is. A schedule that cannot have its size from here
        was written for Accelerate's rule, and keeps it.
        """
        if self._older_schedulers is None:
            return
        for scheduler in self.accelerator._schedulers:
            if scheduler not in self._older_schedulers:
                scheduler.split_batches = True
