"""Telling an iterable that goes on where it stopped from one that starts again for each pass."""

import contextlib
import dis
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any, Literal, NamedTuple

OneShot = Literal["iterator", "queue"]
"""An iterator has nothing more once it has ended, but a queue may be filled again."""

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class _Use(NamedTuple):
    """An attribute or an outer variable that a method reads."""

    value: Any
    method: str | None
    """What is called on the value, if anything."""
    by_item: bool
    """Whether the method may only take single items of it, with ``next``."""


def one_shot_kind(iterable: Any) -> OneShot | None:
    """Say how an iterable uses its items up, or return ``None`` if it can give them again.

    One that has a state is put back by that state, and ``set_epoch`` may start one again.
    """
    kind = type(iterable)
    if hasattr(iterable, "load_state_dict") or hasattr(iterable, "set_epoch"):
        return None
    start = getattr(kind, "__aiter__", None) or getattr(kind, "__iter__", None)
    if not inspect.isfunction(start):
        return "iterator" if _is_iterator(iterable) else None
    # An iterator's __iter__ that names anything may rewind it. Most only return self.
    if _is_iterator(iterable) and not start.__code__.co_names:
        held = getattr(iterable, "__dict__", {}).values()
        return "queue" if any(map(_is_queue, held)) else "iterator"
    uses = list(_uses(iterable, start, set()))
    # A call may rewind an iterator, as seek does a file, and next may only draw an id from one.
    unsure = {id(use.value) for use in uses if use.method or use.by_item}
    for value in (use.value for use in uses):
        is_generator = inspect.isgenerator(value) or inspect.isasyncgen(value)
        is_plain = _is_iterator(value) and not _is_queue(value)
        if is_generator or (is_plain and id(value) not in unsure):
            return "iterator"
    is_read = [use.method not in ("put", "put_nowait") for use in uses if _is_queue(use.value)]
    return "queue" if any(is_read) else None


def _uses(owner: Any, function: Any, passed: set[str]) -> Iterator[_Use]:
    """Yield what a method reads, also through its owner's other methods.

    An attribute that is assigned before it is read is new in each pass, and is left out.
    """
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    by_item = not {"next", "anext"}.isdisjoint(function.__code__.co_names)
    for this, following in itertools.pairwise(_instructions(function.__code__)):
        name, value = this.argval, None
        if this.opname == "STORE_ATTR":
            passed.add(name)
        elif this.opname in _ATTRIBUTE_LOADS and name not in passed:
            value = inspect.getattr_static(owner, name, None)
            if inspect.ismemberdescriptor(value):  # It is one of __slots__.
                value = getattr(owner, name, None)
            elif inspect.isfunction(value):
                passed.add(name)
                yield from _uses(owner, value, passed)
        elif this.opname == "LOAD_GLOBAL":
            value = function.__globals__.get(name)
        elif this.opname == "LOAD_DEREF" and name in cells:
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                value = cells[name].cell_contents
        if value is not None and value is not owner:
            method = following.argval if following.opname in _ATTRIBUTE_LOADS else None
            yield _Use(value, method, by_item)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield a function's instructions, and then those of the functions that it defines."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__") or hasattr(type(value), "__anext__")


def _is_queue(value: Any) -> bool:
    """Match the queues of ``queue``, ``asyncio`` and ``multiprocessing``, and anyio's streams."""
    return hasattr(type(value), "get_nowait") or hasattr(type(value), "receive_nowait")
