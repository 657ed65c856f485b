"""The protocol through which the engine reads indexed data."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from aioloader._base.arrays import Allocate
from aioloader._base.column_rules import Rules
from aioloader._base.coroutines import CoroutineRunner
from aioloader._base.layout import Layout
from aioloader._base.waiting import open_blocking, task_group
from aioloader._data.context import SampleContext
from aioloader._data.keys import Keys


@dataclass(frozen=True)
class Traits:
    """What the engine may assume about a node and all below it. They are known without I/O."""

    is_async: bool = False
    """Reading awaits a user's coroutine, so it starts with ``prefetch``."""
    is_stored: bool = False
    """Some samples come from files that the loader can see, so ``hold`` is worth calling."""
    gathers: bool = False
    """``gather`` is worth trying."""
    needs_workers: bool = False
    """More than collation is left to do once the coroutines have run."""
    reads_in_bulk: bool = False
    """Several samples may be read in one call, so a failure may have no single culprit."""
    awaits_in_bulk: bool = False
    """One coroutine reads a whole batch."""
    is_concatenated: bool = False
    """A batch may be spread over several parts."""
    is_cached: bool = False
    """Some samples pass through ``cache``, or through the one that ``pack`` adds."""
    is_packed: bool = False
    """Some samples are rows that ``pack`` made."""
    random_maps: int = 0
    """The most ``random_map`` calls on any path down from here."""
    steps: tuple[str, ...] = ()
    """The names of the maps in the statistics, in the order that they run."""

    @classmethod
    def of(cls, parts: "Sequence[Node]") -> "Traits":
        """Return the traits of a node that only passes its parts' samples on."""
        traits = [part.traits for part in parts]
        return cls(
            is_async=any(one.is_async for one in traits),
            is_stored=any(one.is_stored for one in traits),
            gathers=all(one.gathers for one in traits),
            needs_workers=any(one.needs_workers for one in traits),
            reads_in_bulk=any(one.reads_in_bulk for one in traits),
            awaits_in_bulk=any(one.awaits_in_bulk for one in traits),
            is_concatenated=len(traits) > 1 or any(one.is_concatenated for one in traits),
            is_cached=any(one.is_cached for one in traits),
            is_packed=any(one.is_packed for one in traits),
            random_maps=max(one.random_maps for one in traits),
            steps=tuple(dict.fromkeys(name for one in traits for name in one.steps)),
        )


class Node:
    """One step of a dataset: a source of samples, or an operation on the nodes in ``parts``.

    A subclass sets ``traits`` and defines ``__len__`` and ``read``. The rest is optional.
    ``open``, ``hold`` and ``prefetch`` run on the loader's loop. ``read`` and ``gather`` block,
    and run on a copy of ``worker_part()`` in whichever worker builds the batch.
    """

    parts: "tuple[Node, ...]" = ()
    traits = Traits()

    async def open(self) -> None:
        """Do the I/O that ``__len__`` and ``layout`` depend on. Later calls are free."""
        async with task_group() as group:
            for part in self.parts:
                group.start_soon(part.open)

    @property
    def is_open(self) -> bool:
        return all(part.is_open for part in self.parts)

    def open_blocking(self) -> None:
        if not self.is_open:
            open_blocking(self.open)

    def __len__(self) -> int:
        raise NotImplementedError

    @property
    def is_sized(self) -> bool:
        """Whether ``len`` works. A user's dataset that has a sampler needs no length."""
        return True

    def forget_lengths(self) -> None:
        """Drop what was worked out from the parts' lengths, which may just have changed."""

    def layout(self) -> Layout:
        """Say how the rows lie in files and blocks, which decides how they are shuffled."""
        return Layout.uniform(len(self))

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        """Make the bytes of these samples local on entry, and keep them so until exit."""
        return contextlib.nullcontext()

    async def prefetch(
        self, keys: Keys, context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        """Await the users' coroutines, and return the values that ``worker_part`` goes on from."""
        return [None] * len(keys)

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        """Yield these samples. Nothing may run before ``next``, so a failure has one culprit."""
        raise NotImplementedError

    def gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        """Return these samples already collated, or ``None`` if they must be read one by one."""
        return None

    def dtypes(self) -> Mapping[Any, np.dtype[Any]]:
        """Return the dtypes that ``gather`` gives its columns."""
        return {}

    def select(self, columns: Sequence[str]) -> "Node | None":
        """Return a node that reads only these columns, if that is cheaper."""
        return None

    def name_of(self, key: Any) -> Any:
        """Return what a user knows this key as, for an error or the record of a skip."""
        return key

    def locate(self, key: Any) -> str | None:
        """Say where a sample is stored, for an error message."""
        return None

    def locate_row(self, row: Any) -> str | None:
        """Say where a value that came with a task is stored, if this node parses such values."""
        return None

    def worker_part(self) -> "Node":
        """Return what is left to do after ``prefetch``, which is all that workers are sent."""
        if not self.traits.is_async:
            return self
        twin = copy.copy(self)
        twin.parts = tuple(part.worker_part() for part in self.parts)
        twin.traits = replace(self.traits, is_async=False, awaits_in_bulk=False)
        return twin

    def walk(self) -> "Iterator[Node]":
        """Yield this node and all below it."""
        yield self
        for part in self.parts:
            yield from part.walk()


class Transform(Node):
    """A node with one sample for each sample of its only part, under the same key."""

    def __init__(self, inner: Node, **traits: Any) -> None:
        self.parts = (inner,)
        self.traits = replace(inner.traits, **traits)

    @property
    def inner(self) -> Node:
        return self.parts[0]

    def __len__(self) -> int:
        return len(self.inner)

    @property
    def is_sized(self) -> bool:
        return self.inner.is_sized

    def layout(self) -> Layout:
        return self.inner.layout()

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        return self.inner.hold(keys)

    async def prefetch(
        self, keys: Keys, context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        return await self.inner.prefetch(keys, context, runner)

    def apply_to(self, sample: Any) -> Any:
        """Return what this step alone makes of a sample that belongs to no batch."""
        return sample

    def name_of(self, key: Any) -> Any:
        return self.inner.name_of(key)

    def locate(self, key: Any) -> str | None:
        return self.inner.locate(key)


class Prefetched(Node):
    """Stands in for samples that a coroutine or a stream gave, and that came with the task."""

    def __init__(self, rows: int = 0, after: Traits = Node.traits) -> None:
        self._rows = rows
        self.column_rules: Rules = {}
        """The rules for nulls of the files that the samples came from."""
        self.traits = Traits(
            is_packed=after.is_packed, random_maps=after.random_maps, steps=after.steps
        )

    @classmethod
    def replacing(cls, node: Node) -> "Prefetched":
        return cls(len(node) if node.is_sized else 0, node.traits)

    def __len__(self) -> int:
        return self._rows

    async def prefetch(
        self, keys: Keys, context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        return list(self.read(keys, context))

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        assert context.batch.prefetched is not None
        return map(context.batch.prefetched.__getitem__, context.positions)
