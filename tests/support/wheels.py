"""Which libraries have no wheel for this Python. Anywhere else, a missing one fails its tests."""

import importlib.util
import sys

import pytest

FREE_THREADED = "t" in sys.abiflags
HAS_VISION = not FREE_THREADED or all(
    importlib.util.find_spec(name) for name in ("cykooz_resizer", "simplejpeg")
)
NO_VISION = "simplejpeg and cykooz.resizer have no wheels for free-threaded Python."

needs_vision = pytest.mark.skipif(not HAS_VISION, reason=NO_VISION)
