"""Recording a module's values in the caller, and making a fresh import of it match.

Nothing says which values the script has changed, so all are recorded, and the worker compares.
What is equal is left alone, and dicts, lists and objects change in place, so that identities hold.
"""

import argparse
import contextlib
import copy
import itertools
import os
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from aioloader._workers.pickling.functions import CACHED, is_importable
from aioloader._workers.pickling.modules import is_users_class

ABSENT: Any = object()
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_FUNCTIONS = (types.FunctionType, CACHED)
_DESCRIPTORS = (property, staticmethod, classmethod, types.MemberDescriptorType)
_DICTS = ("OrderedDict", "dict")
_INTERPRETERS = "the interpreter's own"
_TEST_TOOLS = ("_pytest.", "hypothesis.")
"""Their fixtures and strategies fill test modules, are slow to pickle, and are no settings."""
_MOST_ITEMS = 200_000
_MOST_NESTED_ITEMS = 1000
_MOST_DEPTH = 6
_MOST_TEXT = 1 << 20

Dumps = Callable[[Any], bytes | None]
"""Pickles a value, or returns ``None`` if it is large or would not survive being copied."""


class Whole(NamedTuple):
    """A value that is replaced as one, if it differs. ``data`` is its pickle, if it has one."""

    label: str
    data: bytes | None


class Parts(NamedTuple):
    """A dict, a list, an object or a class, whose parts are compared one by one."""

    whole: Whole
    identity: int
    items: dict[Any, Any]
    attributes: dict[str, Any]


def _label(value: Any) -> str:
    """Describe a value in words that are the same for its twin in another process."""
    kind = type(value)
    if kind is types.FunctionType:
        return f"{value.__code__.co_qualname}:{value.__code__.co_firstlineno}"
    if issubclass(kind, types.ModuleType):
        return f"module {object.__getattribute__(value, '__dict__').get('__name__')}"
    if issubclass(kind, type) or kind is CACHED:
        return f"{value.__module__}:{getattr(value, '__qualname__', '')}"
    size = len(value) if kind in (dict, list, set, tuple, str, bytes) else ""
    if issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ())):
        size = value.shape
    return f"{kind.__module__}.{kind.__qualname__} {size}"


def _is_code(value: Any) -> bool:
    return issubclass(type(value), (type, types.ModuleType, *_FUNCTIONS))


def _is_interpreters(value: Any) -> bool:
    """Tell whether a value is one that each interpreter must keep for itself."""
    if type(value) is dict and "__builtins__" in value:
        return True
    own = (sys.modules, sys.path, sys.meta_path, os.environ, sys.stdout, sys.stderr)
    return any(value is one for one in own)


def attributes_of(value: Any) -> dict[str, Any]:
    """Return an object's own attributes, without those that Python and ``abc`` keep there."""
    found = dict(vars(value)) if issubclass(type(value), type) else _instance_dict(value)
    return {
        name: one
        for name, one in found.items()
        if type(name) is str
        and name.isidentifier()
        and not name.startswith(("__", "_abc_"))
        and not issubclass(type(one), _DESCRIPTORS)
    }


def _instance_dict(value: Any) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


class Recorder:
    """Takes the snapshots of one module's values."""

    def __init__(self, module: str, dumps: Dumps) -> None:
        self._module = module
        self._dumps = dumps
        self._seen: dict[int, Any] = {}

    def record(self, value: Any, depth: int = 0) -> Any:
        """Return a ``Whole``, a ``Parts``, or the value itself if it is a number or a string."""
        kind = type(value)
        if kind in _ATOMS and (kind not in (str, bytes) or len(value) < _MOST_TEXT):
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = Whole(_label(value), None)  # This is what a cycle finds.
            self._seen[id(value)] = self._record(value, depth)
        return self._seen[id(value)]

    def _record(self, value: Any, depth: int) -> Any:
        kind, label = type(value), _label(value)
        if _is_interpreters(value):
            return Whole(_INTERPRETERS, None)
        if _is_code(value):
            own = not issubclass(kind, types.ModuleType) and value.__module__ == self._module
            if own and type(value) is not types.FunctionType and _has_settings(value):
                attributes = self._each(attributes_of(value), depth)
                return Parts(Whole(label, self._code(value)), id(value), {}, attributes)
            return Whole(label, self._code(value))
        if label.startswith(_TEST_TOOLS):
            return Whole(label, None)
        items: Any = {}
        if issubclass(kind, dict):
            items = dict.copy(value) if dict.__len__(value) <= _MOST_ITEMS else None
        elif kind is list:
            items = dict(enumerate(value)) if len(value) <= _MOST_NESTED_ITEMS else None
        elif not (kind in _NAMESPACES or (is_users_class(kind) and _instance_dict(value))):
            items = None
        if items is not None and depth < _MOST_DEPTH and self._can_split(items):
            attributes = self._each(attributes_of(value), depth)
            items = self._each(items, depth)
            # Plain containers can be rebuilt from their parts.
            data = None if kind in (dict, list) else self._dumps(value)
            return Parts(Whole(label, data), id(value), items, attributes)
        return Whole(label, self._dumps(value))

    def _code(self, value: Any) -> bytes | None:
        own = type(value) is types.FunctionType and value.__module__ == self._module
        if own and value.__closure__ is None and not is_importable(value):
            return None  # A method or a lambda, which the import makes again.
        if own and "is_hypothesis_test" in vars(value):
            return None
        return self._dumps(value)

    def _can_split(self, items: dict[Any, Any]) -> bool:
        if not _ATOMS.issuperset(map(type, items)):
            return False
        return len(items) <= _MOST_NESTED_ITEMS or _ATOMS.issuperset(map(type, items.values()))

    def _each(self, values: dict[Any, Any], depth: int) -> dict[Any, Any]:
        if len(values) > _MOST_NESTED_ITEMS and _ATOMS.issuperset(map(type, values.values())):
            return values
        return {key: self.record(one, depth + 1) for key, one in values.items()}


