"""Keyed randomness that can be read at any position.

It is all 64-bit integer arithmetic, since ``numpy.random`` may change its streams between
versions. Checkpoints depend on every constant here: changing one needs a new state version.
``native/order.c`` has a compiled twin of ``_walk``.
"""

import hashlib
import operator
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from aioloader._base import native
from aioloader._base.arrays import Array, Indices
from aioloader._base.native import find_runs

Words: TypeAlias = npt.NDArray[np.uint64]

# The constants of SplitMix64.
_STEP, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_MASK = (1 << 64) - 1

# A Feistel network is visibly biased on a few bits, so small sizes are sorted by a hash instead.
_SORTED_UP_TO = 4096
_ROUNDS = 6
# Few enough positions for the temporaries to stay in the CPU's cache.
_PIECE = 8192


def derive_seed(*numbers: int, after: int = 0) -> int:
    """Return a 64-bit key that depends on each of these integers, of any size, and their order.

    ``after`` is the key of some earlier integers, which these then follow.
    """
    key = after
    for number in map(operator.index, numbers):
        rest = 2 * number if number >= 0 else -2 * number - 1
        # The top bit of a word says that more follow, so (2**64,) and (0, 1) differ.
        while rest >> 63:
            key = _absorb(key, rest & _MASK | 1 << 63)
            rest >>= 63
        key = _absorb(key, rest)
    return key


def _absorb(key: int, word: int) -> int:
    word = ((key ^ word) + _STEP) & _MASK
    word = (word ^ word >> 30) * _FIRST & _MASK
    word = (word ^ word >> 27) * _SECOND & _MASK
    return word ^ word >> 31


def digest(*parts: Array | Sequence[int]) -> str:
    """Return 12 hex digits that stand for these numbers on any machine."""
    hasher = hashlib.blake2b(digest_size=6)
    for part in map(np.asarray, parts):
        hasher.update(part.size.to_bytes(8, "little"))
        hasher.update(np.ascontiguousarray(part, "<f8" if part.dtype.kind == "f" else "<i8").data)
    return hasher.hexdigest()


def random_words(positions: Indices, key: int) -> Words:
    """Return 64 random bits for each position. No two positions get the same."""
    words = positions.astype(np.uint64)
    words *= np.uint64(_STEP)
    words += np.uint64(key)
    words ^= words >> np.uint64(30)
    words *= np.uint64(_FIRST)
    words ^= words >> np.uint64(27)
    words *= np.uint64(_SECOND)
    words ^= words >> np.uint64(31)
    return words


def permute(positions: Indices, size: int, key: int) -> Indices:
    """Return what stands at these positions once ``range(size)`` is shuffled by ``key``.

    Time and memory grow with the number of positions, not with ``size``.
    """
    positions = np.asarray(positions, dtype=np.int64)
    size = operator.index(size)
    if len(positions) and not 0 <= positions.min() <= positions.max() < size:
        raise IndexError(f"Positions must be in range({size}).")
    key = derive_seed(key, size)
    if size <= _SORTED_UP_TO:
        order = np.argsort(random_words(np.arange(size, dtype=np.int64), key))
        return order[positions].astype(np.int64, copy=False)
    keys = random_words(np.arange(_ROUNDS, dtype=np.int64), key)
    result = np.empty(len(positions), dtype=np.int64)
    if native.compiled is not None:
        native.compiled.permute(native.int64s(positions), keys, result, size)
        return result
    for start in range(0, len(positions), _PIECE):
        piece = slice(start, start + _PIECE)
        result[piece] = _walk(positions[piece].view(np.uint64), size, keys)
    return result


def _walk(values: Words, size: int, keys: Words) -> Words:
    """Encipher each value until it is below ``size`` again, which keeps the map one to one."""
    values = _encipher(values, size, keys)
    outside = np.flatnonzero(values >= np.uint64(size))
    if len(outside):
        values[outside] = _walk(values[outside], size, keys)
    return values


def _encipher(values: Words, size: int, keys: Words) -> Words:
    """Permute the cells of a near-square grid that holds ``size`` with under a row to spare."""
    width = size.bit_length() // 2
    bits, height = np.uint64(width), np.uint64(-(-size >> width))
    rows, columns = values >> bits, values & np.uint64((1 << width) - 1)
    for row_key, column_key in zip(keys[::2], keys[1::2], strict=True):
        shift = _top_bits(columns, row_key, 32)
        shift *= height
        shift >>= np.uint64(32)
        rows += shift
        # Modulo the height with no division: where it is too small, the difference wraps round.
        np.minimum(rows, rows - height, out=rows)
        columns ^= _top_bits(rows, column_key, width)
    rows <<= bits
    rows |= columns
    return rows


def _top_bits(values: Words, key: np.uint64, count: int) -> Words:
    words = values + key
    words *= np.uint64(_FIRST)
    words ^= words >> np.uint64(32)
    words *= np.uint64(_SECOND)
    words >>= np.uint64(64 - count)
    return words


def permute_within(positions: Indices, edges: Indices, key: int) -> Indices:
    """Like ``permute``, but each span between two ascending edges is shuffled on its own."""
    result = np.empty_like(positions)
    spans = span_of(positions, edges)
    firsts = np.flatnonzero(np.diff(spans, prepend=-1)).tolist()
    for first, last in zip(firsts, [*firsts[1:], len(positions)], strict=False):
        start, stop = edges[spans[first] : spans[first] + 2].tolist()
        offsets = positions[first:last] - start
        result[first:last] = start + permute(offsets, stop - start, derive_seed(key, start))
    return result


def span_of(positions: Indices, edges: Indices) -> Indices:
    """Return the span between ascending edges that holds each position, never an empty one."""
    return find_runs(edges, positions) - 1
