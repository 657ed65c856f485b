"""Batching rows that have left the loader: by function, with padding, or in buckets."""

import bisect
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aioloader.mindspore import _checks
from aioloader.mindspore._cells import Padding, Row, returned, stack, stack_padded
from aioloader.mindspore._nodes import PipelineNode, PipelineRun, Rows
from aioloader.mindspore._steps import Names, Splice, places
from aioloader.mindspore._transforms import label


class BatchInfo:
    """Where a batch falls, as given to a ``batch_size`` function and to ``per_batch_map``."""

    def __init__(self, epoch: int, batch: int) -> None:
        self._epoch, self._batch = epoch, batch

    def get_batch_num(self) -> int:
        """Return the batch's number in its pass, from 0."""
        return self._batch

    def get_epoch_num(self) -> int:
        """Return the iterator's epoch, from 0."""
        return self._epoch


BatchSize = int | Callable[[BatchInfo], int]


def checked_size(batch_size: Any) -> BatchSize:
    if not callable(batch_size):
        return _checks.integer("batch_size", batch_size, 1)
    if len(inspect.signature(batch_size).parameters) != 1:
        raise ValueError("A batch_size function must take one argument, a BatchInfo.")
    return batch_size  # type: ignore[no-any-return]


def checked_padding(pad_info: Any) -> dict[str, Padding]:
    _checks.typed("pad_info", pad_info, dict)
    paddings: dict[str, Padding] = {}
    for name, entry in pad_info.items():
        _checks.typed("A key of pad_info", name, str)
        what = f"pad_info[{name!r}]"
        if isinstance(entry, list | tuple) and len(entry) != 2:
            raise ValueError(f"{what} must be (shape, value) or None.")
        _checks.optional(what, entry, tuple)
        shape, fill = paddings[name] = entry or (None, None)
        _checks.optional(f"The shape in {what}", shape, list)
        _checks.optional(f"The value in {what}", fill, bool, int, float, str, bytes)
        for size in shape or ():
            _checks.optional_integer(f"A size in {what}", size, 1)
    return paddings


def _stacked(columns: Names, rows: Sequence[Row], paddings: Mapping[str, Padding]) -> Row:
    return [
        stack_padded(name, cells, paddings[name]) if name in paddings else stack(name, cells)
        for name, cells in zip(columns, zip(*rows, strict=True), strict=True)
    ]


def _paddings_for(pad_info: Mapping[str, Padding], columns: Names) -> Mapping[str, Padding]:
    """Return the padding of each column. An empty ``pad_info`` pads all to their longest."""
    places(list(pad_info), columns)
    return pad_info or dict.fromkeys(columns, (None, None))


@dataclass(frozen=True)
class BatchMap:
    function: Callable[..., Any]
    inputs: Names
    outputs: Names
    workers: int | None

    def splice(self, columns: Names) -> Splice:
        return Splice(columns, self.inputs or columns, self.outputs, "per_batch_map")

    def apply(self, splice: Splice, rows: Sequence[Row], info: BatchInfo) -> Row:
        cells = [list(column) for column in zip(*rows, strict=True)]
        what = f"per_batch_map {label(self.function)}"
        results = _checks.call(what, self.function, *(cells[p] for p in splice.inputs), info)
        merged = splice.merge(cells, results if isinstance(results, tuple) else (results,))
        if len({len(column) for column in merged if isinstance(column, list)}) > 1:
            raise RuntimeError(f"{what} left the columns with different numbers of rows.")
        return [_column(name, column) for name, column in zip(splice.columns, merged, strict=True)]


def _column(name: str, result: Any) -> Any:
    if not isinstance(result, list) or not result:
        return returned(result)
    return stack(name, [c if isinstance(c, np.ndarray) else returned(c) for c in result])


