"""Data that can only be read in order, and the operations that are applied to it."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from aioloader._base.errors import function_name
from aioloader._data.display import call_text, object_text
from aioloader._data.files import ReaderCall, StreamParser, StreamSource
from aioloader._data.keys import Keys, SampleContext
from aioloader._data.maps import mapped
from aioloader._data.node import Identity, Node, Prefetched, Transform
from aioloader._data.user import is_async

DROPPED = object()
"""Stands for a sample that a filter has dropped."""

STREAM_ATTRIBUTE = "aioloader.stream"
"""The key under which a public stream of ours keeps its ``Stream``."""


class Operation(NamedTuple):
    kind: Literal["map", "random_map", "filter"]
    fn: Callable[..., Any]


@dataclass(frozen=True)
class Stream:
    """Describes a stream: a user's iterable or some files, and what is done to each sample."""

    iterable: Any = None
    files: StreamSource | None = None
    parser: StreamParser | None = None
    operations: tuple[Operation, ...] = ()
    call: ReaderCall | None = None

    @staticmethod
    def of(dataset: Any) -> "Stream":
        """Return the description of one of our streams, or of any iterable."""
        if isinstance(stream := getattr(dataset, "__dict__", {}).get(STREAM_ATTRIBUTE), Stream):
            return stream
        if not (hasattr(dataset, "__iter__") or hasattr(dataset, "__aiter__")):
            raise TypeError(
                f"Cannot load a {type(dataset).__name__}. A dataset needs __getitem__ and "
                "__len__, or __iter__, or __aiter__."
            )
        return Stream(dataset)

    def then(self, operation: Operation) -> "Stream":
        return replace(self, operations=(*self.operations, operation))

    def split(self) -> tuple[Node | None, Node]:
        """Return the operations up to the last filter, if there is one, and those after it.

        The former run before batching, so that batches stay full. The latter run in the workers.
        """
        kinds = [operation.kind for operation in self.operations]
        cut = len(kinds) - kinds[::-1].index("filter") if "filter" in kinds else 0
        first = Prefetched() if self.parser is None else ParseNode(self.parser, Prefetched())
        if not cut:
            return None, _chain(first, self.operations)
        early: Node = first
        for one in self.operations[:cut]:
            random = one.kind == "random_map"
            early = mapped(early, _passing_dropped(one), random=random, named_for=one.fn)
        kept: Node = Prefetched(after=early.traits)
        if self.parser is not None:
            kept = KeptRowsNode(self.parser, kept)
        return early, _chain(kept, self.operations[cut:])


def stream_repr(stream: Stream) -> str:
    source = call_text(*stream.call) if stream.call else object_text(stream.iterable)
    steps = "".join(f".{kind}({function_name(fn)})" for kind, fn in stream.operations)
    return f"<IterableDataset: {source}{steps}>"


class ParseNode(Transform):
    """Parses the rows that came with a task. Unparsed, they cost less to hold and to send."""

    def __init__(self, parser: StreamParser, rows: Node) -> None:
        super().__init__(rows)
        self._parser = parser

    def describe(self) -> str:
        return self.inner.describe()

    def identity(self) -> Identity:
        return Identity()

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        return map(self._parser.parse, self.inner.read(keys, context))

    def locate_row(self, row: Any) -> str:
        return self._parser.locate(row)


class KeptRowsNode(ParseNode):
    """Unwraps the rows that have passed the filters, which hold a sample beside their place."""

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        return (row[0] for row in self.inner.read(keys, context))


def _chain(node: Node, operations: Iterable[Operation]) -> Node:
    for operation in operations:
        node = mapped(node, operation.fn, random=operation.kind == "random_map")
    return node


def _passing_dropped(operation: Operation) -> Callable[..., Any]:
    """Turn an operation into a map that passes ``DROPPED`` on, and for a filter returns it."""
    apply = _apply_async if is_async(operation.fn) else _apply
    return functools.partial(apply, operation)


def _apply(operation: Operation, sample: Any, *rng: Any) -> Any:
    return sample if sample is DROPPED else _outcome(operation, sample, operation.fn(sample, *rng))


async def _apply_async(operation: Operation, sample: Any, *rng: Any) -> Any:
    if sample is DROPPED:
        return sample
    return _outcome(operation, sample, await operation.fn(sample, *rng))


def _outcome(operation: Operation, sample: Any, result: Any) -> Any:
    if operation.kind != "filter":
        return result
    return sample if result else DROPPED
