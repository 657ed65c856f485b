"""Recording a module's values in the caller, and finding how a fresh import differs from them.

Nothing says which values the script has changed, so all are recorded, and the worker compares.
What is equal is left alone. Containers and objects change in place, since other modules may have
imported them by name.
"""

import collections
import functools
import math
import os
import pickle
import sys
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from aioloader._base.fallback import log_fallback
from aioloader._workers.pickling.modules import is_users, own_dict

ABSENT: Any = object()
LOST: Any = object()
"""Stands for a value that is too large to travel, or that cannot be pickled."""

_ATOMS = frozenset({type(None), bool, int, float})
_DESCRIPTORS = (property, staticmethod, classmethod, types.MemberDescriptorType)
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
_MOST_PARTS = 4096
"""How many parts of one module-level value are compared singly, at each depth."""

Dumps: TypeAlias = Callable[[Any], bytes | None]
"""Pickles a value, or returns ``None`` if it is large or would not survive being copied."""
Path: TypeAlias = tuple[str, ...]
"""The steps from a module to a value, such as ``(".options", "['size']")``."""


class Snapshot(NamedTuple):
    """One value of the caller's.

    In its place, a number or a short string stands for itself, and ``...`` for what is left alone.
    """

    identity: int
    kind: str
    shape: Any
    checksum: int | None
    """Of a few elements, for an array that is too large to have ``data``."""
    data: bytes | None
    items: dict[Any, Any] | None
    """The snapshots of a dict's or a list's items, if they are compared singly."""
    attributes: dict[str, Any] | None


class Change(NamedTuple):
    """One way in which the worker's value differs from the caller's."""

    path: Path
    value: Any
    """The caller's value, or ``LOST``."""
    apply: Callable[[Any], object]
    certain: bool = True
    """False where only a large array's contents differ, as they do if the import draws them."""
    is_new: bool = False
    """Whether it is an attribute that the worker lacks."""


def _is_atom(value: Any) -> bool:
    return type(value) in _ATOMS or (type(value) in (str, bytes) and len(value) < 1 << 16)


def _kind(value: Any) -> str:
    """Name a value's type, or its code, in words that are the same in another process."""
    if type(value) is types.FunctionType:
        return value.__code__.co_qualname
    if issubclass(type(value), types.ModuleType):
        return f"module {own_dict(value).get('__name__')}"
    if issubclass(type(value), type):
        return f"class {value.__module__}.{value.__qualname__}"
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _is_array(value: Any) -> bool:
    if issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ())):
        return bool(value.is_cpu) and str(value.layout) == "torch.strided"
    return type(value) is np.ndarray and not value.dtype.hasobject


def _shape(value: Any) -> Any:
    if type(value) in (dict, list, set, tuple, str, bytes):
        return len(value)
    return tuple(value.shape) if _is_array(value) else None


def _checksum(value: Any) -> int | None:
    if not _is_array(value):
        return None
    step = math.prod(value.shape) // 251 + 1
    few = value.flat[::step] if type(value) is np.ndarray else value.reshape(-1)[::step]
    return zlib.crc32(repr(few.tolist()).encode())


def attributes_of(value: Any) -> dict[str, Any]:
    """Return an object's own attributes, without those that Python and ``abc`` keep there."""
    return {
        name: one
        for name, one in own_dict(value).items()
        if type(name) is str
        and name.isidentifier()
        and not name.startswith(("__", "_abc_"))
        and not issubclass(type(one), _DESCRIPTORS)
    }


def _holds_settings(value: Any) -> bool:
    """Tell whether a value is a class or an object whose attributes are the user's to set."""
    kind: Any = type(value)
    if issubclass(kind, type):
        return kind.__module__ in ("builtins", "abc") and is_users(
            sys.modules.get(value.__module__)
        )
    if kind.__hash__ not in (None, object.__hash__):  # Enums and frozen objects are replaced.
        return False
    if issubclass(kind, dict) or kind is list or _kind(value) in _NAMESPACES:
        return True
    if issubclass(kind, (list, set, collections.deque, np.ndarray)):  # It is more than attributes.
        return False
    return is_users(sys.modules.get(kind.__module__)) and bool(own_dict(value))


def _items_of(value: Any) -> dict[Any, Any]:
    if type(value) is list:
        return dict(enumerate(value))
    return dict(dict.items(value)) if issubclass(type(value), dict) else {}


class Recorder:
    """Takes the snapshots of the caller's values, one for each object."""

    def __init__(self, dumps: Dumps) -> None:
        self._dumps = dumps
        # Each interpreter keeps these for itself, even where a module has imported one by name.
        own = (sys.modules, sys.path, sys.meta_path, os.environ, sys.stdout, sys.stderr)
        self._seen: dict[int, tuple[Any, Any]] = {id(one): (one, ...) for one in own}

    def record_all(self, values: dict[Any, Any], room: int = _MOST_PARTS) -> dict[Any, Any]:
        return {key: self._record(one, room) for key, one in values.items()}

    def _record(self, value: Any, room: int) -> Any:
        if _is_atom(value):
            return value
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        if type(value) is dict and "__builtins__" in value:
            return ...
        data = self._dumps(value)
        checksum = _checksum(value) if data is None else None
        snapshot = Snapshot(id(value), _kind(value), _shape(value), checksum, data, None, None)
        self._seen[id(value)] = value, snapshot  # This is what a cycle finds.
        size = dict.__len__(value) if issubclass(type(value), dict) else snapshot.shape or 0
        if _holds_settings(value) and size <= room:
            items, attributes = _items_of(value), attributes_of(value)
            if all(map(_is_atom, items)) and size + len(attributes) <= room:
                room //= size + len(attributes) + 1
                items, attributes = self.record_all(items, room), self.record_all(attributes, room)
                snapshot = snapshot._replace(items=items, attributes=attributes)
                self._seen[id(value)] = value, snapshot
        return snapshot


