"""The ``source_column`` of a mix, which says which source each row came from."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from aioloader._base.arrays import Allocate
from aioloader._base.errors import mark_final
from aioloader._collate.tree import with_fields
from aioloader._data.keys import Keys, SampleContext
from aioloader._data.mix import sources_of
from aioloader._data.node import Identity, Node, Transform
from aioloader._order.state import full_name


class SourceColumn(Transform):
    """Adds to each sample of one source a column with that source's place in its mix.

    It lies below the mix, as the maps that follow a mix do, so those can read the column.
    """

    def __init__(self, inner: Node, column: str, place: int) -> None:
        super().__init__(inner)
        self.column, self.place = column, place

    def describe(self) -> str:
        return self.inner.describe()

    def identity(self) -> Identity:
        return Identity(step=("source_column", (self.column, self.place)))

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        return map(self.apply_to, self.inner.read(keys, context))

    def apply_to(self, sample: Any) -> Any:
        return self._with(sample, self.place)

    def gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        batch = self.inner.gather(keys, allocate)
        if not isinstance(batch, Mapping):
            return None
        return self._with(batch, np.full(len(keys), self.place, np.int64))

    def dtypes(self) -> Mapping[Any, np.dtype[Any]]:
        return self.inner.dtypes()

    def _with(self, sample: Any, value: Any) -> Any:
        # Every sample of the source would fail alike, so on_error must not skip these errors.
        if not isinstance(sample, Mapping):
            error = TypeError(
                f"source_column needs samples that are dicts, but this is a "
                f"{type(sample).__name__}. Give its parts names in a map, before mix()."
            )
            raise mark_final(error)
        if self.column in sample:
            raise mark_final(column_is_taken(self.column))
        fields = {**sample, self.column: value}
        return with_fields(sample, fields) if hasattr(sample, "copy") else fields


def column_is_taken(column: str) -> ValueError:
    return ValueError(f"There is a column {column!r} already. Give source_column another name.")


def source_columns(node: Node, name: str = "") -> dict[str, dict[str, int]]:
    """Return the columns that mixes add to each source's samples, by the source's full name."""
    found: dict[str, dict[str, int]] = {}
    for own, source in sources_of(node):
        full = full_name(name, own)
        if isinstance(source, SourceColumn):
            found[full] = {source.column: source.place}
        for part in source.parts:
            for inner, columns in source_columns(part, full).items():
                found.setdefault(inner, {}).update(columns)
    return found


def without_source_columns(node: Node, columns: frozenset[str]) -> Node:
    """Return a source without these columns, for ``pack``, which adds them for each token."""
    # Where nothing has come between, token files and caches can still be cut without being read.
    while isinstance(node, SourceColumn):
        node = node.inner
    return _WithoutColumns(node, columns) if source_columns(node) else node


class _WithoutColumns(Transform):
    """Drops the columns of a mix, once the steps between it and ``pack`` have seen them."""

    def __init__(self, inner: Node, columns: frozenset[str]) -> None:
        super().__init__(inner, gathers=False)
        self._columns = columns

    def describe(self) -> str:
        return self.inner.describe()

    def identity(self) -> Identity:
        return Identity(step=("without columns", sorted(self._columns)))

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        return map(self.apply_to, self.inner.read(keys, context))

    def apply_to(self, sample: Any) -> Any:
        if not isinstance(sample, Mapping):
            return sample
        return {name: value for name, value in sample.items() if name not in self._columns}
