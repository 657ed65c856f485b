"""The shape of a pipeline: nodes that turn their children's passes into their own.

Nodes are plain blocking generators. An iterator runs them on a thread of its own, which is how
one definition serves both ``for`` and ``async for``.
"""

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from aioloader.mindspore import _checks, config
from aioloader.mindspore._cells import Row
from aioloader.mindspore._draws import PassSeeds
from aioloader.mindspore._parallel import ThreadMap
from aioloader.mindspore._steps import Names

Rows: TypeAlias = Generator[Row, None, None]


def _by_block() -> bool:
    return os.environ.get("MS_DEV_MINDRECORD_SHARD_BY_BLOCK", "").lower() == "true"


@dataclass(eq=False)
class PipelineRun:
    """The settings and state that the nodes of a pipeline share while one iterator runs it."""

    seed: int | None = field(default_factory=config._chosen_seed)
    """The seed of the orders."""
    draw_seed: int | None = field(default_factory=config._chosen_seed)
    """The seed of the maps' random draws. It differs from ``seed`` only below a ``split``."""
    by_block: bool = field(default_factory=_by_block)
    epoch: int = 0
    probing: bool = False
    """Whether rows are only being looked at, which fires no callback and waits for no update."""
    once: bool = False
    """Whether an endless ``repeat`` makes a single pass."""
    serial: bool = False
    """Whether a row must leave a stage before the next one enters it."""
    stopped: threading.Event = field(default_factory=threading.Event)
    skipped: "dict[PipelineNode, int]" = field(default_factory=dict)
    """How far into its next pass each of these nodes starts. A node takes its entry out."""
    _open: weakref.WeakSet[Rows] = field(default_factory=weakref.WeakSet)
    _streams: Iterator[int] = field(default_factory=itertools.count)

    def pass_seeds(self) -> Iterator[PassSeeds | None]:
        """Return the seeds for each pass of one more node, or ``None`` each time with no seed."""
        if (seed := self.draw_seed) is None:
            return itertools.repeat(None)
        stream = next(self._streams)
        return (PassSeeds(seed, number, stream) for number in itertools.count())

    def check(self) -> None:
        if self.stopped.is_set():
            raise RuntimeError("This iterator has stopped or failed. Create a new one.")

    def threads(self, workers: int | None) -> ThreadMap:
        return ThreadMap(1 if self.serial else workers or config.get_num_parallel_workers())

    def owning(self, rows: Rows) -> Rows:
        """Have ``rows`` closed when the epoch ends, even if a traceback still refers to it."""
        self._open.add(rows)
        return rows

    @contextlib.contextmanager
    def after_pass(self, action: Callable[[], object]) -> Iterator[None]:
        """Call ``action`` when a pass ends, or a later stage such as ``take`` cuts it short.

        It is not called after a ``break``, since the caller may have changed anything by then.
        """
        try:
            yield
        except GeneratorExit:
            if not self.stopped.is_set():
                action()
            raise
        action()

    @contextlib.contextmanager
    def one_epoch(self) -> Iterator[None]:
        try:
            with _checks.as_runtime_error():
                yield
        finally:
            for rows in list(self._open):
                rows.close()
            self.epoch += 1


class PipelineNode:
    """One operation of a pipeline. By default it has one child, and keeps its columns and size."""

    def __init__(self, *children: "PipelineNode") -> None:
        self.children = children
        self._counted: tuple[object, int] | None = None

    def columns(self) -> Names:
        return self.children[0].columns()

    def size(self) -> int:
        """Return the rows in one epoch, or in one pass of an endless ``repeat``."""
        return self.children[0].size()

    def passes(self, run: PipelineRun) -> Iterator[Iterator[Row]]:
        """Yield an iterator of rows for each pass, for ever. A pass may be left unfinished.

        A pass is one trip through this node. Below a ``repeat``, an epoch has several.
        """
        for rows in self.children[0].passes(run):
            yield run.owning(self.transform(rows, run))

    def transform(self, rows: Iterator[Row], run: PipelineRun) -> Rows:
        raise NotImplementedError

    def skip_unread(self, rows: int, run: PipelineRun) -> bool:
        """Make the next pass start after this many rows, if it can do so without reading them."""
        return False

    def describe(self) -> dict[str, Any]:
        """Return the operation and its arguments, for ``to_json``."""
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        return {**self.describe(), "children": [child.to_json() for child in self.children]}

    def endless(self) -> bool:
        return any(child.endless() for child in self.children)

    def state(self) -> object:
        """Return a value that changes when the files or samplers below do."""
        return [child.state() for child in self.children]

    def walk(self) -> Iterator["PipelineNode"]:
        yield self
        for child in self.children:
            yield from child.walk()

    @contextlib.contextmanager
    def probe(self) -> Iterator[Iterator[Row]]:
        """Give the rows of the first epoch on this thread, with no callbacks and no workers."""
        run = PipelineRun(probing=True, once=self.endless())
        with run.one_epoch():
            passes = self.passes(run)
            yield next(passes)

    def count(self) -> int:
        """Find the size by running one pass, and remember it."""
        state = self.state()
        if self._counted is None or self._counted[0] != state:
            with self.probe() as rows:
                self._counted = (state, sum(1 for _ in rows))
        return self._counted[1]