class Batch(PipelineNode):
    def __init__(
        self,
        child: PipelineNode,
        batch_size: BatchSize,
        drop_remainder: bool,
        *,
        pad_info: Mapping[str, Padding] | None = None,
        batch_map: BatchMap | None = None,
    ) -> None:
        super().__init__(child)
        self.batch_size, self._drop = batch_size, drop_remainder
        self._pad_info, self._map = pad_info, batch_map

    def columns(self) -> Names:
        return self._map.splice(super().columns()).columns if self._map else super().columns()

    def size(self) -> int:
        if not isinstance(self.batch_size, int):
            return self.count()
        whole, rest = divmod(super().size(), self.batch_size)
        return whole + (rest > 0 and not self._drop)

    def skip_unread(self, rows: int, run: PipelineRun) -> bool:
        size = self.batch_size
        if unread := isinstance(size, int) and self.children[0].skip_unread(rows * size, run):
            run.skipped[self] = rows
        return unread

    def transform(self, rows: Iterator[Row], run: PipelineRun) -> Rows:
        columns, groups = super().columns(), self._groups(rows, run.epoch, run.skipped.pop(self, 0))
        if batch_map := self._map:
            splice, threads = batch_map.splice(columns), run.threads(batch_map.workers)
            yield from threads.map(lambda group: batch_map.apply(splice, *group), groups)
        else:
            paddings = {} if self._pad_info is None else _paddings_for(self._pad_info, columns)
            yield from (_stacked(columns, group, paddings) for group, _ in groups)

    def _groups(
        self, rows: Iterator[Row], epoch: int, start: int
    ) -> Iterator[tuple[list[Row], BatchInfo]]:
        for number, first in enumerate(rows, start):
            info = BatchInfo(epoch, number)
            size = self._size_of(info)
            group = [first, *itertools.islice(rows, size - 1)]
            if len(group) == size or not self._drop:
                yield group, info

    def _size_of(self, info: BatchInfo) -> int:
        if isinstance(self.batch_size, int):
            return self.batch_size
        size = _checks.call("The batch_size function", self.batch_size, info)
        if not isinstance(size, int | np.integer) or size < 1:
            raise RuntimeError(f"The batch_size function returned {size!r}, not a positive int.")
        return int(size)

    def describe(self) -> dict[str, Any]:
        size = self.batch_size if isinstance(self.batch_size, int) else -1
        return {"op_type": "Batch", "batch_size": size, "drop_remainder": self._drop}


class Buckets(PipelineNode):
    def __init__(
        self,
        child: PipelineNode,
        inputs: Names,
        boundaries: list[int],
        sizes: list[int],
        length: Callable[..., Any] | None,
        pad_info: Mapping[str, Padding],
        pad_to_boundary: bool,
        drop_remainder: bool,
    ) -> None:
        super().__init__(child)
        if length is None and len(inputs) != 1:
            raise ValueError("With no element_length_function, name exactly one column.")
        for name, numbers in (("bucket_boundaries", boundaries), ("bucket_batch_sizes", sizes)):
            _checks.typed(name, numbers, list)
            for number in numbers:
                _checks.integer(f"Each of {name}", number, 1)
        if not boundaries or boundaries != sorted(set(boundaries)):
            raise ValueError(f"bucket_boundaries must rise and not be empty, unlike {boundaries}.")
        if len(sizes) != len(boundaries) + 1:
            raise ValueError("bucket_batch_sizes must have one item more than bucket_boundaries.")
        self._inputs, self._boundaries, self._sizes = inputs, list(boundaries), list(sizes)
        self._length = length or (lambda cell: len(cell) if cell.ndim else 1)
        self._pad_info, self._to_boundary, self._drop = pad_info, pad_to_boundary, drop_remainder

    def size(self) -> int:
        return self.count()

    def transform(self, rows: Iterator[Row], run: PipelineRun) -> Rows:
        columns = self.columns()
        chosen = places(self._inputs, columns)
        buckets: list[list[Row]] = [[] for _ in self._sizes]
        for row in rows:
            cells = (row[place] for place in chosen)
            length = np.asarray(_checks.call("element_length_function", self._length, *cells))
            number = bisect.bisect_right(self._boundaries, length.item())
            buckets[number].append(row)
            if len(buckets[number]) == self._sizes[number]:
                yield _stacked(columns, buckets[number], self._paddings(number, columns))
                buckets[number] = []
        for number, rest in enumerate(buckets):
            if rest and not self._drop:
                yield _stacked(columns, rest, self._paddings(number, columns))

    def _paddings(self, bucket: int, columns: Names) -> Mapping[str, Padding]:
        paddings = dict(_paddings_for(self._pad_info, columns))
        for name, (shape, fill) in paddings.items():
            if self._to_boundary and shape and None in shape:
                if bucket == len(self._boundaries):
                    raise RuntimeError(
                        "pad_to_bucket_boundary needs every length to be below the last "
                        f"boundary, {self._boundaries[-1]}. Add a larger one."
                    )
                paddings[name] = [size or self._boundaries[bucket] - 1 for size in shape], fill
        return paddings

    def describe(self) -> dict[str, Any]:
        return {
            "op_type": "BucketBatchByLength",
            "column_names": list(self._inputs),
            "bucket_boundaries": self._boundaries,
            "bucket_batch_sizes": self._sizes,
            "drop_remainder": self._drop,
        }
