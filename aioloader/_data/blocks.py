"""The block stage: a worker reads many samples at once, and returns what some work makes of them.

Batches are not the only thing that workers build. A step that must see samples before any batch
can be planned, such as ``cache``, ``pack`` or a lazy filter, hands ``run_block`` a block of keys.
"""

import abc
import asyncio
import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from aioloader._base.arrays import Indices, distinct, rough_size
from aioloader._base.context import current_workers, io_context
from aioloader._base.coroutines import CoroutineRunner, FailedSample
from aioloader._base.errors import is_final, log_fallback
from aioloader._base.layout import Layout
from aioloader._base.native import find_runs, run_of
from aioloader._base.read_ahead import ReadAhead
from aioloader._base.work import PROGRESS, GilYielder, Progress
from aioloader._blocks import Measured as Measured
from aioloader._blocks import Skipped as Skipped
from aioloader._data.keys import BatchContext, Keys, SampleContext, key_at
from aioloader._data.node import Node, Transform
from aioloader._data.reading import READ_BEFORE, blame, read_samples, reason_for
from aioloader._data.user import user_objects
from aioloader._storage.scheduler import one_place_in_line

T = TypeVar("T")

Read: TypeAlias = Callable[..., list[Any]]
"""Returns each sample of a block or a ``Skipped``. For several blocks, pass ``block_rows``."""
Tolerance: TypeAlias = Literal["none", "repeatable", "any"]
"""Which failures are skipped: none, those that every rank would meet alike, or any."""

UNSTORED_BLOCK_ROWS = 256
"""The rows in a block of data that has no stored blocks of its own."""
_BLOCK_BYTES = 1 << 20
_MOST_BLOCK_ROWS = 4096


class Reading(NamedTuple):
    """The seed, epoch and error policy under which a block's samples are read."""

    seed: int = 0
    epoch: int = 0
    salt: int = 0
    """Gives each source of a mix, in each of its epochs, random draws of its own."""
    tolerance: Tolerance = "none"

    def context(self, count: int, prefetched: Sequence[Any] | None = None) -> SampleContext:
        batch = BatchContext(self.seed, self.epoch, None, prefetched)
        return SampleContext(batch, range(count), [self.salt] * count)


TOLERANT = Reading(tolerance="any")
"""For a look at some samples, in which no failure should stop the run."""


class BlockOwner(Transform):
    """A node that has the workers read the node below it, a block at a time."""

    def __init__(self, inner: Node, **traits: Any) -> None:
        super().__init__(inner, **traits)
        self.token = os.urandom(16).hex()
        """Finds this node in a worker's copy of the tree."""

    def has_block_work_left(self) -> bool:
        return self.traits.has_block_work


def owners_in(root: Node) -> dict[str, BlockOwner]:
    """Return the nodes of a tree that work on blocks, by their tokens."""
    return {node.token: node for node in root.walk() if isinstance(node, BlockOwner)}


@dataclass(frozen=True)
class BlockResult(Generic[T]):
    """What the work on a block returned."""

    value: T
    size: int
    """Roughly the bytes that the value takes, by which a caller bounds how far it runs ahead."""


@dataclass(frozen=True)
class BlockJob(Generic[T]):
    """The work on one block, once its bytes are local and its coroutines have run."""

    token: str
    reading: Reading
    failed: Mapping[int, Skipped]
    """The samples that are already known to fail, by their places in the block."""
    work: Callable[[Any, Read], T]

    def run(
        self,
        owner: BlockOwner,
        node: Node,
        keys: Keys,
        values: Sequence[Any] | None,
        progress: Progress,
        *,
        crashed: Mapping[int, str] | None = None,
        one_by_one: bool = False,
    ) -> BlockResult[T]:
        """Do the work on the samples of ``node``, but for those that have ``crashed`` workers."""
        failed = dict(self.failed)
        for place, reason in (crashed or {}).items():
            failed[place] = Skipped(reason, repeatable=False)
        read = functools.partial(
            read_block,
            node,
            keys,
            self.reading,
            progress,
            prefetched=values,
            known=failed,
            one_by_one=one_by_one,
        )
        value = self.work(owner, read)
        return BlockResult(value, rough_size(value))


