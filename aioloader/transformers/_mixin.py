"""``TrainerMixin``, which builds a trainer's loaders from its arguments.

Its other jobs are in the classes that it inherits from, one to a file: resuming, evaluating, packed
rows, and TRL. Their methods override the ``Trainer`` methods of the same names, where it has them.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import transformers
import xxhash
from accelerate.utils import gather_object
from torch.utils.data import IterableDataset, RandomSampler, SequentialSampler
from transformers.trainer_utils import has_length

from aioloader._dataset import Subset
from aioloader._dataset_parts import can_shuffle, has_index, is_ours_with_no_index, is_packed
from aioloader._loader import DataLoader
from aioloader.accelerate._evaluation import EvalLoader
from aioloader.transformers._evaluating import EvaluatingMixin
from aioloader.transformers._packing import PackedRowsMixin
from aioloader.transformers._resuming import ResumingMixin, TrainLoader
from aioloader.transformers._trl import TrlMixin

_FOR_EVALUATION = (
    "num_workers",
    "timeout",
    "worker_init_fn",
    "prefetch_factor",
    "concurrency",
    "max_buffer_bytes",
    "executor",
    "start_method",
)
"""The ``loader_options`` that evaluation takes too. None of them changes which samples come."""


class TrainerMixin(TrlMixin, ResumingMixin, EvaluatingMixin, PackedRowsMixin):
    """Put this before ``Trainer`` in a class's bases, and aioloader loads its data.

    The batch sizes, collator, workers, seed and ranks come from the trainer's own arguments. Each
    checkpoint holds the loader's state, so a run resumes in mid-epoch with no replay, on any
    number of ranks. Evaluation takes each sample once, in order. The documents of a packed row do
    not attend to each other. It also goes before TRL's ``SFTTrainer`` and ``DPOTrainer``.
    """

    loader_options: Mapping[str, Any] = MappingProxyType({})
    """More arguments for the training ``DataLoader``, which win over the trainer's."""

    train_dataset: Any

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        bases = cls.__mro__
        if transformers.Trainer in bases[: bases.index(TrainerMixin)]:
            raise TypeError(f"Put TrainerMixin before Trainer in the bases of {cls.__name__}.")

    def _validate_args(self) -> None:
        # The trainer wants max_steps of any data with no length, but the loader may count it.
        dataset = self._own_dataset(self.train_dataset)
        self.train_dataset = None if is_ours_with_no_index(dataset) else dataset
        try:
            super()._validate_args()
        finally:
            self.train_dataset = dataset

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> DataLoader:
        """Return our loader. The trainer builds all of its loaders through this method."""
        options = self._loader_arguments(dataset, description, is_training=is_training)
        loader: TrainLoader | EvalLoader
        if is_training:
            loader = self._new_train_loader(dataset, batch_size, sampler_fn, options)
        else:
            loader = self._eval_loader(dataset, batch_size, sampler_fn, options, dataloader_key)
        if is_packed(dataset):
            loader.check_batch = self._check_documents
        return loader

    def _loader_arguments(
        self, dataset: Any, description: str, *, is_training: bool
    ) -> dict[str, Any]:
        """Translate the trainer's arguments that hold for training and evaluation alike."""
        args = self.args
        collator = self._collator_for(dataset, description)
        if is_packed(dataset):
            collator = self._packed_collator(collator, is_training=is_training)
        # The ranks of one tensor- or context-parallel group take the same batches.
        group = self.get_tp_size() * self.get_cp_size()
        spawns = args.dataloader_multiprocessing_context in ("spawn", "forkserver")
        return {
            "collate_fn": collator,
            "num_workers": args.dataloader_num_workers,
            "prefetch_factor": args.dataloader_prefetch_factor or 2,
            "start_method": "spawn" if spawns else None,
            "persistent_workers": args.dataloader_persistent_workers,
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "rank": args.process_index // group,
            "world_size": args.world_size // group,
            "to_device": args.device if args.dataloader_pin_memory else "cpu",
        }

    def _new_train_loader(
        self, dataset: Any, batch_size: int, sampler_fn: Any, options: dict[str, Any]
    ) -> TrainLoader:
        args = self.args
        users_options = dict(self.loader_options)
        if self.accelerator.split_batches:
            raise ValueError("TrainerMixin takes a batch size for each rank: unset split_batches.")
        if users_options.get("batch_sampler") is None:
            options |= {"batch_size": batch_size, "drop_last": args.dataloader_drop_last}
            if users_options.get("sampler") is None:
                strategy = args.train_sampling_strategy
                shuffles = _wants_shuffle(dataset, sampler_fn, strategy, users_options)
                options["shuffle"] = shuffles and can_shuffle(dataset)
        loader = TrainLoader(dataset, **(options | users_options))
        loader._controls.fit_to_job(
            even_batches=self.accelerator.even_batches,
            ranks_share_one_model=options["world_size"] == 1,
        )
        return loader

    def _eval_loader(
        self,
        dataset: Any,
        batch_size: int,
        sampler_fn: Any,
        options: dict[str, Any],
        key: str | None,
    ) -> EvalLoader:
        options |= {
            name: value for name, value in self.loader_options.items() if name in _FOR_EVALUATION
        }
        dataset = _in_evaluation_order(dataset, sampler_fn)

        def build() -> EvalLoader:
            # The trainer counts a batch's mean loss for each of its samples.
            return EvalLoader(self.accelerator, dataset, batch_size, options, keeps_batches=True)

        if key is None or not self.args.dataloader_persistent_workers:
            return build()
        return self._persistent_loader(key, dataset, batch_size, build)


def _wants_shuffle(
    dataset: Any, sampler_fn: Any, strategy: str, loader_options: Mapping[str, Any]
) -> bool:
    """Return whether the trainer's order is random, or else sequential. Raise if it is neither."""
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


def _in_evaluation_order(dataset: Any, sampler_fn: Any) -> Any:
    """Return the samples that a subclass's ``_get_eval_sampler`` picks, in its order."""
    if not _is_overridden(sampler_fn, dataset, transformers.Trainer._get_eval_sampler):
        return dataset
    if not (has_index(dataset) and has_length(dataset)):
        raise ValueError(
            "This trainer's _get_eval_sampler cannot order packed rows or a stream, which have no "
            "index. Evaluate on an indexed dataset, or remove that method."
        )
    sampler = sampler_fn(dataset)
    if sampler is None:
        return dataset
    indices = [int(index) for index in sampler]
    digest = xxhash.xxh3_64_hexdigest(repr(indices).encode())
    digests_of_all_ranks = gather_object([digest])
    if len(set(digests_of_all_ranks)) > 1:
        raise ValueError(
            "This trainer's _get_eval_sampler gives another order on each rank. It must give all "
            "ranks the same, which TrainerMixin then divides among them."
        )
    return Subset(dataset, indices)


def _is_overridden(sampler_fn: Any, dataset: Any, original: Any) -> bool:
    """Return whether the trainer would take its order from a subclass's sampler method."""
    if sampler_fn is None or isinstance(dataset, IterableDataset):  # The trainer would not call it.
        return False
    return getattr(sampler_fn, "__func__", None) is not original


def _takes_each_once(sampler: Any, rows: int) -> bool:
    is_permutation = type(sampler) is RandomSampler and not sampler.replacement
    return (is_permutation or type(sampler) is SequentialSampler) and len(sampler) == rows
