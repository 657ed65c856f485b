"""torch's ``DataLoader``, with our iterators in place of its own."""

import functools
import inspect
import warnings
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import torch.utils.data
from torch.utils.data import IterDataPipe, MapDataPipe, default_collate

from aioloader._base.settings import whole_number
from aioloader._data.maps import has_coroutines
from aioloader._data.node import Traits
from aioloader._data.user import node_of
from aioloader._dataset import Dataset
from aioloader._engine.ranks import for_this_rank
from aioloader._lightning.fit_loop import for_checkpoint
from aioloader.torch._backend import Arenas
from aioloader.torch._checkpointer import Checkpointer
from aioloader.torch._inline import InlineIterator
from aioloader.torch._lightning import LightningLink
from aioloader.torch._pooled import PooledIterator

T_co = TypeVar("T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """Takes torch's arguments and gives torch's batches, under ``for`` or ``async for``.

    It also saves its position, and replaces a worker that dies on a map-style dataset.

    As in torchdata's ``StatefulDataLoader``, the workers save a dataset's own state about every
    ``snapshot_every_n_steps`` batches, and a resume reads the batches since then again. With
    ``None``, they save it only at the start and the end of an epoch.
    """

    snapshot_every_n_steps: int | None = 1

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        snapshot_every_n_steps: int | None = 1,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if snapshot_every_n_steps is not None:
            whole_number("snapshot_every_n_steps", snapshot_every_n_steps, 0)
        self.snapshot_every_n_steps = snapshot_every_n_steps

    def __iter__(self) -> Any:
        return self._link.iterate(self, lambda loader: super().__iter__())

    def __aiter__(self) -> AsyncIterator[Any]:
        return aiter(cast(AsyncIterator[Any], super().__iter__()))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches that the latest pass delivered.

        It holds the dataset's and the sampler's own states, and is JSON if those are.
        """
        state = self._link.state(self)
        if error := state.failure:
            warnings.warn(
                f"This state cannot be loaded, because the dataset's state_dict() raised {error}",
                stacklevel=2,
            )
        return for_checkpoint(state.to_dict()) if state.is_one_ranks(self) else state.to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, reading no sample before it.

        It raises ``StateError`` if samples would be repeated or lost, as in the middle of an
        ``IterableDataset`` that saves no state of its own.
        """
        self._checkpointer.load(self, for_this_rank(state))
        self._iterator = None

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_iterator": None}
        running = ("_checkpointer", "_link", "_arenas")
        return {name: value for name, value in state.items() if name not in running}

    # Lightning records assignments and repeats them on its copy. A cached property makes none.

    @functools.cached_property
    def _checkpointer(self) -> Checkpointer:
        return Checkpointer()

    @functools.cached_property
    def _link(self) -> LightningLink:
        return LightningLink(self._checkpointer)

    @functools.cached_property
    def _arenas(self) -> Arenas:
        return Arenas()

    @functools.cached_property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate reads this just before it builds a torch loader from our attributes."""
        warnings.warn(
            "Accelerate's prepare() replaces this loader with torch's own, so aioloader does not "
            "load. Use aioloader.accelerate.train_loader or, under transformers' Trainer, "
            "aioloader.transformers.TrainerMixin.",
            stacklevel=3,
        )
        return False

    def _get_iterator(self) -> Any:
        if isinstance(self.dataset, IterDataPipe | MapDataPipe):
            return super()._get_iterator()
        _check_dataset(self)
        if self.num_workers == 0:
            return InlineIterator(self, self._checkpointer)
        self.check_worker_number_rationality()
        return PooledIterator(self, self._checkpointer, self._arenas)


def _check_dataset(loader: DataLoader[Any]) -> None:
    """Raise if a dataset needs what only ``aioloader.DataLoader`` does."""
    dataset: Any = loader.dataset
    traits = node_of(dataset).traits if isinstance(dataset, Dataset) else Traits()
    awaits = inspect.iscoroutinefunction(getattr(dataset, "__getitem__", None))
    awaits |= traits.is_async and has_coroutines(node_of(dataset))
    if loader.collate_fn is default_collate and awaits:
        raise TypeError(
            f"Reading this {type(dataset).__name__} runs an async def, and a torch loader does "
            "not await samples. Use aioloader.DataLoader, which does."
        )
