"""Telling the user's own modules from installed ones, and reading what their code refers to."""

import ast
import functools
import itertools
import linecache
import os
import sys
import threading
import traceback
import types
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_FILLING_METHODS = {"add", "append", "extend", "setdefault", "update"}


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


def own_dict(value: Any) -> dict[str, Any]:
    """Return a copy of an object's ``__dict__``, without waking a lazy module or a proxy."""
    if issubclass(type(value), type):
        return dict(vars(value))
    return dict(object.__getattribute__(value, "__dict__")) if type(value).__dictoffset__ else {}


def names_in(code: types.CodeType) -> set[str]:
    """Return the globals and attributes that some code, or code nested in it, refers to."""
    nested = (names_in(one) for one in code.co_consts if isinstance(one, types.CodeType))
    return set(code.co_names).union(*nested)


def names_in_script() -> set[str]:
    """Return the globals and attributes that the script's running code refers to."""
    stack = traceback.walk_stack(sys._current_frames().get(threading.main_thread().ident or 0))
    frames = (frame for frame, _ in stack if frame.f_globals.get("__name__") == "__main__")
    return set[str]().union(*(names_in(frame.f_code) for frame in frames))


class Writer(NamedTuple):
    """A function that changes the state of its own module."""

    names: set[str]
    """The globals and attributes that it assigns or fills."""
    is_lazy: bool
    """Whether it, or a caller, first tests one of them, as code that runs on first use does."""


@functools.cache
def writers_in(module: Any) -> list[Writer]:
    """Read a module's source for the functions that change it, constructors aside."""
    with warnings.catch_warnings(action="ignore"):  # Compiling it has given them already.
        tree = ast.parse("".join(linecache.getlines(module.__file__ or "", vars(module))))
    functions = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name != "__init__"
    ]
    uses = [(_names_under(one), _tested_by(one)) for one in functions]
    writers = []
    for function in functions:
        if names := _written_by(function):
            tested = _tested_by(function).union(*(t for used, t in uses if function.name in used))
            writers.append(Writer(names, not names.isdisjoint(tested)))
    return writers


def _name_of(node: ast.AST) -> str:
    if isinstance(node, ast.Subscript):
        return _name_of(node.value)
    return getattr(node, "id", "") or getattr(node, "attr", "")


def _names_under(node: ast.AST) -> set[str]:
    return set(map(_name_of, ast.walk(node)))


def _tested_by(function: ast.AST) -> set[str]:
    tests = [one.test for one in ast.walk(function) if isinstance(one, ast.If | ast.IfExp)]
    attempts = [one.body[0] for one in ast.walk(function) if isinstance(one, ast.Try)]
    return set[str]().union(*map(_names_under, [*tests, *attempts]))


def _written_by(function: ast.AST) -> set[str]:
    names: set[str] = set()
    for node in ast.walk(function):
        if isinstance(node, ast.Global):
            names.update(node.names)
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            names.add(_name_of(node))
        elif isinstance(node, ast.Attribute) and node.attr in _FILLING_METHODS:
            names.add(_name_of(node.value))
    return names - {""}
