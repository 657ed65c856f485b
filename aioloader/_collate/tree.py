"""Samples and batches as trees: containers, with arrays and other values as their leaves.

The containers are dicts, lists, tuples, named tuples, dataclasses and mutable mappings that can
be copied. A list or tuple of nothing but numbers and text is a column, and so a leaf.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

SCALARS = frozenset({int, float, bool, complex, str, bytes, type(None)})

_DEEPEST = 16
"""Whatever lies deeper is a leaf, so that a container that holds itself ends."""


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Return a container's items by key, position or name, or ``None`` for a leaf."""
    kind = type(value)
    if kind is dict:
        return value  # type: ignore[no-any-return]
    if kind is list or kind is tuple:
        return None if SCALARS.issuperset(map(type, value)) else dict(enumerate(value))
    if kind in SCALARS:
        return None
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return dict(enumerate(value))
    if isinstance(value, MutableMapping) and hasattr(kind, "copy"):
        return value
    if dataclasses.is_dataclass(kind):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def with_fields(container: Any, fields: dict[Any, Any]) -> Any:
    """Return a new container of the same type that holds these items."""
    kind = type(container)
    if kind is dict:
        return fields
    if isinstance(container, list | tuple):
        return getattr(kind, "_make", kind)(fields.values())
    twin = copy.copy(container)  # A dataclass's __post_init__ must not run again.
    if isinstance(twin, MutableMapping):
        for key, item in fields.items():  # The outputs of transformers' models refuse update().
            twin[key] = item
    else:
        for name, item in fields.items():
            object.__setattr__(twin, name, item)
    return twin


def leaves(tree: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    """Yield the leaves of a sample or a batch."""
    if not depth or (fields := fields_of(tree)) is None:
        yield tree
        return
    for item in fields.values():
        yield from leaves(item, depth - 1)


def map_leaves(function: Callable[[Any], Any], tree: Any, depth: int = _DEEPEST) -> Any:
    """Return a tree of new containers, with ``function(leaf)`` in place of each leaf."""
    if not depth or (fields := fields_of(tree)) is None:
        return function(tree)
    items = {key: map_leaves(function, item, depth - 1) for key, item in fields.items()}
    return with_fields(tree, items)


def copied(tree: Any) -> Any:
    """Return a copy of a sample that shares none of its containers, lists or arrays with it."""
    return map_leaves(_copied_leaf, tree)


def _copied_leaf(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, list | np.ndarray) else leaf
