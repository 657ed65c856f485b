"""Calling the operations of a map, of which MindSpore's own transforms need care.

A transform's own ``__call__`` is made for trying it on one image. It builds the C++ operation anew
from the global seed, so after ``mindspore.set_seed`` every call makes the same draw. It also
refuses some input that a pipeline takes. So this module runs the C++ operations itself, with a
seed for each row.
"""

import collections
import contextlib
import copy
import functools
import operator
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from aioloader.mindspore import _checks, config
from aioloader.mindspore._cells import Row
from aioloader.mindspore._draws import RowSeeds

Operation: TypeAlias = Callable[[Row, RowSeeds | None], Row]
"""Takes the values of a map's columns, with their seeds if a seed is set, and returns values."""

_RANDOM_WORDS = (
    "Rand",
    "Augment",
    "CutOut",
    "Mix",
    "Masking",
    "Dither",
    "GriffinLim",
    "InverseMel",
)
"""Each of MindSpore's random transforms has one of these in its name. Their ``random`` attribute
is no guide, since half of the others lack it."""

_global_generators = threading.RLock()


def _unlock_in_child() -> None:
    global _global_generators
    _global_generators = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)


def label(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _kind(operation: object) -> str | None:
    """Return the name of the MindSpore transform that this is or extends, or else ``None``."""
    if not hasattr(operation, "implementation"):
        return None
    theirs = (cls for cls in type(operation).__mro__ if cls.__module__.startswith("mindspore."))
    return next((cls.__name__ for cls in theirs if cls.__name__ != "FuncWrapper"), None)


def _in_python(transform: Any) -> bool:
    chosen = getattr(transform.implementation, "name", None)
    return chosen == "PY" or not hasattr(transform, "parse")


def _inner(operation: Any) -> list[Any]:
    """Return the operations that one of MindSpore's transforms holds, such as ``Compose``."""
    kind = _kind(operation)
    if kind == "RandomSelectSubpolicy":
        return [transform for policy in operation.policy for transform, _ in policy]
    if kind == "BoundingBoxAugment":
        return [operation.transform]
    return list(getattr(operation, "transforms", ())) if kind else []


def are_mindspores(operations: Sequence[Any]) -> bool:
    """Tell whether these run none of the user's code and use no device, so any process will do."""
    return all(
        _kind(each)
        and type(each).__module__.startswith("mindspore.")
        and getattr(each, "device_target", "CPU") == "CPU"
        and are_mindspores(_inner(each))
        for each in operations
    )


def any_random(operations: Sequence[Any]) -> bool:
    """Tell whether any of these is, or holds, one of MindSpore's random transforms."""
    return any(_is_random(_kind(each) or "") or any_random(_inner(each)) for each in operations)


def _is_random(name: str) -> bool:
    return any(word in name for word in _RANDOM_WORDS)


def compile_operations(operations: Sequence[Any]) -> Operation:
    """Return the function that applies a map's operations in turn."""
    names = collections.Counter[str]()

    def compiled(operation: Any) -> Operation:
        if (kind := _kind(operation)) is None:
            return _plain(_unwrapped(operation))
        names[kind] += 1
        name = f"{kind} {names[kind]}"
        if kind == "BoundingBoxAugment":
            return _on_some_boxes(operation, name)
        if kind in _CHOICES:
            return _combined(operation, kind, name, [compiled(each) for each in _inner(operation)])
        return _Transform(operation, name)

    return functools.partial(in_turn, [compiled(each) for each in operations])


def _unwrapped(function: Any) -> Any:
    """Return the user's own function, which MindSpore wraps inside ``Compose`` and the like."""
    return function.transform if type(function).__name__ == "FuncWrapper" else function


def in_turn(operations: Sequence[Operation], values: Row, seeds: RowSeeds | None) -> Row:
    for operation in operations:
        values = operation(values, seeds)
    return values


def _plain(function: Callable[..., Any]) -> Operation:
    what = f"map function {label(function)}"

    def apply(values: Row, seeds: RowSeeds | None) -> Row:
        result = _checks.call(what, function, *map(as_value, values))
        return result if isinstance(result, tuple) else (result,)

    return apply


def is_native(value: object) -> bool:
    """Tell whether this is the output of a C++ transform, which nothing else refers to."""
    return type(value).__module__ == "mindspore._c_dataengine"


def as_value(value: Any) -> Any:
    """Return the output of a C++ transform as an array, with no copy, and others unchanged."""
    return value.as_array() if is_native(value) else value


class _Transform:
    """One of MindSpore's transforms. Output stays in C++ for the next one, which saves a copy."""

    def __init__(self, transform: Any, name: str) -> None:
        self._transform, self._name = transform, name
        self._random = _is_random(name)
        self._python_only = _in_python(transform)
        self._call = _plain(transform)
        self._executor: Any = None

    def __call__(self, values: Row, seeds: RowSeeds | None) -> Row:
        seeds = seeds if self._random else None
        if self._python_only or (hasattr(self._transform, "_execute_py") and _is_pil(values)):
            with _seeded_globals(seeds.fresh()) if seeds else contextlib.nullcontext():
                return self._call(values, None)
        what = f"map function {label(self._transform)}"
        outputs: Row = _checks.call(what, self._in_cpp, values, seeds)
        return outputs

    def _in_cpp(self, values: Row, seeds: RowSeeds | None) -> Any:
        engine = sys.modules["mindspore._c_dataengine"]
        tensors = [v if is_native(v) else engine.Tensor(np.asarray(v)) for v in values]
        if seeds:
            run = functools.partial(engine.Execute(self._transform.parse()), tensors)
            return _under_seed(engine, seeds.shared(self._name), run)
        # Threads may share it, since it holds the GIL while it runs.
        self._executor = self._executor or engine.Execute(self._transform.parse())
        return self._executor(tensors)


def _is_pil(values: Row) -> bool:
    return len(values) == 1 and isinstance(values[0], sys.modules["PIL.Image"].Image)


def _under_seed(engine: Any, seed: int, run: Callable[[], Any]) -> Any:
    """Call ``run`` with MindSpore's global seed changed, which is the only way to seed it.

    The four calls are made from C and keep the GIL, so no other thread sees or undoes the change.
    """
    settings, saved = engine.GlobalContext.config_manager(), list[int]()
    seed %= 2**32
    calls = (
        functools.partial(saved.extend, map(operator.call, [settings.get_seed])),
        # MindSpore takes its default seed to mean that none is set.
        functools.partial(settings.set_seed, seed + (seed == config._DEFAULT_SEED)),
        run,
        restore := functools.partial(next, map(settings.set_seed, saved), None),
    )
    try:
        return list(map(operator.call, calls))[2]
    finally:
        restore()  # This does nothing unless `run` raised.


@contextlib.contextmanager
def _seeded_globals(seed: int) -> Iterator[None]:
    """Seed the generators that Python transforms draw from, and put them back afterwards."""
    with _global_generators:
        states = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def _generator(transform: Any, name: str, seeds: RowSeeds | None) -> random.Random:
    if seeds is None:
        return random.Random()
    return random.Random(seeds.fresh() if _in_python(transform) else seeds.shared(name))


def _uniform_augment(transform: Any, count: int, generator: random.Random) -> list[int]:
    chosen = generator.sample(range(count), transform.num_ops)
    chosen = chosen if _in_python(transform) else sorted(chosen)
    return [number for number in chosen if generator.random() < 0.5]


def _subpolicy(transform: Any, count: int, generator: random.Random) -> list[int]:
    chosen = generator.randrange(len(transform.policy))
    entries = enumerate(transform.policy[chosen], sum(map(len, transform.policy[:chosen])))
    return [number for number, (_, probability) in entries if generator.random() < probability]


_CHOICES: dict[str, Callable[[Any, int, random.Random], Sequence[int]] | None] = {
    "Compose": None,
    "RandomApply": lambda it, count, generator: range(count * (generator.random() < it.prob)),
    "RandomChoice": lambda it, count, generator: [generator.randrange(count)],
    "RandomOrder": lambda it, count, generator: generator.sample(range(count), count),
    "RandomSelectSubpolicy": _subpolicy,
    "UniformAugment": _uniform_augment,
}
"""Which of its inner operations each combining transform applies to a row, and in what order.

C++ would start the outer and the inner ones from the same seed. On one row their draws would then
be tied together: a flip inside ``RandomApply`` would happen every time that it was applied.
"""


def _combined(transform: Any, kind: str, name: str, inner: Sequence[Operation]) -> Operation:
    if (choose := _CHOICES[kind]) is None:
        return functools.partial(in_turn, inner)

    def apply(values: Row, seeds: RowSeeds | None) -> Row:
        chosen = choose(transform, len(inner), _generator(transform, name, seeds))
        return in_turn([inner[number] for number in chosen], values, seeds)

    return apply


def _on_some_boxes(transform: Any, name: str) -> Operation:
    """Run ``BoundingBoxAugment`` on boxes chosen here, for the reason that ``_CHOICES`` gives."""
    always = copy.copy(transform)
    always.ratio = 1.0
    augment = _Transform(always, f"{name} on each box")

    def apply(values: Row, seeds: RowSeeds | None) -> Row:
        if len(values) != 2:
            return augment(values, seeds)  # MindSpore words the error.
        image, boxes, generator = values[0], as_value(values[1]), _generator(transform, name, seeds)
        chosen = [place for place in range(len(boxes)) if generator.random() < transform.ratio]
        return (augment((image, boxes[chosen]), seeds)[0], boxes) if chosen else values

    return apply
