"""Arithmetic on batches of byte ranges, and the loop that reads them from a descriptor."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from aioloader._base.arrays import Array, Indices
from aioloader._storage.errors import check_range
from aioloader._storage.local.file import read_exactly
from aioloader._storage.protocol import File, Spans

_GAP_BYTES = 1024
"""Copying this many unwanted bytes is cheaper than another system call."""


def outside(sizes: Indices, spans: Spans) -> Array:
    """Return which ranges are not inside their files."""
    file, start, length = spans
    return (start < 0) | (length < 0) | (start > sizes[file] - length)


def check_spans(files: Sequence[File], sizes: Indices, spans: Spans) -> None:
    """Raise ``DataError`` for the first range that is not inside its file."""
    if (wrong := outside(sizes, spans)).any():
        number, start, length = (int(column[wrong.argmax()]) for column in spans)
        check_range(files[number].name, files[number].size, start, length)


def scatter(parts: list[bytes], rows: Iterable[int], found: Iterable[bytes]) -> None:
    for row, part in zip(rows, found, strict=True):
        parts[row] = part


def select(spans: Spans, rows: Indices) -> Spans:
    return Spans(spans.file[rows], spans.start[rows], spans.length[rows])


def by_file(spans: Spans) -> Iterator[tuple[int, list[int], list[int], list[int]]]:
    """Yield each file's number with its rows, starts and lengths, in order of start."""
    if not len(spans.file):
        return
    order = np.lexsort((spans.start, spans.file))
    file = spans.file[order]
    edges = (np.flatnonzero(file[1:] != file[:-1]) + 1).tolist()
    rows, starts, lengths = (
        order.tolist(),
        spans.start[order].tolist(),
        spans.length[order].tolist(),
    )
    for a, b in zip([0, *edges], [*edges, len(rows)], strict=True):
        yield int(file[a]), rows[a:b], starts[a:b], lengths[a:b]


def read_sorted(fd: int, starts: list[int], lengths: list[int], name: str) -> list[bytes]:
    """Read ranges that are in order of start. Small ones that lie close take one call."""
    if len(starts) > 1:
        first, reach = starts[0], starts[-1] + max(lengths) - starts[0]
        if reach <= len(starts) * min(4 * _GAP_BYTES, lengths[0] + _GAP_BYTES):
            run = os.pread(fd, reach, first)
            parts = [run[a - first : a - first + n] for a, n in zip(starts, lengths, strict=True)]
            if sum(map(len, parts)) == sum(lengths):
                return parts
    parts = list(map(os.pread, itertools.repeat(fd), lengths, starts))
    if sum(map(len, parts)) == sum(lengths):
        return parts
    return [read_exactly(fd, a, n, name) for a, n in zip(starts, lengths, strict=True)]
