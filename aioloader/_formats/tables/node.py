"""The node of any format whose rows are read from decoded row groups."""

import contextlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import numpy as np

from aioloader._base.arrays import Allocate, Indices
from aioloader._data.files import FileNode
from aioloader._data.keys import Keys
from aioloader._formats.tables.columns import ColumnType
from aioloader._formats.tables.groups import RowGroups
from aioloader._formats.tables.reader import RowReader
from aioloader._formats.tables.records import split

_DECLINED_GATHERS = 16
"""Rows that cannot be gathered are read twice. So after such a batch, this many are not tried."""

Summary = Mapping[str, Any]
"""What all the files of a set agree on, as a manifest keeps it."""


class TableNode(FileNode):
    """Makes samples and batches of row groups. Unpickling it does not load pyarrow."""

    def read_from(
        self, groups: RowGroups, types: Mapping[str, ColumnType], names: Sequence[str]
    ) -> None:
        """Take the columns that have ``types`` from these row groups.

        ``names`` are the columns of a sample in order, with any that ``added_values`` gives.
        """
        self._groups, self._types, self._names = groups, types, names
        self._reader = RowReader(groups, self.storage.cache_bytes)
        self._gathers_to_decline = 0
        self.column_types = {name: kind.description for name, kind in types.items()}
        self.column_dtypes = {
            name: kind.dtype for name, kind in types.items() if kind.dtype is not None
        }

    def added_values(self, indices: Indices) -> dict[str, list[Any]]:
        """Return the values of the columns that the files do not store."""
        return {}

    def added_batch(self, indices: Indices) -> dict[str, Any]:
        """Return the same columns as a batch has them."""
        return {}

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        if not self._types:  # No stored column is read.
            return contextlib.nullcontext()
        return self._groups.hold(self.indices(keys))

    def read_rows(self, indices: Indices) -> list[dict[str, Any]]:
        columns: dict[str, Any] = self.added_values(indices)
        parts = self._reader.read(indices) if self._types else []
        order = None
        if len(parts) > 1:
            order = np.concatenate([part.positions for part in parts]).argsort()
        for number, name in enumerate(self._types):
            values = [value for part in parts for value in _as_list(part.columns[number])]
            columns[name] = values if order is None else [values[at] for at in order.tolist()]
        names = self._names
        if not names:
            return [{} for _ in indices]
        rows = zip(*(columns[name] for name in names), strict=True)
        return [dict(zip(names, row)) for row in rows]  # noqa: B905 (The keyword is slow.)

    def gather(self, keys: Keys, allocate: Allocate) -> dict[str, Any] | None:
        indices = self.indices(keys)
        columns = self.added_batch(indices)
        if self._types:
            if self._gathers_to_decline > 0:
                self._gathers_to_decline -= 1
                return None
            parts = self._reader.read(indices)
            if len(parts) != 1 or not parts[0].plan.gathers:
                self._gathers_to_decline = _DECLINED_GATHERS
                return None
            columns.update(zip(self._types, parts[0].columns, strict=True))
        batch = {name: columns[name] for name in self._names}
        for name, values in batch.items():
            if isinstance(values, np.ndarray):
                batch[name] = allocate(values.shape, values.dtype)
                batch[name][...] = values
        return batch or None


def _as_list(column: Any) -> list[Any]:
    """Return a column's rows. Arrays are copied, so that a sample keeps no other column alive."""
    return split(column.copy()) if isinstance(column, np.ndarray) else list(column)
