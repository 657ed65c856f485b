"""A digest of what a function computes, the same in every process."""

import collections
import contextlib
import copyreg
import dis
import functools
import hashlib
import importlib.util
import io
import json
import logging
import os
import re
import secrets
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np

from aioloader._base.errors import log_fallback
from aioloader._base.libraries import file_version, installed_version

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_INERT: tuple[type, ...] = (type(threading.Lock()), type(threading.RLock()), logging.Logger)
_INERT += (io.TextIOWrapper, io.BufferedWriter, io.BufferedReader, io.FileIO)
_COMPILED_MEMBERS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_IMMUTABLE_TYPE = 1 << 8
_BOOKKEEPING = {"__dict__", "__weakref__", "__doc__", "__module__", "__slotnames__", "_abc_impl"}
_BOOKKEEPING |= {"__firstlineno__", "__annotations__", "__dataclass_fields__"}

_TOKENIZER_BOOKKEEPING = {"name_or_path", "verbose", "_in_target_context_manager"}
_TOKENIZER_BOOKKEEPING |= {"_decode_use_source_tokenizer", "_should_update_post_processor"}

_self_made: collections.OrderedDict[bytes, bytes] = collections.OrderedDict()
"""States that maps reached by running, each with the identity that the map had before."""


def identity(operations: object, *, environment: bool = False) -> bytes:
    """Fingerprint a map, leaving out what it has done to itself, such as count its calls."""
    state = fingerprint(operations, environment=environment)
    return _self_made.get(state, state)


def keep_identity(operations: object, before: bytes, *, environment: bool = False) -> None:
    """Note that a map came to its present state by running."""
    _self_made.setdefault(fingerprint(operations, environment=environment), before)
    if len(_self_made) > 1024:
        _self_made.popitem(last=False)


def fingerprint(value: object, *, environment: bool = False) -> bytes:
    """Digest a value with all that it refers to: code, closures, globals, attributes and imports.

    Installed code counts by its name and its file's version. What cannot be looked into gives a
    digest that matches no other, so that doubt ends in a cache miss. With ``environment``, the
    environment variables that the user's code names count too.
    """
    walk = _Digester(environment)
    try:
        walk.add(value)
    except RecursionError:
        log_fallback("A function refers to too deep a structure, so it matches no cache entry.")
        return secrets.token_bytes(32)
    return walk.digest.digest()


_vocabularies: weakref.WeakKeyDictionary[Any, tuple[int, bytes]] = weakref.WeakKeyDictionary()
"""Each tokenizer's size and its vocabulary's digest, which is slow to compute."""


