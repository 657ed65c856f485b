"""Cells, the values in a row. As in MindSpore, each is an array or a dict from a map."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from aioloader._base.arrays import Allocate, Array

Row: TypeAlias = Sequence[Any]
"""One cell for each column. After a batch operation, a row is a batch."""

Padding: TypeAlias = tuple[Sequence[int | None] | None, Any]
"""A shape, in which ``None`` stands for the longest in the batch, and the value to fill with."""


def stored(value: Any, dtype: np.dtype[Any] | None = None) -> Any:
    """Return the cell for a value from a file. Bytes have shape ``(1,)``."""
    if isinstance(value, np.ndarray | dict):
        return value
    return np.array([value]) if isinstance(value, bytes) else np.array(value, dtype)


def returned(value: Any) -> Any:
    """Return the cell for what a user's function gave: a copy, since it may reuse its buffer."""
    if isinstance(value, dict):
        return value
    cell = np.array(value.asnumpy() if hasattr(value, "asnumpy") else value, order="C")
    if cell.dtype.hasobject:
        raise RuntimeError(
            f"A function returned {type(value).__name__}, which is no array of numbers or text."
        )
    return cell


def kind(cell: Any) -> str:
    """Name a cell's type. Text of any width is one type."""
    if isinstance(cell, dict):
        return "dict"
    return {"U": "string", "S": "bytes"}.get(cell.dtype.kind) or str(cell.dtype)


def packed(cells: Sequence[Any], allocate: Allocate = np.empty) -> Array | None:
    """Stack numeric cells of one dtype and shape. Return ``None`` for any others."""
    first = cells[0]
    if not isinstance(first, np.ndarray) or first.dtype.kind in "SU":
        return None
    dtype, shape = first.dtype, first.shape
    if not all(isinstance(c, np.ndarray) and c.shape == shape and c.dtype == dtype for c in cells):
        return None
    out = allocate((len(cells), *shape), dtype)
    for place, cell in enumerate(cells):
        out[place] = cell
    return out


def stack(name: str, cells: Sequence[Any]) -> Any:
    """Batch one column."""
    if (numbers := packed(cells)) is not None:
        return numbers
    if len(kinds := set(map(kind, cells))) > 1:
        raise RuntimeError(f"Column {name!r} cannot be batched: it mixes {sorted(kinds)}.")
    if isinstance(cells[0], dict):
        return _stack_dicts(name, cells)
    if len(shapes := {cell.shape for cell in cells}) > 1:
        raise RuntimeError(
            f"Column {name!r} cannot be batched: it has the shapes {sorted(shapes)[:4]}. "
            "Use padded_batch, or map them to one shape."
        )
    return np.stack(cells)


def _stack_dicts(name: str, cells: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    if any(cell.keys() != cells[0].keys() for cell in cells):
        raise RuntimeError(f"Column {name!r} cannot be batched: its dicts have different keys.")
    return {key: stack(f"{name}.{key}", [returned(c[key]) for c in cells]) for key in cells[0]}


def stack_padded(name: str, cells: Sequence[Any], padding: Padding) -> Any:
    """Batch one column, padding or cutting each cell to one shape."""
    wanted, fill = padding
    if any(isinstance(cell, dict) for cell in cells):
        return stack(name, cells)
    ranks = {cell.ndim for cell in cells} | (set() if wanted is None else {len(wanted)})
    if len(ranks) > 1:
        raise RuntimeError(
            f"Column {name!r} cannot be padded: its cells and pad_info have {sorted(ranks)} "
            "dimensions."
        )
    longest = [max(sizes) for sizes in zip(*(cell.shape for cell in cells), strict=True)]
    shape = [
        most if size is None else size
        for size, most in zip(wanted or longest, longest, strict=True)
    ]
    if all(list(cell.shape) == shape for cell in cells) or len(set(map(kind, cells))) > 1:
        return stack(name, cells)
    dtype = np.result_type(*{cell.dtype for cell in cells})
    out = _filled(name, (len(cells), *shape), dtype, fill)
    for target, cell in zip(out, cells, strict=True):
        common = tuple(slice(size) for size in map(min, cell.shape, shape))
        target[common] = cell[common]
    return out


def _filled(name: str, shape: tuple[int, ...], dtype: np.dtype[Any], fill: Any) -> Array:
    if fill is None:
        return np.zeros(shape, dtype)
    if isinstance(fill, str | bytes) != (dtype.kind in "SU"):
        raise RuntimeError(f"Column {name!r} holds {dtype}, and cannot be padded with {fill!r}.")
    if dtype.kind in "SU":
        dtype = np.result_type(dtype, np.array(fill, dtype.kind).dtype)
    return np.full(shape, np.array(fill).astype(dtype))