class BlockStage(abc.ABC):
    """A running loader's workers, as the nodes that work on blocks see them."""

    loop: asyncio.AbstractEventLoop
    local: bool
    """Whether the workers are on this machine, and so share its caches."""
    size: int
    """The number of workers."""

    @abc.abstractmethod
    def reaches(self, owner: BlockOwner) -> bool:
        """Tell whether the workers have a copy of this node. Below a coroutine they have none."""

    @property
    @abc.abstractmethod
    def read_ahead(self) -> ReadAhead:
        """What bounds the blocks whose coroutines are under way, in place of ``slots``."""

    @abc.abstractmethod
    def slots(self, owner: BlockOwner) -> asyncio.Semaphore:
        """Return what bounds the blocks of this node whose bytes are held at one time."""

    @abc.abstractmethod
    async def send(
        self, job: BlockJob[T], node: Node, keys: Keys, values: Sequence[Any] | None
    ) -> BlockResult[T]:
        """Have a worker run a job on these samples of ``node``, and retry it if the worker dies."""

    @abc.abstractmethod
    def expect(self, samples: int) -> None:
        """Tell the progress bar how many samples may be wanted in the end."""

    @abc.abstractmethod
    def count(self, wanted: int = 0, done: int = 0) -> None:
        """Add to the samples that the progress bar shows."""


def block_stage() -> BlockStage | None:
    """Return the stage of the loader whose loop is running, once its workers have started."""
    workers: object = current_workers()
    return workers if isinstance(workers, BlockStage) else None


async def run_block(
    owner: BlockOwner,
    keys: Keys,
    reading: Reading,
    work: Callable[[Any, Read], T],
    *,
    values: Sequence[Any] | None = None,
    writes_here: bool = False,
    is_admitted: bool = False,
) -> BlockResult[T]:
    """Have a worker call ``work(its copy of owner, read)``, and return the result.

    ``read()`` gives these samples of ``owner.inner``, with a ``Skipped`` for each whose failure
    ``reading`` tolerates. ``values`` are those that travel beside the keys, as a stream's do. The
    block's bytes are held, and its coroutines awaited, before a worker is asked. ``work`` must
    pickle, and is called again if its worker dies.

    With no loader, or where the workers lack the node, ``work`` runs on a thread of this process.
    So does work that ``writes_here``, to this machine's disk, if the workers are on another.
    A block with coroutines ``is_admitted`` if its caller has a ``ReadAhead`` of its own.
    """
    node, stage = owner.inner, block_stage()
    if stage is not None and (not stage.reaches(owner) or (writes_here and not stage.local)):
        stage = None
    coroutines = io_context().coroutines or CoroutineRunner()
    async with contextlib.AsyncExitStack() as stack:
        if stage is not None and not node.traits.is_async:
            await stack.enter_async_context(stage.slots(owner))
        elif stage is not None and not is_admitted:
            await stack.enter_async_context(stage.read_ahead.admitted(len(keys), usual=2))
        # Workers on other machines fetch for themselves, but a coroutine's input is read here.
        is_read_here = stage is None or stage.local or node.traits.is_async
        if node.traits.is_stored and is_read_here:
            await _hold(node, keys, stack)
        given = values
        if node.traits.is_async:
            values = await node.prefetch(keys, reading.context(len(keys), given), coroutines)
        failed: dict[int, Skipped] = {}
        if values is not None:
            values = with_skips(values, node, keys, reading, given)
            failed = {at: value for at, value in enumerate(values) if isinstance(value, Skipped)}
        job = BlockJob(owner.token, reading, failed, work)
        if stage is not None:
            return await stage.send(job, node, keys, values)
        return await coroutines.run_on_thread(lambda: _run_here(job, owner, keys, values))


async def _hold(node: Node, keys: Keys, stack: contextlib.AsyncExitStack) -> None:
    stack.enter_context(one_place_in_line())
    try:
        await stack.enter_async_context(node.hold(keys))
    except Exception as error:
        if is_final(error):
            raise
        log_fallback("Fetching a block failed, so its samples will be read to name the one.")


def _run_here(
    job: BlockJob[T], owner: BlockOwner, keys: Keys, values: Sequence[Any] | None
) -> BlockResult[T]:
    progress = Progress()
    progress.yielder = GilYielder()
    PROGRESS.set(progress)
    return job.run(owner, owner.inner.worker_part(), keys, values, progress)


def read_block(
    node: Node,
    keys: Keys,
    reading: Reading,
    progress: Progress | None = None,
    *,
    prefetched: Sequence[Any] | None = None,
    known: Mapping[int, Skipped] | None = None,
    one_by_one: bool = False,
    block_rows: int | None = None,
) -> list[Any]:
    """Return each sample or a ``Skipped``, blocking. ``known`` has those that failed before.

    With ``block_rows`` the keys may be those of several blocks, and an error has ``READ_BEFORE``.
    """
    samples, errors = read_samples(
        node,
        keys,
        reading.context(len(keys), prefetched),
        progress or Progress(),
        keep_going=reading.tolerance != "none",
        omit=known or (),
        one_by_one=one_by_one,
        block_rows=block_rows,
    )
    if not errors and not known:
        return samples
    failed = dict(known or {})

    def first(count: int) -> list[Any]:
        rest = iter(samples)
        return [failed[at] if at in failed else next(rest) for at in range(count)]

    for at, error in errors.items():
        try:
            failed[at] = _skipped(error, node, keys, prefetched, at, reading)
        except Exception:
            if block_rows:
                vars(error)[READ_BEFORE] = first(at)
            raise
    return first(len(keys))


