"""Which columns have nulls, so that each can have one type in every batch."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from aioloader._base.arrays import arrow_dtype
from aioloader._base.column_rules import Holds, Rule, Rules
from aioloader._formats.tables.columns import (
    ColumnType,
    arrow,
    element_dtype,
    is_list,
    plain,
)

Path: TypeAlias = tuple[str, ...]
"""A column's name, and then the names of fields of structs. It ends at a list or a map."""


@dataclass
class Nulls:
    """Where a set of files has nulls, and where the files do not say."""

    found: set[Path] = field(default_factory=set)
    uncounted: set[Path] = field(default_factory=set)

    @classmethod
    def unknown(cls, types: Mapping[str, ColumnType]) -> Self:
        leaves = (_leaves((name,), kind.to_arrow()) for name, kind in types.items())
        return cls(uncounted={path for path, _ in itertools.chain(*leaves)})

    def add_column(self, name: str, own: Any, agreed: Any, counts: Any) -> None:
        """Note one column of some files, given its leaves' counts of nulls by row group."""
        leaves = list(_leaves((name,), own))
        for (path, kind), each in zip(leaves, counts.T, strict=True):
            if arrow().types.is_null(kind) or (each > 0).any():
                self.found.add(path)
            elif (each < 0).any():
                self.uncounted.add(path)
        self.add_absent_fields(name, own, agreed)

    def add_absent_fields(self, name: str, own: Any, agreed: Any) -> None:
        """Note the fields of a column that only other files have, and that are null in this one."""
        self.found |= dict(_leaves((name,), agreed)).keys() - dict(_leaves((name,), own)).keys()

    def rules(self, types: Mapping[str, ColumnType]) -> dict[str, Rule]:
        """Return how to collate those columns that need a rule."""
        rules = {
            name: self._rule((name,), kind.to_arrow())
            for name, kind in types.items()
            if not kind.is_number or self._may_have((name,))
        }
        return {name: rule for name, rule in rules.items() if rule is not None}

    def _rule(self, path: Path, kind: Any) -> Rule:
        if arrow().types.is_struct(plain(kind)):
            fields: Rules = {
                one.name: self._rule((*path, one.name), one.type) for one in plain(kind)
            }
            may_be_null = all(self._may_have(leaf) for leaf, _ in _leaves(path, kind))
            return fields if may_be_null or any(x is not None for x in fields.values()) else None
        if element_dtype(kind) is None:  # Text and records are a list in any case.
            return None
        dtype = arrow_dtype(plain(kind))
        if not self._may_have(path):
            return Holds.NESTED_LISTS if _is_list_of_arrays(kind) else None
        if dtype is not None and dtype.kind in "fmM":
            return dtype
        if path not in self.found:
            return Holds.UNCOUNTED
        return Holds.NULL_LISTS if dtype is None else Holds.NULL_SCALARS

    def _may_have(self, path: Path) -> bool:
        return path in self.found or path in self.uncounted

    def without(self, columns: Iterable[str]) -> Self:
        """Return what is left once these columns are filled. A struct's fields keep their nulls."""
        filled = {(name,) for name in columns}
        return type(self)(self.found - filled, self.uncounted - filled)

    def to_json(self) -> dict[str, Any]:
        return {"found": sorted(self.found), "uncounted": sorted(self.uncounted)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(set(map(tuple, data["found"])), set(map(tuple, data["uncounted"])))


def _leaves(path: Path, kind: Any) -> Iterator[tuple[Path, Any]]:
    """Yield the path of each leaf column of a type, in the file's order, and the type there."""
    kind = plain(kind)
    if arrow().types.is_struct(kind):
        for child in kind:
            yield from _leaves((*path, child.name), child.type)
    else:
        yield from [(path, kind)] * _leaf_count(kind)


def _leaf_count(kind: Any) -> int:
    kind = plain(kind)
    return sum(_leaf_count(kind.field(n).type) for n in range(kind.num_fields)) or 1


def _is_list_of_arrays(kind: Any) -> bool:
    """Tell whether a list's items are lists too, and of no fixed size."""
    kind = plain(kind)
    while is_list(kind):
        kind = plain(kind.value_type)
        if is_list(kind) and not hasattr(kind, "list_size"):
            return True
    return False
