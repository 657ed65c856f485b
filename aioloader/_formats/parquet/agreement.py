"""Giving each column one type across files that were written with different ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from aioloader._base.arrays import edges_of
from aioloader._base.errors import DataError
from aioloader._formats.common import check_columns
from aioloader._formats.parquet.arrow import arrow, describe, is_list, plain, simplified
from aioloader._formats.parquet.schema import ColumnType, Schema
from aioloader._formats.parquet.values import list_lengths, unwrap


def agreed_types(
    schemas: Sequence[tuple[str, Schema]], wanted: Sequence[str] | None
) -> dict[str, ColumnType]:
    """Return the type of each column that is read, given the name and schema of each file."""
    distinct: dict[Schema, str] = {}
    for name, schema in schemas:
        distinct.setdefault(schema, name)
    first_name, first = schemas[0]
    for schema, name in distinct.items():
        if wanted is not None:
            check_columns(wanted, dict.fromkeys(schema.names), name)
        elif set(schema.names) != set(first.names):
            raise DataError(
                f"{name} has the columns {list(schema.names)}, but {first_name} has "
                f"{list(first.names)}. Name those that they share in columns=."
            )
    return {
        column: _unified(
            column, [(name, one.fields[column].type) for one, name in distinct.items()]
        )
        for column in (first.names if wanted is None else wanted)
    }


def _unified(column: str, types: Sequence[tuple[str, ColumnType]]) -> ColumnType:
    """Return a type that holds the values of all these, by pyarrow's rules of promotion."""
    pa = arrow()
    typed_by, agreed = types[0]
    for name, kind in types:
        if kind.description == agreed.description:
            continue
        pair = [pa.schema([("", simplified(one.to_arrow()))]) for one in (agreed, kind)]
        try:
            wider = ColumnType.of(pa.unify_schemas(pair, promote_options="permissive")[0].type)
        except pa.ArrowException:
            raise DataError(
                f"Column {column!r} is {kind.description} in {name}, but {agreed.description} "
                f"in {typed_by}. Write it with one type, or leave it out of columns=."
            ) from None
        if wider.description != agreed.description:
            typed_by, agreed = name, wider
    return agreed


def conform(column: Any, kind: Any) -> Any:
    """Return a column's values in a wider type, or raise ``ValueError`` if one would change."""
    pa = arrow()
    if describe(column.type) == describe(kind):
        return column
    column = unwrap(column)
    if pa.types.is_null(column.type):
        return pa.nulls(len(column), kind)
    # pyarrow's own cast cannot reorder or add a struct's fields in all versions.
    if pa.types.is_struct(kind):
        present = dict(zip((field.name for field in column.type), column.flatten(), strict=True))
        absent = pa.nulls(len(column))
        fields = [conform(present.get(field.name, absent), field.type) for field in kind]
        names = [field.name for field in kind]
        return pa.StructArray.from_arrays(fields, names, mask=column.is_null())
    if is_list(kind) and not hasattr(kind, "list_size"):
        offsets = pa.array(edges_of(np.maximum(list_lengths(column), 0)))
        items = conform(column.flatten(), kind.value_type)
        return pa.LargeListArray.from_arrays(offsets, items, mask=column.is_null())
    if _rounds_decimals(column.type, kind):
        raise ValueError("decimals would be rounded")
    if pa.types.is_integer(column.type) and pa.types.is_decimal(kind):
        # From integers pyarrow wants room for the type's largest value, not for those there are.
        column = column.cast(pa.decimal256(20, 0))
    return column.cast(kind, safe=True)


def _rounds_decimals(old: Any, new: Any) -> bool:
    """Tell whether a cast makes floats of decimals at any depth, which pyarrow calls safe."""
    types, old, new = arrow().types, plain(old), plain(new)
    if types.is_struct(old):
        return any(_rounds_decimals(field.type, new.field(field.name).type) for field in old)
    if types.is_map(old):
        pairs = (old.key_type, new.key_type), (old.item_type, new.item_type)
        return any(_rounds_decimals(*pair) for pair in pairs)
    if is_list(old):
        return _rounds_decimals(old.value_type, new.value_type)
    return bool(types.is_decimal(old) and types.is_floating(new))
