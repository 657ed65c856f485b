"""What goes down a tree of nodes to read a batch: its keys, and the context of each.

A batch is a function of these alone. The keys say which samples to read, and the context gives the
seed and epoch of their random draws, and the values that were fetched ahead of the workers.
"""

import abc
import contextlib
import functools
import hashlib
import itertools
import operator
import struct
import sys
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeAlias, cast

import numpy as np

from aioloader._base.arrays import Allocate, Indices
from aioloader._base.errors import StorageFailure

_WORD = (1 << 64) - 1
_TORCH_FETCHERS = "torch.utils.data._utils.fetch"
"""The module through which torch's and torchdata's loaders read a dataset."""


class KeyTable(abc.ABC):
    """Keys that are more than an index, as those of packed or mixed rows are, kept in arrays.

    It is indexed as an array is. ``table`` has a line for each key, and refers to ``shared``, which
    all the slices have in common. The object for a single key is made only on demand.
    """

    def __init__(self, table: Indices, shared: Any) -> None:
        self.table, self.shared = table, shared

    def __reduce__(self) -> tuple[Any, ...]:
        own = self.compacted()
        return type(self), (own.table, own.shared)

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist())

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, int | np.integer):
            return self[[at]].tolist()[0]
        return type(self)(self.table[at], self.shared)

    @abc.abstractmethod
    def tolist(self) -> list[Any]:
        """Return an object for each key."""

    @abc.abstractmethod
    def compacted(self) -> Self:
        """Return the same keys, with nothing in ``shared`` that they do not need."""

    @classmethod
    @abc.abstractmethod
    def merged(cls, tables: Sequence[Self]) -> Self:
        """Join tables that share nothing."""

    @classmethod
    def joined(cls, tables: Sequence[Self]) -> Self:
        runs = [list(run) for _, run in itertools.groupby(tables, lambda one: id(one.shared))]
        joined = [cls(np.concatenate([one.table for one in run]), run[0].shared) for run in runs]
        return joined[0] if len(joined) == 1 else cls.merged(joined)


Keys: TypeAlias = Indices | list[Any] | KeyTable
"""An array of indices, a table, or a list of any keys, such as those that a user's sampler gave."""


class BulkFailure(Exception):
    """Reading several samples at once failed, so the culprit must be found one by one."""


@contextlib.contextmanager
def in_bulk(keys: Keys) -> Iterator[None]:
    """Mark work on all of ``keys`` at once, whose failure is no single sample's."""
    try:
        yield
    except Exception as error:
        if len(keys) > 1 and not isinstance(error, StorageFailure):
            raise BulkFailure from error
        raise


def as_list(keys: Keys) -> list[Any]:
    return keys if isinstance(keys, list) else keys.tolist()


def joined(batches: Sequence[Keys]) -> Keys:
    """Return the keys of several batches, end to end."""
    kinds = set(map(type, batches))
    if kinds <= {np.ndarray}:
        return np.concatenate(cast(Sequence[Indices], batches))
    if len(kinds) == 1 and isinstance(batches[0], KeyTable):
        return batches[0].joined(batches)  # type: ignore[arg-type]
    return [key for keys in batches for key in as_list(keys)]


def keys_at(keys: Keys, places: Indices) -> Keys:
    """Return the keys at any places."""
    return list(map(keys.__getitem__, places.tolist())) if isinstance(keys, list) else keys[places]


def pick(keys: Keys, positions: Sequence[int]) -> Keys:
    """Return the keys at these positions, which are distinct and ascending."""
    if len(positions) == len(keys):
        return keys
    return [keys[at] for at in positions] if isinstance(keys, list) else keys[list(positions)]


def key_at(keys: Keys, position: int) -> Any:
    """Return one key as a user would write it, which for an index is a plain ``int``."""
    return int(keys[position]) if isinstance(keys, np.ndarray) else keys[position]


def as_indices(keys: Keys, size: int) -> Indices:
    """Return keys as indices from 0 to ``size``. Negative ones count from the end."""
    if not isinstance(keys, np.ndarray):
        keys = np.fromiter(map(operator.index, keys), np.int64, len(keys))
    # Viewed as unsigned, a negative index is too large, so one pass checks both ends.
    if len(keys) == 0 or keys.view(np.uint64).max() < size:
        return keys
    outside = keys[(keys < -size) | (keys >= size)]
    if len(outside):
        raise IndexError(f"Index {outside[0]} is out of range for a dataset of {size} samples.")
    return keys % size