class Comparer:
    """In a worker, lists the changes that would make its values match their snapshots."""

    def __init__(self, dumps: Dumps, loads: Callable[[bytes], Any]) -> None:
        self._dumps = dumps
        self._loads = loads
        self._twins: dict[int, Any] = {}
        """The worker's object for each of the caller's, by ``Snapshot.identity``."""
        self._taken: set[int] = set()
        self.classes: set[type] = set()
        """The classes whose attributes, or whose instances' attributes, have been compared."""

    def attributes(self, owner: Any, snapshots: dict[str, Any], path: Path) -> Iterator[Change]:
        assign: Any = setattr if isinstance(owner, type | types.ModuleType) else object.__setattr__
        present = own_dict(owner)
        self.classes.update((owner if isinstance(owner, type) else type(owner)).__mro__)
        for name, snapshot in snapshots.items():
            put = functools.partial(assign, owner, name)
            yield from self._compare(present.get(name, ABSENT), snapshot, (*path, f".{name}"), put)

    def _items(self, owner: Any, snapshots: dict[Any, Any], path: Path) -> Iterator[Change]:
        present, base = _items_of(owner), _base_of(owner)
        for key, snapshot in snapshots.items():
            put = functools.partial(base.__setitem__, owner, key)
            yield from self._compare(present.get(key, ABSENT), snapshot, (*path, f"[{key!r}]"), put)
        if base is not list and list(present) != list(snapshots):
            yield Change(path, list(snapshots), functools.partial(_keep_in_order, owner))

    def _compare(self, current: Any, snapshot: Any, path: Path, put: Any) -> Iterator[Change]:
        if type(snapshot) is not Snapshot:
            if snapshot is not ... and (type(current) is not type(snapshot) or current != snapshot):
                yield Change(path, snapshot, put)
            return
        if snapshot.identity in self._twins:
            if current is not self._twins[snapshot.identity]:
                yield Change(path, self._twins[snapshot.identity], put)
            return
        alike = current is not ABSENT and _kind(current) == snapshot.kind
        # An object that is taken has two names here, of which the script has rebound one.
        in_place = alike and id(current) not in self._taken
        fits = type(current) is not list or len(current) == len(snapshot.items or ())
        if in_place and fits and snapshot.items is not None:
            self._pair(snapshot, current)
            yield from self._items(current, snapshot.items, path)
            yield from self.attributes(current, snapshot.attributes or {}, path)
        elif (value := self._value(current if alike else ABSENT, snapshot)) is LOST:
            reshaped = not alike or _shape(current) != snapshot.shape
            if reshaped or (snapshot.data is None and _checksum(current) != snapshot.checksum):
                is_new = current is ABSENT and path[-1].startswith(".")
                yield Change(path, LOST, put, reshaped, is_new)
        elif in_place and value is not current and type(value) in (dict, list, set):
            self._pair(snapshot, current)
            yield Change(path, value, functools.partial(_refill, current))
        else:
            self._pair(snapshot, value)
            if value is not current:
                yield Change(path, value, put)

    def _pair(self, snapshot: Snapshot, twin: Any) -> None:
        self._twins[snapshot.identity] = twin
        self._taken.add(id(twin))

    def _value(self, current: Any, snapshot: Snapshot) -> Any:
        """Return ``current`` if it equals the snapshot, and otherwise a copy or ``LOST``."""
        if snapshot.data is None:
            return LOST
        ours = None if current is ABSENT else self._dumps(current)
        if ours == snapshot.data:
            return current
        try:
            value = self._loads(snapshot.data)
            # Equal values can pickle differently, but not after the same round trip.
            if ours is not None and self._dumps(pickle.loads(ours)) == self._dumps(value):
                return current
        except Exception:
            log_fallback("A module's value cannot be unpickled, so it stays as it was imported.")
            return LOST
        # A wrapper that has taken a function's name unpickles as that function.
        return value if _kind(value) == snapshot.kind else LOST


def _base_of(container: Any) -> Any:
    """Return the type whose methods change a container even if its subclass is frozen."""
    return next(
        (one for one in (collections.OrderedDict, dict) if isinstance(container, one)), list
    )


def _keep_in_order(container: dict[Any, Any], keys: list[Any]) -> None:
    items, base = _items_of(container), _base_of(container)
    base.clear(container)
    for key in keys:
        if key in items:
            base.__setitem__(container, key, items[key])


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if type(container) is list else container.update)(contents)
