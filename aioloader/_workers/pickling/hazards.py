"""Objects whose copy in a worker would not behave as the original does.

Most are recognised as they are pickled. A random generator is a hazard only if workers draw from
it as it came, so they watch for that, and send a warning back with a job's result.
"""

import io
import pickle
import random
import sys
from typing import Any

from aioloader._workers.pickling.modules import is_users, own_dict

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
_MOST_WATCHED = 64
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
        self.generators: list[Any] = []
        self._generator_types = tuple(filter(None, (_loaded(*one) for one in _GENERATORS)))
        self.tensor: Any = _loaded("torch", "Tensor") or ()
        self.types = (*self._generator_types, io.TextIOWrapper, self.tensor)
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
        elif self.repeats(value):
            self.generators.append(value)

    def repeats(self, value: Any) -> bool:
        """Tell whether a value is a generator whose copies would all give the same draws."""
        return (
            issubclass(type(value), self._generator_types)
            and id(value) not in self.global_generators
            and not isinstance(value, random.SystemRandom)
        )


_watched: list[tuple[str, Any, bytes]] = []
"""In a worker, the generators that are as they came, each with its name and its state."""
_unsent: list[str] = []


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, _loaded("torch", "Generator") or ()):
        return bytes(generator.get_state().numpy())
    return pickle.dumps(generator.getstate() if isinstance(generator, random.Random) else generator)


def watch_generators(pickled: list[Any]) -> None:
    """Note the states of the generators in a program that was just loaded, and in its modules."""
    found, repeats = {}, Hazards().repeats
    for module in filter(is_users, list(sys.modules.values())):
        for name, value in own_dict(module).items():
            if repeats(value):
                found[id(value)] = f"{module.__name__}.{name}", value
    found.update({id(one): (f"the dataset's {type(one).__name__}", one) for one in pickled})
    _watched[:] = [(*one, _state_of(one[1])) for one in list(found.values())[:_MOST_WATCHED]]


def unwatch_changed() -> list[str]:
    """Stop watching the generators that were seeded or drawn from, and return their names."""
    changed = [one for one in _watched if _state_of(one[1]) != one[2]]
    _watched[:] = [one for one in _watched if one not in changed]
    return [name for name, _, _ in changed]


def report(message: str) -> None:
    """In a worker, have the caller warn of something when the next job's result arrives."""
    _unsent.append(message)


def take_warnings() -> tuple[str, ...]:
    """In a worker, return what the caller should warn of, once each."""
    for name in unwatch_changed():
        report(
            f"The workers draw from {name}, a random generator of which each has the same copy, "
            "so they all repeat the same draws. Draw in dataset.random_map(fn), which gives each "
            "sample a generator of its own, or seed this one in worker_init_fn."
        )
    messages, _unsent[:] = tuple(dict.fromkeys(_unsent)), []
    return messages