def _describe_tokenizer(tokenizer: Any) -> tuple[Any, ...]:
    """Describe a tokenizer of transformers, without the settings that each call overwrites."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    known_size, _ = _vocabularies.get(tokenizer, (None, None))
    if known_size != len(tokenizer):
        if backend is None:
            rules: Any = sorted(tokenizer.get_vocab().items())
        else:
            whole = json.loads(backend.to_str())
            rules = whole["model"], whole["added_tokens"]
        digest = hashlib.sha256(json.dumps(rules, sort_keys=True).encode()).digest()
        _vocabularies[tokenizer] = len(tokenizer), digest
    # These are small, and a script may replace them without changing the vocabulary's size.
    names = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
    steps = [getattr(backend, name, None) for name in names]
    states = [
        step and json.dumps(json.loads(step.__getstate__()), sort_keys=True) for step in steps
    ]
    settings = {
        name: value
        for name, value in vars(tokenizer).items()
        if type(value) in _PLAIN
        and name not in _TOKENIZER_BOOKKEEPING
        and not name.endswith("_file")
    }
    for name in ("special_tokens_map", "chat_template", "model_input_names"):
        settings[name] = getattr(tokenizer, name, None)
    settings["dropout"] = getattr(getattr(backend, "model", None), "dropout", None)
    return _vocabularies[tokenizer][1], repr(states), repr(sorted(settings.items()))


class _Digester:
    """Hashes a value and, recursively, all that it refers to."""

    def __init__(self, environment: bool) -> None:
        self._environment = environment
        self.digest = hashlib.sha256(sys.version.encode())
        self._open: list[int] = []
        """The ids of the modules that are being added, which may refer to each other."""
        # Holds each object too, so that its id is not used again.
        self._seen: dict[int, tuple[int, object]] = {}
        self._attributes: list[str] = []
        """The globals and attributes that the function at hand names."""

    def _note(self, *parts: object) -> None:
        self.digest.update(repr(parts).encode(errors="backslashreplace"))

    def add(self, value: Any) -> None:
        if type(value) in _PLAIN:
            self._note(value)
        elif type(value) is tuple:
            self._add_all("tuple", *value)
        elif isinstance(value, types.ModuleType):
            self._add_module(value)
        elif id(value) in self._seen:
            self._note("again", self._seen[id(value)][0])
        else:
            self._seen[id(value)] = (len(self._seen), value)
            self._add_new(value)

    def _add_all(self, tag: str, *values: Any) -> None:
        self._note(tag, len(values))
        for value in values:
            self.add(value)

    def _add_new(self, value: Any) -> None:
        if type(value) is list:
            self._add_all("list", *value)
        elif type(value) in (dict, types.MappingProxyType):
            self._add_all("dict", *value.items())
        elif type(value) in (set, frozenset):
            self._note("set", sorted(map(fingerprint, value)))
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            self._note(value.dtype, value.shape)
            self.digest.update(value.ravel().view(np.uint8).data)
        elif isinstance(value, types.FunctionType):
            self._add_function(value)
        elif isinstance(value, types.CodeType):
            signature = (value.co_argcount, value.co_kwonlyargcount, value.co_varnames)
            body = (value.co_code, value.co_exceptiontable, value.co_consts, value.co_names)
            self._add_all("code", *signature, *body)
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, types.MethodType):
            self._add_all("method", value.__func__, value.__self__)
        elif isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
            self._add_all("wrapper", value.__wrapped__)
        elif isinstance(value, property):
            self._add_all("property", value.fget)
        elif isinstance(value, functools.cached_property):
            self._add_all("property", value.func)
        elif isinstance(value, _COMPILED_MEMBERS):
            self._note("member", value.__name__)
        elif value is os.environ and self._environment:
            self._note("environment")  # Only the variables that a function names count.
        elif isinstance(value, _INERT):
            self._note(type(value).__name__, getattr(value, "name", None))
        elif any(kind.__name__ == "PreTrainedTokenizerBase" for kind in type(value).__mro__):
            self._add_all("tokenizer", type(value), *_describe_tokenizer(value))
        elif (type(value).__module__, type(value).__name__) == ("tokenizers", "Tokenizer"):
            self._note(value.encode_special_tokens)  # Its pickle leaves this setting out.
            self._add_object(value)
        elif type(value).__module__ == "multiprocessing.sharedctypes":
            self._note("shared", bytes(value.get_obj() if hasattr(value, "get_obj") else value))
        else:
            self._add_object(value)

    def _add_function(self, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        version = installed_version(scope.get("__name__"))
        outer, self._attributes = self._attributes, names_in(code)
        captured = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                captured.append(cell.cell_contents)
        used = [] if version else [(n, scope[n]) for n in self._attributes if n in scope]
        defaults = (function.__defaults__, function.__kwdefaults__, vars(function))
        self._add_all("function", version, code, *defaults, *captured, *used)
        if version is None:
            self._note(late_imports(code, scope.get("__package__")))
            self._note(variables_in(code) if self._environment else [])
        self._attributes = outer

    def _add_module(self, module: types.ModuleType) -> None:
        """Add a user's module by the attributes that the function at hand may read from it."""
        version = installed_version(module.__name__)
        self._note("module", version)
        if version is None and id(module) not in self._open:
            self._open.append(id(module))
            scope = vars(module)
            self._add_all("uses", *((n, scope[n]) for n in self._attributes if n in scope))
            self._open.pop()

    def _add_class(self, cls: type) -> None:
        version = installed_version(cls.__module__)
        self._note("class", cls.__qualname__, version)
        exported = getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls
        if version is None or not (exported or cls.__flags__ & _IMMUTABLE_TYPE):
            # A compiled class may list its members in another order in each process.
            members = [(name, vars(cls)[name]) for name in sorted(vars(cls).keys() - _BOOKKEEPING)]
            self._add_all("members", cls.__bases__, *members)

    def _add_object(self, value: Any) -> None:
        """Add an object by the result of its ``__reduce_ex__``."""
        try:
            registered = copyreg.dispatch_table.get(type(value))
            reduced: Any = registered(value) if registered else value.__reduce_ex__(4)
        except Exception:
            log_fallback("A function refers to an opaque object, so it matches no cache entry.")
            self._note(secrets.token_hex())
            return
        if isinstance(reduced, str):
            version = installed_version(getattr(value, "__module__", None))
            self._add_all("named", reduced, version, getattr(value, "__wrapped__", None))
            return
        contents = [list(items or ()) for items in reduced[3:5]]
        self._add_all("object", type(value), *reduced[:3], *contents)


