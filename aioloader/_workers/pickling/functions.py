"""Pickling functions that have no importable name, and what ``functools`` wraps them in."""

import functools
import marshal
import sys
import types
from collections.abc import Callable
from typing import Any

from aioloader._workers.pickling.modules import unfinished_modules

CACHED = type(functools.cache(len))
_DISPATCHER_CODE = functools.singledispatch(len).__code__  # type: ignore[attr-defined]


def reduce_code(code: types.CodeType) -> Any:
    """Pickle code with its file's name, which cloudpickle may drop and tracebacks need."""
    return marshal.loads, (marshal.dumps(code),)


def is_importable(value: Any) -> bool:
    """Tell whether a fresh interpreter finds a function or a class under its own name."""
    name = getattr(value, "__module__", None)
    if not isinstance(name, str) or name == "__main__" or unfinished_modules(name):
        return False
    found: Any = sys.modules.get(name)
    for part in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is value


def reduce_cached(function: Any) -> Any:
    """Pickle a function under ``lru_cache``. The copy starts with an empty cache."""
    if is_importable(function):
        return NotImplemented
    state = {name: one for name, one in vars(function).items() if name != "cache_parameters"}
    return _cache, (function.__wrapped__, function.cache_parameters()), state


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def reduce_cached_property(descriptor: Any) -> Any:
    """Pickle a ``cached_property`` without the lock that it has on Python 3.11."""
    return functools.cached_property, (descriptor.func,), {"attrname": descriptor.attrname}


def is_dispatcher(value: Any) -> bool:
    return type(value) is types.FunctionType and value.__code__ is _DISPATCHER_CODE


def reduce_dispatcher(function: Any) -> Any:
    """Pickle a ``singledispatch`` function without its cache of weak references."""
    registry = dict(function.registry)
    return functools.singledispatch, (function.__wrapped__,), registry, None, None, _register


def _register(function: Any, registry: dict[type, Any]) -> None:
    for kind, implementation in registry.items():
        function.register(kind, implementation)
