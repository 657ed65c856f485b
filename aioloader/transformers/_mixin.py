"""The methods of ``Trainer`` that build its loaders, and save and resume their position."""

import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length
from transformers.utils.generic import is_flash_attention_requested

from aioloader._datasets.adapters import is_indexed
from aioloader._datasets.composed import ComposedDataset
from aioloader._datasets.packing import PackNode
from aioloader._datasets.streams import Stream
from aioloader._loader import DataLoader
from aioloader._order import Shuffle
from aioloader._pipeline.devices import as_tensors
from aioloader.accelerate import eval_loader
from aioloader.transformers._packing import PackedCollator, isolates_documents

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object

STATE_FILE = "loader_state.json"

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


class TrainerMixin(_Trainer):  # type: ignore[misc]
    """Put this before ``Trainer`` in a class's bases, and aioloader loads its data.

    The batch sizes, collator, workers, seed and ranks come from the trainer's own arguments. Each
    checkpoint holds the loader's state, so a run resumes in mid-epoch with no replay, on any
    number of ranks. Evaluation takes each sample once, in order. The documents of a packed row do
    not attend to each other.
    """

    loader_options: Mapping[str, Any] = MappingProxyType({})
    """More arguments for the training ``DataLoader``, which win over the trainer's."""

    train_dataset: Any
    _train_loader: "_TrainLoader | None" = None
    _checkpoint: str | None = None
    _resume_at: tuple[int, int] | None = None
    """The epoch, and the batches already taken in it, that the loaded state stands for."""
    _rng_restored = False
    _isolates: bool | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        bases = cls.__mro__
        if transformers.Trainer in bases[: bases.index(TrainerMixin)]:
            raise TypeError(f"Put TrainerMixin before Trainer in the bases of {cls.__name__}.")

    def _validate_args(self) -> None:
        # The trainer wants max_steps of any data with no length, but packed rows can be counted.
        dataset = self.train_dataset
        self.train_dataset = None if isinstance(dataset, ComposedDataset) else dataset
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
        args = self.args
        # The ranks of one tensor- or context-parallel group take the same batches.
        group = self.get_tp_size() * self.get_cp_size()
        options = {
            "collate_fn": self._collator_for(dataset, description),
            "num_workers": args.dataloader_num_workers,
            "prefetch_factor": args.dataloader_prefetch_factor or 2,
            "start_method": "fork"
            if args.dataloader_multiprocessing_context == "fork"
            else "spawn",
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "rank": args.process_index // group,
            "world_size": args.world_size // group,
            "to_device": args.device if args.dataloader_pin_memory else "cpu",
        }
        if is_training:
            return self._new_train_loader(dataset, batch_size, options)
        options |= {key: one for key, one in self.loader_options.items() if key in _FOR_EVALUATION}
        loader = eval_loader(self.accelerator, dataset, batch_size, **options)
        if dataloader_key is not None and args.dataloader_persistent_workers:
            kept = getattr(self, "_eval_dataloaders", {})
            self._eval_dataloaders = kept | {dataloader_key: loader}
        return loader

    def _collator_for(self, dataset: Any, description: str) -> Any:
        collator = self._get_collator_with_removed_columns(self.data_collator, description)
        config = getattr(self.model, "config", None)
        if not (_is_packed(dataset) and isinstance(config, transformers.PreTrainedConfig)):
            return collator
        # DataParallel would cut the list of boundaries up as if it were a batch.
        flash = is_flash_attention_requested(config) and self.args.n_gpu <= 1
        # A sharded model cannot run before the trainer has wrapped it.
        sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled or self.get_tp_size() > 1
        if self._isolates is None and not sharded:
            with self.accelerator.autocast():
                self._isolates = isolates_documents(self.model, flash=flash)
        return PackedCollator(collator, flash, self._isolates is not False)

    def _new_train_loader(self, dataset: Any, batch_size: int, options: Any) -> "_TrainLoader":
        args = self.args
        if self.accelerator.split_batches:
            raise ValueError("TrainerMixin takes a batch size for each rank: unset split_batches.")
        if self.loader_options.get("batch_sampler") is None:
            options |= {"batch_size": batch_size, "drop_last": args.dataloader_drop_last}
            if self.loader_options.get("sampler") is None:
                options["shuffle"] = self._shuffles() and _can_shuffle(dataset)
        return _TrainLoader(dataset, **options | dict(self.loader_options))

    def _shuffles(self) -> bool:
        strategy = self.args.train_sampling_strategy
        overridden = type(self)._get_train_sampler is not transformers.Trainer._get_train_sampler
        if "shuffle" not in self.loader_options and (
            overridden or strategy not in ("random", "sequential")
        ):
            asked = "_get_train_sampler" if overridden else f"train_sampling_strategy={strategy!r}"
            raise ValueError(
                f"TrainerMixin cannot use {asked}. Put a shuffle mode, a sampler or a "
                "batch_sampler, such as aioloader.BucketSampler, in loader_options."
            )
        return bool(strategy != "sequential")

    def _inner_training_loop(self, *args: Any, **options: Any) -> Any:
        self._checkpoint = options.get("resume_from_checkpoint")
        self._resume_at, self._rng_restored = None, False
        try:
            return super()._inner_training_loop(*args, **options)
        finally:
            if self._train_loader is not None:
                self._train_loader.close()

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        """Evaluate, and end the loader's workers unless they are to persist."""
        try:
            return super().evaluation_loop(dataloader, *args, **options)
        finally:
            if isinstance(dataloader, DataLoader) and not self.args.dataloader_persistent_workers:
                dataloader.close()

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """Load the checkpoint's state, and count the epochs and steps that are left after it."""
        if not isinstance(dataloader, _TrainLoader):
            self._train_loader = None
            return tuple(super().set_initial_training_values(args, dataloader))
        self._train_loader = dataloader
        if (state := self._stored_state()) is not None:
            dataloader.load_state_dict(state)
            self._resume_at = state["epoch"] + state["done"], 0
        if args.max_steps <= 0 and dataloader.has_uneven_epochs:
            return self._counted_values(args, dataloader, state)
        values = tuple(super().set_initial_training_values(args, dataloader))
        if state is None or not has_length(dataloader):
            return values
        # The trainer works its position out from the step, which is wrong at another batch size.
        epochs, updates_per_epoch, *counts, max_steps = values
        epoch, taken = self._train_loader.position(state)
        updates = taken // args.gradient_accumulation_steps
        self._resume_at = epoch, updates * args.gradient_accumulation_steps
        surplus = self._stored_step() - (epoch * updates_per_epoch + updates)
        if args.max_steps > 0:
            epochs = math.ceil((max_steps - surplus) / updates_per_epoch)
        else:
            max_steps += surplus
        return epochs, updates_per_epoch, *counts, max_steps

    def _counted_values(self, args: Any, loader: "_TrainLoader", state: Any) -> tuple[Any, ...]:
        """Count the steps of each epoch of packed rows or buckets, for ``num_train_epochs``."""
        epochs, per_update = math.ceil(args.num_train_epochs), args.gradient_accumulation_steps
        first = self._resume_at[0] if self._resume_at else 0
        max_steps, most = self._stored_step() if state else 0, 1
        for epoch in range(first, epochs):
            DataLoader.set_epoch(loader, epoch)
            steps = loader.count_steps()
            taken = (
                state["position"] // loader.step_size if state and state["epoch"] == epoch else 0
            )
            wanted = math.ceil(steps * min(1, args.num_train_epochs - epoch))
            max_steps += math.ceil(max(0, wanted - taken) / per_update)
            most = max(most, steps)
        DataLoader.set_epoch(loader, 0)
        if state is not None:
            loader.load_state_dict(state)
        size, updates = self.get_total_train_batch_size(args), math.ceil(most / per_update)
        return epochs, updates, updates * size, max_steps * size, size, most, max_steps

    def _init_training_state(self, *args: Any, **options: Any) -> tuple[int, int]:
        epoch, taken = super()._init_training_state(*args, **options)
        if self._train_loader is None:
            return epoch, taken
        if self._resume_at is None:
            DataLoader.set_epoch(self._train_loader, epoch)
        return self._resume_at or (epoch, 0)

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
            (folder / STATE_FILE).write_text(json.dumps(self._train_loader.state_dict()))
        super()._save_checkpoint(model, trial)

    def _stored_state(self) -> Any:
        if self._checkpoint is None or self.args.ignore_data_skip:
            return None
        if (path := Path(self._checkpoint, STATE_FILE)).exists():
            return json.loads(path.read_text())
        warnings.warn(
            f"{self._checkpoint} has no {STATE_FILE}, as it was saved without TrainerMixin. "
            "The data goes on from the start of an epoch.",
            stacklevel=2,
        )
        return None

    def _stored_step(self) -> int:
        path = Path(str(self._checkpoint), transformers.trainer.TRAINER_STATE_NAME)
        return int(json.loads(path.read_text())["global_step"])


