"""Users' own datasets, behind the engine's hooks."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from aioloader._datasets.awaiting import Awaiter, Failed
from aioloader._datasets.dataset import Dataset, Supplied
from aioloader._datasets.keys import Keys, as_list, in_bulk
from aioloader._datasets.scope import Scope

_IN_MEMORY = (list, tuple, range, dict, np.ndarray)


def is_async(function: Any) -> bool:
    call = type(function).__call__ if callable(function) else None
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call)


def is_indexed(target: Any) -> bool:
    """Tell whether an object is read by key, and not as a stream."""
    kind = type(target)
    if not (hasattr(kind, "__getitem__") or hasattr(kind, "__getitems__")):
        return False
    # torch's IterableDataset inherits a __getitem__ that only raises.
    if any(base.__name__ == "IterableDataset" for base in kind.__mro__):
        return False
    streams = hasattr(kind, "__iter__") or hasattr(kind, "__aiter__")
    return hasattr(kind, "__len__") or not streams


def as_dataset(target: Any) -> Dataset:
    """Return an object that has the engine's hooks."""
    kind = type(target)
    if (
        isinstance(target, Dataset)
        and kind.__getitem__ is Dataset.__getitem__
        and not hasattr(kind, "__getitems__")
    ):
        return target
    if not is_indexed(target):
        raise TypeError(f"A {kind.__name__} cannot be read by index: it needs __getitem__.")
    return Foreign(target)


def unwrap(dataset: Dataset) -> Any:
    """Return the object that the user gave."""
    return dataset.target if isinstance(dataset, Foreign) else dataset


def users_objects(dataset: Dataset) -> list[Any]:
    """Return the users' objects that a dataset is made of, each once."""
    parts = (part for part in dataset._walk() if isinstance(part, Foreign))
    return list({id(part.target): part.target for part in parts}.values())


class Foreign(Dataset):
    """Any object with ``__getitem__`` or ``__getitems__``, synchronous or not."""

    def __init__(self, target: Any) -> None:
        self.target = target
        many = getattr(type(target), "__getitems__", None)
        one = getattr(type(target), "__getitem__", None)
        self._reads_in_bulk = many is not None and (is_async(many) or not is_async(one))
        self._awaits = is_async(many if self._reads_in_bulk else one)

    def __len__(self) -> int:
        return len(self.target)

    @property
    def _needs_workers(self) -> bool:
        return not (self._awaits or type(self.target) in _IN_MEMORY)

    async def open(self) -> None:
        if isinstance(self.target, Dataset) and is_async(self.target.open):
            await self.target.open()

    def _read(self, keys: Keys) -> Iterator[Any]:
        target = self.target
        if self._reads_in_bulk:
            with in_bulk(keys):
                samples = self._counted(target.__getitems__(as_list(keys)), keys)
            yield from samples
        else:
            for key in as_list(keys):
                yield target[key]

    async def _supply(self, keys: Keys, scope: Scope, awaiter: Awaiter) -> list[Any]:
        if not self._awaits:
            return await super()._supply(keys, scope, awaiter)
        listed = as_list(keys)
        if not self._reads_in_bulk:
            return await awaiter.each(lambda at: self.target[listed[at]], len(listed), scope)

        async def read(some: list[Any]) -> list[Any]:
            return self._counted(await self.target.__getitems__(some), some)

        async def read_alone(at: int) -> Any:
            return (await read([listed[at]]))[0]

        (samples,) = await awaiter.each(lambda _: read(listed), 1, scope)
        if not isinstance(samples, Failed):
            return list(samples)
        return [samples] if len(listed) == 1 else await awaiter.each(read_alone, len(listed), scope)

    def _detached(self) -> Dataset:
        return Supplied.replacing(self) if self._awaits else self

    def _counted(self, samples: Any, keys: Keys) -> list[Any]:
        name = f"{type(self.target).__name__}.__getitems__"
        if isinstance(samples, dict):
            raise TypeError(f"{name} returned a dict. It must return a list of samples.")
        listed = list(samples)
        if len(listed) != len(keys):
            raise ValueError(f"{name} returned {len(listed)} samples for {len(keys)} keys.")
        return listed
