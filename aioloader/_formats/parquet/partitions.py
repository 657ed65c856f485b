"""The columns that folders named ``key=value`` give to the files in them."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from aioloader._base.arrays import Array, Indices
from aioloader._formats.tables.columns import cannot_hold

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?[0-9]{1,10}")
PARTITION_INTEGERS = np.dtype(np.int32)


class Partition(NamedTuple):
    """A column that a folder named ``key=value`` gives to the files in it, as in Hive."""

    description: str
    """Either ``int32`` or ``string``."""
    values: Array
    """Each file's value, as an object."""

    def of_files(self, files: Indices) -> list[Any]:
        values: list[Any] = self.values[files].tolist()
        return values


def partition_types(
    names: Sequence[str], spelled: Iterable[str], wanted: Sequence[str] | None
) -> dict[str, str]:
    """Return the type of each key in these files' folders, as pyarrow would infer it.

    ``spelled`` are the paths and patterns that led to the files. A folder that they all spell
    out is above the dataset, as ``lr=0.1`` is in ``runs/lr=0.1/*.parquet``. It counts only if its
    key is ``wanted``. So does a key that some files lack, if a path spells it out.
    """
    written = [{*_pairs(text + "/").items()} for text in spelled]
    above = set.intersection(*written)
    named = set[tuple[str, str]]().union(*written)
    by_key: dict[str, list[str]] = {}
    for name in names:
        for key, value in _pairs(name).items():
            by_key.setdefault(key, []).append(value)
    types = {}
    for key, texts in by_key.items():
        ignored = above if len(texts) == len(names) else named
        if wanted is not None and key not in wanted:
            continue
        if wanted is None and (key, texts[0]) in ignored:
            continue
        values = set(texts) - {_HIVE_NULL}
        are_integers = values and all(map(_is_int32, values))
        types[key] = str(PARTITION_INTEGERS) if are_integers else "string"
    return types


def read_partitions(
    names: Sequence[str], types: dict[str, str], fill: Mapping[str, Any]
) -> dict[str, Partition]:
    """Return the columns of these keys and types, with a value for each of these files."""
    found = [_pairs(name) for name in names]
    partitions = {}
    for key, description in types.items():
        parse = str if description == "string" else int
        texts = [pairs.get(key, _HIVE_NULL) for pairs in found]
        null = fill.get(key)
        fits = type(null) is parse and (parse is str or _is_int32(str(null)))
        if null is not None and not fits:
            raise cannot_hold(key, description, null)
        values = [null if text == _HIVE_NULL else parse(text) for text in texts]
        partitions[key] = Partition(description, np.array(values, object))
    return partitions


def _pairs(path: str) -> dict[str, str]:
    """Return the keys and values in the names of the folders above a file."""
    folders = os.path.dirname(path).split("/")
    if path.lower().startswith(("http://", "https://")):
        folders = list(map(unquote, folders))  # The URL's escapes, on top of the writer's.
    parts = (folder.partition("=") for folder in folders)
    return {unquote(key): unquote(value) for key, equals, value in parts if key and equals}


def _is_int32(text: str) -> bool:
    return bool(_INTEGER.fullmatch(text)) and -(1 << 31) <= int(text) < 1 << 31
