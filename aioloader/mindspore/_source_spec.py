"""What a ``MindDataset`` was given: its files, its sampler and its padding."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from aioloader._formats.mindrecord import Field
from aioloader._formats.mindrecord.header import Malformed
from aioloader.mindspore._cache import DatasetCache
from aioloader.mindspore._cells import Row, stored
from aioloader.mindspore._epochs import epochs
from aioloader.mindspore._files import Files, OpenedFiles
from aioloader.mindspore._nodes import PipelineRun
from aioloader.mindspore._orders import RowOrder, SamplingContext
from aioloader.mindspore._samplers import Sampler


@dataclass(eq=False)
class SourceSpec:
    """The arguments of a ``MindDataset``, which all datasets that are built on it share.

    So they all follow when ``use_sampler`` or ``add_sampler`` replaces ``sampler``.
    """

    files: Files
    sampler: Sampler
    padded_sample: Mapping[str, Any] | None
    pads: int
    workers: int | None
    cache: DatasetCache | None

    def orders(self, opened: OpenedFiles, run: PipelineRun) -> Iterator[RowOrder]:
        rows = opened.source.layout().file_rows
        context = SamplingContext(rows, self.pads, run.seed, run.by_block, opened.labels)
        return epochs(self.sampler._chain(), context)

    def pad(self, opened: OpenedFiles) -> Row | None:
        if not self.pads or self.padded_sample is None:
            return None
        source = opened.source
        return [_padding(source.fields[name], self.padded_sample) for name in source.schema]


def _padding(column: Field, sample: Mapping[str, Any]) -> Any:
    try:
        return _converted(column, sample[column.name])
    except (KeyError, TypeError, ValueError, OverflowError, Malformed) as error:
        raise RuntimeError(
            f"padded_sample does not fit column {column.name!r}, which is {column}: {error}"
        ) from None


def _converted(column: Field, value: Any) -> Any:
    if column.type == "string":
        return stored(str(value))
    if column.type == "bytes":
        return stored(value.encode() if isinstance(value, str) else bytes(memoryview(value)))
    if isinstance(value, str):
        value = int(value) if column.integer else float(value)
    given = np.frombuffer(value, column.dtype) if isinstance(value, bytes) else np.asarray(value)
    cell = given.astype(column.dtype, casting="same_kind" if given.size else "unsafe")
    if column.integer and not np.array_equal(cell, given):
        raise ValueError("it is out of range")
    return cell.reshape(column.shape_of(math.prod(cell.shape)))
