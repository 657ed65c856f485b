"""The compiled core, which an installation has if a C compiler was at hand.

Each of its functions has a NumPy twin that gives the same results. Setting the environment
variable ``AIOLOADER_CORE`` to ``numpy`` chooses the twins even where the core was built.
"""

import importlib
import importlib.util
import os
from typing import Any, Literal

import numpy as np

from aioloader._base.arrays import Array, Indices

_MODULE = "aioloader._base._core"


def _load() -> Any:
    if os.environ.get("AIOLOADER_CORE") == "numpy" or not importlib.util.find_spec(_MODULE):
        return None
    return importlib.import_module(_MODULE)


compiled: Any = _load()
"""The extension module, or None where NumPy does its work."""

CORE: Literal["compiled", "numpy"] = "numpy" if compiled is None else "compiled"
"""Which of the two is in use."""


def int64s(values: Array) -> Indices:
    """Return integers in the one layout that the core reads, copying only if they are not."""
    return np.ascontiguousarray(values, np.int64)
