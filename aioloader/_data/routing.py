"""Nodes whose keys stand for other keys in their parts: subsets, slices and concatenations."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Allocate, Array, Indices, grouped
from aioloader._base.coroutines import CoroutineRunner
from aioloader._base.errors import counted, printable
from aioloader._base.layout import Layout
from aioloader._base.waiting import hold_all, task_group
from aioloader._collate.tree import interleave
from aioloader._data.display import listed
from aioloader._data.files import labelled_nodes
from aioloader._data.keys import Keys, SampleContext, as_indices, as_list, in_bulk, key_at
from aioloader._data.node import Identity, Node, Traits
from aioloader._data.node import Route as Route


class Router(Node):
    """A node that only redirects keys. A subclass defines ``route``, and all reading follows.

    A batch's keys are divided among the parts, each part reads its own together, and the samples
    are put back in the batch's order.
    """

    only_routes = True

    def __init__(self, parts: Sequence[Node]) -> None:
        self.parts = tuple(parts)
        self.traits = Traits.of(parts)
        self._dtypes: Mapping[Any, np.dtype[Any]] | None = None
        self._parts_agree = len(self.parts) < 2

    async def open(self) -> None:
        await super().open()
        self._check_parts()

    def open_blocking(self) -> None:
        super().open_blocking()
        self._check_parts()  # Parts that were opened one by one make this node open too.

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        return hold_all([self.parts[route.part].hold(route.keys) for route in self.route(keys)])

    async def prefetch(
        self, keys: Keys, context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        values: list[Any] = [None] * len(keys)

        async def prefetch_part(route: Route) -> None:
            inner = self._context_for(route, context)
            fetched = await self.parts[route.part].prefetch(route.keys, inner, runner)
            for row, value in zip(route.rows.tolist(), fetched, strict=True):
                values[row] = value

        async with task_group() as group:
            for route in self.route(keys):
                group.start_soon(prefetch_part, route)
        return values

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        with in_bulk(keys):
            routes = self.route(keys)
        readers = [
            self.parts[route.part].read(route.keys, self._context_for(route, context))
            for route in routes
        ]
        if len(readers) == 1:
            yield from readers[0]
            return
        reader_of_row = np.empty(len(keys), np.int64)
        for number, route in enumerate(routes):
            reader_of_row[route.rows] = number
        yield from map(next, map(readers.__getitem__, reader_of_row.tolist()))

    def gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        routes = self.route(keys)
        parts = [self.parts[route.part] for route in routes]
        # Where the parts' dtypes differ, collating the samples finds the common ones.
        if len(self.parts) > 1 and any(part.dtypes() != self.dtypes() for part in parts):
            return None
        if len(routes) == 1:
            return parts[0].gather(routes[0].keys, allocate)
        batches = [self.parts[route.part].gather(route.keys, np.empty) for route in routes]
        return interleave(batches, [route.rows for route in routes], allocate)

    def dtypes(self) -> Mapping[Any, np.dtype[Any]]:
        if self._dtypes is None:
            first, *others = (part.dtypes() for part in self.parts)
            self._dtypes = first if all(other == first for other in others) else {}
        return self._dtypes

    def locate(self, key: Any) -> str | None:
        (route,) = self.route([key])
        inner = key_at(route.keys, 0)
        place = self.parts[route.part].locate(inner)
        return place or f"sample {inner!r} of {self.name_of_part(route.part)}"

    def name_of_part(self, part: int) -> str:
        """Return what an error message calls one of the parts."""
        return "the whole dataset"

    def _check_parts(self) -> None:
        if not self._parts_agree:
            _check_same_classes(self)
            self._parts_agree = True

    def _context_for(self, route: Route, context: SampleContext) -> SampleContext:
        context = context.pick(route.rows.tolist())
        return context if route.branches is None else context.branched(route.branches.tolist())


def _check_same_classes(joined: Node) -> None:
    """Refuse an open sum or mix in which one label would stand for two classes."""
    sources = labelled_nodes(joined)
    for source in sources[1:]:
        first = sources[0]
        if source.classes == first.classes:
            continue
        odd = set(first.classes) ^ set(source.classes)
        how = f"only one has {min(odd)!r}" if odd else "their order differs"
        raise ValueError(
            f"{printable(first.name)} and {printable(source.name)} cannot be joined, since their "
            f"labels stand for other classes: {how}. Give both the same list, such as "
            "classes=sorted({*a.classes, *b.classes})."
        )


class SubsetNode(Router):
    """The samples of one part at the given keys, in that order."""

    def __init__(self, inner: Node, keys: Sequence[Any] | Array) -> None:
        super().__init__([inner])
        self.set_keys(keys)

    def set_keys(self, keys: Sequence[Any] | Array) -> None:
        try:
            array = np.asarray(keys) if len(keys) else np.empty(0, np.int64)
        except ValueError:  # The keys are tuples of several lengths, say.
            array = np.empty(0, object)
        if array.dtype == bool:
            raise TypeError("Subset takes indices, not a mask. Pass np.flatnonzero(mask).")
        are_indices = array.ndim == 1 and array.dtype.kind in "iu"
        self.keys: Indices | list[Any] = array.astype(np.int64) if are_indices else list(keys)
        self._repeats: Indices | None = None
        """For each key, how often it came before, so that each repeat has its own random draws."""
        if are_indices and self.traits.random_maps:
            self._repeats = _earlier_equals(array)

    def describe(self) -> str:
        return f"Subset({self.parts[0].describe()}, <{counted(len(self), 'key')}>)"

    def identity(self) -> Identity:
        return Identity(keys=self.keys)

    def __len__(self) -> int:
        return len(self.keys)

    def route(self, keys: Keys) -> list[Route]:
        indices = as_indices(keys, len(self.keys))
        inner: Keys
        if isinstance(self.keys, list):
            inner = [self.keys[index] for index in indices.tolist()]
        else:
            inner = self.keys[indices]
        branches = None if self._repeats is None else self._repeats[indices]
        return [Route(0, inner, np.arange(len(keys)), branches)]

    def layout(self) -> Layout:
        keys, inner = self.keys, self.parts[0]
        if not inner.is_sized or isinstance(keys, list) or not len(keys):
            return Layout.uniform(len(keys))
        if keys.min() < 0 or keys.max() >= len(inner):  # A user's dataset may take any integer.
            return Layout.uniform(len(keys))
        return inner.layout().picking(keys)

    def select(self, columns: Sequence[str]) -> Node | None:
        inner = self.parts[0].select(columns)
        return None if inner is None else SubsetNode(inner, self.keys)


def _earlier_equals(indices: Array) -> Indices | None:
    """Count how often each index came before, or return ``None`` if none repeats."""
    order = np.argsort(indices, kind="stable")
    ordered = indices[order]
    counts = np.empty(len(indices), np.int64)
    counts[order] = np.arange(len(indices)) - np.searchsorted(ordered, ordered)
    return counts if counts.any() else None


class SliceNode(SubsetNode):
    """The subset that a slice picks. Its keys are made at first use, so slicing opens nothing."""

    span: slice | None
    """The slice, until other keys are set."""

    def __init__(self, inner: Node, span: slice) -> None:
        span.indices(0)  # It raises for a step of 0 and for bounds that are not integers.
        super().__init__(inner, [])
        del self.keys
        self.span = span

    def describe(self) -> str:
        if self.span is None:
            return super().describe()
        bounds = (self.span.start, self.span.stop, self.span.step)
        text = ":".join("" if bound is None else str(bound) for bound in bounds)
        return f"{self.parts[0].describe()}[{text.removesuffix(':')}]"

    async def open(self) -> None:
        await super().open()
        await to_thread.run_sync(len, self)  # The workers then share one array of keys.

    def set_keys(self, keys: Sequence[Any] | Array) -> None:
        super().set_keys(keys)
        self.span = None

    def __getattr__(self, name: str) -> Keys:
        # On Python 3.11, a cached_property would hold one lock for all slices while files open.
        if name != "keys" or self.span is None:
            raise AttributeError(f"A SliceNode has no attribute {name!r}.")
        self.keys = np.arange(*self.span.indices(len(self.parts[0])), dtype=np.int64)
        return self.keys


class ConcatNode(Router):
    """The samples of several parts, one part after another."""

    _edges: Indices | None = None

    def describe(self) -> str:
        return f"ConcatDataset([{listed(self.parts, lambda part: part.describe())}])"

    def identity(self) -> Identity:
        return Identity()

    def plus(self, part: Node) -> "ConcatNode":
        """Return a sum with one more part, without looking at each of the others again."""
        longer = ConcatNode([self, part])
        longer.parts = (*self.parts, part)
        return longer

    def name_of_part(self, part: int) -> str:
        return f"dataset {part}"

    def __len__(self) -> int:
        self.forget_lengths()  # A part may have grown.
        return int(self._part_edges()[-1])

    def forget_lengths(self) -> None:
        self._edges = None

    def cumulative_sizes(self) -> list[int]:
        return as_list(self._part_edges()[1:])

    def route(self, keys: Keys) -> list[Route]:
        edges = self._part_edges()
        indices = as_indices(keys, int(edges[-1]))
        owners = np.searchsorted(edges, indices, side="right") - 1
        routes = []
        for part, rows in grouped(owners):
            branches = owners[rows] if self.traits.random_maps else None
            routes.append(Route(part, indices[rows] - edges[part], rows, branches))
        return routes

    def layout(self) -> Layout:
        return Layout.joined([part.layout() for part in self.parts])

    def select(self, columns: Sequence[str]) -> Node | None:
        parts = []
        for part in self.parts:
            narrow = part.select(columns)
            if narrow is None:
                return None
            parts.append(narrow)
        return ConcatNode(parts)

    def _part_edges(self) -> Indices:
        """Return the index at which each part starts, and the total last."""
        edges = self._edges  # Another thread may forget them at any moment.
        if edges is None:
            self.open_blocking()
            edges = self._edges = np.cumsum([0, *map(len, self.parts)], dtype=np.int64)
        return edges
