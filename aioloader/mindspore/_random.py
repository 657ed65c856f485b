"""The random streams of the GNU C++ library, which fix MindSpore's seeded orders on Linux.

With no seed there is nothing to match, and NumPy's generator stands in.
"""

import secrets
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from aioloader._base.arrays import Array, Indices

T = TypeVar("T")

_MODULUS = 2**31 - 1
_MULTIPLIER = 16807
_SPAN = _MODULUS - 2
_BLOCK = 1 << 16


def permutation(size: int, seed: int | None) -> Array:
    """Return ``std::shuffle`` of ``range(size)`` under ``minstd_rand0(seed)``."""
    items = np.arange(size, dtype=np.int32 if size < 2**31 else np.int64)
    if seed is None:
        np.random.default_rng().shuffle(items)
        return items
    state = seed % 2**32 % _MODULUS or 1
    if size * size <= _SPAN:
        _swap(items, 0, _paired_targets(size, state))
        return items
    start = 1
    while start < size:
        states = _states(state, _BLOCK)
        targets = _targets(states - 1, start)[: size - start]
        _swap(items, start, targets)
        state, start = int(states[-1]), start + len(targets)
    return items


def _paired_targets(size: int, state: int) -> Indices:
    """Return each item's swap partner in a short shuffle, where one draw serves two items."""

    def draw(bound: int) -> int:
        nonlocal state
        scale = _SPAN // bound
        while (state := state * _MULTIPLIER % _MODULUS) > bound * scale:
            pass
        return (state - 1) // scale

    targets = [0] if size % 2 else [0, draw(2)]
    for item in range(len(targets), size, 2):
        targets += divmod(draw((item + 1) * (item + 2)), item + 2)
    return np.array(targets[:size], dtype=np.int64)


def _states(state: int, count: int) -> Indices:
    """Return the generator's next states, doubling the known run with each multiplication."""
    states = np.array([state * _MULTIPLIER % _MODULUS], dtype=np.int64)
    while len(states) < count:
        leap = pow(_MULTIPLIER, len(states), _MODULUS)
        states = np.concatenate([states, states * leap % _MODULUS])
    return states


def _targets(values: Indices, start: int) -> Indices:
    """Turn raw values into the swap partners of the items from ``start`` on."""
    # A rejected value shifts all later ones, but only those near the top of the range can be.
    rejected: list[int] = []
    suspects = np.flatnonzero(values >= _SPAN - start - len(values))
    for place, value in zip(suspects.tolist(), values[suspects].tolist(), strict=True):
        bound = start + place - len(rejected) + 1
        if value >= _SPAN // bound * bound:
            rejected.append(place)
    accepted = np.delete(values, rejected)
    return accepted // (_SPAN // np.arange(start + 1, start + 1 + len(accepted)))


def _swap(items: Array, start: int, targets: Indices) -> None:
    """Swap item ``start + k`` with the earlier item ``targets[k]``, for each ``k`` in turn.

    An item is untouched before its turn, so each swap leaves its own number at the target, and
    takes what the last swap with that target left there.
    """
    count = len(targets)
    if not count:
        return
    target, turn = np.divmod(np.sort(targets * count + np.arange(count)), count)
    repeat = target[1:] == target[:-1]
    taken = items[targets]
    taken[turn[1:][repeat]] = start + turn[:-1][repeat]
    # The first swap with a target inside this run takes what that target took on its own turn.
    origin = np.arange(count)
    inside = np.append(True, ~repeat) & (target >= start)
    origin[turn[inside]] = target[inside] - start
    while not np.array_equal(further := origin[origin], origin):
        origin = further
    items[start : start + count] = taken[origin]
    last = np.append(~repeat, True)
    items[target[last]] = start + turn[last]


def draws(size: int, seed: int | None, numbers: Indices) -> Indices:
    """Return these draws from ``range(size)``. Draw ``k`` is ``mt19937(seed + k)``'s first."""
    if seed is None or size >= 2**32:
        return np.random.default_rng(seed and [seed, *numbers[:1]]).integers(0, size, len(numbers))
    seeds = (seed + numbers).astype(np.uint32)
    outputs, scale = _first_outputs(seeds).astype(np.int64), (2**32 - 1) // size
    for place in np.flatnonzero(outputs >= size * scale):
        stream = np.random.RandomState(seeds[place])
        while outputs[place] >= size * scale:
            outputs[place] = int.from_bytes(stream.bytes(4), "little")
    return outputs // scale


def _first_outputs(seeds: Array) -> Array:
    """Return the first output of ``mt19937`` for each seed. It needs state words 0, 1 and 397."""

    def step(word: Array, number: int) -> Array:
        return np.asarray((word ^ (word >> 30)) * np.uint32(1812433253) + np.uint32(number))

    word = second = step(seeds, 1)
    for number in range(2, 398):
        word = step(word, number)
    mixed = (seeds & np.uint32(0x80000000)) | (second & np.uint32(0x7FFFFFFF))
    word = word ^ (mixed >> 1) ^ ((mixed & 1) * np.uint32(0x9908B0DF))
    word ^= word >> 11
    word ^= (word << 7) & np.uint32(0x9D2C5680)
    word ^= (word << 15) & np.uint32(0xEFC60000)
    return np.asarray(word ^ (word >> 18))


def twister(seed: int | None) -> Iterator[int]:
    """Yield the outputs of ``mt19937_64(seed)``."""
    words = [secrets.randbits(64) if seed is None else seed]
    for number in range(1, 312):
        words.append((6364136223846793005 * (words[-1] ^ words[-1] >> 62) + number) % 2**64)
    state = np.array(words, dtype=np.uint64)
    while True:
        for _ in range(2):
            mixed = (state[:156] >> 31 << 31) | (state[1:157] & 0x7FFFFFFF)
            fresh = state[156:] ^ (mixed >> 1) ^ ((mixed & 1) * np.uint64(0xB5026F5AA96619E9))
            state = np.concatenate([state[156:], fresh])
        out = state ^ ((state >> 29) & 0x5555555555555555)
        out ^= (out << 17) & 0x71D67FFFEDA60000
        out ^= (out << 37) & np.uint64(0xFFF7EEE000000000)
        yield from (out ^ (out >> 43)).tolist()


def buffered(items: Iterable[T], capacity: int, numbers: Iterator[int]) -> Iterator[T]:
    """Shuffle through a buffer, spending one of ``numbers`` on each item."""

    def pick() -> T:
        slot = next(numbers) % len(buffer)
        buffer[slot], buffer[-1] = buffer[-1], buffer[slot]
        return buffer.pop()

    buffer: list[T] = []
    for item in items:
        buffer.append(item)
        if len(buffer) == capacity:
            yield pick()
    while buffer:
        yield pick()
