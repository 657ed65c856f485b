"""The nodes that read users' own objects."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from aioloader._base.arrays import Allocate
from aioloader._base.coroutines import CoroutineRunner, FailedSample
from aioloader._base.errors import log_fallback
from aioloader._base.layout import Layout
from aioloader._base.work import READ
from aioloader._data.context import SampleContext
from aioloader._data.keys import Keys, as_list, in_bulk
from aioloader._data.node import Node, Prefetched, Traits, Transform
from aioloader._data.tables import by_row

_IN_MEMORY = (list, tuple, range, dict, np.ndarray)


def is_async(function: Any) -> bool:
    """Tell whether calling a function, or an object with ``__call__``, gives a coroutine."""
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


def user_objects(node: Node) -> list[Any]:
    """Return the users' own datasets that a node reads, each once."""
    targets = (part.target for part in node.walk() if isinstance(part, UserDatasetAdapter))
    return list({id(target): target for target in targets}.values())


def forward_epoch(node: Node, epoch: int) -> bool:
    """Call ``set_epoch`` on the users' datasets that have one, and tell whether any does."""
    listeners = [one for one in user_objects(node) if hasattr(type(one), "set_epoch")]
    for listener in listeners:
        listener.set_epoch(epoch)
    for part in node.walk() if listeners else ():
        part.forget_lengths()
    return bool(listeners)


class UserDatasetAdapter(Node):
    """Reads any object that has ``__getitem__`` or ``__getitems__``, synchronous or not."""

    def __init__(self, target: Any, *, sized: bool, opens: bool) -> None:
        self.target = target = by_row(target)
        self._sized, self._opens = sized, opens
        many = getattr(type(target), "__getitems__", None)
        one = getattr(type(target), "__getitem__", None)
        bulk = many is not None and (is_async(many) or not is_async(one))
        awaits = is_async(many if bulk else one)
        self.traits = Traits(
            is_async=awaits,
            needs_workers=not (awaits or type(target) in _IN_MEMORY),
            reads_in_bulk=bulk,
            awaits_in_bulk=bulk and awaits,
        )

    async def open(self) -> None:
        if self._opens:
            await self.target.open()

    def __len__(self) -> int:
        return len(self.target)

    @property
    def is_sized(self) -> bool:
        return self._sized

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        target, (batch, positions, salts) = self.target, context
        if not self.traits.reads_in_bulk:
            listed = zip(as_list(keys), positions, salts, strict=True)
            for key, batch.position, batch.salt in listed:
                yield target[key]
            return
        batch.position, batch.salt = positions[0], salts[0]
        with in_bulk(keys):
            samples = self._one_for_each_key(target.__getitems__(as_list(keys)), keys)
        yield from samples

    async def prefetch(
        self, keys: Keys, context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        if not self.traits.is_async:
            return await super().prefetch(keys, context, runner)
        listed, bulk = as_list(keys), self.traits.reads_in_bulk

        async def read_many(row: int, count: int = len(listed)) -> list[Any]:
            context.enter_task(row)
            some = listed[row : row + count]
            return self._one_for_each_key(await self.target.__getitems__(some), some)

        async def read_one(row: int) -> Any:
            if bulk:
                return (await read_many(row, 1))[0]
            context.enter_task(row)
            return await self.target[listed[row]]

        if bulk and len(listed) > 1:
            (samples,) = await runner.run_each(read_many, 1, READ)
            if not isinstance(samples, FailedSample):
                return list(samples)
            log_fallback("__getitems__ failed, so each key is awaited by itself.", samples.error)
        return await runner.run_each(read_one, len(listed), READ)

    def worker_part(self) -> Node:
        return Prefetched.replacing(self) if self.traits.is_async else self

    def _one_for_each_key(self, samples: Any, keys: Keys) -> list[Any]:
        name = f"{type(self.target).__name__}.__getitems__"
        if isinstance(samples, dict):
            raise TypeError(f"{name} returned a dict. It must return a list of samples.")
        listed = list(samples)
        if len(listed) != len(keys):
            raise ValueError(f"{name} returned {len(listed)} samples for {len(keys)} keys.")
        return listed


class SubclassAdapter(Transform):
    """Reads a user's subclass of one of our datasets that overrides ``__len__`` or ``open``."""

    def __init__(self, target: Any, inner: Node) -> None:
        super().__init__(inner)
        self.target = target

    async def open(self) -> None:
        await self.target.open()

    def __len__(self) -> int:
        return len(self.target)

    def layout(self) -> Layout:
        layout = self.inner.layout()
        return layout if layout.rows == len(self) else Layout.uniform(len(self))

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        return self.inner.read(keys, context)

    def gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        return self.inner.gather(keys, allocate)

    def dtypes(self) -> Any:
        return self.inner.dtypes()

    def worker_part(self) -> Node:
        return self.inner.worker_part() if self.traits.is_async else self
