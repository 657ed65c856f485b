"""MindSpore's samplers. Each turns its child's order, or the sequential one, into its own."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from aioloader._base.arrays import Array
from aioloader._order import Shuffle
from aioloader.mindspore import _checks, config
from aioloader.mindspore._orders import RowOrder, SamplingContext
from aioloader.mindspore._random import draws, permutation

_BY_FILE = (Shuffle.FILES, Shuffle.INFILE, Shuffle.PARTIAL)


class Sampler:
    """The base of the built-in samplers. ``num_samples`` of 0 or ``None`` sets no limit."""

    _mode = Shuffle.FALSE

    def __init__(self, num_samples: int | None = None) -> None:
        self.num_samples = _checks.optional_integer(
            "num_samples", num_samples, 0, _checks.INT64_MAX
        )
        self.child_sampler: Sampler | None = None

    def add_child(self, sampler: "Sampler | None") -> None:
        """Sample from what ``sampler`` yields."""
        _checks.optional("sampler", sampler, Sampler)
        if self.child_sampler is not None:
            raise RuntimeError("This sampler already has a child. Add to that one instead.")
        if sampler is not None and sampler._mode is Shuffle.PARTIAL:
            raise RuntimeError("A sampler with Shuffle.PARTIAL cannot be a child.")
        if self._mode not in (Shuffle.FALSE, Shuffle.GLOBAL):
            raise RuntimeError(
                f"A parent sampler needs Shuffle.FALSE or Shuffle.GLOBAL, not {self._mode.name}."
            )
        if sampler is not None and self in sampler._chain():
            raise RuntimeError("A sampler cannot come twice in one chain.")
        self.child_sampler = sampler

    def get_child(self) -> "Sampler | None":
        return self.child_sampler

    def get_num_samples(self) -> int | None:
        """Return the least ``num_samples`` in this chain, or ``None`` if it has none."""
        limits = [each.num_samples for each in self._chain() if each.num_samples is not None]
        return min(limits, default=None)

    def _chain(self) -> list["Sampler"]:
        """Return the samplers in the order in which they run."""
        return [*self.child_sampler._chain(), self] if self.child_sampler else [self]

    def _pick(self, order: RowOrder, context: SamplingContext, epoch: int) -> RowOrder:
        """Sample ``order`` for this epoch, counted from 1."""
        raise NotImplementedError

    def _reshuffle(self, order: RowOrder, context: SamplingContext, epoch: int) -> RowOrder:
        """Reshuffle the last epoch's order for this epoch, if this sampler shuffles."""
        return order if self._mode is Shuffle.FALSE else order.permuted(context.seed_at(epoch))

    def _starts_over(self, context: SamplingContext) -> bool:
        """Tell whether each epoch samples anew, and does not just reshuffle the last one's rows."""
        return False


class SequentialSampler(Sampler):
    """Rows in order, from ``start_index``. It never wraps."""

    def __init__(self, start_index: int | None = None, num_samples: int | None = None) -> None:
        _checks.optional("start_index", start_index, int)
        super().__init__(num_samples)
        self.start_index = start_index

    def _pick(self, order: RowOrder, context: SamplingContext, epoch: int) -> RowOrder:
        start = min(max(self.start_index or 0, 0), order.size)
        return order.after(start).first(self.num_samples)


class RandomSampler(Sampler):
    """Rows in a new random order each epoch. With ``replacement``, exactly ``num_samples``."""

    def __init__(
        self,
        replacement: bool = False,
        num_samples: int | None = None,
        shuffle: Shuffle = Shuffle.GLOBAL,
    ) -> None:
        _checks.typed("replacement", replacement, bool)
        super().__init__(num_samples)
        self.replacement = replacement
        self.shuffle = self._mode = _checks.shuffle_mode(shuffle, true=Shuffle.FALSE)
        if self._mode is Shuffle.FALSE:
            raise TypeError(f"RandomSampler needs a Shuffle mode that shuffles, not {shuffle!r}.")

    def _pick(self, order: RowOrder, context: SamplingContext, epoch: int) -> RowOrder:
        mode, seed, files = (
            context.resolve(self._mode),
            context.seed_at(epoch),
            len(context.file_rows),
        )
        if mode is Shuffle.PARTIAL:
            by_file = context.files_shuffled(permutation(files, seed))
            return by_file.first(self.num_samples).windowed(seed)
        if mode in _BY_FILE and self.num_samples:
            raise RuntimeError(f"Shuffle.{mode.name} cannot be used with num_samples.")
        if mode is Shuffle.FILES:
            return context.files_shuffled(context.cumulative_permutation(files, epoch))
        if mode is Shuffle.INFILE:
            return context.rows_shuffled(lambda size: context.cumulative_permutation(size, epoch))
        if not self.replacement or not order.size:
            return order.permuted(seed).first(self.num_samples)
        count = self.num_samples or order.size
        before = (epoch - 1) * count
        return order.through(count, lambda k: draws(order.size, context.seed_at(1), k + before))

    def _starts_over(self, context: SamplingContext) -> bool:
        return self.replacement or bool(self.num_samples) or context.resolve(self._mode) in _BY_FILE


