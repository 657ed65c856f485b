"""The ``Source`` over token files."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Self

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Allocate, Array, Indices, distinct, edges_of
from aioloader._base.errors import DataError, printable
from aioloader._base.layout import BLOCK_BYTES, Layout, window_for
from aioloader._formats.common import (
    check_columns,
    cut_at,
    map_concurrently,
    row_in_file,
    run_of,
)
from aioloader._formats.finding import find_data_files
from aioloader._formats.tokens.files import INDEX_SUFFIX, TokenFile, TokenOptions, describe
from aioloader._storage.protocol import File, Files, Spans
from aioloader._storage.storage import Storage

_COLUMN = "input_ids"
_DELIVERED = np.dtype(np.int64)
"""What embeddings and losses take. Files hold narrower types, which torch cannot index with."""
_INDEXES_AT_ONCE = 16
"""A Megatron index may take gigabytes while it is checked."""


class TokenSource:
    """A ``Source`` whose samples are runs of tokens: rows of one length, or documents.

    Rows need no memory of their own. Documents take 8 bytes each, which the workers share.
    """

    layout: Layout

    def __init__(self, files: Files, storage: Storage, options: TokenOptions) -> None:
        self._pattern, self._storage, self._options = files, storage, options
        self._width = (options.length or 0) + options.overlap
        self._documents: Indices | None = None
        """The token at which each document starts, counting through all files, and the total."""

    @property
    def dtypes(self) -> Mapping[str, np.dtype[Any]]:
        return {_COLUMN: _DELIVERED}

    @property
    def schema(self) -> Mapping[str, str]:
        return {_COLUMN: f"{_DELIVERED}[{self._width or -1}]"}

    @property
    def files(self) -> Sequence[File]:
        return self._fileset.files

    @property
    def names(self) -> Sequence[str]:
        return [file.name for file in self._fileset.files]

    async def open(self) -> None:
        found = await find_data_files(self._storage, self._pattern, suffixes="bin|npy")
        if not (files := [file for file in found if not file.name.endswith(INDEX_SUFFIX)]):
            name = printable(found[0].name)
            raise ValueError(f"{name} is an index. Name the .bin file beside it.")
        read = functools.partial(describe, options=self._options, storage=self._storage)
        most = _INDEXES_AT_ONCE if self._options.length is None else len(files)
        contents = await map_concurrently(read, files, most=most)
        self._stored = contents[0].dtype
        for file, content in zip(files, contents, strict=True):
            if content.dtype != self._stored:
                raise DataError(
                    f"{file.name} holds {content.dtype} tokens, but {files[0].name} holds "
                    f"{self._stored}. Read them as separate datasets."
                )
        await to_thread.run_sync(self._lay_out, files, contents)

    def select(self, columns: Sequence[str]) -> Self:
        check_columns(columns, [_COLUMN], self.names[0])
        return self

    def hold(self, indices: Indices) -> AbstractAsyncContextManager[object]:
        return self._fileset.hold(self._spans(indices, 0, self.lengths(indices)))

    def read(self, indices: Indices) -> list[Any]:
        lengths = self.lengths(indices)
        tokens = self._join(self._spans(indices, 0, lengths))
        edges = itertools.pairwise(edges_of(lengths).tolist())
        return [{_COLUMN: tokens[start:stop].astype(_DELIVERED)} for start, stop in edges]

    def gather(self, indices: Indices, allocate: Allocate) -> dict[str, Array] | None:
        lengths = self.lengths(indices)
        if not len(lengths) or (lengths != lengths[0]).any():
            return None
        rows = allocate((len(lengths), int(lengths[0])), _DELIVERED)
        rows[...] = self._join(self._spans(indices, 0, lengths)).reshape(rows.shape)
        return {_COLUMN: rows}

    def lengths(self, indices: Indices) -> Indices:
        """Return the tokens in each of these samples. It reads nothing."""
        if self._documents is None:
            return np.full(len(indices), self._width, np.int64)
        return self._documents[indices + 1] - self._documents[indices]

    def read_slices(self, indices: Indices, starts: Indices, stops: Indices) -> dict[str, Array]:
        """Return tokens ``starts`` to ``stops`` of these samples, joined in one flat array."""
        return {_COLUMN: self._join(self._spans(indices, starts, stops)).astype(_DELIVERED)}

    def hold_slices(
        self, indices: Indices, starts: Indices, stops: Indices
    ) -> AbstractAsyncContextManager[object]:
        """Like ``hold``, for only what ``read_slices`` reads."""
        return self._fileset.hold(self._spans(indices, starts, stops))

    def locate(self, index: int) -> str:
        number, row = row_in_file(self.layout, index)
        kind = "row" if self._documents is None else "document"
        return f"{kind} {row} of {self._fileset.files[number].name}"

    def _lay_out(self, files: Sequence[File], contents: Sequence[TokenFile]) -> None:
        """Number the samples, and cut the files into blocks of whole samples."""
        size, overlap = self._stored.itemsize, self._options.overlap
        rows, tokens = zip(*map(self._block_edges, contents), strict=True)
        self._first_rows = edges_of([one[-1] for one in rows])
        first_tokens = edges_of([one[-1] for one in tokens])
        offsets = np.array([content.offset for content in contents], np.int64)
        self._origins = offsets - first_tokens[:-1] * size
        if self._options.length is None:
            documents = np.empty(self._first_rows[-1] + 1, np.int64)
            for content, row, token in zip(contents, self._first_rows, first_tokens, strict=False):
                assert content.documents is not None
                documents[row : row + len(content.documents)] = content.documents + token
            self._documents = documents
        # A block's last row reaches into the next block, which must not be downloaded for that.
        self._fileset = self._storage.fileset(
            [
                cut_at(file, offset + distinct(np.append(edges, edges + overlap)) * size)
                for file, offset, edges in zip(files, offsets, tokens, strict=True)
            ]
        )
        block_rows = np.concatenate([np.diff(one) for one in rows])
        block_bytes = np.concatenate([np.diff(one) for one in tokens]) * size
        total = int(block_bytes.sum())
        self.layout = Layout(
            np.diff(self._first_rows),
            block_rows,
            window_for(total, len(block_rows)),
            costly=any(file.remote for file in files),
            block_bytes=-(-total // max(len(block_rows), 1)),
            cache_bytes=self._storage.cache_bytes,
        )

    def _block_edges(self, content: TokenFile) -> tuple[Indices, Indices]:
        """Return the rows at which a file's blocks start and end, and the tokens there."""
        step, length = BLOCK_BYTES // self._stored.itemsize, self._options.length or 0
        if (documents := content.documents) is not None:
            rows = documents.searchsorted(np.arange(0, content.tokens, step))
            rows = distinct(np.append(rows, [0, len(documents) - 1]))
            return rows, documents[rows]
        count = max(content.tokens - self._options.overlap, 0) // length
        rows = np.append(np.arange(0, count, max(1, step // length), dtype=np.int64), count)
        return rows, rows * length

    def _spans(self, indices: Indices, starts: Indices | int, stops: Indices) -> Spans:
        file, size = run_of(self._first_rows, indices), self._stored.itemsize
        if self._documents is None:
            firsts = indices * (self._options.length or 0)
        else:
            firsts = self._documents[indices]
        return Spans(file, self._origins[file] + (firsts + starts) * size, (stops - starts) * size)

    def _join(self, spans: Spans) -> Array:
        return self._fileset.join(_merged(spans)).view(self._stored)


def _merged(spans: Spans) -> Spans:
    """Return the same bytes in fewer ranges: one for each run of ranges that follow each other."""
    file, start, length = spans
    if len(file) < 2:
        return spans
    follows = (file[1:] == file[:-1]) & (start[1:] == start[:-1] + length[:-1])
    heads = np.flatnonzero(np.append(True, ~follows))
    return Spans(file[heads], start[heads], np.add.reduceat(length, heads))
