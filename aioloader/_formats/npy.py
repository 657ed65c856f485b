"""NumPy's ``.npy`` files, whose samples are the rows along the first axis."""

import bisect
import io
import math
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from aioloader._base.arrays import Allocate, Array, Indices, edges_of
from aioloader._base.errors import DataError
from aioloader._base.layout import BLOCK_BYTES, Layout
from aioloader._base.native import run_of
from aioloader._data.files import DependsOn, FileNode
from aioloader._data.keys import Keys
from aioloader._dataset import Dataset
from aioloader._formats.finding import find_data_files
from aioloader._formats.registry import Columns, Format, Options, register
from aioloader._storage.bulk import cut_at, map_concurrently
from aioloader._storage.cache.api import CacheLike
from aioloader._storage.protocol import File, Files, Spans
from aioloader._storage.storage import Storage

MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 1 << 16
_SMALL_ROW_BYTES = 16 << 10
_NO_COLUMNS = "A .npy file has no columns: each sample is a row. Pick from it with .map()."


class _Header(NamedTuple):
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape[1:])

    @property
    def row_type(self) -> str:
        row = self.shape[1:]
        return f"{self.dtype}{list(row) if row else ''}"


async def read_header(file: File) -> _Header:
    head = await file.aread(0, min(file.size, 4096))
    if head.startswith(b"PK"):
        raise DataError(f"{file.name} is a zip or .npz archive. Unzip it, and read its .npy files.")
    if len(head) < 12 or not head.startswith(MAGIC):
        raise DataError(f"{file.name} is not a .npy file.")
    version = head[6]
    if version not in (1, 2, 3):
        raise DataError(f"{file.name} has .npy version {version}; versions 1 to 3 can be read.")
    start = 10 if version == 1 else 12
    end = start + int.from_bytes(head[8:start], "little")
    if end > _MAX_HEADER_BYTES:
        raise DataError(f"{file.name} has a damaged header, which claims {end:,} bytes.")
    if end > len(head):
        head = await file.aread(0, end)
    try:
        shape, fortran, dtype = _parse(head[start:end], version)
    except Exception:  # The header may hold anything, and NumPy answers with many types.
        raise DataError(f"{file.name} has a damaged header.") from None
    if dtype.subdtype or len(shape) > 32 or not all(type(n) is int and n >= 0 for n in shape):
        raise DataError(f"{file.name} has a damaged header.")
    header = _Header(end, dtype, shape)
    _check(file, header, fortran)
    return header


