"""The compiled core, which an installation has if a C compiler was at hand.

Each of its functions has a NumPy twin that gives the same results. Setting the environment
variable ``AIOLOADER_CORE`` to ``numpy`` chooses the twins even where the core was built.
"""

import importlib
import importlib.util
import logging
import os
from typing import Any, Literal

import numpy as np

from aioloader._base.arrays import Array, Indices

_MODULE = "aioloader._base._core"
_INTERFACE = 2
"""As in ``native/module.c``. An editable install keeps its old core after ``git pull``."""


def _load() -> Any:
    if os.environ.get("AIOLOADER_CORE") == "numpy" or not importlib.util.find_spec(_MODULE):
        return None
    try:
        module = importlib.import_module(_MODULE)
        if getattr(module, "INTERFACE", None) != _INTERFACE:
            raise ImportError("it was built from other sources")
    except ImportError as error:
        logging.getLogger("aioloader").warning(
            "The compiled core cannot be used, so NumPy does its work: %s. Install aioloader "
            "again to rebuild it, or in a clone run `python native/build.py`.",
            error,
        )
        return None
    return module


compiled: Any = _load()
"""The extension module, or None where NumPy does its work."""

CORE: Literal["compiled", "numpy"] = "numpy" if compiled is None else "compiled"
"""Which of the two is in use."""


def int64s(values: Array) -> Indices:
    """Return integers in the one layout that the core reads, copying only if they are not."""
    return np.ascontiguousarray(values, np.int64)
