"""Running MindSpore's C++ transforms, through the private module that its own ``__call__`` uses.

That ``__call__`` is made for trying a transform on one image. It builds the C++ operation anew from
the global seed, so after ``mindspore.set_seed`` every call makes the same draw. It also refuses
some input that a pipeline takes, and copies each result on its way into the next transform.
"""

import functools
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from aioloader.mindspore import config
from aioloader.mindspore._cells import Row

_ENGINE = "mindspore._c_dataengine"


def is_native(value: object) -> bool:
    """Tell whether this is the output of a C++ transform, which nothing else refers to."""
    return type(value).__module__ == _ENGINE


def as_value(value: Any) -> Any:
    """Return the output of a C++ transform as an array, with no copy, and others unchanged."""
    if not is_native(value):
        return value
    # The buffer protocol is several times faster, but aborts the process on anything but numbers.
    numeric = str(value.type()).startswith(("float", "int", "uint"))
    return np.asarray(value) if numeric else value.as_array()


def _is_bytes(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "S" and value.size == 1
    return isinstance(value, bytes)


class Executor:
    """Applies some C++ transforms in turn. Threads may share it, since it keeps the GIL."""

    def __init__(self, transforms: Sequence[Any]) -> None:
        engine, parsed = sys.modules[_ENGINE], [each.parse() for each in transforms]
        operation = parsed[0] if len(parsed) == 1 else engine.ComposeOperation(parsed)
        self._tensor, self._execute = engine.Tensor, engine.Execute(operation)
        self._rebuild = functools.partial(self._execute.UpdateOperation, operation)
        self._decodes = "Decode" in type(parsed[0]).__name__
        settings = engine.GlobalContext.config_manager()
        self._get_seed, self._set_seed = settings.get_seed, settings.set_seed

    def run(self, values: Row, seed: int | None) -> Row:
        """Return the outputs as C++ tensors. With no ``seed``, draws go on from the last call."""
        tensor = self._tensor
        if self._decodes and _is_bytes(values[0]):
            values = [np.frombuffer(values[0], np.uint8), *values[1:]]
        tensors = [v if type(v) is tensor else tensor(np.asarray(v)) for v in values]
        outputs: Row = self._execute(tensors) if seed is None else self._seeded(tensors, seed)
        return outputs

    def _seeded(self, tensors: list[Any], seed: int) -> Any:
        """Run with MindSpore's global seed changed, which is the only way to seed a transform.

        The calls are made from C and keep the GIL, so no other thread sees or undoes the change.
        """
        saved: list[int] = []
        seed %= 2**32
        calls = (
            functools.partial(saved.extend, map(operator.call, [self._get_seed])),
            # MindSpore takes its default seed to mean that none is set.
            functools.partial(self._set_seed, seed + (seed == config._DEFAULT_SEED)),
            self._rebuild,
            functools.partial(self._execute, tensors),
            restore := functools.partial(next, map(self._set_seed, saved), None),
        )
        try:
            return list(map(operator.call, calls))[3]
        except BaseException:
            restore()
            raise