def _has_settings(value: Any) -> bool:
    """Tell whether something is a class whose attributes are the user's to set."""
    return issubclass(type(value), type) and type(value).__module__ in ("builtins", "abc")


def is_complete(snapshot: Any) -> bool:
    """Tell whether a value can be built from its snapshot alone."""
    if type(snapshot) is Whole:
        return snapshot.data is not None
    if type(snapshot) is not Parts or snapshot.whole.data is not None:
        return True
    plain = snapshot.whole.label.startswith(("builtins.dict ", "builtins.list "))
    return plain and all(map(is_complete, snapshot.items.values()))


class Restorer:
    """Makes a worker's values match their snapshots, and lists those that it could not."""

    def __init__(self, dumps: Dumps, loads: Callable[[bytes], Any]) -> None:
        self._dumps = dumps
        self._loads = loads
        self._restored: dict[int, Any] = {}
        self._taken: set[int] = set()
        self.lost: list[tuple[str, bool]] = []
        """The path of each value that still differs, and whether the worker plainly has another."""

    def restore_attributes(self, owner: Any, snapshots: Mapping[str, Any], path: str) -> None:
        assign: Any = setattr if _is_code(owner) else object.__setattr__
        present = attributes_of(owner)
        for name, snapshot in snapshots.items():
            current = present.get(name, ABSENT)
            if (value := self._restore(current, snapshot, f"{path}.{name}")) is not current:
                assign(owner, name, value)

    def _restore(self, current: Any, snapshot: Any, path: str) -> Any:
        if type(snapshot) not in (Whole, Parts):
            return current if type(current) is type(snapshot) and current == snapshot else snapshot
        with contextlib.suppress(Exception):  # Users' hooks run here. It is reported as lost.
            if type(snapshot) is Parts:
                value = self._restore_parts(current, snapshot, path)
            else:
                value = self._restore_whole(current, snapshot)
            if value is not ABSENT:
                return value
        label = (snapshot.whole if type(snapshot) is Parts else snapshot).label
        self.lost.append((path, current is not ABSENT and _label(current) != label))
        return current

    def _restore_whole(self, current: Any, snapshot: Whole) -> Any:
        if snapshot.label == _INTERPRETERS:
            return current
        if current is not ABSENT and _label(current) == snapshot.label:
            closure = type(current) is types.FunctionType and current.__closure__
            if snapshot.data is None or (_is_code(current) and not closure):
                return current
            if self._dumps(current) == snapshot.data:
                return current
        if snapshot.data is None:
            return ABSENT
        value = self._loads(snapshot.data)
        if type(current) is set and type(value) is set:
            current.intersection_update(value)
            current.update(value)
            return current
        # Equal values can pickle differently, but not after the same round trip.
        if current is not ABSENT and (ours := self._dumps(current)) is not None:
            return current if self._dumps(self._loads(ours)) == self._dumps(value) else value
        return value

    def _restore_parts(self, current: Any, snapshot: Parts, path: str) -> Any:
        if snapshot.identity in self._restored:
            return self._restored[snapshot.identity]
        kind = snapshot.whole.label.partition(" ")[0]
        if current is ABSENT or _label(current).partition(" ")[0] != kind:
            if not is_complete(snapshot):
                return ABSENT
            if snapshot.whole.data is not None:
                return self._loads(snapshot.whole.data)
            current = {} if kind == "builtins.dict" else []
        elif id(current) in self._taken:  # Here it has two names, and in the caller it has one.
            current = copy.copy(current)
        self._restored[snapshot.identity] = current
        self._taken.add(id(current))
        if isinstance(current, dict):
            self._restore_dict(current, snapshot.items, path)
        elif type(current) is list:
            old = itertools.chain(current, itertools.repeat(ABSENT))
            items = snapshot.items.items()
            new = [self._restore(next(old), one, f"{path}[{at}]") for at, one in items]
            current[:] = [one for one in new if one is not ABSENT]
        self.restore_attributes(current, snapshot.attributes, path)
        return current

    def _restore_dict(self, current: dict[Any, Any], items: dict[Any, Any], path: str) -> None:
        new = {
            key: self._restore(dict.get(current, key, ABSENT), one, f"{path}[{key!r}]")
            for key, one in items.items()
        }
        # A subclass may be frozen, but an OrderedDict keeps an index of its own.
        base: Any = next(one for one in type(current).__mro__ if one.__name__ in _DICTS)
        base.clear(current)
        for key, value in new.items():
            if value is not ABSENT:
                base.__setitem__(current, key, value)
