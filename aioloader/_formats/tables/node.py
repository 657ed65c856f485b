"""The node of any format whose rows are read from decoded row groups."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from aioloader._base.arrays import Allocate, Indices
from aioloader._data.files import FileNode
from aioloader._data.keys import Keys
from aioloader._formats.tables.columns import ColumnType
from aioloader._formats.tables.groups import RowGroups
from aioloader._formats.tables.reader import RowReader
from aioloader._formats.tables.records import records_of

Summary = Mapping[str, Any]
"""What all the files of a set agree on, as a manifest keeps it."""


class TableNode(FileNode):
    """Makes samples and batches of row groups. Unpickling it does not load pyarrow."""

    traits = dataclasses.replace(FileNode.traits, needs_workers=False)

    def read_from(
        self, groups: RowGroups, types: Mapping[str, ColumnType], names: Sequence[str]
    ) -> None:
        """Take the columns that have ``types`` from these row groups.

        ``names`` are the columns of a sample in order, with any that ``added_values`` gives.
        """
        self._groups, self._types, self._names = groups, types, names
        self._reader = RowReader(groups)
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
        return self._reader.hold(self.indices(keys))

    def read_rows(self, indices: Indices) -> list[dict[str, Any]]:
        if not len(indices):
            return []
        columns = self.added_values(indices)
        if self._types:
            columns.update(zip(self._types, self._reader.read(indices).values(), strict=True))
        return records_of(self._names, map(columns.__getitem__, self._names), len(indices))

    def gather(self, keys: Keys, allocate: Allocate) -> dict[str, Any] | None:
        indices = self.indices(keys)
        if not (len(indices) and self._names):
            return None
        columns = self.added_batch(indices)
        if self._types:
            columns |= self._reader.read(indices).batch(self.column_rules, allocate)
        return {name: columns[name] for name in self._names}