def _parse(text: bytes, version: int) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the shape, whether the order is Fortran's, and the dtype in a header's text."""
    if version == 3:
        # NumPy has no public reader for this version, which differs from 2 only in being UTF-8.
        text = text.decode().encode("ascii", "backslashreplace")
    header = io.BytesIO(len(text).to_bytes(4, "little") + text)
    return np.lib.format.read_array_header_2_0(header, max_header_size=len(text))


def _check(file: File, header: _Header, fortran: bool) -> None:
    shape = header.shape
    if header.dtype.hasobject:
        raise DataError(
            f"{file.name} holds pickled Python objects, which are never loaded. "
            "Save it with a numeric or string dtype."
        )
    if not shape or not 0 < header.row_bytes < 1 << 40:
        raise DataError(f"{file.name} has no rows to read: its shape is {shape}.")
    if fortran and sum(length > 1 for length in shape) > 1:
        raise DataError(
            f"{file.name} is in Fortran order, which scatters each row across the file. "
            "Save np.ascontiguousarray(array) instead."
        )
    expected = header.offset + shape[0] * header.row_bytes
    if expected != file.size:
        fault = "is cut short" if expected > file.size else "is damaged, or holds several arrays"
        raise DataError(
            f"{file.name} {fault}: its shape {shape} takes {expected:,} bytes, "
            f"but it has {file.size:,}."
        )


class NpyNode(FileNode):
    """The rows of files that have one shape of row and one dtype. They come in native order."""

    traits = replace(FileNode.traits, needs_workers=False)
    depends_on = DependsOn.OWN_FILE

    def __init__(self, pattern: Files, columns: Columns, storage: Storage) -> None:
        if columns is not None:
            raise ValueError(_NO_COLUMNS)
        super().__init__(pattern, columns, storage)

    async def open_files(self) -> Layout:
        files = await find_data_files(self.storage, self.pattern, "npy")
        headers = await map_concurrently(read_header, files)
        first = self._header = headers[0]
        for file, header in zip(files, headers, strict=True):
            if (header.dtype, header.shape[1:]) != (first.dtype, first.shape[1:]):
                raise DataError(
                    f"{file.name} has rows of {header.row_type}, but {files[0].name} has rows of "
                    f"{first.row_type}. Read them as separate datasets."
                )
        self._dtype = first.dtype.newbyteorder("=")
        self._width = first.row_bytes
        cuts = [_block_edges(header) for header in headers]
        self._fileset = self.storage.fileset(
            [
                cut_at(file, header.offset + rows * self._width)
                for file, header, rows in zip(files, headers, cuts, strict=True)
            ]
        )
        self.files = self._fileset.files
        self.column_types = {"row": first._replace(dtype=self._dtype).row_type}
        file_rows = np.array([header.shape[0] for header in headers], np.int64)
        offsets = np.array([header.offset for header in headers], np.int64)
        # Where each file would have the dataset's row 0, so that one product finds any row.
        self._origins = offsets - edges_of(file_rows)[:-1] * self._width
        block_rows = np.concatenate([np.diff(rows) for rows in cuts])
        return self.block_layout(file_rows, block_rows, int(file_rows.sum()) * self._width)

    def select(self, columns: Sequence[str]) -> Self:
        raise ValueError(_NO_COLUMNS)

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        files, starts = self._places(self.indices(keys))
        return self._fileset.hold(Spans(files, starts, np.full(len(keys), self._width)))

    def read_rows(self, indices: Indices) -> list[Any]:
        if len(indices) == 1 and self._width <= _SMALL_ROW_BYTES:
            return [self._one_row(indices.item())]
        return list(self._as_array(indices, np.empty))

    def gather(self, keys: Keys, allocate: Allocate) -> Array | None:
        # A batch of single strings is a list, which is the collate function's to make.
        if self._dtype.kind in "SU" and len(self._header.shape) == 1:
            return None
        return self._as_array(self.indices(keys), allocate)

    def _places(self, indices: Indices) -> tuple[Indices, Indices]:
        """Return the number of each row's file, and the row's offset in it."""
        files = run_of(self.first_rows, indices)
        return files, self._origins[files] + indices * self._width

    def _one_row(self, index: int) -> Any:
        """Read a row for ``dataset[i]``, where the arrays of a gather would cost the most."""
        number = bisect.bisect_right(self.first_rows.data, index) - 1
        start = self._origins.item(number) + index * self._width
        stored = self.files[number].read(start, self._width)
        rows = np.ndarray((1, *self._header.shape[1:]), self._header.dtype, stored)
        return rows.astype(self._dtype)[0]

    def _as_array(self, indices: Indices, allocate: Allocate) -> Array:
        rows = allocate((len(indices), *self._header.shape[1:]), self._dtype)
        raw = rows.reshape(-1).view(np.uint8).reshape(len(indices), self._width)
        self._fileset.gather(*self._places(indices), raw)
        if self._dtype != self._header.dtype:
            rows[...] = rows.view(self._header.dtype).copy()
        return rows


def _block_edges(header: _Header) -> Indices:
    """Return the rows at which blocks start, and the row count."""
    rows, step = header.shape[0], max(1, BLOCK_BYTES // header.row_bytes)
    return np.append(np.arange(0, rows, step, dtype=np.int64), rows)


def _is_npy(head: bytes) -> bool:
    return head.startswith(MAGIC)


NPY = register(Format("npy", NpyNode, suffixes="npy", recognises=_is_npy))


def read_npy(
    files: Files,
    *,
    columns: Columns = None,
    cache: CacheLike = None,
    storage_options: Options = None,
) -> Dataset:
    """Read the rows of ``.npy`` files. A sample is the row itself."""
    return NPY.dataset(files, columns, cache, storage_options)
