"""What a loader must do and know to stand in for one that Accelerate has prepared."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from aioloader._controls import is_packed
from aioloader._loader import DataLoader
from aioloader.accelerate._documents import CONTEXT_PARALLELISM, refuse_shared_rows
from aioloader.accelerate._versions import check_version


class PreparedLoader(DataLoader):
    """Tells Accelerate's ``GradientState`` about the pass, as a prepared loader does."""

    accelerator: Any
    check_batch: Callable[[Any], None] | None = None
    """Sees each batch on the consumer's thread, and may change it or raise to refuse it."""
    end_of_dataloader = False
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
        except TypeError:
            use_gather_object = True
        if use_gather_object:
            return self._without_repeats(gather_object(input_data))
        return recursively_apply(self._without_repeats, self.accelerator.gather(input_data))

    def _without_repeats(self, values: Any) -> Any:
        """Return the real samples' part of a list or a tensor that all ranks have gathered."""
        raise NotImplementedError

    def _attach(self, accelerator: Any, *, even_batches: bool) -> None:
        check_version("accelerate")
        self.accelerator = accelerator
        has_one_model = with_defaults(accelerator, {})["world_size"] == 1
        self._controls.fit_to_job(even_batches=even_batches, ranks_share_one_model=has_one_model)
        config = accelerator.parallelism_config
        if config is not None and config.cp_enabled and is_packed(self.dataset):
            self.check_batch = functools.partial(refuse_shared_rows, reason=CONTEXT_PARALLELISM)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        self.end_of_dataloader = False
        self.accelerator.gradient_state._add_dataloader(self)
        try:
            yield
        finally:
            self.accelerator.gradient_state._remove_dataloader(self)

    @contextlib.contextmanager
    def _gathering(self, *, stands_in: bool) -> Iterator[None]:
        """Put ``gather`` in place of ``gather_for_metrics``, except in another loader's pass."""
        if not stands_in:
            yield
            return
        accelerator, before = self.accelerator, self.accelerator.gather_for_metrics

        def gather_for_metrics(*args: Any, **options: Any) -> Any:
            is_active = accelerator.gradient_state.active_dataloader is self
            return (self.gather if is_active else before)(*args, **options)

        accelerator.gather_for_metrics = gather_for_metrics
        try:
            yield
        finally:
            accelerator.gather_for_metrics = before

    def _checked(self, batch: Any) -> Any:
        if self.check_batch is not None:
            self.check_batch(batch)
        return batch


def picked(values: Any, places: list[int]) -> Any:
    """Return some items of a gathered list, or rows of a gathered tensor."""
    return [values[at] for at in places] if isinstance(values, list) else values[places]


def with_defaults(accelerator: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Add the accelerator's data-parallel ranks and its device to a loader's arguments."""
    # The ranks of one tensor- or context-parallel group take the same batches.
    config = accelerator.parallelism_config
    group = 1 if config is None else config.tp_size * config.cp_size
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
