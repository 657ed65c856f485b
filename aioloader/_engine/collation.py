"""Collating a loader's batches, with what its dataset knows and a batch's samples do not."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from aioloader._base.arrays import Allocate
from aioloader._base.column_rules import Holds, Rule, Rules
from aioloader._base.errors import DataError, StorageFailure
from aioloader._collate import nulls
from aioloader._collate.collate import Collator, EarlyStacks, default_collate
from aioloader._collate.padding import PadCollate, PaddingCollator
from aioloader._collate.tree import Ragged, Values, rows_of
from aioloader._data.node import Node
from aioloader._data.stream_source import ColumnTypes, TypedPlace
from aioloader._engine.tasks import Task

_FINISHED = frozenset({np.ndarray, list})


class Collation:
    """Makes batches of one node's samples, so that each column has the same type in all."""

    def __init__(self, node: Node, collate_fn: Callable[[Any], Any] | None) -> None:
        self._node = node
        self.padding = collate_fn if type(collate_fn) is PadCollate else None
        is_ours = collate_fn in (None, default_collate) or self.padding is not None
        self.gathers = is_ours and node.traits.gathers
        """Whether ``finish`` makes the same batches of what the node gathers."""

    def collate(
        self,
        samples: Sequence[Any],
        allocate: Allocate,
        name: Callable[[int], str],
        stacks: EarlyStacks | None,
        task: Task,
    ) -> Any:
        """Collate as ``default_collate`` or the loader's ``PadCollate`` does."""
        dtypes, rules = self._types_for(task)
        samples = nulls.prepare_samples(samples, rules, pads=self.padding is not None)
        if self.padding is None:
            collator = Collator(allocate, name, stacks)
        else:
            collator = PaddingCollator(self.padding, name)
        return self._finish(collator.cast(collator(samples), dtypes), rules)

    def finish(self, batch: Any) -> Any | None:
        """Complete a gathered batch, or return ``None`` to have its samples read and collated."""
        columns = batch.values() if type(batch) is dict else ()
        if self.padding is not None or not _FINISHED.issuperset(map(type, columns)):
            try:
                batch = self._finish_column(batch, self._rules, ())
            except (ValueError, DataError):  # Only collating the samples can name the odd one.
                return None
        return self._finish(batch, self._rules)

    def _finish_column(self, column: Any, rule: Rule, path: tuple[Any, ...]) -> Any:
        kind = type(column)
        if kind is Values and column.is_final:
            return column.values
        if kind is dict:
            rules = rule if isinstance(rule, Mapping) else {}
            return {
                name: self._finish_column(one, rules.get(name), (*path, name))
                for name, one in column.items()
            }
        if self.padding is None:
            if kind is Ragged and rule is Holds.NULL_LISTS:
                return column.rows()
            stacked = column.stacked() if kind is Ragged else None
            if stacked is not None:
                return stacked
            if kind not in (Values, Ragged):
                return column
            return self._collate_column(Collator(), column, rule, path)
        if kind is tuple:
            return tuple(self._finish_column(one, None, (*path, n)) for n, one in enumerate(column))
        if kind is np.ndarray and (column.ndim == 1 or column.dtype.kind not in "biufc"):
            return column
        if kind is list and {str, bytes}.issuperset(map(type, column)):
            return column
        if kind not in (np.ndarray, Ragged, Values):
            raise ValueError("Such a column does not show what its samples would be padded to.")
        collator = PaddingCollator(self.padding)
        has_odd_nulls = kind is Ragged and rule is not Holds.NULL_LISTS and column.has_nulls
        padded = None if kind is Values or has_odd_nulls else collator.padded(column, path)
        return self._collate_column(collator, column, rule, path) if padded is None else padded

    def _collate_column(
        self, collator: Collator, column: Any, rule: Rule, path: tuple[Any, ...]
    ) -> Any:
        """Collate one gathered column from its values, as if it were part of whole samples."""
        pads = self.padding is not None
        values = nulls.prepare_values(rows_of(column), rule, pads=pads, path=path)
        collated = collator.column(values, path)
        dtypes = self._dtypes
        if len(path) != 1 or path[0] not in dtypes:
            return collated
        (name,) = path
        return collator.cast({name: collated}, {name: dtypes[name]})[name]

    def _finish(self, batch: Any, rules: Rules) -> Any:
        if rules:
            batch = nulls.list_columns(batch, rules, pads=self.padding is not None)
        return self.keep_documents_apart(batch)

    def _types_for(self, task: Task) -> ColumnTypes:
        node = self._node
        if node.traits.types_come_with_rows and not node.traits.is_packed:
            rows = _one_row_of_each_file(task.prefetched) or range(len(task.keys))
            places = (node.locate_value(*task.sample_at(at)) for at in rows)
            return _types_at(places, self._rules, mapped=node.traits.runs_users_code)
        # A batch with a pad or a skip must have the dtypes of its gathered neighbours.
        return ColumnTypes(self._dtypes, self._rules)

    def keep_documents_apart(self, batch: Any) -> Any:
        """Add a false ``use_cache`` to a batch of packed rows that a model could be called with.

        transformers finds the documents' boundaries in ``position_ids`` only when it keeps no
        key-value cache. The flag has no axes, since the model tests its truth.
        """
        if not (self._node.traits.is_packed and isinstance(batch, MutableMapping)):
            return batch
        if "labels" in batch and "position_ids" in batch and "use_cache" not in batch:
            positions = batch["position_ids"]
            is_tensor = hasattr(positions, "new_zeros")  # A collate_fn may have made tensors.
            batch["use_cache"] = positions.new_zeros(()).bool() if is_tensor else np.zeros((), bool)
        return batch

    @functools.cached_property
    def _dtypes(self) -> Mapping[Any, np.dtype[Any]]:
        return self._node.dtypes() if self._node.traits.gathers else {}

    @functools.cached_property
    def _rules(self) -> Rules:
        """The rules of the files below the node, which is open by the first batch."""
        return _rules_of_samples(self._node)