def with_skips(
    samples: Sequence[Any],
    node: Node,
    keys: Keys,
    reading: Reading,
    values: Sequence[Any] | None = None,
) -> list[Any]:
    """Replace each ``FailedSample`` with a ``Skipped``, or raise its error.

    ``values`` are those that came beside the keys, and help to name the sample.
    """
    result = list(samples)
    for at, sample in enumerate(result):
        if isinstance(sample, FailedSample):
            result[at] = _skipped(sample.error, node, keys, values, at, reading)
    return result


def _skipped(
    error: Exception,
    node: Node,
    keys: Keys,
    values: Sequence[Any] | None,
    at: int,
    reading: Reading,
) -> Skipped:
    """Return what stands for the failed sample at this place, or raise if none may."""
    repeatable = not isinstance(error, OSError | MemoryError)
    is_skippable = reading.tolerance != "none" and not is_final(error)
    if is_skippable and (repeatable or reading.tolerance == "any"):
        return Skipped(reason_for(error), repeatable)
    blame(error, node, key_at(keys, at), None if values is None else values[at])
    if is_skippable:
        error.add_note('on_error="skip" does not cover it, since another rank may not meet it.')
    raise error


class RowBlocks:
    """Divides a layout's rows into blocks that are each a second's work or so."""

    def __init__(
        self, layout: Layout, resize: Callable[[Indices, int], Indices] | None = None
    ) -> None:
        """``resize(keys, size)`` replaces the size within the stored blocks of these keys."""
        self._by_place = self._places = None
        if (scattered := layout.scattered) is not None and scattered.base.costly:
            layout, self._by_place = scattered.sorted_layout, scattered.by_place
            self._places = np.argsort(self._by_place)
        size = UNSTORED_BLOCK_ROWS
        if layout.block_bytes:
            size = _BLOCK_BYTES * layout.rows // (layout.block_bytes * max(layout.blocks, 1))
        stored = layout.block_rows[layout.block_rows > 0]
        firsts = np.cumsum(stored) - stored
        keys = firsts if self._by_place is None else self._by_place[firsts]
        sizes = size if resize is None else resize(keys, size)
        parts = -(-stored // np.clip(sizes, 1, _MOST_BLOCK_ROWS))
        owner = np.repeat(np.arange(len(stored)), parts)
        part = np.arange(len(owner)) - (np.cumsum(parts) - parts)[owner]
        starts = firsts[owner] + stored[owner] * part // parts[owner]
        self.edges: Indices = np.append(starts, layout.rows)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def keys(self, block: int) -> Indices:
        places = np.arange(self.edges[block], self.edges[block + 1])
        return places if self._by_place is None else self._by_place[places]

    def locate(self, keys: Indices) -> tuple[list[int], Indices, Indices]:
        """Return the blocks that have these keys, and each key's place among those and its row."""
        stored = keys if self._places is None else self._places[keys]
        blocks = run_of(self.edges, stored)
        numbers = distinct(blocks)
        return numbers.tolist(), find_runs(numbers, blocks) - 1, stored - self.edges[blocks]


# What a step that keeps its results must know of the tree below it.


def varies(node: Node) -> bool:
    """Tell whether a node's samples may differ from one epoch to the next."""
    listens = any(hasattr(type(one), "set_epoch") for one in user_objects(node))
    return bool(node.traits.random_maps) or listens


def is_in_memory(node: Node) -> bool:
    """Tell whether a node's samples lie ready, so that no worker could read them sooner."""
    traits = node.traits
    return not (traits.needs_workers or traits.is_stored or traits.is_async or traits.is_prefetched)


def steps_in(node: Node) -> list[tuple[str, Any]]:
    """Return a tree's steps, each once, so that one more part with the same maps changes none."""
    steps = filter(None, (one.identity().step for one in node.walk()))
    return list({label_of(step): step for step in steps}.values())


def label_of(step: tuple[str, Any]) -> object:
    """Return what equal steps share, without calling any ``__eq__`` of the user's."""
    kind, value = step
    return kind, value if isinstance(value, str | MethodType) else id(value)


def users_code(node: Node) -> list[object]:
    """Return the user's functions and datasets in an open tree, for a ``MapWatch``."""
    return [*(function for _, function in steps_in(node)), *user_objects(node)]