# What a function's code shows that it will use once it runs: names, imports and variables.

_ENVIRONMENT_READERS = {"environ", "getenv"}
_SETS_NO_SAMPLE = re.compile(
    r"(SLURM|OMPI|PMIX?|MASTER|TORCHELASTIC)_.*|(.*_)?(RANK|WORLD_SIZE|VISIBLE_DEVICES)"
    r"|HOME|HOSTNAME|TMPDIR"
)
"""These variables differ between ranks, which must still agree on what they have cached."""


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def names_in(code: CodeType) -> list[str]:
    """Return, sorted, the globals and attributes that some code names."""
    return sorted({name for one in _with_nested(code) for name in one.co_names})


def variables_in(code: CodeType) -> list[tuple[str, str]]:
    """Return the environment variables that some code names, with their present values."""
    if _ENVIRONMENT_READERS.isdisjoint(names_in(code)):
        return []
    texts = {text for one in _with_nested(code) for text in one.co_consts if type(text) is str}
    names = [text for text in texts if text.isidentifier() and not _SETS_NO_SAMPLE.fullmatch(text)]
    return sorted((name, os.environ[name]) for name in names if name in os.environ)


def late_imports(code: CodeType, package: str | None) -> list[tuple[str, str]]:
    """Return each module that some code imports, with its version. Nothing is imported here.

    A module of the user's own counts by its text, and brings in those that it imports in turn.
    """
    versions: dict[str, str] = {}
    pending = list(_imported_by(code, package))
    while pending:
        name = pending.pop()
        if name in versions:
            continue
        spec = _find(name)
        if spec is None or not spec.has_location or spec.origin is None:
            continue
        version = file_version(name, spec.origin)
        if version is not None:
            versions[name] = version
            continue
        try:
            text = Path(spec.origin).read_bytes()
            versions[name] = hashlib.sha256(text).hexdigest()
            is_package = spec.submodule_search_locations is not None
            pending += _imported_in(text, name if is_package else name.rpartition(".")[0])
        except (OSError, SyntaxError, ValueError):
            continue  # The import itself reports this, if it is ever reached.
    return sorted(versions.items())


@functools.lru_cache(256)
def _imported_in(text: bytes, package: str) -> list[str]:
    return list(_imported_by(compile(text, "<module>", "exec"), package))


def _imported_by(code: CodeType, package: str | None) -> Iterator[str]:
    """Yield the modules that some code imports, their packages, and names that may be either."""
    for one in _with_nested(code):
        if dis.opmap["IMPORT_NAME"] not in one.co_code[::2]:
            continue
        steps = [step for step in dis.get_instructions(one) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname != "IMPORT_NAME":
                continue
            # The compiler loads an import's level and its list of names just before it.
            level, members = steps[at - 2].argval, steps[at - 1].argval
            try:
                name = importlib.util.resolve_name("." * level + step.argval, package)
            except ImportError:
                continue
            yield from (f"{name}.{member}" for member in members or ())
            while name:
                yield name
                name = name.rpartition(".")[0]


def _find(name: str) -> ModuleSpec | None:
    """Find a module, whether or not it is imported, without importing its package."""
    package, _, last = name.rpartition(".")
    if not package:
        if name == "__main__" or name in sys.stdlib_module_names:
            return None
        try:
            return importlib.util.find_spec(name)
        except ValueError:  # A module that was put into sys.modules with no spec.
            return None
    parent = _find(package)
    if parent is None or not parent.submodule_search_locations:
        return None
    return PathFinder.find_spec(last, list(parent.submodule_search_locations))
