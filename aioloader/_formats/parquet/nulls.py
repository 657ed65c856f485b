"""Finding at open which columns of a Parquet set have nulls.

Footers nearly always count them. Where one does not, a small column is decoded to see.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from anyio import to_thread

from aioloader._base.column_rules import is_uncounted
from aioloader._base.errors import DataError
from aioloader._formats.parquet.footer import NULLS, Footer, Schema
from aioloader._formats.parquet.row_groups import ParquetGroups, RowGroup
from aioloader._formats.tables.columns import ColumnType, arrow
from aioloader._formats.tables.nulls import Nulls, Path
from aioloader._formats.tables.values import unwrap
from aioloader._storage.bulk import map_concurrently

_MOST_SCANNED_BYTES = 32 << 20
_MOST_SCANNED_GROUPS = 512


def nulls_in_footers(footers: Sequence[Footer], types: Mapping[str, ColumnType]) -> Nulls:
    counts: dict[Schema, list[Any]] = {}
    for footer in footers:
        if footer.rows.any():
            counts.setdefault(footer.schema, []).append(footer.chunks[..., NULLS])
    nulls = Nulls()
    for schema, tables in counts.items():
        table = np.concatenate(tables)
        doubtful = np.count_nonzero(table, axis=0).tolist()
        for name, agreed in types.items():
            own = schema.fields[name]
            if own.type.is_number and not doubtful[own.leaves[0]]:
                continue
            nulls.add_column(name, own.type.to_arrow(), agreed.to_arrow(), table[:, own.leaves])
    nulls.uncounted -= nulls.found
    return nulls


async def count_nulls(nulls: Nulls, groups: ParquetGroups, types: Mapping[str, ColumnType]) -> None:
    """Decode the uncounted columns whose batches depend on it, as far as that is quick."""
    if not nulls.uncounted or len(groups.rows) > _MOST_SCANNED_GROUPS:
        return
    rules = await to_thread.run_sync(nulls.rules, types)
    names = [name for name, rule in rules.items() if is_uncounted(rule)]
    chosen = await to_thread.run_sync(groups.smallest_columns, names, _MOST_SCANNED_BYTES)

    async def scan_group(number: int) -> set[Path]:
        group = groups.describe(number).with_columns(chosen)
        if group.file.remote:
            await group.download()
        return await to_thread.run_sync(_nulls_in_group, group)

    # A damaged row group is reported when it is read, where on_error covers it.
    with contextlib.suppress(DataError):
        numbers = np.flatnonzero(groups.rows).tolist() if chosen else []
        nulls.found.update(*await map_concurrently(scan_group, numbers))
        nulls.uncounted = {path for path in nulls.uncounted if path[0] not in chosen}


def _nulls_in_group(group: RowGroup) -> set[Path]:
    return {
        path
        for part in group.read_parts()
        for name, column in part.items()
        for path in _nulls_in((name,), column)
    }


def _nulls_in(path: Path, column: Any) -> Iterator[Path]:
    column = unwrap(column)
    if arrow().types.is_struct(column.type):
        for child, values in zip(column.type, column.flatten(), strict=True):
            yield from _nulls_in((*path, child.name), values)
    elif column.null_count:
        yield path
