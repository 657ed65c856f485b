"""Telling users' datasets and samplers their epoch, and noticing one that the script has set.

A script that was written for torch calls ``sampler.set_epoch(e)`` itself. The loader cannot see
that call, so it reads the attribute in which the object keeps its epoch. A value that no loader
left there is the script's.
"""

import contextlib
import inspect
import numbers
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from aioloader._datasets.adapters import forward_epoch, user_objects
from aioloader._datasets.node import Node

_USUAL_NAMES = ("epoch", "_epoch", "current_epoch", "_current_epoch", "cur_epoch")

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


def _epoch_in(holder: Any) -> int | None:
    """Return the epoch that an object with ``set_epoch`` holds, if it can be found."""
    if not hasattr(type(holder), "set_epoch"):
        return None
    for name in (*_USUAL_NAMES, *_stored_by(holder.set_epoch)):
        value = getattr(holder, name, None)
        value = getattr(value, "value", value)  # multiprocessing.Value shares it with workers.
        if isinstance(value, numbers.Integral) and not isinstance(value, bool):
            return int(value) if int(value) >= 0 else None
    return None


def _stored_by(set_epoch: Any) -> tuple[str, ...]:
    """Return the attribute of a method that does no more than ``self.name = epoch``."""
    if not inspect.ismethod(set_epoch) or not inspect.isfunction(set_epoch.__func__):
        return ()
    code = set_epoch.__func__.__code__
    calculates = any(isinstance(constant, numbers.Number) for constant in code.co_consts)
    # A seed has a value of its own before any epoch is set.
    if len(code.co_names) != 1 or calculates or "seed" in code.co_names[0]:
        return ()
    return code.co_names
