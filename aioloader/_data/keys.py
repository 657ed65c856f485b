"""The keys of one batch: an array of indices, or a list of whatever a user's sampler gave."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.errors import StorageFailure

Keys: TypeAlias = Indices | list[Any]


class BulkFailure(Exception):
    """Reading several samples at once failed, so the culprit must be found one by one."""


@contextlib.contextmanager
def in_bulk(keys: Keys) -> Iterator[None]:
    """Mark work on all of ``keys`` at once, whose failure is no single sample's."""
    try:
        yield
    except Exception as error:
        if len(keys) > 1 and not isinstance(error, StorageFailure):
            raise BulkFailure from error
        raise


def as_list(keys: Keys) -> list[Any]:
    return keys if isinstance(keys, list) else keys.tolist()


def joined(batches: Sequence[Keys]) -> Keys:
    if all(isinstance(keys, np.ndarray) for keys in batches):
        return np.concatenate(batches)
    return [key for keys in batches for key in as_list(keys)]


def pick(keys: Keys, positions: Sequence[int]) -> Keys:
    if len(positions) == len(keys):
        return keys
    return [keys[at] for at in positions] if isinstance(keys, list) else keys[list(positions)]


def key_at(keys: Keys, position: int) -> Any:
    return keys[position] if isinstance(keys, list) else int(keys[position])


def as_indices(keys: Keys, size: int) -> Indices:
    """Return keys as indices from 0 to ``size``. Negative ones count from the end."""
    if isinstance(keys, list):
        keys = np.fromiter(map(operator.index, keys), np.int64, len(keys))
    # Viewed as unsigned, a negative index is too large, so one pass checks both ends.
    if len(keys) == 0 or keys.view(np.uint64).max() < size:
        return keys
    outside = keys[(keys < -size) | (keys >= size)]
    if len(outside):
        raise IndexError(f"Index {outside[0]} is out of range for a dataset of {size} samples.")
    return keys % size
