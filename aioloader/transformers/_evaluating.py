"""Evaluating so that each sample counts once, in the predictions and in the loss."""

import functools
import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from aioloader.accelerate._evaluation import EvalLoader
from aioloader.transformers._base import IGNORED_LABEL, BeforeTrainer


class _Kept(NamedTuple):
    """An evaluation loader that is kept for the next evaluation."""

    made_from: tuple[int, int, int]
    """The ids of its dataset and collator, and its batch size."""
    loader: EvalLoader


class EvaluatingMixin(BeforeTrainer):  # type: ignore[misc]
    """The part of ``TrainerMixin`` that owns the evaluation loaders and gathers their results."""

    gather_function: Callable[[Any], Any]
    _kept_loaders: Mapping[str, _Kept] = MappingProxyType({})
    """The loaders whose workers persist, by the trainer's key."""

    def _persistent_loader(
        self, key: str, dataset: Any, batch_size: int, build: Callable[[], EvalLoader]
    ) -> EvalLoader:
        """Return the loader that is kept for a key, or replace it if it has other data.

        The trainer's own cache has one key for every dataset that ``evaluate`` is given.
        """
        kept = dict(self._kept_loaders)  # The class's own is shared by all trainers.
        self._kept_loaders = kept
        # The loader refers to both objects, so no other can take their ids.
        made_from = id(dataset), id(self.data_collator), batch_size
        if key in kept and kept[key].made_from != made_from:
            kept.pop(key).loader.close()
        if key not in kept:
            kept[key] = _Kept(made_from, build())
        return kept[key].loader

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        """Evaluate, and end the loader's workers unless they are to persist."""
        if not isinstance(dataloader, EvalLoader):
            return super().evaluation_loop(dataloader, *args, **options)
        before = self.gather_function
        if self.accelerator.num_processes > 1:
            self.gather_function = functools.partial(self._gather_once, dataloader)
        try:
            return super().evaluation_loop(dataloader, *args, **options)
        finally:
            self.gather_function = before
            if all(dataloader is not kept.loader for kept in self._kept_loaders.values()):
                dataloader.close()

    def _gather_once(self, loader: EvalLoader, values: Any) -> Any:
        """Gather a step's values from all ranks, without those of repeated samples."""
        gathered = loader.gather(values, self.args.eval_use_gather_object)
        if isinstance(gathered, list) and torch.is_tensor(values) and values.ndim == 1:
            # The trainer joins lists item by item, which would cut all losses to a short step's.
            return torch.stack([value.to(values.device) for value in gathered])
        return gathered

    def prediction_step(self, *args: Any, **options: Any) -> tuple[Any, Any, Any]:
        """Predict, and under context parallelism join the losses of a sequence's parts."""
        loss, logits, labels = super().prediction_step(*args, **options)
        loader = self._evaluating_loader()
        if loader is None or loss is None or self.get_cp_size() == 1:
            return loss, logits, labels
        if logits is not None:
            raise ValueError(
                "Under context parallelism each rank has the logits of a part of each sequence, "
                "so there are no predictions to gather. Set prediction_loss_only=True, or "
                "predict without cp_size."
            )
        by_group = self.accelerator.gather(loss).view(loader.share.world_size, -1)
        return by_group[loader.share.rank].mean(), logits, labels

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        """Count the labels that a loss is divided by, without those of repeated samples."""
        loader = self._evaluating_loader()
        if loader is None or not (loader.remainder and self.args.average_tokens_across_devices):
            return super()._get_num_items_in_batch(batch_samples, device)
        share = loader.share
        real_ranks = math.ceil(loader.remainder / share.batch_size)
        if share.rank >= real_ranks:  # This rank's batch is all repeats.
            batch_samples = [_without_labels(batch) for batch in batch_samples]
        count = super()._get_num_items_in_batch(batch_samples, device)
        if count is None or real_ranks == share.world_size:
            return count
        # The trainer scales each loss for a mean over all ranks, but only the real ones count.
        return count * share.world_size / real_ranks

    def _evaluating_loader(self) -> EvalLoader | None:
        loader = self.accelerator.gradient_state.active_dataloader
        return loader if isinstance(loader, EvalLoader) else None


def _without_labels(batch: Any) -> dict[str, Any]:
    blank = dict(batch)
    for name in ("labels", "shift_labels"):
        if torch.is_tensor(batch.get(name)):
            blank[name] = torch.full(batch[name].shape, IGNORED_LABEL, device=batch[name].device)
    return blank
