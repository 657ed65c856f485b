"""What every step that leaves out failing samples has in common: their record, and their limit."""

from typing import Any

from aioloader._base.errors import DataError, mark_final
from aioloader._data.node import Node
from aioloader._data.reading import blame, describe

MOST_FAILURES_IN_A_ROW = 1000
"""So many in a row are no longer bad samples, but a broken map or a service that is down."""


def with_place(reason: str, node: Node, key: Any, value: Any = None) -> str:
    """Return a skip's reason for the record, with the sample's file and row if it has any."""
    return reason + describe(node, key, value).removeprefix(f"sample {node.name_of(key)!r}")


class FailureRun:
    """Counts the samples of a node that have failed since its last good one."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.length = 0

    def add(self, reason: str, key: Any, value: Any = None, error: Exception | None = None) -> None:
        """Count a failure. If that makes too many, raise ``error``, or else one of the reason."""
        self.length += 1
        if self.length < MOST_FAILURES_IN_A_ROW:
            return
        if error is None:
            error = blame(DataError(reason), self._node, key, value)
        error.add_note(
            f"{MOST_FAILURES_IN_A_ROW:,} samples in a row have failed, which on_error does not "
            "cover. If they are all known to be bad, filter them out before the step that fails."
        )
        raise mark_final(error)
