"""Turning what the user's function returned into one answer for each request."""

from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

from aioloader._collate.tree import map_leaves


class Answers(NamedTuple):
    """What ``fn`` returned for one batch, in copies that its next call cannot change."""

    values: list[Any] | None
    """The result's items, or ``None`` if it is no sequence."""
    kind: type[Any]
    """The type of the result."""

    @classmethod
    def of(cls, result: Any) -> "Answers":
        # Iterating these would give each request a key, a character, a column or another's answer.
        one_value = isinstance(result, Mapping | Set | str | bytes) or hasattr(result, "columns")
        if one_value or getattr(result, "ndim", 1) == 0 or not isinstance(result, Iterable):
            return cls(None, type(result))
        if hasattr(result, "ndim"):
            return cls(list(_copy(result)), type(result))
        return cls([map_leaves(_copy, answer) for answer in result], type(result))

    def mismatch(self, requests: int) -> Exception | None:
        """Return the error for a batch of this many requests, unless there is an answer each."""
        if self.values is not None and len(self.values) == requests:
            return None
        what = f"a {self.kind.__name__}" if self.values is None else f"{len(self.values)} answers"
        message = (
            f"fn returned {what} for {requests} requests. It must return a list or an array with "
            "one answer for each request, in their order. For a model with several outputs, "
            "return list(zip(*outputs))."
        )
        return TypeError(message) if self.values is None else ValueError(message)

    def may_be_outputs(self) -> bool:
        """Return whether each item could be one output of the whole batch, and not an answer.

        A model with two outputs, given two requests, returns two items with two rows each.
        """
        if self.values is None or len(self.values) < 2 or hasattr(self.kind, "ndim"):
            return False
        # The tuples in a list are what zip(*outputs) gives.
        columns = (list, tuple) if issubclass(self.kind, tuple) else list
        return any(
            (isinstance(value, columns) or getattr(value, "ndim", 0))
            and len(value) == len(self.values)
            for value in self.values
        )


def _copy(value: Any) -> Any:
    """Copy an array or a buffer. CUDA graphs, bound ONNX outputs and ``out=`` all reuse theirs."""
    if isinstance(value, memoryview):
        return memoryview(value.tobytes()).cast(value.format, value.shape)  # type: ignore[call-overload]
    if isinstance(value, list | bytearray):
        return value.copy()
    if hasattr(value, "ndim"):
        for method in ("clone", "copy"):  # torch's name, and that of NumPy and its imitators.
            if hasattr(value, method):
                return getattr(value, method)()
    return value
