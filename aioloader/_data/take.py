"""``take`` on data with no index: the first rows of the whole job."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from aioloader._base.arrays import Allocate
from aioloader._base.coroutines import CoroutineRunner
from aioloader._data.cursor import Cursor, Run, Scope
from aioloader._data.keys import Keys, SampleContext
from aioloader._data.node import Identity, Node, Transform
from aioloader._order import State
from aioloader._order.state import CursorState, TakeState, changed


class TakeNode(Transform):
    """The first ``count`` rows of each epoch. Of endless data, they are the same in every pass."""

    def __init__(self, inner: Node, count: int) -> None:
        super().__init__(inner, is_endless=False, regroups=True, picks_by_place=True)
        self.count = count

    def describe(self) -> str:
        return f"{self.inner.describe()}.take({self.count})"

    def identity(self) -> Identity:
        return Identity(step=("take", self.count))

    def around(self, step: Callable[[Node], Node]) -> Node:
        return TakeNode(step(self.inner), self.count)

    def rows_in_a_pass(self) -> int:
        if self.inner.traits.is_endless:
            return self.count
        return min(self.count, self.inner.rows_in_a_pass())

    def cursor(self, scope: Scope, saved: CursorState | None) -> Cursor:
        return TakeCursor(self, scope, saved)

    async def prefetch(
        self, keys: Keys, context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        if self.inner.traits.is_endless:
            context = context.as_own_batch()
            context.batch.epoch = 0
        return await self.inner.prefetch(keys, context, runner)

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        samples, batch = self.inner.read(keys, context), context.batch
        if batch.only_looks_up or not self.inner.traits.is_endless:
            yield from samples
            return
        # Endless data has only epoch 0, so the same rows have the same draws too.
        epoch = batch.epoch
        for _ in range(len(keys)):
            batch.epoch = 0
            try:
                sample = next(samples)
            finally:
                batch.epoch = epoch
            yield sample

    def gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        return self.inner.gather(keys, allocate)

    def dtypes(self) -> Any:
        return self.inner.dtypes()


def below_takes(node: Node, step: Callable[[Node], Node]) -> Node:
    """Return ``step(node)``, but leave each ``take`` at the top of the node above the step."""
    if isinstance(node, TakeNode):
        return node.around(lambda inner: below_takes(inner, step))
    return step(node)


def takes_only_from_endless_data(root: Node) -> bool:
    """Return whether each rank can take its part of the first rows from a share of its own.

    A finite share may be too short, and a step above that regroups needs the rows themselves.
    """
    node = root
    while type(node).cursor is Transform.cursor:  # It is a map.
        (node,) = node.parts
    if isinstance(node, TakeNode) and node.inner.traits.is_endless:
        node = node.inner
    return not node.traits.picks_by_place


class TakeCursor(Cursor):
    """Ends the epoch after a number of entries, and stops the work that was ahead of them."""

    def __init__(self, node: TakeNode, scope: Scope, saved: CursorState | None) -> None:
        if not isinstance(saved, TakeState | None):
            raise changed(f"The state was not saved with take({node.count})", scope.name)
        self._node, self._scope = node, scope
        self._inner_scope = scope.below(background=scope.background.inner(), reads_to_the_end=False)
        if node.inner.traits.is_endless:
            self._inner_scope = replace(self._inner_scope, epoch=0, start=None)
        self._inner = node.inner.cursor(self._inner_scope, saved.inner if saved else None)
        self.is_live = self._inner.is_live
        self.epoch, self._taken = (saved.epoch, saved.taken) if saved else (scope.epoch, 0)
        self.ended = self._taken >= node.count

    def header(self) -> State:
        is_endless = self._node.inner.traits.is_endless
        header = self._scope.header("take") if is_endless else self._inner.header()
        return replace(header, grouping=f"take({self._node.count})")

    def state(self) -> TakeState:
        inner = self._inner.state()
        assert inner is not None
        return TakeState(inner, self.epoch, self._taken)

    def next_epoch(self) -> None:
        self._inner_scope.background.cancel()
        if self._node.inner.traits.is_endless:
            self._inner = self._node.inner.cursor(self._inner_scope, None)
        else:
            self._inner.next_epoch()
        self.epoch, self._taken, self.ended = self.epoch + 1, 0, not self._node.count

    async def take(self, count: int, least: int | None = None) -> Run:
        if self.ended:
            return Run.empty(self.state())
        epoch, first = self.epoch, self._taken
        count = min(count, self._node.count - first)
        if self._scope.shares:
            run = await self._turns_of_all_ranks(count)
        else:
            run = await self._inner.take(count, min(count, least or count))
        self._taken += len(run)
        self.ended = self._inner.ended or self._taken == self._node.count
        if self.ended:
            self._inner_scope.background.cancel()
        return Run.of(
            run.table, lambda taken: TakeState(run.state(taken), epoch, first + taken), run.entries
        )

    async def _turns_of_all_ranks(self, count: int) -> Run:
        """Return entries of the whole job, of which only this rank's are ever asked for.

        The ranks' own rows take turns in it. The plan then deals them back as it deals any rows,
        and so makes the ranks' steps equal. It always asks for whole turns, but at the end.
        """
        ranks = self._scope.settings.world_size
        own = await self._inner.take(-(-count // ranks))
        return Run.of(
            np.repeat(own.table, ranks, axis=0)[:count],
            lambda taken: own.state(-(-taken // ranks)),
            lambda places: own.entries(places // ranks),
        )
