"""Turning the operations of a map, MindSpore's own transforms among them, into one function."""

import collections
import copy
import functools
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from aioloader.mindspore import _checks
from aioloader.mindspore._cells import Row
from aioloader.mindspore._draws import RowSeeds, seeded_globals
from aioloader.mindspore._executor import Executor, as_value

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

_DRAW_FROM_NUMPY = ("MixUp", "RandomErasing", "RandomLighting")
"""The other Python transforms use only ``random``. Saving NumPy's state takes longer than most."""


def label(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _kind(operation: object) -> str | None:
    """Return the name of the MindSpore transform that this is or extends, or else ``None``."""
    theirs = (cls for cls in type(operation).__mro__ if cls.__module__.startswith("mindspore."))
    kind = next((cls.__name__ for cls in theirs), None)
    if kind in (None, "FuncWrapper") or not hasattr(operation, "implementation"):
        return None
    # A subclass with its own __call__ is the user's function, unless that would freeze its draws.
    overridden = not type(operation).__call__.__module__.startswith("mindspore.")
    return None if overridden and not _is_random(kind or "") else kind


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


def numeric_cast(operations: Sequence[Any]) -> str | None:
    """Return the type that these convert to, if they are one ``TypeCast`` to a numeric type."""
    if [_kind(each) for each in operations] != ["TypeCast"] or not are_mindspores(operations):
        return None
    dtype: str = operations[0].data_type
    return dtype if dtype.startswith(("bool", "float", "int", "uint")) else None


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
        if kind == "Compose":
            return chain(_inner(operation))
        if kind == "BoundingBoxAugment":
            return _on_some_boxes(operation, name)
        if kind in _CHOICES:
            return _combined(operation, kind, name, [compiled(each) for each in _inner(operation)])
        if _in_python(operation):
            return _python_transform(operation)
        return _CppTransforms([operation], name if _is_random(kind) else None)

    def chain(some: Sequence[Any]) -> Operation:
        steps: list[Operation] = []
        for step in map(compiled, some):
            if not (steps and isinstance(steps[-1], _CppTransforms) and steps[-1].absorb(step)):
                steps.append(step)
        return steps[0] if len(steps) == 1 else functools.partial(in_turn, steps)

    return chain(operations)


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


def _python_transform(transform: Any) -> Operation:
    call, kind = _plain(transform), _kind(transform) or ""

    def apply(values: Row, seeds: RowSeeds | None) -> Row:
        if seeds is None:
            return call(values, None)
        with seeded_globals(seeds.fresh(), numpy=kind in _DRAW_FROM_NUMPY):
            return call(values, None)

    return apply if _is_random(kind) else call


class _CppTransforms:
    """Consecutive C++ transforms, which run in one call. At most one of them is random.

    ``seed_name`` tells that one's seed from those of the map's other random transforms.
    """

    def __init__(self, transforms: list[Any], seed_name: str | None) -> None:
        self._transforms, self._seed_name = transforms, seed_name
        self._executor: Executor | None = None

    def absorb(self, later: Operation) -> bool:
        """Append the transforms of the next operation, if they can share a call with these."""
        if not isinstance(later, _CppTransforms) or (self._seed_name and later._seed_name):
            return False
        if any(each.device_target != "CPU" for each in (*self._transforms, *later._transforms)):
            return False
        self._transforms += later._transforms
        self._seed_name = self._seed_name or later._seed_name
        return True

    def __call__(self, values: Row, seeds: RowSeeds | None) -> Row:
        if isinstance(values[0], sys.modules["PIL.Image"].Image):
            return self._on_pillow(values, seeds)
        seed = seeds.shared(self._seed_name) if seeds and self._seed_name else None
        try:
            self._executor = self._executor or Executor(self._transforms)
            return self._executor.run(values, seed)
        except Exception as error:
            names = " or ".join(map(label, self._transforms))
            raise _checks.failure(f"map function {names}", error) from error

    def _on_pillow(self, values: Row, seeds: RowSeeds | None) -> Row:
        """Use each transform's Python version for as long as the picture is Pillow's."""
        first, *others = self._transforms
        if hasattr(first, "_execute_py") and len(values) == 1:
            values = self._first_in_python(values, seeds)
            return self._without_first(values, seeds) if others else values
        return self([np.asarray(value) for value in values], seeds)

    @functools.cached_property
    def _first_in_python(self) -> Operation:
        return _python_transform(self._transforms[0])

    @functools.cached_property
    def _without_first(self) -> Operation:
        return _CppTransforms(self._transforms[1:], self._seed_name)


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


_CHOICES: dict[str, Callable[[Any, int, random.Random], Sequence[int]]] = {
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
    choose = _CHOICES[kind]

    def apply(values: Row, seeds: RowSeeds | None) -> Row:
        chosen = choose(transform, len(inner), _generator(transform, name, seeds))
        return in_turn([inner[number] for number in chosen], values, seeds)

    return apply


def _on_some_boxes(transform: Any, name: str) -> Operation:
    """Run ``BoundingBoxAugment`` on boxes chosen here, for the reason that ``_CHOICES`` gives."""
    always = copy.copy(transform)
    always.ratio = 1.0
    augment = _CppTransforms([always], f"{name} on each box")

    def apply(values: Row, seeds: RowSeeds | None) -> Row:
        if len(values) != 2:
            return augment(values, seeds)  # MindSpore words the error.
        image, boxes, generator = values[0], as_value(values[1]), _generator(transform, name, seeds)
        chosen = [place for place in range(len(boxes)) if generator.random() < transform.ratio]
        return (augment((image, boxes[chosen]), seeds)[0], boxes) if chosen else values

    return apply
