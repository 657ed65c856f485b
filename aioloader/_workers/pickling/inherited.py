"""Pickling classes between a process and its forks, which have the same ones at the same address.

A class of the script has no name by which the other side could import it. Sent by value, it would
arrive as a second class, and ``isinstance``, ``except`` and the members of an enum would fail.
"""

import gc
import weakref
from typing import Any, NamedTuple, Self

from aioloader._workers.pickling.functions import is_importable

_found: "weakref.WeakValueDictionary[ClassAddress, type]" = weakref.WeakValueDictionary()
_addresses: "dict[int, tuple[type, ClassAddress | None]] | None" = None
"""In a fork, what is known of the classes in its results, by their ``id``."""


class ClassAddress(NamedTuple):
    """Finds a class in any process that has had it since a fork."""

    lineage: tuple[int, ...]
    """The ``id`` of each class on the way down to it from ``object``."""
    name: str

    @classmethod
    def of(cls, kind: type) -> Self:
        lineage, ancestor = [], kind
        while ancestor.__base__ is not None:
            lineage.append(id(ancestor))
            ancestor = ancestor.__base__
        return cls(tuple(reversed(lineage)), _name_of(kind))

    def find(self) -> type | None:
        if (known := _found.get(self)) is not None:
            return known
        kind: Any = object
        for address in self.lineage:
            kind = next((one for one in type.__subclasses__(kind) if id(one) == address), None)
            if kind is None:
                return None
        return _found.setdefault(self, kind) if _name_of(kind) == self.name else None


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def lacks_a_name(kind: type) -> bool:
    """Tell whether a class was made by running code, and cannot be imported."""
    return gc.is_tracked(kind) and not is_importable(kind)


def note_fork() -> None:
    """Say that this process is a fork of the caller, and has frozen all that it inherited."""
    global _addresses
    _addresses = {}


def is_fork() -> bool:
    return _addresses is not None


def reduce_for_parent(kind: type) -> Any:
    """In a fork, pickle by its address a class that was inherited and cannot be imported."""
    if _addresses is None:
        return NotImplemented
    if id(kind) not in _addresses:
        # The collector lists only what is not frozen, which is what was made since the fork.
        by_address = lacks_a_name(kind) and all(one is not kind for one in gc.get_objects())
        _addresses[id(kind)] = kind, ClassAddress.of(kind) if by_address else None
    address = _addresses[id(kind)][1]
    return NotImplemented if address is None else (_original, tuple(address))


def _original(lineage: tuple[int, ...], name: str) -> type:
    if (kind := ClassAddress(lineage, name).find()) is None:
        raise LookupError(f"A worker sent an instance of {name}, a class that no longer exists.")
    return kind
