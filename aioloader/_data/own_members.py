"""Members of ``Dataset`` that only our own datasets have, so that users' subclasses keep theirs."""

from collections.abc import Callable
from typing import Any


def is_own(kind: type) -> bool:
    """Tell whether a class is one of aioloader's, and not a user's subclass of one."""
    return kind.__module__.startswith("aioloader.")


class own_property:
    """A property that an instance may overwrite, and that does not exist on a user's subclass.

    There the name means what it would without it: a mixin's member, ``__getattr__``, or nothing.
    """

    def __init__(self, getter: Callable[[Any], Any]) -> None:
        self._getter = getter

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner, self._name = owner, name

    def __get__(self, instance: object, kind: type) -> Any:
        if not is_own(kind):
            return getattr(super(self._owner, kind if instance is None else instance), self._name)
        return property(self._getter) if instance is None else self._getter(instance)
