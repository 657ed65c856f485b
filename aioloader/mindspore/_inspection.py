"""The methods that describe a dataset: its size, columns, shapes and initial step."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from aioloader.mindspore import _checks
from aioloader.mindspore._batching import Batch
from aioloader.mindspore._foreign import as_generator_dataset
from aioloader.mindspore._indexed import IndexedNode
from aioloader.mindspore._nodes import PipelineNode
from aioloader.mindspore._stages import Repeat

_ESTIMATE_ROWS = 10


class DatasetGetters:
    """The getters of ``Dataset``. Those that need a header or a row block while they read it."""

    _node: PipelineNode
    _init_step: int | None = None
    children: Sequence[Any] = ()
    """The datasets that this one's operation takes its rows from."""
    input_indexs: tuple[int, ...] = ()

    def set_init_step(self, init_step: int) -> None:
        """Make new iterators start as if they had given this many rows or batches already.

        The steps may span epochs, which then count towards ``num_epochs``.
        """
        step = int(init_step) if isinstance(init_step, np.integer) else init_step
        self._init_step = _checks.integer("init_step", step, 0, _checks.INT64_MAX)

    def get_init_step(self) -> int:
        """Return the step that was set on this dataset or on its only input, or else 0."""
        if self._init_step is not None:
            return self._init_step
        return self.children[0].get_init_step() if len(self.children) == 1 else 0

    def get_dataset_size(self) -> int:
        """Return the rows or batches in one epoch of this shard.

        After ``filter``, buckets or a ``batch_size`` function, the first call runs one pass.
        """
        return self._node.size()

    def __len__(self) -> int:
        return self.get_dataset_size()

    def get_col_names(self) -> list[str]:
        return list(self._node.columns())

    def output_shapes(self, estimate: bool = False) -> list[list[int | None]]:
        """Return the first row's shapes. ``estimate`` gives ``None`` where the next few differ."""
        _checks.typed("estimate", estimate, bool)
        with self._node.probe() as rows:
            sample = itertools.islice(rows, _ESTIMATE_ROWS if estimate else 1)
            shapes = [[getattr(cell, "shape", ()) for cell in row] for row in sample]
        return [
            [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*column, strict=False)]
            for column in zip(*shapes, strict=True)
        ]

    def output_types(self) -> list[np.dtype[Any]]:
        """Return the first row's dtypes. Those of text have no width."""
        with self._node.probe() as rows:
            dtypes = [np.asarray(cell).dtype for cell in next(rows, ())]
        return [np.dtype(dtype.kind) if dtype.kind in "SU" else dtype for dtype in dtypes]

    def get_batch_size(self) -> int:
        """Return the last batch operation's size: 1 if there is none, and -1 for a function."""
        for node in self._lineage():
            if isinstance(node, Batch):
                return node.batch_size if isinstance(node.batch_size, int) else -1
            if isinstance(node, IndexedNode) and node.batching:
                return node.batching.size
        return 1

    def get_repeat_count(self) -> int:
        """Return the last ``repeat``'s count: 1 if there is none, and -1 if it is endless."""
        return next((n.times or -1 for n in self._lineage() if isinstance(n, Repeat)), 1)

    def _lineage(self) -> list[PipelineNode]:
        """Return the operations from last to first. Of several inputs, the last one counts."""
        nodes = [self._node]
        while nodes[-1].children:
            nodes.append(nodes[-1].children[-1])
        return nodes

    def num_classes(self) -> None:
        """Return ``None``: MindRecord files do not declare classes."""

    def get_class_indexing(self) -> dict[str, int]:
        return {}

    def reset(self) -> None:
        """Do nothing, as in MindSpore. Each new iterator starts from the beginning."""

    def to_json(self, filename: str = "") -> dict[str, Any]:
        """Describe the pipeline, and write that to ``filename`` if one is given."""
        tree = self._node.to_json()
        if filename:
            with open(filename, "w", encoding="utf-8") as file:
                json.dump(tree, file, indent=2)
        return tree

    def _build_vocab(self, *arguments: Any) -> Any:
        """MindSpore's ``Vocab.from_dataset`` calls this."""
        return as_generator_dataset(self._node)._build_vocab(*arguments)

    def _build_sentencepiece_vocab(self, *arguments: Any) -> Any:
        """MindSpore's ``SentencePieceVocab.from_dataset`` calls this."""
        return as_generator_dataset(self._node)._build_sentencepiece_vocab(*arguments)
