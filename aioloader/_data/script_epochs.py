"""Telling users' datasets and samplers their epoch, and noticing one that the script has set.

A script that was written for torch calls ``sampler.set_epoch(e)`` itself. The loader cannot see
that call, so it reads the attribute in which the object keeps its epoch. A value that no loader
left there is the script's.
"""

import contextlib
import dis
import functools
import inspect
import numbers
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import Any

from aioloader._data.node import Node
from aioloader._data.user import forward_epoch, user_objects

_USUAL_NAMES = ("epoch", "_epoch", "current_epoch", "_current_epoch", "cur_epoch")
_MOST_WRAPPERS = 4

_left_by_loaders: dict[int, int | None] = {}
"""By an object's id, the epoch that a loader left in it. Loaders may share a dataset."""


def tell_datasets(node: Node, epoch: int) -> bool:
    """Call ``set_epoch`` on the users' datasets that have one, and tell whether any does."""
    with changing_epochs(user_objects(node)):
        return forward_epoch(node, epoch)


@contextlib.contextmanager
def changing_epochs(objects: Sequence[Any]) -> Iterator[None]:
    """Count any change to these objects' epochs as a loader's, and not as the script's."""
    before = list(map(_epoch_in, objects))
    try:
        yield
    finally:
        for one, epoch in zip(objects, before, strict=True):
            if _epoch_in(one) != epoch:
                _remember(one, _epoch_in(one))


def epoch_of_script(objects: Iterable[Any], last_epoch: int) -> int | None:
    """Return the epoch that the script has set on these objects since a loader's ``last_epoch``."""
    epochs = {
        epoch: type(one).__name__
        for one in objects
        if (epoch := _epoch_in(one)) not in (None, last_epoch, _left_by_loaders.get(id(one)))
    }
    if len(epochs) > 1:
        found = " and ".join(f"{name} is at epoch {epoch}" for epoch, name in epochs.items())
        raise ValueError(f"{found}. Choose one with loader.set_epoch, which passes it on to all.")
    return next(iter(epochs), None)


def note_pass(objects: Iterable[Any], epoch: int) -> None:
    """Note that a pass begins, so that what the objects hold now is not taken for a new choice."""
    for one in objects:
        if (held := _epoch_in(one)) not in (None, epoch):
            _remember(one, held)
        elif held != _left_by_loaders.get(id(one), held):
            # It is the script's choice, which other loaders of this object are to follow too.
            _remember(one, None)


def _remember(holder: Any, epoch: int | None) -> None:
    with contextlib.suppress(TypeError):  # With no weak reference, its id could be used again.
        if id(holder) not in _left_by_loaders:
            weakref.finalize(holder, _left_by_loaders.pop, id(holder), None).atexit = False
        _left_by_loaders[id(holder)] = epoch


def _epoch_in(holder: Any, depth: int = 0) -> int | None:
    """Return the epoch that an object with ``set_epoch`` holds, if it can be found."""
    if not hasattr(type(holder), "set_epoch") or depth > _MOST_WRAPPERS:
        return None
    code = getattr(holder.set_epoch, "__code__", None)
    for name in (*(_stored_by(code) if code else ()), *_USUAL_NAMES):
        value = getattr(holder, name, None)
        value = getattr(value, "value", value)  # multiprocessing.Value shares it with workers.
        if isinstance(value, numbers.Integral) and not isinstance(value, bool):
            return int(value) if int(value) >= 0 else None
    epochs = (_epoch_in(inner, depth + 1) for inner in (_told_by(holder, code) if code else ()))
    return next((epoch for epoch in epochs if epoch is not None), None)


@functools.lru_cache(maxsize=64)
def _stored_by(set_epoch: CodeType) -> list[str]:
    """Return each attribute for which a method has the line ``self.name = epoch``."""
    names: list[str] = []
    operands: list[Any] = []
    for one in dis.get_instructions(set_epoch):
        stores_epoch = operands[-2:] == list(reversed(set_epoch.co_varnames[:2]))
        # A seed has a value of its own before any epoch is set.
        if one.opname == "STORE_ATTR" and stores_epoch and "seed" not in one.argval:
            names.append(one.argval)
        # Since Python 3.13, one instruction may load two variables.
        operands += one.argval if isinstance(one.argval, tuple) else [one.argval]
    return names


def _told_by(wrapper: Any, set_epoch: CodeType) -> Iterator[Any]:
    """Yield the objects to which a wrapper's method may pass the epoch on unchanged."""
    calculates = any(isinstance(constant, numbers.Number) for constant in set_epoch.co_consts)
    for name in () if calculates else set_epoch.co_names:
        value = inspect.getattr_static(wrapper, name, None)
        yield from value[:1] if isinstance(value, list | tuple) else [value]
