"""The protocol of the nodes that every dataset is a tree of."""

import abc
import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aioloader._base.arrays import Allocate, Indices
from aioloader._base.column_rules import Rules
from aioloader._base.coroutines import CoroutineRunner
from aioloader._base.layout import Layout
from aioloader._base.waiting import open_blocking, task_group
from aioloader._collate.tree import split
from aioloader._data.keys import BatchContext, Keys, SampleContext, key_at

if TYPE_CHECKING:
    from aioloader._data.cursor import Cursor, Scope
    from aioloader._data.files import FileNode
    from aioloader._data.sequences import TokenSource
    from aioloader._order.state import CursorState


@dataclass(frozen=True)
class Traits:
    """What the engine may assume about a node and all below it. They are known without I/O."""

    is_indexed: bool = True
    """Samples can be read by index. If not, the node has a ``cursor`` that gives their keys."""
    is_endless: bool = False
    """There are no epochs, and each pass goes on where the last one stopped."""
    is_mixed: bool = False
    """The samples come from a ``mix``."""
    regroups: bool = False
    """A step counts or regroups the rows of the whole job, as ``pack``, ``mix`` and ``take`` do."""
    picks_by_place: bool = False
    """A step picks rows by their place in the whole job, so no rank can read only its own share."""
    reads_users_iterable: bool = False
    streams_files: bool = False
    types_come_with_rows: bool = False
    """Some files are opened only as they are streamed, so ``locate_value`` gives their types."""
    has_block_work: bool = False
    """Workers have samples to compute before batches can be planned."""
    filters_at_open: bool = False
    shares_cache: bool = False
    """Some samples pass through a ``cache`` that other runs and ranks use too."""
    is_async: bool = False
    """Reading awaits a user's coroutine, so it starts with ``prefetch``."""
    is_prefetched: bool = False
    """Some samples come with the task, so a worker cannot read them by key."""
    is_stored: bool = False
    """Some samples come from files that the loader can see, so ``hold`` is worth calling."""
    gathers: bool = False
    """``gather`` is worth trying."""
    needs_workers: bool = False
    """Reading runs so much Python that processes beat threads, despite the pickling."""
    runs_users_code: bool = False
    """A map or one of the user's own datasets is somewhere below."""
    reads_in_bulk: bool = False
    """Several samples may be read in one call, so a failure may have no single culprit."""
    maps_in_bulk: bool = False
    """A user's function is given several samples at once, so one may depend on its neighbours."""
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
        flags = [field.name for field in fields(cls) if field.type is bool]
        joined: dict[str, Any] = {name: any(getattr(one, name) for one in traits) for name in flags}
        joined["is_indexed"] = all(one.is_indexed for one in traits)
        joined["gathers"] = all(one.gathers for one in traits)
        joined["is_concatenated"] |= len(traits) > 1
        joined["random_maps"] = max(one.random_maps for one in traits)
        joined["steps"] = tuple(dict.fromkeys(name for one in traits for name in one.steps))
        return cls(**joined)


class Identity(NamedTuple):
    """What one node contributes to its samples, leaving its parts aside.

    A cache names its entries after the identities in a tree, and a state knows its dataset by
    them. Whatever changes a node's samples must be here, or a cache will serve stale ones. A node
    that only passes its parts' samples on has the empty ``Identity()``.
    """

    step: tuple[str, Any] | None = None
    """The kind of step, and the function or the settings that it applies to the samples.

    A cache fingerprints both, so renaming a kind loses the entries that were stored under it.
    """
    keys: Keys | None = None
    """The keys that a subset picks from its part, in order."""
    files: "FileNode | None" = None
    """The node itself, if it reads files. It knows their names and versions."""
    contents: Callable[[Keys], Any] | None = None
    """For data with no files, a function from keys to plain values that change as the rows do."""
    version: str | None = None
    """For data with no files, text that stands for all of it in any run, if there is such text."""


class Route(NamedTuple):
    """The keys of one batch that go to one part."""

    part: int
    keys: Keys
    """The keys as that part knows them."""
    rows: Indices
    """Their ascending places among the keys that were routed."""
    branches: Indices | None = None
    """For each key, a number that differs between two keys that reach one sample of one dataset.

    It gives the two their own random draws.
    """


