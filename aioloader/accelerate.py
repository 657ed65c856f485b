"""Loaders for Hugging Face Accelerate. Use them in place of ``accelerator.prepare(loader)``."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from aioloader._collate.collate import default_collate
from aioloader._datasets.adapters import is_indexed
from aioloader._datasets.composed import ComposedDataset
from aioloader._loader import DataLoader

__all__ = ["eval_loader", "train_loader"]

_END: Any = object()


def train_loader(
    accelerator: Any, dataset: Any, batch_size: int = 1, shuffle: Any = None, **options: Any
) -> DataLoader:
    """Return a loader of this rank's share, with batches on the accelerator's device.

    Its state is part of ``accelerator.save_state`` and ``load_state``, and
    ``accelerator.accumulate`` steps the optimizer on an epoch's last batch. The other arguments
    are those of ``aioloader.DataLoader``.
    """
    options = _with_defaults(accelerator, options)
    if options.get("batch_sampler") is None:
        batch_size = _per_rank(accelerator, batch_size, options["world_size"])
    loader = _TrainLoader(dataset, batch_size, shuffle, **options)
    loader.gradient_state = accelerator.gradient_state
    accelerator.register_for_checkpointing(loader)
    return loader


def eval_loader(accelerator: Any, dataset: Any, batch_size: int = 1, **options: Any) -> DataLoader:
    """Return a loader under which ``gather_for_metrics`` gives each sample once, in order.

    Each rank reads only its own samples of indexed data. Of packed data or a stream, each reads
    them all and collates its own. The other arguments are those of ``aioloader.DataLoader``.
    """
    options = _with_defaults(accelerator, options)
    rank, world_size = options.pop("rank"), options.pop("world_size")
    share = _Share(rank, world_size, _per_rank(accelerator, batch_size, world_size))
    loader = _EvalLoader(dataset, share, **options)
    loader.gradient_state = accelerator.gradient_state
    return loader


class _ReportingLoader(DataLoader):
    """Tells Accelerate's ``GradientState`` about the pass, as a prepared loader does."""

    _checks_sharding = False
    gradient_state: Any
    end_of_dataloader = False
    remainder = -1
    """How many samples of the last global batch are not repeats. 0 is all, and -1 unknown."""

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        self.end_of_dataloader = False
        self.gradient_state._add_dataloader(self)
        try:
            yield
        finally:
            self.gradient_state._remove_dataloader(self)

    def __aiter__(self) -> NoReturn:
        raise TypeError("Iterate an Accelerate loader with a plain for, as its steps block.")


class _TrainLoader(_ReportingLoader):
    def __iter__(self) -> Any:
        # All ranks must agree on the last batch, and a stream's end is found by reading ahead.
        knows_end = self._settings.in_order and not self._is_iterated()
        with self._reporting():
            for batch in super().__iter__():
                self.end_of_dataloader = knows_end and self._epochs.state().done
                yield batch

    def _is_iterated(self) -> bool:
        return self._epochs.state().order in ("stream", "sampler")


@dataclass(frozen=True)
class _Share:
    """One rank's consecutive part of each global batch, so that gathering restores the order."""

    rank: int
    world_size: int
    batch_size: int

    @property
    def global_size(self) -> int:
        return self.batch_size * self.world_size

    def of(self, items: Sequence[Any]) -> list[Any]:
        """Return this rank's items. A short global batch wraps round, so its repeats come last."""
        size = self.batch_size if self.world_size > 1 else len(items)
        return [items[at % len(items)] for at in range(self.rank * size, (self.rank + 1) * size)]

    def collate(self, collate_fn: Callable[[Any], Any], samples: Sequence[Any]) -> Any:
        return collate_fn(self.of(samples)), len(samples)


@dataclass(frozen=True)
class _ShareSampler:
    """The batch sampler of one rank's share of indexed data."""

    dataset: Any
    share: _Share

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.share.global_size)

    def __iter__(self) -> Iterator[list[int]]:
        indices, size = range(len(self.dataset)), self.share.global_size
        return (self.share.of(indices[at : at + size]) for at in indices[::size])


class _EvalLoader(_ReportingLoader):
    def __init__(self, dataset: Any, share: _Share, **options: Any) -> None:
        self._share = share
        self._indexed = is_indexed(dataset) and not isinstance(dataset, ComposedDataset)
        orders = ("shuffle", "sampler", "batch_sampler")
        for name in (*orders, "drop_last", "batch_map", "padded_sample", "max_wait"):
            if options.get(name):
                raise ValueError(f"eval_loader reads each sample once, in order: omit {name}.")
        if options.get("on_error", "raise") != "raise" or not options.get("in_order", True):
            raise ValueError("eval_loader can neither skip samples nor deliver them out of order.")
        if self._indexed:
            super().__init__(dataset, batch_sampler=_ShareSampler(dataset, share), **options)
        else:
            collate_fn = options.pop("collate_fn", None) or default_collate
            collate_fn = functools.partial(share.collate, collate_fn)
            options |= {"collate_fn": collate_fn, "world_size": 1}
            super().__init__(dataset, share.global_size, **options)
        if self._planner.endless:
            raise ValueError("A mix is endless, so it cannot be evaluated. Evaluate each source.")

    @property
    def batch_size(self) -> int:
        return self._share.batch_size

    def __iter__(self) -> Any:
        self.set_epoch(0)  # Every evaluation makes the same random draws.
        with self._reporting():
            results = super().__iter__()
            result = next(results, _END)
            while result is not _END:
                following = next(results, _END)
                batch, count = (result, len(self.dataset)) if self._indexed else result
                self.end_of_dataloader = following is _END
                self.remainder = count % self._share.global_size
                yield batch
                result = following


def _with_defaults(accelerator: Any, options: dict[str, Any]) -> dict[str, Any]:
    # The ranks of one tensor- or context-parallel group take the same batches.
    config = getattr(accelerator, "parallelism_config", None)
    group = 1 if config is None else config.tp_size * config.cp_size
    return {
        "rank": accelerator.process_index // group,
        "world_size": accelerator.num_processes // group,
        "to_device": accelerator.device if accelerator.device_placement else "cpu",
        **options,
    }


def _per_rank(accelerator: Any, batch_size: int, world_size: int) -> int:
    if not accelerator.split_batches:
        return batch_size
    if batch_size % world_size:
        raise ValueError(
            f"With split_batches, batch_size={batch_size} must divide among {world_size} ranks."
        )
    return batch_size // world_size
