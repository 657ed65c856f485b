"""Data that can only be read in order."""

import functools
import importlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple

from aioloader._datasets.adapters import is_async
from aioloader._datasets.dataset import Dataset, Supplied, T_co
from aioloader._datasets.filtering import verdict
from aioloader._datasets.keys import Keys
from aioloader._datasets.maps import mapped, require_callable
from aioloader._formats.later import Later

if TYPE_CHECKING:
    import numpy as np

DROPPED = object()
"""In place of a sample that a filter has dropped."""


class Operation(NamedTuple):
    kind: Literal["map", "random_map", "filter"]
    fn: Callable[..., Any]


class IterableDataset(Generic[T_co]):
    """A stream of samples. A subclass defines ``__iter__`` or ``__aiter__``.

    It is read once on each rank, in the loader's process, so it must not split itself by worker.
    With ``state_dict`` and ``load_state_dict`` of its own, it resumes without a replay.
    """

    def map(self, fn: Callable[[Any], Any]) -> "IterableDataset":
        """Apply ``fn(sample)`` in the workers, or on the caller's loop if it is ``async def``."""
        require_callable(fn, "map")
        return Stream.of(self, Operation("map", fn))

    def random_map(self, fn: Callable[[Any, "np.random.Generator"], Any]) -> "IterableDataset":
        """Apply ``fn(sample, rng)``, with a generator keyed on the seed, epoch and position."""
        require_callable(fn, "random_map")
        return Stream.of(self, Operation("random_map", fn))

    def filter(
        self, fn: Callable[[Any], Any], *, columns: Sequence[str] | None = None
    ) -> "IterableDataset":
        """Keep the samples where ``fn(sample)`` is true.

        Batches stay full, so the filter and the maps before it run in the loader's process.
        """
        return Stream.of(self, Operation("filter", verdict(fn, columns)))


class Stream(IterableDataset):
    """An iterable or a ``StreamSource`` to be, and what is to be done to its samples."""

    def __init__(
        self, origin: Any, operations: tuple[Operation, ...] = (), parser: Later | None = None
    ) -> None:
        self.origin = origin
        self.operations = operations
        self.files = origin if isinstance(origin, Later) else None
        self._parser = parser

    @classmethod
    def of(cls, target: Any, *more: Operation) -> "Stream":
        if isinstance(target, Stream):
            return cls(target.origin, (*target.operations, *more), target._parser)
        if not (hasattr(target, "__iter__") or hasattr(target, "__aiter__")):
            raise TypeError(
                f"Cannot load a {type(target).__name__}. A dataset needs __getitem__ and "
                "__len__, or __iter__, or __aiter__."
            )
        return cls(target, more)

    def split(self) -> tuple[Dataset | None, Dataset]:
        """Return what must run before batching, if anything, and what can run after it."""
        kinds = [operation.kind for operation in self.operations]
        cut = len(kinds) - kinds[::-1].index("filter") if "filter" in kinds else 0
        first = Supplied() if self._parser is None else Parsed(self._parser)
        if not cut:
            return None, _chain(first, self.operations)
        early, kept = _chain(first, map(_sparing, self.operations[:cut])), Supplied()
        kept._random_maps = early._random_maps
        return early, _chain(kept, self.operations[cut:])

    def __iter__(self) -> Iterator[Any]:
        samples: Iterator[Any] = iter(self._loader())
        return samples

    def __aiter__(self) -> AsyncIterator[Any]:
        samples: AsyncIterator[Any] = aiter(self._loader())
        return samples

    def _loader(self) -> Any:
        # Iterating alone is a convenience for users, so it goes through the front door.
        return importlib.import_module("aioloader").DataLoader(self, None, num_workers=0)


class Parsed(Dataset):
    """The samples in the rows that came with a batch. Rows cost less to hold and to send."""

    def __init__(self, parser: Later) -> None:
        self._made_of(Supplied())
        self._parser = parser

    def __len__(self) -> int:
        return 0

    def _read(self, keys: Keys) -> Iterator[Any]:
        return map(self._parser.made, self._parts[0]._read(keys))


def _chain(dataset: Dataset, operations: Iterable[Operation]) -> Dataset:
    for operation in operations:
        dataset = mapped(dataset, operation.fn, random=operation.kind == "random_map")
    return dataset


def _sparing(operation: Operation) -> Operation:
    """Make an operation pass dropped samples by, and a filter drop them."""
    apply = _apply_async if is_async(operation.fn) else _apply
    return Operation(operation.kind, functools.partial(apply, operation))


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
