"""Pickling what goes to a worker, and above all the classes and functions in it.

Pickle sends code by name, but the script's own classes, lambdas and closures have no name that
another process could import. A new interpreter gets those by value, through cloudpickle. A fork has
the script's classes already, at the same addresses, and gets the address.

Either way, a result that comes back must refer to the original class. With a second copy of it,
``isinstance``, ``except`` and the members of an enum would fail.
"""

import contextlib
import functools
import gc
import io
import itertools
import marshal
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, Self

import cloudpickle
import numpy as np

from aioloader._base.arrays import Array
from aioloader._base.processes import fork_safe
from aioloader._workers.pickling.mapped import MappedViews, map_behind

# Which code has a name that another process can import.


def with_parents(module: str) -> Iterator[str]:
    """Yield ``a``, ``a.b`` and ``a.b.c`` for ``a.b.c``."""
    return itertools.accumulate(module.split("."), "{}.{}".format)


def unfinished_modules(name: str) -> list[Any]:
    """Return those of a module and its packages that are still being imported."""
    modules = map(sys.modules.get, with_parents(name))
    return [
        one for one in modules if getattr(getattr(one, "__spec__", None), "_initializing", False)
    ]


def is_importable(value: Any) -> bool:
    """Return whether a fresh interpreter finds a function or a class under its own name."""
    name = getattr(value, "__module__", None)
    if not isinstance(name, str) or name == "__main__" or unfinished_modules(name):
        return False
    found: Any = sys.modules.get(name)
    for part in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is value


# Functions by value, and what ``functools`` wraps them in.

CACHED = type(functools.cache(len))
_DISPATCHER_CODE = functools.singledispatch(len).__code__  # type: ignore[attr-defined]


def reduce_code(code: types.CodeType) -> Any:
    """Pickle code with its file's name, which cloudpickle may drop and tracebacks need."""
    return marshal.loads, (marshal.dumps(code),)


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


# Classes by address, between a process and its forks.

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
        lineage = []
        ancestor = kind
        while ancestor.__base__ is not None:
            lineage.append(id(ancestor))
            ancestor = ancestor.__base__
        return cls(tuple(reversed(lineage)), _name_of(kind))

    def find(self) -> type | None:
        """Return the class, or ``None`` if this process never had it or has freed it."""
        known = _found.get(self)
        if known is not None:
            return known
        kind: Any = object
        for address in self.lineage:
            kind = next((one for one in type.__subclasses__(kind) if id(one) == address), None)
            if kind is None:
                return None
        if _name_of(kind) != self.name:  # Another class has since got the same address.
            return None
        return _found.setdefault(self, kind)


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def lacks_a_name(kind: type) -> bool:
    """Return whether a class was made by running code, and cannot be imported."""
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
    kind = ClassAddress(lineage, name).find()
    if kind is None:
        raise LookupError(f"A worker sent an instance of {name}, a class that no longer exists.")
    return kind


# The picklers.

SHARED_BYTES = 64 << 10
"""Smaller arrays are copied and not shared, so that a kept label pins no slot."""

_WRAPPERS: dict[type, Callable[[Any], Any]] = {
    types.CodeType: reduce_code,
    CACHED: reduce_cached,
    functools.cached_property: reduce_cached_property,
}
CODE = (type, types.FunctionType)
_code_ids = itertools.count()
_registering = fork_safe(threading.Lock())

_originals: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_code_id_of: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_copies_of_classes: "weakref.WeakKeyDictionary[type, bytes | None]" = weakref.WeakKeyDictionary()

COPIES: dict[int, tuple[int, Any]] = {}
"""In a worker, the classes and functions that came by value: ``id`` to code id and object.

A code id is the number by which the caller finds its original. A result holds the code id in place
of the copy, since a class that went back by value would overwrite the methods of the original.
"""


def original(code_id: int) -> Any:
    """In the caller, return the class or function of which a worker has a copy."""
    return _originals[code_id]


class PieceList(list[Any]):
    """A file that keeps what it is given, so that large ``bytes`` are not copied on the way."""

    write = list.append


def flat(piece: Any) -> Any:
    """Return a piece of a pickle as something that has a length in bytes."""
    return piece.raw() if isinstance(piece, pickle.PickleBuffer) else piece


class TaskPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the code that it pickles: ``by_value``, or by reference to one of ``modules``."""

    def __init__(self, file: IO[bytes], buffer_callback: Callable[[Any], Any] | None) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL, buffer_callback)
        self.by_value: list[tuple[int, Any]] = []
        self.modules: set[str] = set()
        self._read_only_views: MappedViews | None = None
        """It is made on use, since there is a pickler for each job and few meet a mapped file."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self._reduce_array(value)
        # A callable object may pickle as a bare name, which would hide the module that it needs.
        kind = type(value)
        self.modules.add(value.__module__ if kind is CACHED else kind.__module__)
        if kind in _WRAPPERS:
            return _WRAPPERS[kind](value)
        if kind is types.ModuleType:
            self.modules.add(value.__name__)
            with _by_value_if_unfinished(value.__name__):
                return self.dispatch_table[types.ModuleType](value)
        if not isinstance(value, CODE):
            return NotImplemented
        with _by_value_if_unfinished(value.__module__):
            reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            self.modules.add(value.__module__)
        elif is_dispatcher(value):
            return reduce_dispatcher(value)
        elif type(value).__hash__ is not None:
            code_id = _code_id_of.setdefault(value, next(_code_ids))
            _originals[code_id] = value
            self.by_value.append((code_id, value))
        return reduced

    def _reduce_array(self, array: Array) -> Any:
        if type(array) is np.ndarray and not array.dtype.hasobject and array.nbytes < SHARED_BYTES:
            return reduce_by_copy(array)
        mapped = map_behind(array)
        if mapped is None:
            return NotImplemented
        if self._read_only_views is None:
            self._read_only_views = MappedViews(keep_writable=False)
        _, owner = mapped
        return self._read_only_views.reduce_array(array, owner)

    def dump_with_code_ids(self, value: Any) -> None:
        """Write a value, and then a list that tells the worker which of its code is a copy."""
        self.dump(value)
        self.dump(list(self.by_value))


class _ForkPickler(TaskPickler):
    """Pickles for a fork of this process, which has all the classes that are older than it."""

    def reducer_override(self, value: Any) -> Any:
        if not issubclass(type(value), type) or not lacks_a_name(value):
            return super().reducer_override(value)
        if value not in _copies_of_classes:
            _copies_of_classes[value] = None
            with contextlib.suppress(Exception):  # Only a class that is new needs to pickle.
                _copies_of_classes[value] = dump_tasks(value)
        return _inherited_or_copy, (*ClassAddress.of(value), _copies_of_classes[value])


def _inherited_or_copy(lineage: tuple[int, ...], name: str, copy: bytes | None) -> Any:
    kind = ClassAddress(lineage, name).find()
    if kind is not None:
        return kind
    if copy is None:
        raise pickle.UnpicklingError(f"{name} is newer than the workers, and cannot be pickled.")
    return load_tasks(copy)


@contextlib.contextmanager
def _by_value_if_unfinished(name: object) -> Iterator[None]:
    """Treat a module that is still being imported like ``__main__``.

    Its top level is what runs the loader. To name it, pickle would wait for that import to end,
    and a worker would run it again.
    """
    unfinished = unfinished_modules(name) if isinstance(name, str) else []
    if not unfinished:
        yield
        return
    with _registering, contextlib.ExitStack() as stack:
        if unfinished[0].__name__ not in cloudpickle.cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(unfinished[0])
            stack.callback(cloudpickle.unregister_pickle_by_value, unfinished[0])
        yield


def dump_pieces(value: Any, *, for_fork: bool = False) -> list[bytes]:
    """Return a value's pickle in pieces, among which are its own large ``bytes``."""
    file: Any = PieceList()
    pickler = _ForkPickler(file, None) if for_fork else TaskPickler(file, None)
    pickler.dump_with_code_ids(value)
    return [piece if type(piece) is bytes else bytes(flat(piece)) for piece in file]


def dump_tasks(value: Any) -> bytes:
    return b"".join(dump_pieces(value))


def load_with_code_ids(unpickler: pickle.Unpickler) -> Any:
    """Read what ``dump_with_code_ids`` wrote, and note its copies of code in ``COPIES``."""
    value = unpickler.load()
    for code_id, copy in unpickler.load():
        COPIES[id(copy)] = (code_id, copy)
    return value


def load_tasks(data: bytes) -> Any:
    return load_with_code_ids(pickle.Unpickler(io.BytesIO(data)))


def dtype_name(dtype: np.dtype[Any]) -> str | np.dtype[Any]:
    """Return what stands for a dtype most cheaply in a pickle."""
    return dtype.char if dtype.isbuiltin == 1 else dtype


def reduce_by_copy(array: Array) -> Any:
    """Pickle an array more cheaply than NumPy does, and so that it comes out writable."""
    return np.ndarray, (array.shape, dtype_name(array.dtype), bytearray(array.tobytes()))
