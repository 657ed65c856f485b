"""Progress bars on standard error."""

import threading
from typing import Any


def progress_bar(**options: Any) -> Any:
    """Return a ``tqdm`` that is erased at its end, and leaves no thread or semaphore behind."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0
        _lock = threading.RLock()

    return Bar(leave=False, **options)
