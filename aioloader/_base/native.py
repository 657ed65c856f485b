"""The compiled core, and the functions that copy scattered rows with it or with NumPy.

An installation has the core if a C compiler was at hand. Each of its functions has a NumPy twin
that gives the same results. Setting the environment variable ``AIOLOADER_CORE`` to ``numpy``
chooses the twins even where the core was built.

In the functions that gather, ``source`` is flat and contiguous, and places are in bytes. A range
outside ``source`` raises ``IndexError``. Only the bytes of the ranges are touched, so ``source``
may have unmapped gaps.
"""

import importlib
import importlib.util
import logging
import os
import sys
from typing import Any, Literal

import numpy as np

from aioloader._base.arrays import Array, Bytes, Indices

_INTERFACE = 7
"""As in ``native/extension.h``. An editable install keeps its old core after ``git pull``."""


def _import(name: str) -> Any:
    """Return an extension module, or None if it was not built or is switched off."""
    if os.environ.get("AIOLOADER_CORE") == "numpy":
        return None
    spec = importlib.util.find_spec(f"aioloader._base.{name}")
    if spec is None:
        return None
    # Free-threaded Python finds what another Python built in the same clone, and would crash.
    if "t" in getattr(sys, "abiflags", "") and str(spec.origin).endswith(".abi3.so"):
        raise ImportError("it was built for a Python with the GIL")
    module = importlib.import_module(spec.name)
    if getattr(module, "INTERFACE", None) != _INTERFACE:
        raise ImportError("it was built from other sources")
    return module


def _load() -> Any:
    try:
        return _import("_core")
    except ImportError as error:
        logging.getLogger("aioloader").warning(
            "The compiled core cannot be used, so NumPy does its work: %s. Install aioloader "
            "again to rebuild it, or in a clone run `python native/build.py`.",
            error,
        )
        return None


def load_jpeg_decoder() -> Any:
    """Return the module that decodes a part of a JPEG, or None without libjpeg-turbo."""
    try:
        return _import("_jpeg")
    except ImportError as error:
        # This is no fault: a wheel may have been built on a machine that had the library.
        logging.getLogger("aioloader").info("A crop will decode its whole JPEG: %s.", error)
        return None


compiled: Any = _load()
"""The extension module, or None where NumPy does its work."""

CORE: Literal["compiled", "numpy"] = "numpy" if compiled is None else "compiled"
"""Which of the two is in use."""

SURVIVES_SIGBUS = compiled is not None
"""Whether the functions that gather raise ``OSError`` for a mapped file that was cut short.

NumPy's reads of such a file kill the process.
"""


def int64s(values: Array) -> Indices:
    """Return integers in the one layout that the core reads, copying only if they are not."""
    return np.ascontiguousarray(values, np.int64)


_MISMATCH = "The sizes of the arrays do not match."
_SHORT_RANGE = 32
"""Below this mean length, NumPy indexes every byte faster than Python slices every range."""


def find_runs(ends: Indices, values: Indices) -> Indices:
    """Return the run that each value is in, given where the runs end, or else ``len(ends)``.

    On shuffled values NumPy's search mispredicts half its branches, and the core's has none.
    """
    if compiled is None:
        return ends.searchsorted(values, "right")
    runs = np.empty(np.shape(values), np.int64)
    compiled.find_runs(int64s(ends), int64s(values), runs)
    return runs


def run_of(edges: Indices, values: Indices) -> Indices:
    """Return the run that each value is in, given where the runs start and the last one ends."""
    return find_runs(edges[1:], values)


def gather_rows(source: Bytes, starts: Indices, out: Bytes) -> None:
    """Fill each row of the two-dimensional ``out`` with the bytes from its start on."""
    starts = int64s(starts)
    if len(out) != len(starts):
        raise ValueError(_MISMATCH)
    if compiled is None:
        _check(source, starts, out.shape[1])
        if out.size:
            out[...] = _rows(source, starts, out.shape[1])
    elif out.flags.c_contiguous:
        compiled.gather_rows(source, starts, out)
    else:
        rows = np.empty(out.shape, np.uint8)
        compiled.gather_rows(source, starts, rows)
        out[...] = rows


def gather_ranges(
    source: Bytes, starts: Indices, lengths: Indices, out: Bytes | None = None
) -> Bytes:
    """Return the ranges back to back: in ``out``, which they must fill, or in a new array."""
    starts, lengths = int64s(starts), int64s(lengths)
    if len(starts) != len(lengths):
        raise ValueError(_MISMATCH)
    _check(source, starts, lengths)  # Before anything is allocated for these lengths.
    size = int(np.add.reduce(lengths))
    if out is not None and len(out) != size:
        raise ValueError(_MISMATCH)
    if compiled is not None:
        out = np.empty(size, np.uint8) if out is None else out
        compiled.gather_ranges(source, starts, lengths, out)
        return out
    joined = _joined(source, starts, lengths, size)
    if out is None:
        return joined
    out[:] = joined
    return out


def _joined(source: Bytes, starts: Indices, lengths: Indices, size: int) -> Bytes:
    if size and not np.count_nonzero(lengths != lengths[0]):
        return _rows(source, starts, int(lengths[0])).reshape(-1)
    if size < _SHORT_RANGE * len(starts):
        places: Indices = np.repeat(starts + lengths - lengths.cumsum(), lengths) + np.arange(size)
        return source[places]
    view, ranges = source.data, zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    return np.frombuffer(bytearray().join([view[start:end] for start, end in ranges]), np.uint8)


def _rows(source: Bytes, starts: Indices, width: int) -> Bytes:
    windows = np.ndarray((len(source) - width + 1,), f"V{width}", source, strides=(1,))
    # np.take would first copy all the windows, to make them contiguous.
    return windows[starts].view(np.uint8).reshape(len(starts), width)


def _check(source: Bytes, starts: Indices, lengths: Indices | int) -> None:
    last = len(source) - lengths
    # One sign bit tells all four: a negative start or length, too long a range, too late a start.
    signs = starts | lengths | last | (last - starts)
    if len(signs) and signs[signs.argmin()] < 0:
        raise IndexError("A range lies outside its source.")
