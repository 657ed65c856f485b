"""The generators that ``random_map`` gives to a batch's samples, seeded all at once.

NumPy's ``SeedSequence`` takes several microseconds to hash one sample's words into the state of a
``PCG64``. Its hash is fixed for all time, so the same steps are done here on whole arrays.
"""

import copy
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
from numpy.random import PCG64, Generator, SeedSequence
from numpy.random.bit_generator import ISpawnableSeedSequence

from aioloader._order.permutation import Words

_POOL = 4
"""The 32-bit words of the hash's pool, which the first four of a sample's words start."""


def _powers(first: int, factor: int, count: int) -> npt.NDArray[np.uint32]:
    return np.array([first * factor**power % (1 << 32) for power in range(count)], np.uint32)


# The constants of SeedSequence. Starting the pool uses up 16 of the first series.
_INTO_POOL = _powers(0x43B0D7E5, 0x931E8875, 16 + 10 * _POOL + 1)[16:]
_INTO_XOR, _INTO_FACTOR = (
    _INTO_POOL[:-1].reshape(-1, _POOL, 1),
    _INTO_POOL[1:].reshape(-1, _POOL, 1),
)
_OUT_OF_POOL = _powers(0x8B51F9DD, 0x58F38DED, 9)[:, None]
_LEFT, _RIGHT, _SHIFT = (np.array(one, np.uint32) for one in (0xCA01F9DD, 0x4973F715, 16))


def generators(words: Words) -> Iterator[Generator]:
    """Give ``Generator(PCG64(SeedSequence(row)))`` for each row, read as 32-bit words.

    A row has seven 64-bit words, of which the first two are the same in all rows.
    """
    entropy = words.astype("<u8", copy=False).view("<u4")
    seeds: Any = map(_Seeded, _states(entropy), itertools.repeat(entropy), itertools.count())
    return map(Generator, map(PCG64, seeds))


def _states(entropy: npt.NDArray[np.uint32]) -> Words:
    """Return ``SeedSequence(row).generate_state(4, np.uint64)`` for each row."""
    hashed = entropy.T[_POOL:, None] ^ _INTO_XOR
    hashed *= _INTO_FACTOR
    hashed ^= hashed >> _SHIFT
    hashed *= _RIGHT
    pool = _started_pool(*entropy[0, :_POOL].tolist())
    for word in hashed:
        pool = pool * _LEFT - word
        pool ^= pool >> _SHIFT
    state = np.concatenate([pool, pool]) ^ _OUT_OF_POOL[:-1]
    state *= _OUT_OF_POOL[1:]
    state ^= state >> _SHIFT
    return np.ascontiguousarray(state.T, "<u4").view("<u8").astype(np.uint64, copy=False)


@functools.lru_cache(8)
def _started_pool(*words: int) -> npt.NDArray[np.uint32]:
    return SeedSequence(np.array(words, np.uint32)).pool[:, None]


class _Seeded(ISpawnableSeedSequence):
    """Hands a ``PCG64`` its state, and is the real ``SeedSequence`` for all that is asked later."""

    __slots__ = ("_entropy", "_real", "_row", "_state")
    __class__: Any = SeedSequence  # This is for isinstance.

    def __init__(self, state: Words, entropy: npt.NDArray[np.uint32], row: int) -> None:
        self._state: Words | None = state
        self._entropy, self._row = entropy, row
        self._real: SeedSequence | None = None

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        state, self._state = self._state, None
        return self._sequence().generate_state(n_words, dtype) if state is None else state

    def spawn(self, n_children: int) -> Any:
        return self._sequence().spawn(n_children)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sequence(), name)

    def __repr__(self) -> str:
        return repr(self._sequence())

    def __reduce__(self) -> Any:
        return copy.copy, (self._sequence(),)

    def _sequence(self) -> SeedSequence:
        if self._real is None:
            self._real = SeedSequence(self._entropy[self._row].copy())
        return self._real
