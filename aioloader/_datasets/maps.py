"""``map`` and ``random_map``."""

from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any
from zlib import crc32

from aioloader._base.layout import Layout
from aioloader._datasets.adapters import as_dataset, is_async
from aioloader._datasets.awaiting import Awaiter, Failed
from aioloader._datasets.dataset import Dataset, Supplied
from aioloader._datasets.keys import Keys, as_list
from aioloader._datasets.scope import Scope, current_scope


def require_callable(fn: object, method: str) -> None:
    if not callable(fn):
        raise TypeError(f"{method}() takes a function, not {fn!r}.")


def mapped(dataset: Any, fn: Callable[..., Any], *, random: bool) -> Dataset:
    require_callable(fn, "random_map" if random else "map")
    return (AsyncMapped if is_async(fn) else Mapped)(as_dataset(dataset), fn, random)


class Mapped(Dataset):
    _needs_workers = True

    def __init__(self, inner: Dataset, fn: Callable[..., Any], random: bool) -> None:
        self._made_of(inner)
        self._fn = fn
        self._random = random
        self._depth = inner._random_maps
        self._random_maps += random

    def __len__(self) -> int:
        return len(self._parts[0])

    def _layout(self) -> Layout:
        return self._parts[0]._layout()

    def _hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        return self._parts[0]._hold(keys)

    def _locate(self, key: Any) -> str | None:
        return self._parts[0]._locate(key)

    def _read(self, keys: Keys) -> Iterator[Any]:
        fn, samples = self._fn, self._parts[0]._read(keys)
        if not self._random:
            return (fn(sample) for sample in samples)
        return (self._draw(*pair) for pair in zip(samples, as_list(keys), strict=True))

    def _draw(self, sample: Any, key: Any) -> Any:
        scope = current_scope()
        index = int(key) if hasattr(key, "__index__") else crc32(repr(key).encode())
        if index < 0:
            index %= len(self)
        return self._fn(sample, scope.generator(index, self._depth, scope.position))

    async def _supply(self, keys: Keys, scope: Scope, awaiter: Awaiter) -> list[Any]:
        return await self._parts[0]._supply(keys, scope, awaiter)


class AsyncMapped(Mapped):
    """Everything up to and including this map runs in the loader's process."""

    _needs_workers = False

    def __init__(self, inner: Dataset, fn: Callable[..., Any], random: bool) -> None:
        super().__init__(inner, fn, random)
        self._awaits = True

    async def _supply(self, keys: Keys, scope: Scope, awaiter: Awaiter) -> list[Any]:
        samples, listed = await awaiter.samples(self._parts[0], keys, scope), as_list(keys)

        async def apply(position: int) -> Any:
            sample = samples[position]
            if isinstance(sample, Failed):
                return sample
            return await (
                self._draw(sample, listed[position]) if self._random else self._fn(sample)
            )

        return await awaiter.each(apply, len(listed), scope)

    def _detached(self) -> Dataset:
        stand_in = Supplied.replacing(self)
        stand_in._random_maps = self._random_maps
        return stand_in
