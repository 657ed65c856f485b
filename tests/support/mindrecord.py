"""Sets that MindSpore wrote: a few in the repository, and an optional larger collection."""

import functools
import gzip
import hashlib
import json
import math
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from aioloader._base.waiting import run_blocking
from aioloader._formats.mindrecord import MindRecordNode
from aioloader._storage.storage import Storage

_ROOT = Path(__file__).resolve().parents[2]

DATA = _ROOT / "tests" / "data" / "mindrecord"
"""One folder a set, always there."""

FULL = Path(os.environ.get("AIOLOADER_MINDRECORD_FIXTURES") or _ROOT / "../shared/mindrecord")
"""The larger collection, with ``expected.json`` and ``orders.json``. It may be absent."""

needs_full = pytest.mark.skipif(not FULL.is_dir(), reason="AIOLOADER_MINDRECORD_FIXTURES is unset")


@functools.cache
def expected_sets() -> dict[str, dict[str, Any]]:
    """Describe each set that is available, by name. ``dir`` is its folder."""
    sets = {}
    for folder in (FULL.resolve(), DATA):
        if folder.is_dir():
            listed = json.loads((folder / "expected.json").read_bytes())["sets"]
            sets |= {
                name: {**about, "dir": folder / about["dir"]} for name, about in listed.items()
            }
    return sets


def expected(name: str) -> dict[str, Any]:
    """Describe one set, or skip the test if only the larger collection has it."""
    if name not in expected_sets():
        pytest.skip(f"The set {name} needs AIOLOADER_MINDRECORD_FIXTURES.")
    return expected_sets()[name]


def set_path(name: str, copy_to: Path | None = None) -> Any:
    """Return what opens a set: a path as ``str``, or a list of them.

    With ``copy_to``, it is a writable copy in that folder. Sets stored as gzip need one.
    """
    about = expected(name)
    folder = about["dir"]
    if copy_to is not None:
        copy_to.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            opener = gzip.open if about["gzip"] else open
            target = copy_to / (path.name.removesuffix(".gz") if about["gzip"] else path.name)
            with opener(path, "rb") as source, target.open("wb") as copy:
                shutil.copyfileobj(source, copy)
        folder = copy_to
    if isinstance(about["open"], list):
        return [str(folder / file) for file in about["open"]]
    return str(folder / about["open"])


def open_source(
    files: Any, columns: Sequence[str] | None = None, *, key: bytes | None = None
) -> MindRecordNode:
    source = MindRecordNode(files, columns, Storage(), key=key)
    run_blocking(source.open)
    return source


def read_all(files: Any, columns: Sequence[str] | None = None, **options: Any) -> list[Any]:
    source = open_source(files, columns, **options)
    return source.read_rows(np.arange(len(source)))


def plain(value: Any) -> Any:
    """Turn samples into values that ``==`` compares exactly, dtypes and NaNs included."""
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tobytes()
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.hex() if isinstance(value, float) else value


def assert_cell(value: Any, cell: dict[str, Any]) -> None:
    """Compare a sample's value with its entry in ``expected.json``."""
    if cell["dtype"] == "bytes":
        assert type(value) is bytes
        assert hashlib.sha256(value).hexdigest() == cell["sha256"]
        return
    if isinstance(value, np.ndarray):
        assert (value.dtype.name, list(value.shape)) == (cell["dtype"], cell["shape"])
        if "sha256" in cell:
            assert hashlib.sha256(value.tobytes()).hexdigest() == cell["sha256"]
            return
        value = value.item()
    wanted = float(cell["value"]) if cell["dtype"].startswith("float") else cell["value"]
    assert type(value) is type(wanted)
    assert value == wanted or (math.isnan(value) and math.isnan(wanted))
