"""The base of indexed datasets, and the private hooks through which the engine reads them."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from aioloader._base.arrays import Allocate
from aioloader._base.layout import Layout
from aioloader._base.once import open_blocking
from aioloader._base.tasks import task_group
from aioloader._datasets.keys import Keys
from aioloader._datasets.scope import Scope, current_scope

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from aioloader._datasets.awaiting import Awaiter

    T_co = TypeVar("T_co", covariant=True, default=Any)
else:
    from typing import TypeVar

    T_co = TypeVar("T_co", covariant=True)


class Dataset(Generic[T_co]):
    """Samples that can be read by index, in any order and by any worker.

    A subclass needs only ``__len__`` and ``__getitem__``, and gains the methods below. So that
    those stay cheap, every method returns a new dataset and reads nothing.
    """

    # The classes behind these methods are Datasets themselves, so they are imported on use.

    def map(self, fn: Callable[[Any], Any]) -> "Dataset":
        """Apply ``fn(sample)`` in the workers, or on the caller's loop if it is ``async def``."""
        from aioloader._datasets.maps import mapped

        return mapped(self, fn, random=False)

    def random_map(self, fn: Callable[[Any, "np.random.Generator"], Any]) -> "Dataset":
        """Apply ``fn(sample, rng)``, with a generator keyed on the seed, epoch and sample."""
        from aioloader._datasets.maps import mapped

        return mapped(self, fn, random=True)

    def filter(
        self, fn: Callable[[Any], Any], *, columns: Sequence[str] | None = None
    ) -> "Dataset":
        """Keep the samples where ``fn(sample)`` is true. It runs once, at open.

        With ``columns``, ``fn`` sees only those, and a file's other columns are not decoded.
        """
        from aioloader._datasets.filtering import Filtered

        return Filtered(self, fn, columns)

    def __add__(self, other: Any) -> "Dataset":
        from aioloader._datasets.combinators import ConcatDataset

        return ConcatDataset([self, other])

    async def open(self) -> None:
        """Find and index the files, after which ``len()`` does not block. Later calls are free."""
        async with task_group() as group:
            for part in self._parts:
                group.start_soon(part._open)

    def __len__(self) -> int:
        raise TypeError(f"{type(self).__name__} has no __len__. Define one, or pass a sampler.")

    def __getitem__(self, index: Any) -> T_co:
        """Read one sample, blocking. Where a step is ``async def``, await the result."""
        if self._awaits:
            from aioloader._datasets.awaiting import read_one

            return read_one(self, index)  # type: ignore[return-value]
        self._open_blocking()
        sample: T_co = next(self._read([index]))
        return sample

    _parts: tuple["Dataset", ...] = ()
    """The datasets that this one is made of."""
    _awaits = False
    """Whether reading runs a user's coroutine, so that it starts with ``_supply``."""
    _gathers = False
    """Whether ``_gather`` is worth trying."""
    _reads_in_bulk = False
    """Whether this dataset itself, not a part of it, reads a batch's samples in one call."""
    _random_maps = 0
    """How many ``random_map`` calls deep this dataset is."""

    def _made_of(self, *parts: "Dataset") -> None:
        self._parts = parts
        self._awaits = any(part._awaits for part in parts)
        self._random_maps = max(part._random_maps for part in parts)

    def _walk(self) -> Iterator["Dataset"]:
        yield self
        for part in self._parts:
            yield from part._walk()

    @property
    def _needs_workers(self) -> bool:
        """Whether anything but collation is left to do once the coroutines have run."""
        return any(part._needs_workers for part in self._parts) if self._parts else not self._awaits

    @property
    def _is_stored(self) -> bool:
        """Whether any of it comes from files that the loader can see."""
        return any(part._is_stored for part in self._parts)

    async def _open(self) -> None:
        await self.open()

    @property
    def _is_open(self) -> bool:
        return all(part._is_open for part in self._parts)

    def _open_blocking(self) -> None:
        if not self._is_open:
            open_blocking(self._open)

    def _layout(self) -> Layout:
        return Layout.uniform(len(self))

    def _hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        """Keep the bytes of these samples local."""
        return contextlib.nullcontext()

    def _read(self, keys: Keys) -> Iterator[Any]:
        """Yield these samples. Nothing runs before ``next``, so a failure has one culprit."""
        raise TypeError(f"{type(self).__name__} has no __getitem__. Define one.")

    def _gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        """Return these samples already collated, or ``None`` if they must go one by one."""
        return None

    def _dtypes(self) -> Mapping[Any, np.dtype[Any]]:
        """Return the dtypes that ``_gather`` gives its columns."""
        return self._parts[0]._dtypes() if self._parts else {}

    def _select(self, columns: Sequence[str]) -> "Dataset | None":
        """Return a twin that reads only these columns, if that is cheaper."""
        return None

    def _locate(self, key: Any) -> str | None:
        """Say where a sample is stored."""
        return None

    async def _supply(self, keys: Keys, scope: Scope, awaiter: "Awaiter") -> list[Any]:
        """Do the asynchronous part of reading, and return what ``_detached`` goes on from."""
        return [None] * len(keys)

    def _detached(self) -> "Dataset":
        """Return the synchronous rest of this dataset, which is all that workers are sent."""
        if not self._awaits:
            return self
        twin = copy.copy(self)
        twin._made_of(*(part._detached() for part in self._parts))
        twin._random_maps = self._random_maps
        return twin


class Supplied(Dataset):
    """Stands in for samples that were read elsewhere and came with the batch."""

    _needs_workers = False

    def __init__(self, rows: int = 0) -> None:
        self._rows = rows

    @classmethod
    def replacing(cls, dataset: Dataset) -> "Supplied":
        try:
            return cls(len(dataset))
        except TypeError:  # It is read through a sampler, and nothing will ask.
            return cls()

    def __len__(self) -> int:
        return self._rows

    def _read(self, keys: Keys) -> Iterator[Any]:
        scope = current_scope()
        assert scope.supplied is not None
        for _ in range(len(keys)):
            yield scope.supplied[scope.position]

    async def _supply(self, keys: Keys, scope: Scope, awaiter: "Awaiter") -> list[Any]:
        return list(scope.supplied or ())
