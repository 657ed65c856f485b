"""Telling an iterable that goes on where it stopped from one that starts again for each pass."""

import inspect
from typing import Any, Literal

OneShot = Literal["iterator", "queue"]
"""An iterator has nothing more once it has ended, but a queue may be filled again."""


def one_shot_kind(iterable: Any) -> OneShot | None:
    """Say how an iterable uses its items up, or return ``None`` if it can give them again.

    One that has a state is put back by that state, and ``set_epoch`` may start one again.
    """
    kind = type(iterable)
    if hasattr(iterable, "load_state_dict") or hasattr(iterable, "set_epoch"):
        return None
    start = getattr(kind, "__aiter__", None) or getattr(kind, "__iter__", None)
    is_iterator = hasattr(kind, "__next__") or hasattr(kind, "__anext__")
    if not inspect.isfunction(start):
        return "iterator" if is_iterator else None
    # An iterator's __iter__ that names anything may rewind it. Most only return self.
    if is_iterator and not start.__code__.co_names:
        return "queue" if any(map(_is_queue, _attributes(iterable).values())) else "iterator"
    used = _values_used(iterable, start)
    if any(inspect.isgenerator(value) or inspect.isasyncgen(value) for value in used):
        return "iterator"
    return "queue" if any(map(_is_queue, used)) else None


def _values_used(owner: Any, method: Any) -> list[Any]:
    """Return the attributes and the outer variables that a method names."""
    names = method.__code__.co_names
    values = [_attributes(owner).get(name, method.__globals__.get(name)) for name in names]
    for cell in method.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # The variable has no value yet.
            continue
    return values


def _attributes(owner: Any) -> dict[str, Any]:
    return getattr(owner, "__dict__", {})


def _is_queue(value: Any) -> bool:
    """Match the queues of ``queue``, ``asyncio`` and ``multiprocessing``, and anyio's streams."""
    return hasattr(type(value), "get_nowait") or hasattr(type(value), "receive_nowait")