class Node(abc.ABC):
    """One step of a dataset: a source of samples, or an operation on the nodes in ``parts``.

    A subclass sets ``traits`` and defines ``describe``, ``identity`` and ``read``, and then
    either ``__len__`` or, if it has no index, ``cursor``.

    ``open``, ``hold`` and ``prefetch`` run on the loader's loop. ``read`` and ``gather`` block,
    and run on a copy of ``worker_part()`` in whichever worker builds the batch.
    """

    parts: "tuple[Node, ...]" = ()
    traits = Traits()
    only_routes = False
    """Whether its samples are those of its parts, unchanged, so that ``route`` says it all."""
    column_rules: Rules = {}  # noqa: RUF012 - A node that has rules replaces this.
    """How to collate the columns that have nulls, if this node is where the samples come from."""
    values_are_samples = False
    """Whether the values that come with a task are its samples, with nothing left to do."""
    is_read_at_open = False
    """Whether this is the root of a loader that runs while another opens its dataset."""

    @abc.abstractmethod
    def describe(self) -> str:
        """Return the chain of calls that made this node, with no I/O and no user's code run."""

    @abc.abstractmethod
    def identity(self) -> Identity:
        """Return what this open node contributes to its samples.

        It has no default, so that a new step cannot leave a cache stale by being overlooked.
        """

    async def open(self) -> None:
        """Do the I/O that ``__len__`` and ``layout`` depend on. Later calls are free."""
        async with task_group() as group:
            for part in self.parts:
                if not part.traits.filters_at_open:
                    group.start_soon(part.open)
        # A filter forks workers, which is safe only while no other thread is opening files.
        for part in self.parts:
            if part.traits.filters_at_open:
                await part.open()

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
        return self.traits.is_indexed

    def cursor(self, scope: "Scope", saved: "CursorState | None") -> "Cursor":
        """Return what gives the keys of this open node, which has no index, from a saved place."""
        raise NotImplementedError

    def rows_in_a_pass(self) -> int:
        """Return the rows of the whole job, or raise a ``TypeError`` that says why not."""
        return len(self)

    def then(self, step: "Callable[[Node], Node]") -> "Node":
        """Return this node with a map added, where ``step`` puts that map over a node."""
        return step(self)

    def around(self, step: "Callable[[Node], Node]") -> "Node | None":
        """Return this node, which has no index, over ``step(data)`` for all the data that it reads.

        That is how ``cache`` gets below the steps that regroup samples. A map returns ``None``,
        since it is what gets cached.
        """
        if self.parts:
            raise TypeError(f"cache() cannot follow {self.describe()}. Put it before that step.")
        return self

    def has_block_work_left(self) -> bool:
        """Tell, without blocking, whether the coming pass is expected to compute any block."""
        return any(part.has_block_work_left() for part in self.parts)

    def skipped_at_open(self) -> Mapping[int, str]:
        """Return the keys of its part that this node has left out for failing, and the reasons."""
        return {}

    def forget_lengths(self) -> None:  # noqa: B027 - Most nodes keep none.
        """Drop what was worked out from the parts' lengths, which may just have changed."""

    def layout(self) -> Layout:
        """Say how the rows lie in files and blocks, which decides how they are shuffled."""
        return Layout.uniform(len(self))

    def route(self, keys: Keys) -> list[Route]:
        """Divide keys among the parts that their samples come from, or raise ``IndexError``."""
        raise NotImplementedError

    def token_source(self) -> "TokenSource | None":
        """Return what lets ``pack`` measure and cut these samples without reading them whole."""
        return None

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

    def gather_many(self, keys: Keys, edges: Sequence[int], allocate: Allocate) -> list[Any] | None:
        """Return what ``gather`` would for the keys between each two edges, or else ``None``.

        Most of a small gather's cost is fixed, so by default one gather is cut into views. A node
        whose batches take their form from their own rows, as ragged ones do, defines its own.
        """
        if self.only_routes and len(self.parts) == 1:
            (route,) = self.route(keys)
            return self.parts[0].gather_many(route.keys, edges, allocate)
        return split(self.gather(keys, allocate), edges)

    def dtypes(self) -> Mapping[Any, np.dtype[Any]]:
        """Return the dtypes that ``gather`` gives its columns."""
        return {}

    def select(self, columns: Sequence[str]) -> "Node | None":
        """Return a node that reads only these columns, if that is cheaper."""
        return None

    def apply_to(self, sample: Any) -> Any:
        """Return what this step alone makes of a sample that belongs to no batch."""
        return sample

    def first_sample(self) -> Any:
        """Return a sample to try a map on. It blocks, but fills no cache and counts in no stats."""
        if not self.is_sized:
            return self.parts[0].first_sample()
        return next(self.read([0], SampleContext.of(BatchContext(), 1)))

    def name_of(self, key: Any) -> Any:
        """Return what a user knows this key as, for an error or the record of a skip."""
        return key

    def locate(self, key: Any) -> str | None:
        """Say where a sample is stored, for an error message."""
        return None

    def locate_value(self, key: Any, value: Any) -> str | None:
        """Like ``locate``, for a sample whose place is in the value that came with the task."""
        return None

    def origins(self, key: Any, trace: Any) -> list[dict[str, Any]]:
        """Say what a sample is made of, as ``DataLoader.explain`` does.

        ``trace`` is what the cursor gave for this key in ``Entries.traces``, if anything.
        """
        if not self.parts:
            return [{"source": None, "file": None, "row": key}]
        (route,) = self.route([key])
        return self.parts[route.part].origins(key_at(route.keys, 0), trace)

    def worker_part(self) -> "Node":
        """Return what is left to do after ``prefetch``, which is all that workers are sent."""
        if not (self.traits.is_async or self.traits.is_prefetched):
            return self
        twin = copy.copy(self)
        twin.parts = tuple(part.worker_part() for part in self.parts)
        twin.traits = replace(self.traits, is_async=False, awaits_in_bulk=False, is_prefetched=True)
        return twin

    def walk(self) -> "Iterator[Node]":
        """Yield this node and all below it."""
        yield self
        for part in self.parts:
            yield from part.walk()