class DistributedSampler(Sampler):
    """One of ``num_shards`` equal shares; a shortfall wraps round to the first rows.

    With an ``offset`` the shares are consecutive blocks, and nothing wraps. The seed is the one
    set when the sampler is made, or a fixed one, so that all ranks agree.
    """

    def __init__(
        self,
        num_shards: int,
        shard_id: int,
        shuffle: bool | Shuffle = True,
        num_samples: int | None = None,
        offset: int = -1,
    ) -> None:
        self.num_shards = _checks.integer("num_shards", num_shards, 1)
        self.shard_id = _checks.integer("shard_id", shard_id, 0, num_shards - 1)
        self.shuffle = self._mode = _checks.shuffle_mode(shuffle, true=Shuffle.GLOBAL)
        self.offset = _checks.integer("offset", offset, -1, num_shards)
        self.seed = config.get_seed()
        super().__init__(num_samples)

    def _pick(self, order: RowOrder, context: SamplingContext, epoch: int) -> RowOrder:
        if not order.size:
            raise RuntimeError("A dataset with no rows cannot be sharded.")
        if context.pads and order.size % self.num_shards:
            raise RuntimeError(
                f"{order.size} rows and pads do not divide into {self.num_shards} shards. "
                f"Add {-order.size % self.num_shards} to num_padded."
            )
        mode, seed = context.resolve(self._mode), self.seed + epoch
        if mode is Shuffle.GLOBAL:
            order = order.permuted(seed)
        elif mode is Shuffle.INFILE:
            order = context.rows_shuffled(lambda size: permutation(size, seed))
        elif mode is not Shuffle.FALSE:
            order = context.files_shuffled(permutation(len(context.file_rows), seed))
        share = self._share(order, context.by_block).first(self.num_samples)
        return share.windowed(seed) if mode is Shuffle.PARTIAL else share

    def _share(self, order: RowOrder, by_block: bool) -> RowOrder:
        total, shards, rank = order.size, self.num_shards, self.shard_id
        if self.offset >= 0:
            each, spare = divmod(total + self.offset, shards)
            start, stop = (r * each + min(r, spare) - min(r, self.offset) for r in (rank, rank + 1))
            return order.through(stop - start, lambda places: places + start)
        size = -(-total // shards)
        first, step = (rank * size, 1) if by_block else (rank, shards)
        return order.through(size, lambda places: (first + places * step) % total)

    def _starts_over(self, context: SamplingContext) -> bool:
        return True


class SubsetSampler(Sampler):
    """The rows at ``indices``, in that order."""

    def __init__(self, indices: Iterable[int] | int, num_samples: int | None = None) -> None:
        super().__init__(num_samples)
        if isinstance(indices, str) or not isinstance(indices, Iterable | int):
            raise TypeError(f"indices must be an iterable of int, not {type(indices).__name__}.")
        given = [indices] if isinstance(indices, int) else indices
        self.indices = list(itertools.islice(given, num_samples or None))
        for index in self.indices:
            _checks.typed("Each of indices", index, int, np.integer)

    def get_num_samples(self) -> int:
        limit = super().get_num_samples()
        return len(self.indices) if limit is None else min(limit, len(self.indices))

    def _pick(self, order: RowOrder, context: SamplingContext, epoch: int) -> RowOrder:
        if len(self.indices) > order.size:
            raise RuntimeError(f"{len(self.indices)} indices are more than the {order.size} rows.")
        for index in (min(self.indices), max(self.indices)) if self.indices else ():
            if not 0 <= index < order.size:
                raise RuntimeError(f"Index {index} is out of range for {order.size} rows.")
        indices = np.array(self.indices, dtype=np.int64)
        return order.through(len(indices), indices.__getitem__)


class SubsetRandomSampler(SubsetSampler):
    """The first ``num_samples`` of ``indices``, in a new random order each epoch."""

    _mode = Shuffle.GLOBAL

    def _pick(self, order: RowOrder, context: SamplingContext, epoch: int) -> RowOrder:
        return super()._pick(order, context, epoch).permuted(context.seed_at(epoch))


class PKSampler(Sampler):
    """``num_val`` rows of each class, drawn with replacement from its first ``num_val`` rows.

    Classes come in the order of their text. ``class_column`` must be an index field.
    """

    def __init__(
        self,
        num_val: int,
        num_class: None = None,
        shuffle: bool = False,
        class_column: str = "label",
        num_samples: int | None = None,
    ) -> None:
        _checks.typed("num_val", num_val, int)
        if num_class is not None:
            raise NotImplementedError("PKSampler takes every class. Leave num_class out.")
        _checks.typed("shuffle", shuffle, bool)
        _checks.typed("class_column", class_column, str)
        super().__init__(num_samples)
        self.num_val = num_val
        self.shuffle = shuffle
        self.class_column = class_column

    def _pick(self, order: RowOrder, context: SamplingContext, epoch: int) -> RowOrder:
        if self.num_val < 1:
            raise RuntimeError(f"num_val must be positive, not {self.num_val}.")
        labels = context.labels(self.class_column)
        classes: dict[str, list[int]] = {}
        for row in order.part().tolist():
            if (
                row < len(labels)
                and len(rows := classes.setdefault(labels[row], [])) < self.num_val
            ):
                rows.append(row)
        generator = np.random.default_rng(context.seed)
        drawn: list[Array] = [generator.choice(classes[c], self.num_val) for c in sorted(classes)]
        picked = RowOrder.of(np.array(drawn, dtype=np.int64).ravel()).first(self.num_samples)
        return picked.permuted(context.seed_at(1)) if self.shuffle else picked


class WeightedRandomSampler:
    """Named so that a script fails as it does in MindSpore: ``MindDataset`` refuses it."""

    def __init__(
        self, weights: Sequence[Any], num_samples: int | None = None, replacement: bool = True
    ) -> None:
        self.weights = weights
        self.num_samples = num_samples
        self.replacement = replacement
