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

from aioloader._datasets.adapters import is_indexed
from aioloader._datasets.streams import Stream
from aioloader._loader import DataLoader
from aioloader._order import Shuffle
from aioloader.accelerate import eval_loader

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


class TrainerMixin(_Trainer):
    """Put this before ``Trainer`` in a class's bases, and aioloader loads its data.

    The batch sizes, collator, workers, seed and ranks come from the trainer's own arguments. Each
    checkpoint holds the loader's state, so a run resumes in mid-epoch with no replay, on any
    number of ranks. Evaluation takes each sample once, in order.
    """

    loader_options: Mapping[str, Any] = MappingProxyType({})
    """More arguments for the training ``DataLoader``, which win over the trainer's."""

    _train_loader: "_TrainLoader | None" = None
    _checkpoint: str | None = None
    _resume_at: tuple[int, int] | None = None
    """The epoch, and the batches already taken in it, that the loaded state stands for."""
    _rng_restored = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        bases = cls.__mro__
        if transformers.Trainer in bases[: bases.index(TrainerMixin)]:
            raise TypeError(f"Put TrainerMixin before Trainer in the bases of {cls.__name__}.")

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
            "collate_fn": self._get_collator_with_removed_columns(self.data_collator, description),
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
            vars(self).setdefault("_eval_dataloaders", {})[dataloader_key] = loader
        return loader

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

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """Load the checkpoint's state, and count the epochs and steps that are left after it."""
        values: tuple[Any, ...] = super().set_initial_training_values(args, dataloader)
        self._train_loader = dataloader if isinstance(dataloader, _TrainLoader) else None
        if self._train_loader is None or (state := self._stored_state()) is None:
            return values
        dataloader.load_state_dict(state)
        if not has_length(dataloader):
            self._resume_at = state["epoch"], 0
            return values
        # The trainer works its position out from the step, which is wrong at another batch size.
        epochs, updates_per_epoch, *counts, max_steps = values
        epoch, taken = dataloader.position(state)
        updates = taken // args.gradient_accumulation_steps
        self._resume_at = epoch, updates * args.gradient_accumulation_steps
        surplus = self._stored_step() - (epoch * updates_per_epoch + updates)
        if args.max_steps > 0:
            epochs = math.ceil((max_steps - surplus) / updates_per_epoch)
        else:
            max_steps += surplus
        return epochs, updates_per_epoch, *counts, max_steps

    def _init_training_state(self, *args: Any, **options: Any) -> tuple[int, int]:
        epoch, taken = super()._init_training_state(*args, **options)
        return self._resume_at or (epoch, taken if self._train_loader is None else 0)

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
        return batches if self._collate_here is None else map(self._collate_here, batches)

    def set_epoch(self, epoch: int) -> None:
        # With no length, a state may have nothing left in its epoch, and an empty pass would
        # end the training. Left alone, the loader goes on to the next epoch by itself.
        if has_length(self):
            super().set_epoch(epoch)

    def position(self, state: Mapping[str, Any]) -> tuple[int, int]:
        """Return a state's epoch, and how many of this loader's steps are behind it there."""
        size, position = self._settings.rows * self._settings.world_size, state["position"]
        if state["order"] in set(Shuffle):
            whole, rest = divmod(state["rows"] - position, size)
            left = whole + (rest > 0 and not self._settings.drop_last)
        else:  # A sampler or a stream decides how long the epoch is. This may be one too many.
            left = len(self) - position // size
        done = state["done"] or left <= 0
        return (state["epoch"] + 1, 0) if done else (state["epoch"], len(self) - left)


def _can_shuffle(dataset: Any) -> bool:
    return is_indexed(dataset) or Stream.of(dataset).files is not None