@dataclass(slots=True)
class BatchContext:
    """The batch that is being read, and the sample in it that a user's function has in hand.

    It is in ``CURRENT_BATCH`` meanwhile, so that a user's wrapper which indexes one of our
    datasets gets the random draws of the loader's seed and epoch.
    """

    seed: int = 0
    epoch: int = 0
    draws: Indices | Sequence[int] | None = None
    """For each position, a number that tells apart the times that a sampler drew its index."""
    prefetched: Sequence[Any] | None = None
    """For each position, the sample as a coroutine or a stream gave it."""
    position: int = 0
    """The position in the batch of the sample in hand."""
    salt: int = 0
    """Seeds random draws, and differs between the ways in which combinators reach one sample."""
    calls: dict[tuple[int, int, int], int] = field(default_factory=dict)
    """How often a generator was asked for before, by position, depth and index."""
    allocate: Allocate = np.empty
    """Gives arrays that reach the consumer with no further copy."""
    only_looks_up: bool = False
    """Whether the samples lie ready in memory, so that none is slow or makes a random draw."""

    def generator(self, index: int, depth: int) -> "np.random.Generator":
        """Return the generator that the ``random_map`` at this depth gives the sample in hand.

        Checkpoints depend on these words: changing them needs a new state version.
        """
        # A wrapper that reads an index twice for one sample wants two different views of it.
        call = (self.position, depth, index)
        repeat = self.calls.get(call, -1) + 1
        self.calls[call] = repeat
        draw = 0 if self.draws is None else int(self.draws[self.position])
        words = (self.seed & _WORD, self.epoch, index, depth, draw, self.salt, repeat)
        entropy = np.frombuffer(struct.pack("<7Q", *words), "<u4")
        return np.random.Generator(np.random.PCG64(np.random.SeedSequence(entropy)))


@functools.lru_cache(1024)
def source_salt(name: str, epoch: int, outer: int = 0) -> int:
    """Return the salt of a mix's source in one of its epochs. Checkpoints depend on it."""
    words = struct.pack("<2Q", epoch, outer) + name.encode(errors="surrogatepass")
    bits = int.from_bytes(hashlib.sha256(words).digest()[:8], "little")
    # It must fit an int64, and must not be 0, which stands for no branch.
    return (bits >> 1) | 1


CURRENT_BATCH: ContextVar[BatchContext] = ContextVar("aioloader.batch")
"""The batch that this thread or task is reading. It is unset outside a loader."""


class SampleContext(NamedTuple):
    """Accompanies keys down the tree of nodes, with each one's position in the batch and salt."""

    batch: BatchContext
    positions: Sequence[int]
    salts: Sequence[int]

    @classmethod
    def of(cls, batch: BatchContext, count: int) -> "SampleContext":
        """Return the context of a whole batch of ``count`` keys."""
        return cls(batch, range(count), [0] * count)

    @classmethod
    def in_hand(cls, *, draws: bool) -> "SampleContext":
        """Return the context for ``dataset[key]``, which is that of the sample being read, if any.

        Outside our loaders the epoch is 0. So is the seed, unless the dataset ``draws`` random
        numbers and torch's loader is reading it.
        """
        batch = CURRENT_BATCH.get(None)
        if batch is None:
            batch = BatchContext(seed=seed_under_torch() if draws else 0)
        return cls(batch, [batch.position], [batch.salt])

    def values(self) -> Iterator[Any]:
        """Yield the value that came with the task for each of these keys."""
        assert self.batch.prefetched is not None
        return map(self.batch.prefetched.__getitem__, self.positions)

    def pick(self, rows: Sequence[int]) -> "SampleContext":
        """Return the context of the keys at these ascending places."""
        if len(rows) == len(self.positions):
            return self
        positions, salts = self.positions, self.salts
        own_salts = [salts[row] for row in rows] if any(salts) else [0] * len(rows)
        if positions == range(len(positions)):
            return SampleContext(self.batch, rows, own_salts)
        return SampleContext(self.batch, [positions[row] for row in rows], own_salts)

    def branched(self, branches: Sequence[int]) -> "SampleContext":
        """Return the context inside a combinator, in which each key has taken this branch."""
        if not any(self.salts):
            return self._replace(salts=branches)
        # Branch 0 keeps the salt, so adding a second part does not change the first one's draws.
        salts = [
            (salt * 0x9E3779B97F4A7C15 + branch) & _WORD if branch else salt
            for salt, branch in zip(self.salts, branches, strict=True)
        ]
        return self._replace(salts=salts)

    def as_own_batch(self) -> "SampleContext":
        """Return a copy that shares nothing with this one, for another thread or task to use."""
        batch = self.batch
        own = BatchContext(batch.seed, batch.epoch)
        if batch.draws is not None:
            own.draws = [batch.draws[position] for position in self.positions]
        if batch.prefetched is not None:
            own.prefetched = [batch.prefetched[position] for position in self.positions]
        return SampleContext(own, range(len(self.positions)), self.salts)

    def enter_task(self, row: int) -> BatchContext:
        """Make the key at this place the sample in hand, for the current task alone."""
        whole, position = self.batch, self.positions[row]
        batch = BatchContext(whole.seed, whole.epoch, salt=self.salts[row])
        if whole.draws is not None:
            batch.draws = [whole.draws[position]]
        if whole.prefetched is not None:
            batch.prefetched = [whole.prefetched[position]]
        CURRENT_BATCH.set(batch)
        return batch


def seed_under_torch() -> int:
    """Return a seed from torch's global generator if the caller is torch's loader, or else 0.

    Transforms that are written for torch draw from that generator too. The loader seeds it in each
    worker, and it moves on from one epoch to the next, in persistent workers as well.
    """
    if _TORCH_FETCHERS not in sys.modules or not _is_under_torch():
        return 0
    torch = sys.modules["torch"]
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def _is_under_torch() -> bool:
    if sys.modules["torch.utils.data"].get_worker_info() is not None:
        return True
    # With num_workers=0, torch's loader leaves no mark but its own frames.
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != _TORCH_FETCHERS:
        frame = frame.f_back
    return frame is not None
