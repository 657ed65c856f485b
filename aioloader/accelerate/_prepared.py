"""What a loader must do and know to stand in for one that Accelerate has prepared."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from aioloader._dataset_parts import is_packed
from aioloader._loader import DataLoader
from aioloader.accelerate._checks import CONTEXT_PARALLELISM, check_version, refuse_shared_rows


class PreparedLoader(DataLoader):
    """The base of the training and evaluation loaders, which Accelerate takes for its own.

    ``accelerator.prepare`` only understands torch's loaders. The loader that it returns registers
    itself with Accelerate's ``GradientState`` during a pass, and has ``end_of_dataloader`` and
    ``remainder``. From those, ``accumulate`` knows when to step the optimizer early, and
    ``gather_for_metrics`` which samples to drop. This class does the same.
    """

    accelerator: Any
    check_batch: Callable[[Any], None] | None = None
    """Sees each batch on the consumer's thread, and may change it or raise to refuse it."""
    end_of_dataloader = False
    """Whether the batch that was just delivered is the last of its pass."""
    remainder = -1
    """How many samples of this global batch are not repeats. 0 is all, and -1 unknown."""

    def __aiter__(self) -> NoReturn:
        raise TypeError("Iterate an Accelerate loader with a plain for, as its steps block.")

    def gather(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Gather as ``gather_for_metrics`` does, and drop the repeats wherever they are.

        Accelerate's own drops only those at the end of the last step.
        """
        from accelerate.utils import gather_object, recursively_apply

        try:
            recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
        except TypeError:  # Something in it is no tensor, so it has to be pickled.
            use_gather_object = True
        if use_gather_object:
            return self._without_repeats(gather_object(input_data))
        return recursively_apply(self._without_repeats, self.accelerator.gather(input_data))

    def _without_repeats(self, values: Any) -> Any:
        """Return the real samples' part of a list or a tensor that all ranks have gathered."""
        raise NotImplementedError

    def _attach(self, accelerator: Any, *, even_batches: bool) -> None:
        """Tie a new loader to its accelerator."""
        check_version("accelerate")
        self.accelerator = accelerator
        has_one_model = processes_per_model(accelerator) == accelerator.num_processes
        self._controls.fit_to_job(even_batches=even_batches, ranks_share_one_model=has_one_model)
        config = accelerator.parallelism_config
        if config is not None and config.cp_enabled and is_packed(self.dataset):
            self.check_batch = functools.partial(refuse_shared_rows, reason=CONTEXT_PARALLELISM)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """Be Accelerate's active loader for the length of a pass."""
        self.end_of_dataloader = False
        self.accelerator.gradient_state._add_dataloader(self)
        try:
            yield
        finally:
            self.accelerator.gradient_state._remove_dataloader(self)

    @contextlib.contextmanager
    def _gathering(self, *, stands_in: bool) -> Iterator[None]:
        """If it ``stands_in``, put ``gather`` in place of the accelerator's ``gather_for_metrics``.

        The pass of another loader may run meanwhile, as an evaluation does, and gets the original.
        """
        if not stands_in:
            yield
            return
        accelerator = self.accelerator
        original = accelerator.gather_for_metrics

        def gather_for_metrics(*args: Any, **options: Any) -> Any:
            if accelerator.gradient_state.active_dataloader is self:
                return self.gather(*args, **options)
            return original(*args, **options)

        accelerator.gather_for_metrics = gather_for_metrics
        try:
            yield
        finally:
            accelerator.gather_for_metrics = original

    def _checked(self, batch: Any) -> Any:
        if self.check_batch is not None:
            self.check_batch(batch)
        return batch


def picked(values: Any, places: list[int]) -> Any:
    """Return some items of a gathered list, or rows of a gathered tensor."""
    if isinstance(values, list):
        return [values[place] for place in places]
    return values[places]


def processes_per_model(accelerator: Any) -> int:
    """Return the size of a tensor- or context-parallel group, whose ranks take the same batches."""
    config = accelerator.parallelism_config
    return 1 if config is None else int(config.tp_size * config.cp_size)


def with_defaults(accelerator: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Add the accelerator's data-parallel ranks and its device to a loader's arguments."""
    group = processes_per_model(accelerator)
    return {
        "rank": accelerator.process_index // group,
        "world_size": accelerator.num_processes // group,
        "to_device": accelerator.device if accelerator.device_placement else "cpu",
        **options,
    }


def batch_size_per_rank(accelerator: Any, batch_size: int, world_size: int) -> int:
    """Return one rank's part of a batch size, which under ``split_batches`` is that of all."""
    if not accelerator.split_batches:
        return batch_size
    if batch_size % world_size:
        raise ValueError(
            f"With split_batches, batch_size={batch_size} must divide among {world_size} ranks."
        )
    return batch_size // world_size
