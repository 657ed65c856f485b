"""Names for the array types that cross layers."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Bytes: TypeAlias = npt.NDArray[np.uint8]
Indices: TypeAlias = npt.NDArray[np.int64]

Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Array]
"""Works like ``np.empty``. In a worker, a large array lands in the slot that the consumer maps."""
