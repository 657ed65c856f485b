"""Objects whose copy in a worker would not behave as the original does."""

import io
import random
import sys
import types
from typing import Any

from aioloader._workers.pickling.modules import functions_of, is_users, names_in

WRITABLE_MAP = (
    "The dataset holds a writable memmap whose file was deleted or replaced, or never had a name. "
    "The workers get a copy, so writes are not shared. Keep the file in place, map it read-only, "
    'or pass start_method="fork".'
)
_SHARED_TENSOR = (
    "The dataset holds a tensor in shared memory, but the workers get a copy, so writes are not "
    'shared. Pass start_method="fork", keep the values in an np.memmap, or clone() the tensor if '
    "it never changes."
)
_GENERATORS = (
    ("numpy.random", "Generator"),
    ("numpy.random", "RandomState"),
    ("random", "Random"),
    ("torch", "Generator"),
)
_GLOBAL_GENERATORS = (
    ("random", "_inst"),
    ("numpy.random.mtrand", "_rand"),
    ("torch", "default_generator"),
)


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


class Hazards:
    """Collects the warnings about one program while it is pickled."""

    def __init__(self) -> None:
        self.messages: dict[str, None] = {}
        self._generators = tuple(filter(None, (_loaded(*one) for one in _GENERATORS)))
        self.tensor: Any = _loaded("torch", "Tensor") or ()
        self.types = (*self._generators, io.TextIOWrapper, self.tensor)
        """The types that ``check`` has something to say about."""
        self.global_generators = {
            id(found): place for place in _GLOBAL_GENERATORS if (found := _loaded(*place))
        }
        """Where to find, by ``id``, the generators that each worker seeds for itself."""

    def add(self, message: str) -> None:
        self.messages[message] = None

    def check(self, value: Any) -> None:
        if isinstance(value, io.TextIOWrapper):
            if value not in (sys.stdout, sys.stderr):
                self.add(
                    f"The open text file {getattr(value, 'name', '')!r} is not picklable as a "
                    "file. The workers get a copy of its text, in which offsets count characters "
                    "and writes are lost. Open it on first use or in worker_init_fn, or pass "
                    "num_workers=0."
                )
        elif isinstance(value, self.tensor):
            if value.is_cpu and str(value.layout) == "torch.strided" and value.is_shared():
                self.add(_SHARED_TENSOR)
        else:
            self._check_generator(value, f"The dataset holds a {type(value).__name__}")

    def check_imported(self, code: type | types.FunctionType) -> None:
        """Look for module-level generators that a user's class or function draws from."""
        if not is_users(sys.modules.get(code.__module__)):
            return
        for function in functions_of(code):
            if function.__name__ != "__init__":
                for name in names_in(function.__code__):
                    subject = f"{function.__qualname__} uses {function.__module__}.{name}"
                    self._check_generator(function.__globals__.get(name), subject)

    def _check_generator(self, value: Any, subject: str) -> None:
        if not issubclass(type(value), self._generators) or id(value) in self.global_generators:
            return
        if not isinstance(value, random.SystemRandom):
            self.add(
                f"{subject}, a random generator of which every worker gets the same copy. Unless "
                "worker_init_fn seeds it again, they all repeat the same draws. Draw in "
                "dataset.random_map(fn), which gives each sample a generator of its own."
            )
