"""``MindDataset``: its arguments, and the sampler that they stand for."""

import copy
from typing import Any

import numpy as np

from aioloader._order import Shuffle
from aioloader.mindspore import _checks
from aioloader.mindspore._cache import DatasetCache
from aioloader.mindspore._dataset import Dataset
from aioloader.mindspore._files import Files
from aioloader.mindspore._indexed import IndexedNode
from aioloader.mindspore._nodes import PipelineNode, PipelineRun
from aioloader.mindspore._orders import RowOrder
from aioloader.mindspore._samplers import (
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
)
from aioloader.mindspore._source_spec import SourceSpec


class MindDataset(Dataset):
    """The rows of MindRecord files, shuffled unless ``shuffle=False``.

    One path means the whole set that the file belongs to, and a list means exactly those files.
    The constructor checks that they exist; headers are read on first use. With shuffling and no
    sharding, ``num_samples`` draws with replacement. ``num_padded`` copies of ``padded_sample``
    follow the last row, before shuffling and sharding.
    """

    _node: PipelineNode
    _first_order: tuple[object, RowOrder] | None = None

    def __init__(
        self,
        dataset_files: str | list[str],
        columns_list: list[str] | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | Shuffle | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        sampler: Sampler | None = None,
        padded_sample: dict[str, Any] | None = None,
        num_padded: int | None = None,
        num_samples: int | None = None,
        cache: DatasetCache | None = None,
    ) -> None:
        _checks.optional("columns_list", columns_list, list)
        files = Files(dataset_files, columns_list)
        workers = _checks.workers(num_parallel_workers)
        _checks.optional("cache", cache, DatasetCache)
        _checks.optional("num_shards", num_shards, int)
        _checks.optional("shard_id", shard_id, int)
        _checks.optional("num_samples", num_samples, int)
        if sampler is None:
            sampler = _implied_sampler(shuffle, num_shards, shard_id, num_samples)
        elif any(given is not None for given in (shuffle, num_shards, shard_id, num_samples)):
            raise RuntimeError(
                "sampler cannot be given with shuffle, num_shards, shard_id or num_samples."
            )
        _check_sampler(sampler)
        _check_padding(padded_sample, num_padded, columns_list)
        pad = copy.copy(padded_sample)
        super().__init__(
            IndexedNode(SourceSpec(files, sampler, pad, num_padded or 0, workers, cache))
        )

    @property
    def _indexed_node(self) -> IndexedNode:
        assert isinstance(self._node, IndexedNode)
        return self._node

    @property
    def sampler(self) -> Sampler:
        return self._indexed_node.spec.sampler

    def add_sampler(self, new_sampler: Sampler) -> None:
        """Make ``new_sampler`` the parent of the current one."""
        _checks.typed("new_sampler", new_sampler, Sampler)
        new_sampler.add_child(self.sampler)
        self._indexed_node.spec.sampler = new_sampler

    def use_sampler(self, new_sampler: Sampler) -> None:
        """Put ``new_sampler`` in the place of the current one, over the same child."""
        _checks.typed("new_sampler", new_sampler, Sampler)
        new_sampler.add_child(self.sampler.child_sampler)
        self._indexed_node.spec.sampler = new_sampler

    def __getitem__(self, index: int) -> list[Any]:
        """Return one row of the first epoch's order, as NumPy arrays, blocking."""
        _checks.integer("index", index, 0, _checks.INT64_MAX)
        spec, run = self._indexed_node.spec, PipelineRun()
        opened, state = spec.files.open(), (self._node.state(), run.seed)
        if self._first_order is None or self._first_order[0] != state:
            self._first_order = state, next(spec.orders(opened, run))
        order = self._first_order[1]
        if index >= order.size:
            raise RuntimeError(f"Index {index} is out of range for {order.size} rows.")
        return list(self._indexed_node.row(opened, int(order.at(np.array([index]))[0])))

    def _like(self, node: PipelineNode) -> Dataset:
        if not isinstance(node, IndexedNode):
            return Dataset(node)
        twin = copy.copy(self)
        twin._node = node
        return twin


def _implied_sampler(
    shuffle: object, num_shards: int | None, shard_id: int | None, num_samples: int | None
) -> Sampler:
    mode = _checks.shuffle_mode(True if shuffle is None else shuffle, true=Shuffle.ADAPTIVE)
    _checks.optional_integer("num_shards", num_shards, 1)
    if (num_shards is None) != (shard_id is None):
        raise RuntimeError("num_shards and shard_id must be given together.")
    if num_samples and mode in (Shuffle.FILES, Shuffle.INFILE):
        raise ValueError(f"Shuffle.{mode.name} cannot be used with num_samples.")
    if num_shards is not None and shard_id is not None:
        return DistributedSampler(num_shards, shard_id, mode, num_samples)
    if mode is Shuffle.FALSE:
        return SequentialSampler(num_samples=num_samples)
    return RandomSampler(num_samples is not None, num_samples, mode)


def _check_sampler(sampler: object) -> None:
    if not isinstance(sampler, Sampler):
        raise (TypeError if isinstance(sampler, str | float) else ValueError)(
            f"MindDataset does not take {type(sampler).__module__}.{type(sampler).__name__} as a "
            "sampler. Use aioloader.mindspore's SequentialSampler, RandomSampler, SubsetSampler, "
            "SubsetRandomSampler, PKSampler or DistributedSampler."
        )


def _check_padding(sample: Any, count: int | None, columns: list[str] | None) -> None:
    _checks.optional("padded_sample", sample, dict)
    _checks.optional_integer("num_padded", count, 0)
    if (sample is None) != (count is None):
        raise RuntimeError("padded_sample and num_padded must be given together.")
    if sample is None:
        return
    if columns is None:
        raise RuntimeError("padded_sample needs a columns_list.")
    if missing := [name for name in columns if name not in sample]:
        raise ValueError(f"padded_sample lacks the columns {missing}.")
