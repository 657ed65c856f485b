"""The generators behind a loader's order, read as JSON and put back."""

import base64
import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from aioloader.torch._samplers import is_stock

_GLOBAL = ("torch", "random", "numpy")


class _Accessor(NamedTuple):
    """Reads one generator's state as JSON, and writes it back."""

    read: Callable[[], Any]
    write: Callable[[Any], object]


class RngState:
    """Reads and writes all that decides a loader's order: generators and the sampler's epoch."""

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self._accessors = {"torch": _torch_accessor(torch.default_generator)}
        sampler = loader._index_sampler
        if not is_stock(sampler):
            self._accessors["random"] = _Accessor(_read_random, _write_random)
            self._accessors["numpy"] = _Accessor(_read_numpy, _write_numpy)
        owners: list[Any] = [loader, sampler, getattr(sampler, "sampler", None)]
        generators = [torch.default_generator]
        for depth, owner in enumerate(owners):
            generator = getattr(owner, "generator", None)
            if isinstance(generator, torch.Generator) and generator not in generators:
                generators.append(generator)
                self._accessors[f"generator{depth}"] = _torch_accessor(generator)
            if depth and hasattr(owner, "set_epoch") and type(getattr(owner, "epoch", "")) is int:
                self._accessors["epoch"] = _Accessor(
                    functools.partial(getattr, owner, "epoch"), owner.set_epoch
                )

    def read(self) -> dict[str, Any]:
        return {name: one.read() for name, one in self._accessors.items()}

    def write(self, values: dict[str, Any]) -> None:
        for name in values.keys() & self._accessors.keys():
            self._accessors[name].write(values[name])


def only_global(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in _GLOBAL}


def _text(array: Any) -> str:
    return base64.b64encode(np.asarray(array).tobytes()).decode()


def _array(text: str, dtype: str) -> Any:
    return np.frombuffer(bytearray(base64.b64decode(text, validate=True)), dtype)


def _torch_accessor(generator: torch.Generator) -> _Accessor:
    def write(text: str) -> None:
        state = _array(text, "u1")
        if len(state) != len(generator.get_state()):
            raise ValueError(f"a generator cannot have {len(state)} bytes")
        generator.set_state(torch.from_numpy(state))

    return _Accessor(lambda: _text(generator.get_state().numpy()), write)


def _read_random() -> list[Any]:
    version, words, gauss = random.getstate()
    return [version, _text(np.array(words, "<u4")), gauss]


def _write_random(state: list[Any]) -> None:
    version, words, gauss = state
    random.setstate((version, tuple(_array(words, "<u4").tolist()), gauss))


def _read_numpy() -> list[Any] | None:
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return None
    key, at = state["state"]["key"], state["state"]["pos"]
    return [_text(key.astype("<u4")), at, state["has_gauss"], state["gauss"]]


def _write_numpy(state: list[Any] | None) -> None:
    if state is not None:
        key, at, has_gauss, gauss = state
        if not 0 <= at <= 624:
            raise ValueError(f"a generator cannot be at word {at}")
        np.random.set_state(("MT19937", _array(key, "<u4"), at, has_gauss, gauss))
