"""One of MindSpore's own datasets as the input of our ``zip`` or ``concat``, and the reverse."""

import collections
import sys
from collections.abc import Iterator
from typing import Any

from aioloader.mindspore._cells import Row
from aioloader.mindspore._nodes import PipelineNode, PipelineRun
from aioloader.mindspore._steps import Names


def is_mindspores(dataset: object) -> bool:
    theirs = sys.modules.get("mindspore.dataset")
    return theirs is not None and isinstance(dataset, theirs.Dataset)


class ForeignNode(PipelineNode):
    """Yields the rows of one of MindSpore's own datasets."""

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        self._dataset = dataset

    def columns(self) -> Names:
        return tuple(self._dataset.get_col_names())

    def size(self) -> int:
        return int(self._dataset.get_dataset_size())

    def endless(self) -> bool:
        return bool(self._dataset.get_repeat_count() == -1)

    def passes(self, run: PipelineRun) -> Iterator[Iterator[Row]]:
        epochs = self._dataset.create_tuple_iterator(output_numpy=True)
        while True:
            rows = (row for row in epochs)  # Unlike the iterator, this ends with its epoch.
            yield rows
            if not self.endless():
                # MindSpore would go on with an unfinished epoch, where ours start the next.
                collections.deque(rows, maxlen=0)

    def to_json(self) -> dict[str, Any]:
        return dict(self._dataset.to_json())


def as_generator_dataset(node: PipelineNode) -> Any:
    """Return one epoch of a node as MindSpore's own dataset, for the C++ code that needs one."""

    def rows() -> Iterator[tuple[Any, ...]]:
        with node.probe() as probed:
            yield from map(tuple, probed)

    generator_dataset = sys.modules["mindspore.dataset"].GeneratorDataset
    return generator_dataset(rows, list(node.columns()), shuffle=False, num_parallel_workers=1)