def _rules_of_samples(node: Node) -> Rules:
    """Return those of the files' rules for nulls that still hold for a node's own samples.

    A map may pass a column's nulls on, and then the column must be a list in every batch. Or it may
    replace them, and then every batch has an array. A batch with no null looks the same either way,
    so the map is tried on a sample that has one. This blocks, and may call the user's maps.
    """
    if node.traits.is_packed:
        return {}
    rules = node.column_rules
    for part in node.parts:
        rules = nulls.joined_rules(rules, _rules_of_samples(part))
    is_map = len(node.parts) == 1 and node.traits.steps != node.parts[0].traits.steps
    if not is_map:
        return rules
    # A coroutine may cost money, so it is never tried, and counts as passing nulls on.
    if node.traits.is_prefetched:
        return rules
    return {
        name: rule
        for name, rule in rules.items()
        if not nulls.changes_whole_batches(rule) or _passes_nulls(node, name)
    }


def _passes_nulls(step: Node, name: str) -> bool:
    try:
        result = step.apply_to({**step.parts[0].first_sample(), name: None})
    except StorageFailure:
        raise
    except Exception:  # A null that the map cannot take reaches no batch.
        return False
    return isinstance(result, Mapping) and name in result and result[name] is None


def _one_row_of_each_file(values: Sequence[Any] | None) -> Iterable[int] | None:
    """Return a position for each file, if a task's values are a stream's rows as it gave them."""
    if not values or set(map(type, values)) != {tuple} or set(map(len, values)) != {4}:
        return None
    files = list(map(operator.itemgetter(2), values))
    if set(map(type, files)) != {TypedPlace}:
        return None
    return dict(zip(files, range(len(files)), strict=True)).values()


def _types_at(places: Iterable[str | None], rules: Rules, *, mapped: bool) -> ColumnTypes:
    """Return the types that hold the samples of a stream, from the files that they came from."""
    files = [place.types if isinstance(place, TypedPlace) else None for place in places]
    distinct = list({id(types): types for types in files}.values())
    for types in filter(None, distinct):
        rules = nulls.joined_rules(rules, types.rules)
    if mapped:
        # A stream has no sample at hand on which to try whether the map passes nulls on.
        kept = {name: rule for name, rule in rules.items() if not nulls.changes_whole_batches(rule)}
        return ColumnTypes({}, kept)
    each = [types.dtypes if types else {} for types in distinct]
    if each and each.count(each[0]) == len(each):
        return ColumnTypes(each[0], rules)
    shared = [name for name in each[0] if all(name in one for one in each)] if each else []
    return ColumnTypes(
        {name: np.result_type(*(one[name] for one in each)) for name in shared}, rules
    )
