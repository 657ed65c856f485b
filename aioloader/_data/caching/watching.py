"""Noticing that a script has changed a setting of its maps, by a look of bounded cost."""

import collections
import contextlib
import functools
import itertools
import logging
import os
import random
import sys
import time
import types
from collections.abc import Iterable, Iterator
from typing import Any

from aioloader._base.fingerprint import names_in, variables_in
from aioloader._base.libraries import installed_version
from aioloader._data.caching.key import steps_in
from aioloader._data.node import Node
from aioloader._data.user import user_objects

_MOST_VALUES = 2000
_MOST_ITEMS = 64
_FREE_SECONDS = 0.05
_SHARE_OF_TIME = 0.05
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_CONTAINERS = (list, tuple, set, frozenset, collections.deque, dict)
_GENERATORS = ("numpy.random", "Generator"), ("numpy.random", "RandomState"), ("torch", "Generator")
_RANDOM_NAMES = {"random", "Random", "SystemRandom", "default_rng", "RandomState", "urandom"}
_RANDOM_NAMES |= {"secrets", "uuid4"}


class MapWatch:
    """Watches the user's maps and datasets in a tree, from the process that runs its loader.

    What they do to themselves while they run, such as count their calls, is no change.
    """

    def __init__(self, node: Node) -> None:
        self._home, self._maps = os.getpid(), _users_code(node)
        self._seen = _glance(self._maps)
        self.may_draw = _may_draw(self._maps)
        self._began, self._spent = time.monotonic(), 0.0
        self.has_run = False
        """Whether the maps have computed a block in this process."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_home": 0, "_maps": []}  # Coroutines stay with the loader.

    @property
    def is_home(self) -> bool:
        return self._home == os.getpid()

    def may_look_again(self) -> bool:
        """Tell whether there is time for a look. A loop over all indices gets only a few."""
        allowed = _FREE_SECONDS + _SHARE_OF_TIME * (time.monotonic() - self._began)
        return self.is_home and self._spent < allowed

    def saw_a_change(self, node: Node) -> bool:
        """Tell whether the maps may have been changed since the last call, and watch from here."""
        was_home, seen, began = self.is_home, self._seen, time.thread_time()
        self._home, self._maps = os.getpid(), _users_code(node)
        self._seen = _glance(self._maps)
        self._spent += time.thread_time() - began
        self.has_run &= was_home
        return was_home and self._seen != seen

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Take whatever changes meanwhile for the maps' own doing."""
        try:
            yield
        finally:
            if self.is_home:
                self._seen, self.has_run = _glance(self._maps), True


def _users_code(node: Node) -> list[object]:
    return [*(function for _, function in steps_in(node)), *user_objects(node)]


def _glance(maps: Iterable[object]) -> int:
    """Return a number that changes when a setting of these maps does, though not only then."""
    return hash(tuple(map(_summary, _reachable(maps))))


def _may_draw(maps: Iterable[object]) -> bool:
    """Tell whether these maps hold a random generator, or name a way to make one."""
    generators: list[type] = [random.Random]
    for module, name in _GENERATORS:
        generators += filter(None, [getattr(sys.modules.get(module), name, None)])
    return any(
        issubclass(type(value), tuple(generators))
        or (type(value) is types.CodeType and not _RANDOM_NAMES.isdisjoint(names_in(value)))
        for value in _reachable(maps)
    )


def _summary(value: Any) -> object:
    if type(value) in _PLAIN:
        return type(value), str(value) if type(value) is int else value  # -1 and -2 hash alike.
    return len(value) if type(value) in _CONTAINERS else id(value)


def _reachable(maps: Iterable[object]) -> Iterator[Any]:
    """Yield what the maps refer to, the nearest first."""
    queue, seen = collections.deque(maps), set()
    for _ in range(_MOST_VALUES):
        if not queue:
            return
        yield (value := queue.popleft())
        if type(value) not in _PLAIN and id(value) not in seen:
            seen.add(id(value))
            queue.extend(_referred_to(value))


def _referred_to(value: Any) -> list[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        return _used_by(value)
    if kind is types.MethodType:
        return [value.__func__, value.__self__]
    if kind is types.BuiltinMethodType:
        return [value.__self__]
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if issubclass(kind, dict):
        return list(itertools.islice(dict.values(value), _MOST_ITEMS))
    if kind in _CONTAINERS:
        return list(itertools.islice(value, _MOST_ITEMS))
    if issubclass(kind, type):
        is_own = installed_version(value.__module__) is None
        return [*vars(value).values(), *value.__bases__] if is_own else []
    if issubclass(kind, types.ModuleType | logging.Logger):
        return []
    with contextlib.suppress(AttributeError):
        return [kind, object.__getattribute__(value, "__dict__")]
    return [kind]


def _used_by(function: types.FunctionType) -> list[Any]:
    used: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            used.append(cell.cell_contents)
    code, scope = function.__code__, function.__globals__
    if installed_version(scope.get("__name__")) is not None:
        return used
    names = names_in(code)
    used += [code, *(scope[name] for name in names if name in scope)]
    for module in [one for one in used if type(one) is types.ModuleType]:
        if installed_version(module.__name__) is None:
            used += [vars(module)[name] for name in names if name in vars(module)]
    return [*used, repr(variables_in(code))]
