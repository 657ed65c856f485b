"""Finding the objects of some kind that a program holds, such as random generators or files."""

import gc
import itertools
import logging
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_LEADS_EVERYWHERE = (types.ModuleType, types.FrameType, types.CodeType, logging.Logger)
_LIBRARIES = frozenset(
    {*sys.stdlib_module_names, "aioloader", "numpy", "scipy", "pandas", "pyarrow", "PIL"}
    | {"torch", "jax", "tensorflow", "mindspore", "transformers", "huggingface_hub"}
    | {"cv2", "pydantic", "pydantic_core", "typing_extensions"}
)
"""Their code is large, and keeps nothing of the script's. Their objects are searched as any are."""

_MOST_ITEMS = 4096
"""A longer container is sampled."""
_MOST_RECORDS = 64
"""In a longer container, the items that are plain containers themselves are sampled."""
_SAMPLE = 16
_MOST_DEPTH = 100


def held_by(root: object, kinds: tuple[type, ...], *, brief: bool = False) -> list[Any]:
    """Return the instances of ``kinds`` that an object reaches, in the same order in every run.

    It looks through attributes, containers and closures, and then through the class attributes
    and globals that the code among those names. It runs none of the user's code.

    Touching an object makes a fork copy its page. So a long container is taken for data, and is
    searched in full only if a sample of its items holds something. A ``brief`` search, for a
    caller that others wait for, keeps to such samples and passes over all installed code.
    """
    search = _Search(kinds, brief)
    search.visit(root, 0)
    while search.code:
        code = search.code.popleft()
        if not (brief and _is_installed(code)):
            for value in _named_by(code):
                search.visit(value, 0)
    return search.found + search.atoms


class _Search:
    """One walk over the objects that a root reaches. It calls no method of a user's class."""

    def __init__(self, kinds: tuple[type, ...], brief: bool) -> None:
        self.found: list[Any] = []
        self.atoms: list[Any] = []
        """The numbers and strings that were asked for. They make no container worth a search."""
        self.code: deque[Any] = deque()
        """The classes and functions that were met, whose turn comes after the data's."""
        self._kinds = kinds
        self._brief = brief
        self._seen: dict[int, object] = {}
        """It holds each object too, so that its id is not used again."""

    def visit(self, value: Any, depth: int) -> None:
        kind = type(value)
        if kind in _ATOMS:
            if kind in self._kinds:
                self.atoms.append(value)
            return
        if id(value) in self._seen or depth > _MOST_DEPTH:
            return
        self._seen[id(value)] = value
        if issubclass(kind, self._kinds):
            self.found.append(value)
        elif issubclass(kind, type):
            self.code.append(value)
        elif kind is types.FunctionType:
            self.code.append(value)
            parts = value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__
            self._visit_all(list(parts), depth)
        elif issubclass(kind, _CONTAINERS):
            self._visit_container(value, depth)
        elif not issubclass(kind, _LEADS_EVERYWHERE):
            self._visit_all(gc.get_referents(value), depth)

    def _visit_all(self, values: list[Any], depth: int) -> None:
        for value in values:
            self.visit(value, depth + 1)

    def _visit_container(self, container: Any, depth: int) -> None:
        # The built-in type's methods are used, since a subclass's could run any code.
        base: Any = next(one for one in _CONTAINERS if issubclass(type(container), one))
        items = iter(dict.values(container)) if base is dict else base.__iter__(container)
        size = base.__len__(container)
        found_before = len(self.found)
        if size > (_MOST_RECORDS if self._brief else _MOST_ITEMS):
            self._visit_all(list(itertools.islice(items, _SAMPLE)), depth)
        elif size > _MOST_RECORDS:
            listed = list(items)
            records = [one for one in listed if type(one) in _CONTAINERS]
            others = [one for one in listed if type(one) not in _CONTAINERS]
            self._visit_all(others + records[:_SAMPLE], depth)
            items = iter(records)
        sample_held_some = len(self.found) > found_before
        if size <= _MOST_RECORDS or (sample_held_some and not self._brief):
            self._visit_all(list(items), depth)
        if base is not type(container):  # A user's dataset may be a list, with attributes.
            self.visit(type(container), depth)
            if type(container).__dictoffset__:
                self.visit(object.__getattribute__(container, "__dict__"), depth + 1)


def _named_by(code: Any) -> Iterator[Any]:
    """Yield a class's attributes and bases, or the globals that a function's code names."""
    if type(code) is not types.FunctionType:
        if not _is_library(vars(code).get("__module__", "builtins")):
            yield from list(vars(code).values())
        yield from code.__bases__
    elif not _is_library(code.__globals__.get("__name__")):
        names = list(dict.fromkeys(_names_in(code.__code__)))
        # A function may import a module for itself, and a module's attributes have names too.
        scopes = [code.__globals__, sys.modules]
        modules = set()
        for scope in scopes:  # It grows by each module of the user's that is named.
            for value in [scope[name] for name in names if name in scope]:
                if not issubclass(type(value), types.ModuleType):
                    yield value
                elif id(value) not in modules:
                    modules.add(id(value))
                    inner = object.__getattribute__(value, "__dict__")  # It may be a lazy module.
                    if not _is_library(inner.get("__name__")):
                        scopes.append(inner)


def _is_installed(code: Any) -> bool:
    """Return whether a class or a function is from a library's folder, without reading the disk."""
    if type(code) is types.FunctionType:
        path = code.__code__.co_filename
    else:
        path = getattr(sys.modules.get(str(vars(code).get("__module__"))), "__file__", "")
    return "site-packages" in str(path) or "dist-packages" in str(path)


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
