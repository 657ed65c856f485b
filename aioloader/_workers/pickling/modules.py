"""Telling the user's own modules from installed ones, and reading what their code refers to."""

import dis
import functools
import itertools
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_STORE_GLOBAL = dis.opmap["STORE_GLOBAL"]


def is_users(module: Any) -> bool:
    """Tell whether a module is source code that is neither installed, nor ours, nor the script."""
    if not issubclass(type(module), types.ModuleType):
        return False
    # Going through getattr() would load a lazy module.
    names = object.__getattribute__(module, "__dict__")
    file, name = names.get("__file__"), names.get("__name__")
    return isinstance(file, str) and isinstance(name, str) and _is_users_file(name, file)


@functools.cache
def _is_users_file(name: str, file: str) -> bool:
    return (
        name.partition(".")[0] not in ("aioloader", "__main__", "__mp_main__")
        and file.endswith(".py")
        and not file.startswith(_STANDARD_LIBRARY)
        and _INSTALLED.isdisjoint(file.split(os.sep))
    )


def with_parents(module: str) -> Iterator[str]:
    return itertools.accumulate(module.split("."), "{}.{}".format)


def unfinished_modules(name: str) -> list[Any]:
    """Return those of a module and its packages that are still being imported."""
    modules = map(sys.modules.get, with_parents(name))
    return [
        one for one in modules if getattr(getattr(one, "__spec__", None), "_initializing", False)
    ]


def is_users_class(kind: type) -> bool:
    return is_users(sys.modules.get(kind.__module__))


def functions_of(value: Any) -> Iterator[types.FunctionType]:
    """Yield a function, or the methods that a class defines, with what decorators wrap."""
    for one in list(vars(value).values()) if issubclass(type(value), type) else [value]:
        if type(one) in (staticmethod, classmethod):
            one = one.__func__
        elif type(one) is property:
            one = one.fget
        while type(one) is types.FunctionType:
            yield one
            one = vars(one).get("__wrapped__")


def names_in(code: types.CodeType) -> set[str]:
    """Return the globals and attributes that some code, or code nested in it, refers to."""
    nested = (names_in(one) for one in code.co_consts if isinstance(one, types.CodeType))
    return set(code.co_names).union(*nested)


def globals_assigned_by(code: types.CodeType) -> set[str]:
    if _STORE_GLOBAL not in code.co_code[::2]:
        return set()
    return {one.argval for one in dis.get_instructions(code) if one.opcode == _STORE_GLOBAL}
