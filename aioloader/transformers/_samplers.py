"""Following the order that a trainer asks for, or refusing it."""

from collections.abc import Mapping
from typing import Any

import transformers
import xxhash
from accelerate.utils import gather_object
from torch.utils.data import IterableDataset, RandomSampler, SequentialSampler
from transformers.trainer_utils import has_length

from aioloader._controls import has_index
from aioloader._data.api import Subset


def wants_shuffle(
    dataset: Any, sampler_fn: Any, strategy: str, loader_options: Mapping[str, Any]
) -> bool:
    """Tell whether the trainer's order is random and not sequential. Raise if it is neither."""
    if _is_overridden(sampler_fn, dataset, transformers.Trainer._get_train_sampler):
        # A shuffle mode cannot stand in for a sampler that repeats or groups the samples.
        if has_length(dataset):
            sampler = sampler_fn(dataset)
            if sampler is None or _takes_each_once(sampler, len(dataset)):
                return type(sampler) is RandomSampler
        raise ValueError(
            "TrainerMixin cannot follow this trainer's _get_train_sampler. If training relies on "
            "its order, leave TrainerMixin out. Otherwise remove that method, and put the order "
            "in loader_options."
        )
    if strategy not in ("random", "sequential") and "shuffle" not in loader_options:
        raise ValueError(
            f"TrainerMixin cannot use train_sampling_strategy={strategy!r}. Put a shuffle mode, a "
            "sampler or a batch_sampler, such as aioloader.BucketSampler, in loader_options."
        )
    return strategy != "sequential"


def in_evaluation_order(dataset: Any, sampler_fn: Any) -> Any:
    """Return the samples that a subclass's ``_get_eval_sampler`` picks, in its order."""
    if not _is_overridden(sampler_fn, dataset, transformers.Trainer._get_eval_sampler):
        return dataset
    if not (has_index(dataset) and has_length(dataset)):
        raise ValueError(
            "This trainer's _get_eval_sampler cannot order packed rows or a stream, which have no "
            "index. Evaluate on an indexed dataset, or remove that method."
        )
    if (sampler := sampler_fn(dataset)) is None:
        return dataset
    indices = [int(index) for index in sampler]
    if len(set(gather_object([xxhash.xxh3_64_hexdigest(repr(indices).encode())]))) > 1:
        raise ValueError(
            "This trainer's _get_eval_sampler gives another order on each rank. It must give all "
            "ranks the same, which TrainerMixin then divides among them."
        )
    return Subset(dataset, indices)


def _is_overridden(sampler_fn: Any, dataset: Any, original: Any) -> bool:
    if sampler_fn is None or isinstance(dataset, IterableDataset):  # The trainer would not call it.
        return False
    return getattr(sampler_fn, "__func__", None) is not original


def _takes_each_once(sampler: Any, rows: int) -> bool:
    is_permutation = type(sampler) is RandomSampler and not sampler.replacement
    return (is_permutation or type(sampler) is SequentialSampler) and len(sampler) == rows
