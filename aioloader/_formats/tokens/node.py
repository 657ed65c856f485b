"""Reading token files, as rows of one length or as documents."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import numpy.typing as npt
from anyio import to_thread

from aioloader._base.arrays import Allocate, Array, Indices, distinct, edges_of
from aioloader._base.errors import DataError, printable
from aioloader._base.layout import BLOCK_BYTES, Layout
from aioloader._base.native import run_of
from aioloader._base.settings import whole_number
from aioloader._data.files import DependsOn, FileNode, ReaderCall, check_columns
from aioloader._data.keys import Keys
from aioloader._dataset import Dataset, dataset_over
from aioloader._formats.finding import find_data_files
from aioloader._formats.registry import Columns, Format, Options, check_arguments, register
from aioloader._formats.tokens.files import INDEX_SUFFIX, TokenFile, TokenOptions, describe
from aioloader._storage.bulk import cut_at, map_concurrently
from aioloader._storage.cache.api import CacheLike
from aioloader._storage.protocol import File, Files, Spans
from aioloader._storage.storage import Storage

if TYPE_CHECKING:
    from aioloader._data.sequences import TokenSource

_COLUMN = "input_ids"
_DELIVERED = np.dtype(np.int64)
"""What embeddings and losses take. Files hold narrower types, which torch cannot index with."""
_INDEXES_AT_ONCE = 16
"""A Megatron index may take gigabytes while it is checked."""
_AS_THE_FILES_SAY = TokenOptions(dtype=None, length=None, overlap=0, offset=0)


class TokenNode(FileNode):
    """Runs of tokens: rows of one length, or the documents of a Megatron index.

    Rows need no memory of their own. Documents take 8 bytes each, which the workers share.
    ``pack`` measures and cuts the samples in place, through ``lengths`` and ``read_slices``.
    """

    depends_on = DependsOn.OWN_FILE
    traits = dataclasses.replace(FileNode.traits, needs_workers=False)

    def __init__(
        self,
        pattern: Files,
        columns: Columns,
        storage: Storage,
        options: TokenOptions = _AS_THE_FILES_SAY,
    ) -> None:
        check_columns(columns or (), [_COLUMN], "A file of tokens")
        super().__init__(pattern, columns, storage)
        self._options = options
        self._width = (options.length or 0) + options.overlap
        self._documents: Indices | None = None
        """The token at which each document starts, counting through all files, and the total."""
        self.column_types = {_COLUMN: f"{_DELIVERED}[{self._width or -1}]"}
        self.column_dtypes = {_COLUMN: _DELIVERED}

    async def open_files(self) -> Layout:
        found = await find_data_files(self.storage, self.pattern, "tokens")
        files = [file for file in found if not file.name.endswith(INDEX_SUFFIX)]
        if not files:
            name = printable(found[0].name)
            raise ValueError(f"{name} is an index. Name the .bin file beside it.")
        read = functools.partial(describe, options=self._options, storage=self.storage)
        most = _INDEXES_AT_ONCE if self._options.length is None else len(files)
        contents = await map_concurrently(read, files, most=most)
        self._stored = contents[0].dtype
        for file, content in zip(files, contents, strict=True):
            if content.dtype != self._stored:
                raise DataError(
                    f"{file.name} holds {content.dtype} tokens, but {files[0].name} holds "
                    f"{self._stored}. Read them as separate datasets."
                )
        return await to_thread.run_sync(self._lay_out, files, contents)

    def select(self, columns: Sequence[str]) -> Self:
        check_columns(columns, [_COLUMN], self.files[0].name)
        return self

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        indices = self.indices(keys)
        return self._fileset.hold(self._spans(indices, 0, self.lengths(indices)))

    def read_rows(self, indices: Indices) -> list[Any]:
        lengths = self.lengths(indices)
        tokens = self._join(self._spans(indices, 0, lengths))
        edges = itertools.pairwise(edges_of(lengths).tolist())
        return [{_COLUMN: tokens[start:stop].astype(_DELIVERED)} for start, stop in edges]

    def gather(self, keys: Keys, allocate: Allocate) -> dict[str, Array] | None:
        indices = self.indices(keys)
        lengths = self.lengths(indices)
        if not len(lengths) or (lengths != lengths[0]).any():
            return None
        rows = allocate((len(lengths), int(lengths[0])), _DELIVERED)
        rows[...] = self._join(self._spans(indices, 0, lengths)).reshape(rows.shape)
        return {_COLUMN: rows}

    def token_source(self) -> "TokenSource":
        from aioloader._data.sequences import FileTokens  # Only pack needs it.

        return FileTokens(self)

    def lengths(self, indices: Indices) -> Indices:
        """Return the tokens in each of these samples. It reads nothing."""
        if self._documents is None:
            return np.full(len(indices), self._width, np.int64)
        return self._documents[indices + 1] - self._documents[indices]

    def read_slices(self, indices: Indices, starts: Indices, stops: Indices) -> Array:
        """Return tokens ``starts`` to ``stops`` of these samples, joined in their stored type."""
        return self._join(self._spans(indices, starts, stops))

    def hold_slices(
        self, indices: Indices, starts: Indices, stops: Indices
    ) -> AbstractAsyncContextManager[object]:
        """Like ``hold``, for only what ``read_slices`` reads."""
        return self._fileset.hold(self._spans(indices, starts, stops))

    def locate(self, key: Any) -> str:
        number, row = self.file_and_row(key)
        kind = "row" if self._documents is None else "document"
        return f"{kind} {row} of {self.files[number].name}"

    def _lay_out(self, files: Sequence[File], contents: Sequence[TokenFile]) -> Layout:
        """Number the samples, and cut the files into blocks of whole samples."""
        size, overlap = self._stored.itemsize, self._options.overlap
        rows, tokens = zip(*map(self._block_edges, contents), strict=True)
        first_rows = edges_of([one[-1] for one in rows])
        first_tokens = edges_of([one[-1] for one in tokens])
        offsets = np.array([content.offset for content in contents], np.int64)
        self._origins = offsets - first_tokens[:-1] * size
        if self._options.length is None:
            documents = np.empty(first_rows[-1] + 1, np.int64)
            for content, row, token in zip(contents, first_rows, first_tokens, strict=False):
                assert content.documents is not None
                documents[row : row + len(content.documents)] = content.documents + token
            self._documents = documents
        # A block's last row reaches into the next block, which must not be downloaded for that.
        self._fileset = self.storage.fileset(
            [
                cut_at(file, offset + distinct(np.append(edges, edges + overlap)) * size)
                for file, offset, edges in zip(files, offsets, tokens, strict=True)
            ]
        )
        self.files = self._fileset.files
        block_rows = np.concatenate([np.diff(one) for one in rows])
        total_bytes = int(first_tokens[-1]) * size
        return self.block_layout(np.diff(first_rows), block_rows, total_bytes)

    def _block_edges(self, content: TokenFile) -> tuple[Indices, Indices]:
        """Return the rows at which a file's blocks start and end, and the tokens there."""
        step, length = BLOCK_BYTES // self._stored.itemsize, self._options.length or 0
        documents = content.documents
        if documents is not None:
            rows = documents.searchsorted(np.arange(0, content.tokens, step))
            rows = distinct(np.append(rows, [0, len(documents) - 1]))
            return rows, documents[rows]
        count = max(content.tokens - self._options.overlap, 0) // length
        rows = np.append(np.arange(0, count, max(1, step // length), dtype=np.int64), count)
        return rows, rows * length

    def _spans(self, indices: Indices, starts: Indices | int, stops: Indices) -> Spans:
        file, size = run_of(self.first_rows, indices), self._stored.itemsize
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


# Any bytes may be tokens, and the rows depend on `length`, so no content is recognised as this
# format and no manifest lists it.
register(Format("tokens", TokenNode, suffixes="bin|npy", has_manifests=False))


def read_tokens(
    files: Files,
    *,
    dtype: npt.DTypeLike | None = None,
    length: int | None = None,
    overlap: int = 0,
    offset: int = 0,
    cache: CacheLike = None,
    storage_options: Options = None,
) -> Dataset:
    """Read flat files of tokens, raw or ``.npy``. A sample is ``{"input_ids": int64 array}``.

    Args:
        files: A path or URL, a list, a glob or a range such as ``{000..127}``.
        dtype: How the tokens are stored. A ``.npy`` or llm.c header, or a Megatron ``.idx``,
            also says it, and must agree.
        length: Row ``i`` of a file is its tokens ``i * length`` to ``(i + 1) * length + overlap``,
            and a shorter tail is left out. With ``None``, the samples are the documents that
            the Megatron ``.idx`` beside each file lists.
        overlap: Tokens that a row shares with the next. With 1, it holds inputs and targets.
        offset: Bytes of header before each file's first token, unless it is one of those.
    """
    options = TokenOptions(
        None if dtype is None else np.dtype(dtype),
        None if length is None else whole_number("length", length, 1),
        whole_number("overlap", overlap, 0),
        whole_number("offset", offset, 0),
    )
    if options.dtype is not None and options.dtype.kind not in "iu":
        raise ValueError(f'dtype must be a type of integer, such as "uint16", not {options.dtype}.')
    if options.overlap and options.length is None:
        raise ValueError("overlap needs length: documents do not overlap.")
    paths, _, storage = check_arguments(files, None, cache, storage_options)
    arguments = {**options._asdict(), "dtype": None if dtype is None else str(options.dtype)}
    given = {name: value for name, value in arguments.items() if value}
    node = TokenNode(paths, None, storage, options)
    node.call = ReaderCall("read_tokens", paths, given)
    return cast(Dataset, dataset_over(node))