class Transform(Node):
    """A node with one sample for each sample of its only part, under the same key.

    A subclass defines ``read``. One with a ``cursor`` of its own also defines ``around`` and
    ``rows_in_a_pass``.
    """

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
        return self.traits.is_indexed and self.inner.is_sized

    def cursor(self, scope: "Scope", saved: "CursorState | None") -> "Cursor":
        return self.inner.cursor(scope, saved)

    def rows_in_a_pass(self) -> int:
        return self.inner.rows_in_a_pass()

    def around(self, step: Callable[[Node], Node]) -> Node | None:
        keeps_the_order = type(self).cursor is Transform.cursor
        return None if keeps_the_order else super().around(step)

    def layout(self) -> Layout:
        return self.inner.layout()

    def route(self, keys: Keys) -> list[Route]:
        return [Route(0, keys, np.arange(len(keys)))]

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        return self.inner.hold(keys)

    async def prefetch(
        self, keys: Keys, context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        return await self.inner.prefetch(keys, context, runner)

    def first_sample(self) -> Any:
        return self.apply_to(self.inner.first_sample())

    def name_of(self, key: Any) -> Any:
        return self.inner.name_of(key)

    def locate(self, key: Any) -> str | None:
        return self.inner.locate(key)

    def locate_value(self, key: Any, value: Any) -> str | None:
        return self.inner.locate_value(key, value)


class Prefetched(Node):
    """Stands in for samples that a coroutine or a stream gave, and that came with the task."""

    values_are_samples = True

    def __init__(self, rows: int = 0, after: Traits = Node.traits) -> None:
        self._rows = rows
        self.traits = Traits(
            is_prefetched=True,
            runs_users_code=bool(after.steps),
            is_packed=after.is_packed,
            random_maps=after.random_maps,
            steps=after.steps,
        )

    @classmethod
    def replacing(cls, node: Node) -> "Prefetched":
        return cls(len(node) if node.is_sized else 0, node.traits)

    def describe(self) -> str:
        return "<prefetched samples>"

    def identity(self) -> Identity:
        return Identity()  # The tree that it stands in for is the one that is identified.

    def __len__(self) -> int:
        return self._rows

    async def prefetch(
        self, keys: Keys, context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        return list(self.read(keys, context))

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        return context.values()
