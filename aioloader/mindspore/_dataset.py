"""The operations of a dataset. Each checks its arguments and adds a node to the pipeline."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, Self

from aioloader.mindspore import _checks, _stages
from aioloader.mindspore._batching import (
    Batch,
    BatchMap,
    BatchSize,
    Buckets,
    checked_padding,
    checked_size,
)
from aioloader.mindspore._cache import DatasetCache
from aioloader.mindspore._foreign import ForeignNode, is_mindspores
from aioloader.mindspore._hooks import Callbacks, SyncWait, sync_waits
from aioloader.mindspore._indexed import Batching, IndexedNode
from aioloader.mindspore._inspection import DatasetGetters
from aioloader.mindspore._iterators import RowIterator
from aioloader.mindspore._nodes import PipelineNode
from aioloader.mindspore._saving import save
from aioloader.mindspore._splitting import split
from aioloader.mindspore._steps import Map, Project, Rename, Step, simplified

Columns = str | list[str]


class Dataset(DatasetGetters):
    """A pipeline. Operations return a new one, and read nothing unless they say so."""

    def __init__(self, node: PipelineNode) -> None:
        self._node = node

    def _over(self, node: PipelineNode, inputs: Sequence[Any] | None = None) -> "Dataset":
        """Return the dataset of an operation on this one, or on ``inputs``."""
        dataset = Dataset(node)
        dataset.children = [self] if inputs is None else list(inputs)
        return dataset

    def _then(self, step: Step) -> "Dataset":
        node = self._node
        if isinstance(node, IndexedNode) and not node.batching:
            return self._over(node.then(step))
        return self._over(_stages.Apply(node, step))

    def map(
        self,
        operations: Callable[..., Any] | list[Callable[..., Any]],
        input_columns: Columns | None = None,
        output_columns: Columns | None = None,
        num_parallel_workers: int | None = None,
        *,
        python_multiprocessing: bool = False,
        cache: DatasetCache | None = None,
        callbacks: Any = None,
        max_rowsize: int | list[int] | None = None,
        offload: bool | None = None,
    ) -> "Dataset":
        """Apply functions in turn to ``input_columns``, or else to the first column.

        They run on threads of this process, or in forks of it if ``python_multiprocessing``.
        MindSpore's own transforms may run in forks without that.
        """
        functions = tuple(operations) if isinstance(operations, list | tuple) else (operations,)
        if not functions or any(isinstance(f, type) or not callable(f) for f in functions):
            raise ValueError(f"operations must be functions or callable objects: {operations!r}.")
        _checks.typed("python_multiprocessing", python_multiprocessing, bool)
        _checks.optional("cache", cache, DatasetCache)
        _checks.optional("max_rowsize", max_rowsize, int, list)
        _checks.optional("offload", offload, bool)
        inputs = _checks.optional_columns("input_columns", input_columns)
        outputs = _checks.optional_columns("output_columns", output_columns)
        workers = _checks.workers(num_parallel_workers)
        step = Map(functions, inputs, outputs, workers, python_multiprocessing, cache)
        if cache is not None:
            _stages.check_cacheable(self._node, step)
        if not callbacks:
            return self._then(simplified(step))
        watchers = callbacks if isinstance(callbacks, list | tuple) else [callbacks]
        return self._over(Callbacks(_stages.Apply(self._node, step), watchers))

    def project(self, columns: Columns) -> "Dataset":
        """Keep these columns, in this order."""
        return self._then(Project(_checks.columns("columns", columns)))

    def rename(self, input_columns: Columns, output_columns: Columns) -> "Dataset":
        inputs = _checks.columns("input_columns", input_columns)
        outputs = _checks.columns("output_columns", output_columns)
        if len(inputs) != len(outputs):
            raise ValueError(f"{len(inputs)} columns cannot take {len(outputs)} new names.")
        return self._then(Rename(inputs, outputs))

    def filter(
        self,
        predicate: Callable[..., Any],
        input_columns: Columns | None = None,
        num_parallel_workers: int | None = None,
    ) -> "Dataset":
        """Keep the rows for which ``predicate`` of ``input_columns``, or of all, is true."""
        _checks.function("predicate", predicate)
        inputs = _checks.optional_columns("input_columns", input_columns)
        workers = _checks.workers(num_parallel_workers)
        return self._over(_stages.Filter(self._node, predicate, inputs, workers))

    def flat_map(self, func: Callable[..., "Dataset"]) -> "Dataset":
        """Read every row now, and join the datasets that ``func`` returns for them."""
        _checks.function("func", func)
        parts = [func(*row) for row in self.create_tuple_iterator(output_numpy=True)]
        if not parts or not all(isinstance(part, Dataset) for part in parts):
            raise TypeError("flat_map needs at least one row, and a Dataset from func for each.")
        return parts[0].concat(parts[1:])

    def apply(self, apply_func: Callable[[Self], "Dataset"]) -> "Dataset":
        _checks.function("apply_func", apply_func)
        dataset = apply_func(self)
        _checks.typed("What apply_func returns", dataset, Dataset)
        return dataset

    def repeat(self, count: int | None = None) -> "Dataset":
        """Make ``count`` passes an epoch, each newly shuffled. ``None`` or -1 never ends."""
        times = None if count is None else _checks.count_or_all("count", count)
        return self._over(_stages.Repeat(self._node, times))

    def take(self, count: int = -1) -> "Dataset":
        return self._over(_stages.Take(self._node, _checks.count_or_all("count", count)))

    def skip(self, count: int) -> "Dataset":
        return self._over(_stages.Skip(self._node, _checks.integer("count", count, 0)))

    def shuffle(self, buffer_size: int) -> "Dataset":
        """Shuffle through a buffer of this many rows."""
        _checks.integer("buffer_size", buffer_size, 2)
        if any(sync_waits(self._node)):
            raise RuntimeError("shuffle cannot follow sync_wait: its buffer would never fill.")
        return self._over(_stages.BufferedShuffle(self._node, buffer_size))

    def split(
        self, sizes: list[int] | list[float], randomize: bool = True
    ) -> tuple["Dataset", ...]:
        """Find the size now, and cut the rows into parts of these sizes or fractions."""
        return tuple(self._like(part) for part in split(self._node, sizes, randomize))

    def _like(self, node: PipelineNode) -> "Dataset":
        return self._over(node)

    def concat(self, datasets: "Dataset | list[Dataset]") -> "Dataset":
        """Give the rows of several datasets in turn. Some may be MindSpore's own."""
        parts: list[Any] = []
        for part in [self, *(datasets if isinstance(datasets, list) else [datasets])]:
            # Flat, so that a long run of `+=` does not nest.
            parts += part.children if isinstance(_node_of(part), _stages.Concat) else [part]
        return self._over(_stages.Concat(*map(_node_of, parts)), parts)

    def __add__(self, datasets: "Dataset | list[Dataset]") -> "Dataset":
        return self.concat(datasets)

    def zip(self, datasets: "Dataset | tuple[Dataset, ...]") -> "Dataset":
        """Join the columns of several datasets, until the shortest ends."""
        parts = [self, *(datasets if isinstance(datasets, tuple) else [datasets])]
        return self._over(_stages.Zip(*map(_node_of, parts)), parts)

    def batch(
        self,
        batch_size: BatchSize,
        drop_remainder: bool = False,
        num_parallel_workers: int | None = None,
        *,
        per_batch_map: Callable[..., Any] | None = None,
        input_columns: Columns | None = None,
        output_columns: Columns | None = None,
        python_multiprocessing: bool = False,
        max_rowsize: int | list[int] | None = None,
    ) -> "Dataset":
        """Stack rows. ``per_batch_map(*column_lists, batch_info)`` may change them first."""
        node, size = self._node, checked_size(batch_size)
        workers = _checks.workers(num_parallel_workers)
        _checks.typed("drop_remainder", drop_remainder, bool)
        _checks.optional("python_multiprocessing", python_multiprocessing, bool)
        _checks.optional("max_rowsize", max_rowsize, int, list)
        inputs = _checks.optional_columns("input_columns", input_columns)
        outputs = _checks.optional_columns("output_columns", output_columns)
        if per_batch_map is not None:
            _checks.function("per_batch_map", per_batch_map)
            if inputs and len(inspect.signature(per_batch_map).parameters) != len(inputs) + 1:
                raise ValueError("per_batch_map must take each of input_columns, and a BatchInfo.")
            batch_map = BatchMap(per_batch_map, inputs, outputs, workers)
            return self._over(Batch(node, size, drop_remainder, batch_map=batch_map))
        if inputs:
            raise ValueError("input_columns needs a per_batch_map.")
        if isinstance(node, IndexedNode) and not node.batching and isinstance(size, int):
            return self._over(node.batched(Batching(size, drop_remainder)))
        return self._over(Batch(node, size, drop_remainder))

    def padded_batch(
        self,
        batch_size: BatchSize,
        drop_remainder: bool = False,
        num_parallel_workers: int | None = None,
        pad_info: dict[str, Any] | None = None,
    ) -> "Dataset":
        """Batch, padding or cutting by ``{column: (shape, value)}``.

        ``{}`` pads every column with 0 to the longest in its batch. ``None`` pads nothing.
        """
        if pad_info is None:
            return self.batch(batch_size, drop_remainder, num_parallel_workers)
        _checks.workers(num_parallel_workers)
        _checks.typed("drop_remainder", drop_remainder, bool)
        size, paddings = checked_size(batch_size), checked_padding(pad_info)
        return self._over(Batch(self._node, size, drop_remainder, pad_info=paddings))

    def bucket_batch_by_length(
        self,
        column_names: list[str],
        bucket_boundaries: list[int],
        bucket_batch_sizes: list[int],
        element_length_function: Callable[..., Any] | None = None,
        pad_info: dict[str, Any] | None = None,
        pad_to_bucket_boundary: bool = False,
        drop_remainder: bool = False,
    ) -> "Dataset":
        """Batch and pad rows of like length. Batches come as they fill, and remainders last."""
        _checks.typed("column_names", column_names, list)
        _checks.typed("pad_to_bucket_boundary", pad_to_bucket_boundary, bool)
        _checks.typed("drop_remainder", drop_remainder, bool)
        if element_length_function is not None:
            _checks.function("element_length_function", element_length_function)
        node = Buckets(
            self._node,
            _checks.columns("column_names", column_names),
            bucket_boundaries,
            bucket_batch_sizes,
            element_length_function,
            checked_padding({} if pad_info is None else pad_info),
            pad_to_bucket_boundary,
            drop_remainder,
        )
        return self._over(node)

    def sync_wait(
        self,
        condition_name: str,
        num_batch: int = 1,
        callback: Callable[[Any], object] | None = None,
    ) -> "Dataset":
        """Let ``num_batch`` batches pass this point, and as many after each ``sync_update``."""
        _checks.typed("condition_name", condition_name, str)
        _checks.integer("num_batch", num_batch, 1)
        if any(wait.name == condition_name for wait, _ in sync_waits(self._node)):
            raise RuntimeError(f"The condition {condition_name!r} is already in use.")
        return self._over(SyncWait(self._node, condition_name, num_batch, callback))

    def sync_update(
        self, condition_name: str, num_batch: int | None = None, data: Any = None
    ) -> None:
        """Give ``data`` to the callback of a ``sync_wait``, and then let more batches pass it."""
        _checks.typed("condition_name", condition_name, str)
        if num_batch is not None and (not isinstance(num_batch, int) or num_batch < 1):
            raise RuntimeError(f"num_batch must be a positive int, not {num_batch!r}.")
        for wait, rows in sync_waits(self._node):
            if wait.name == condition_name:
                return wait.release((num_batch or wait.batches) * rows, data)
        raise RuntimeError(f"No sync_wait in this pipeline is named {condition_name!r}.")

    def create_dict_iterator(
        self, num_epochs: int = -1, output_numpy: bool = False, do_copy: bool = False
    ) -> RowIterator:
        """Iterate over dicts, with ``for`` or ``async for``.

        Numbers are Tensors if the program has imported MindSpore and ``output_numpy`` is false.
        """
        return RowIterator(
            self._node, num_epochs, output_numpy, do_copy, as_dict=True, step=self.get_init_step()
        )

    def create_tuple_iterator(
        self,
        columns: Columns | None = None,
        num_epochs: int = -1,
        output_numpy: bool = False,
        do_copy: bool = False,
    ) -> RowIterator:
        """Like ``create_dict_iterator``, but over lists."""
        node = (self if columns is None else self.project(columns))._node
        return RowIterator(
            node, num_epochs, output_numpy, do_copy, as_dict=False, step=self.get_init_step()
        )

    def __iter__(self) -> RowIterator:
        return self.create_tuple_iterator(num_epochs=1)

    def __aiter__(self) -> RowIterator:
        return self.create_tuple_iterator(num_epochs=1)

    def save(self, file_name: str, num_files: int = 1, file_type: str = "mindrecord") -> None:
        """Write one epoch as a new MindRecord set, blocking. No file is overwritten."""
        _checks.integer("num_files", num_files, 1, 1000)
        _checks.typed("file_type", file_type, str)
        if file_type != "mindrecord":
            raise ValueError(f'file_type must be "mindrecord", not {file_type!r}.')
        save(self._node, _checks.file_name(file_name), num_files)


def _node_of(dataset: object) -> PipelineNode:
    if isinstance(dataset, Dataset):
        return dataset._node
    if is_mindspores(dataset):
        return ForeignNode(dataset)
    raise TypeError(f"Each of datasets must be a Dataset, not {type(dataset).__name__}.")


def zip_datasets(datasets: tuple[Any, ...]) -> Any:
    """Join the columns of several datasets, ours or MindSpore's, until the shortest ends."""
    _checks.typed("datasets", datasets, tuple)
    if len(datasets) < 2:
        raise ValueError(f"zip needs at least two datasets, not {len(datasets)}.")
    if all(map(is_mindspores, datasets)):
        return sys.modules["mindspore.dataset"].zip(datasets)
    zipped = Dataset(_stages.Zip(*map(_node_of, datasets)))
    zipped.children = list(datasets)
    return zipped
