"""Making obstore work in a forked process.

obstore starts one set of threads in a process, and waits for ever in a fork, which lacks them.
It has no way to start them again. But a second copy of its library has variables of its own, and
so starts its own threads.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

from aioloader._base.mapping import memfd_create
from aioloader._base.processes import fork_safe

_LIBRARY = "obstore._obstore"
_SUBMODULES = ("obstore._store", "obstore.exceptions")
_STORES = ("S3Store", "GCSStore", "AzureStore", "HTTPStore", "LocalStore")

_loading = fork_safe(threading.Lock())


def revive_obstore() -> None:
    """Send obstore's calls to a new copy of its library, which is loaded at the first of them."""
    library = sys.modules.get(_LIBRARY)
    if library is None:
        return
    for name, function in vars(library).items():
        # Every function but this one takes a store. The stores' methods call them by name.
        if type(function) is type(len) and name != "parse_scheme":
            setattr(sys.modules["obstore"], name, _redirected(function))


def _redirected(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(store: Any, *arguments: Any, **options: Any) -> Any:
        stores = sys.modules["obstore._store"]
        kinds = [kind for kind in _STORES if isinstance(store, getattr(stores, kind))]
        if not kinds:  # A store in memory needs no threads, and a twin would be empty.
            return function(store, *arguments, **options)
        with _loading:
            library = _library_for(os.getpid())
            twins = vars(store).setdefault("_twins", _Twins())
            if library not in twins:
                positional, named = store.__getnewargs_ex__()
                twins[library] = getattr(library._store, kinds[0])(*positional, **named)
        return getattr(library, function.__name__)(twins[library], *arguments, **options)

    return call


class _Twins(dict[Any, Any]):
    """A store's equals, by the copy of the library that made each. They are never pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Twins, ()


@functools.cache
def _library_for(pid: int) -> Any:
    # The descriptor stays open, since the linker knows a library by its path.
    fd = memfd_create("obstore")
    with open(fd, "wb", closefd=False) as copy:
        copy.write(Path(str(sys.modules[_LIBRARY].__file__)).read_bytes())
    loader = ExtensionFileLoader(_LIBRARY, f"/proc/self/fd/{fd}")
    originals = {name: sys.modules[name] for name in (_LIBRARY, *_SUBMODULES)}
    try:
        library = module_from_spec(ModuleSpec(_LIBRARY, loader, origin=loader.path))
        loader.exec_module(library)
    finally:
        sys.modules.update(originals)
    # An ``except`` clause names the original's errors, and must catch the copy's too.
    for name, error in vars(library.exceptions).items():
        if isinstance(error, type) and error.__base__ is library.exceptions.BaseError:
            error.__bases__ += (getattr(originals["obstore.exceptions"], name),)
    return library