class _TrainLoader(DataLoader):
    _checks_sharding = False

    def __init__(self, dataset: Any, **options: Any) -> None:
        self._collate_here: Callable[[Any], Any] | None = None
        if options["num_workers"] == 0 and not options.keys() & {"executor", "batch_map"}:
            # A masking collator shares torch's generator with dropout, so it cannot run ahead.
            self._collate_here = options["collate_fn"]
            options |= {"collate_fn": list, "to_device": None}
        super().__init__(dataset, **options)

    def __iter__(self) -> Any:
        batches: Iterator[Any] = super().__iter__()
        if self._collate_here is None:
            return batches
        return map(as_tensors, map(self._collate_here, batches))

    def set_epoch(self, epoch: int) -> None:
        # With no length, a state may have nothing left in its epoch, and an empty pass would
        # end the training. Left alone, the loader goes on to the next epoch by itself.
        if has_length(self):
            super().set_epoch(epoch)

    @property
    def has_uneven_epochs(self) -> bool:
        """Whether its epochs end, but only ``count_steps`` can tell after how many steps."""
        return not self._planner.endless and self._planner.counter() is not None

    @property
    def step_size(self) -> int:
        """How far one step moves a state's position."""
        return self._settings.rows * self._settings.world_size

    def position(self, state: Mapping[str, Any]) -> tuple[int, int]:
        """Return a state's epoch, and how many of this loader's steps are behind it there."""
        size, position = self.step_size, state["position"]
        if state["order"] in set(Shuffle):
            whole, rest = divmod(state["rows"] - position, size)
            left = whole + (rest > 0 and not self._settings.drop_last)
        else:  # A sampler or a stream decides how long the epoch is. This may be one too many.
            left = len(self) - position // size
        done = state["done"] or left <= 0
        return (state["epoch"] + 1, 0) if done else (state["epoch"], len(self) - left)


def _can_shuffle(dataset: Any) -> bool:
    return is_indexed(dataset) or Stream.of(dataset).files is not None


def _is_packed(dataset: Any) -> bool:
    nodes = dataset._node.walk() if isinstance(dataset, ComposedDataset) else ()
    return any(isinstance(node, PackNode) for node in nodes)
