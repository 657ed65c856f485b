"""Collating sequences of unequal length, by padding them to the batch's longest."""

from collections.abc import Mapping
from typing import Any

_IGNORED_LABEL = -100
"""The target that torch's cross-entropy loss leaves out."""


def fill_value(name: Any, values: Mapping[Any, Any] | None) -> Any:
    """Return what a column is padded with: its entry in ``values``, -100 for ``labels``, or 0."""
    if values is not None and name in values:
        return values[name]
    return _IGNORED_LABEL if name == "labels" else 0
