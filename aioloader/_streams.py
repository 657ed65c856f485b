"""The public classes of streams."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn

from aioloader._data.api import T_co
from aioloader._data.filtering import predicate
from aioloader._data.keys import seed_under_torch
from aioloader._data.maps import require_callable
from aioloader._data.streams import STREAM_ATTRIBUTE, Operation, Stream, stream_repr

if TYPE_CHECKING:
    import numpy as np

    from aioloader._loader import DataLoader

_WAY_TO_AN_INDEX = "Read the files without stream=True, or define __getitem__ and __len__."


class IterableDataset(Generic[T_co]):
    """A stream of samples. A subclass defines ``__iter__`` or ``__aiter__``.

    It is read once on each rank, in the loader's process, so it must not split itself by worker.
    With ``state_dict`` and ``load_state_dict`` of its own, it resumes without a replay.
    """

    def map(self, fn: Callable[[Any], Any]) -> "IterableDataset":
        """Apply ``fn(sample)`` in the workers, or on the caller's loop if it is ``async def``."""
        require_callable(fn, "map")
        return StreamDataset(Stream.of(self).then(Operation("map", fn)))

    def random_map(self, fn: Callable[[Any, "np.random.Generator"], Any]) -> "IterableDataset":
        """Apply ``fn(sample, rng)``, with a generator keyed on the seed, epoch and position."""
        require_callable(fn, "random_map")
        return StreamDataset(Stream.of(self).then(Operation("random_map", fn)))

    def filter(
        self, fn: Callable[[Any], Any], *, columns: Sequence[str] | None = None
    ) -> "IterableDataset":
        """Keep the samples where ``fn(sample)`` is true.

        Batches stay full, so the filter and the maps before it run in the loader's process.
        """
        return StreamDataset(Stream.of(self).then(Operation("filter", predicate(fn, columns))))

    def cache(self, *arguments: Any, **options: Any) -> NoReturn:
        """Raise ``TypeError``, since only an indexed dataset can be cached."""
        raise TypeError(f"A stream cannot be cached. {_WAY_TO_AN_INDEX}")

    def pack(self, *arguments: Any, **options: Any) -> NoReturn:
        """Raise ``TypeError``, since only an indexed dataset can be packed."""
        raise TypeError(f"A stream cannot be packed. {_WAY_TO_AN_INDEX}")


class StreamDataset(IterableDataset):
    """A stream that a reader or an operation returned. It can be iterated without a loader."""

    def __init__(self, stream: Stream) -> None:
        vars(self)[STREAM_ATTRIBUTE] = stream

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader())

    def __aiter__(self) -> AsyncIterator[Any]:
        return aiter(self._loader())

    def __repr__(self) -> str:
        return stream_repr(Stream.of(self))

    def _loader(self) -> "DataLoader":
        from aioloader._loader import DataLoader  # Workers import this module, and need no loader.

        draws = any(step.kind == "random_map" for step in Stream.of(self).operations)
        seed = seed_under_torch() if draws else 0
        return DataLoader(self, None, num_workers=0, seed=seed, world_size=1)
