"""Working out which of the files' rules for nulls still hold for a dataset's own samples.

A map may pass a column's nulls on, and then the column must be a list in every batch. Or it may
replace them, and then every batch has an array. A batch with no null looks the same either way,
so the map is tried on a sample that has one.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from aioloader._base.column_rules import Rules
from aioloader._base.errors import StorageFailure
from aioloader._collate.nulls import changes_whole_batches, joined_rules
from aioloader._data.files import FileNode
from aioloader._data.node import Node, Prefetched, Transform
from aioloader._data.reading import read_one


def rules_of_files(node: Node) -> Rules:
    """Return the rules of all the files below a node, whatever its maps do. No map is called."""
    return {} if node.traits.is_packed else _joined(map(_own_rules, node.walk()))


def rules_of_samples(node: Node) -> Rules:
    """Return the rules for collating a node's samples. It blocks, and may call the user's maps."""
    if node.traits.is_packed:
        return {}
    rules = _joined([_own_rules(node), *map(rules_of_samples, node.parts)])
    if not isinstance(node, Transform) or node.traits.steps == node.inner.traits.steps:
        return rules
    # A coroutine may cost money, so it is never tried, and counts as passing nulls on.
    if any(isinstance(one, Prefetched) for one in node.walk()):
        return rules
    return {
        name: rule
        for name, rule in rules.items()
        if not changes_whole_batches(rule) or _passes_nulls(node, name)
    }


def _own_rules(node: Node) -> Rules:
    if isinstance(node, FileNode) and node.is_open:
        return node.column_rules
    return node.column_rules if isinstance(node, Prefetched) else {}


def _joined(rules: Iterable[Rules]) -> Rules:
    return functools.reduce(joined_rules, rules, {})


def _passes_nulls(step: Transform, name: str) -> bool:
    try:
        result = step.apply_to({**_first_sample(step.inner), name: None})
    except StorageFailure:
        raise
    except Exception:  # A null that the map cannot take reaches no batch.
        return False
    return isinstance(result, Mapping) and name in result and result[name] is None


def _first_sample(node: Node) -> Any:
    if isinstance(node, Transform):
        return node.apply_to(_first_sample(node.inner))
    return read_one(node, 0) if node.is_sized else _first_sample(node.parts[0])
