"""torch's ``DataLoader``, with our iterators in place of its own."""

import functools
import inspect
import warnings
from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar, cast

import torch.utils.data
from torch.utils.data import IterDataPipe, MapDataPipe, default_collate

from aioloader._datasets.api import Dataset, node_of
from aioloader._datasets.node import Traits
from aioloader.torch._backend import Arenas
from aioloader.torch._checkpointer import Checkpointer
from aioloader.torch._inline import InlineIterator
from aioloader.torch._pooled import PooledIterator

T_co = TypeVar("T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """Takes torch's arguments and gives torch's batches, under ``for`` or ``async for``.

    It also saves its position, and replaces a worker that dies on a map-style dataset.
    """

    # The constructor is torch's, so its checks are too, and trainers can call it again.

    def __aiter__(self) -> AsyncIterator[Any]:
        return aiter(cast(AsyncIterator[Any], super().__iter__()))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches that the latest pass delivered, as JSON."""
        return self._checkpointer.save(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, reading no sample before it.

        An ``IterableDataset`` starts its epoch again, with a warning.
        """
        self._checkpointer.load(self, state)
        self._iterator = None

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_iterator": None}
        return {name: value for name, value in state.items() if name not in ("_ledger", "_arenas")}

    # Lightning records assignments and repeats them on its copy. A cached property makes none.

    @functools.cached_property
    def _checkpointer(self) -> Checkpointer:
        return Checkpointer()

    @functools.cached_property
    def _arenas(self) -> Arenas:
        return Arenas()

    def _get_iterator(self) -> Any:
        if isinstance(self.dataset, IterDataPipe | MapDataPipe):
            return super()._get_iterator()
        _check_dataset(self)
        if self.num_workers == 0:
            return InlineIterator(self, self._checkpointer)
        self.check_worker_number_rationality()
        return PooledIterator(self, self._checkpointer, self._arenas)


def _check_dataset(loader: DataLoader[Any]) -> None:
    """Speak up about a dataset that relies on ``aioloader.DataLoader``."""
    dataset: Any = loader.dataset
    traits = node_of(dataset).traits if isinstance(dataset, Dataset) else Traits()
    awaits = inspect.iscoroutinefunction(getattr(dataset, "__getitem__", None))
    if loader.collate_fn is default_collate and (awaits or traits.is_async):
        raise TypeError(
            f"Reading this {type(dataset).__name__} runs an async def, and a torch loader does "
            "not await samples. Use aioloader.DataLoader, which does."
        )
    if traits.random_maps:
        warnings.warn(
            "Under a torch loader, random_map draws the same numbers in every epoch. "
            "Use aioloader.DataLoader, or use map and draw from the global generators.",
            stacklevel=4,
        )
