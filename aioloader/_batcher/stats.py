"""What a batcher counts, in memory that does not grow."""

from collections import deque
from collections.abc import Collection
from typing import Any

import numpy as np

_RECENT = 4096
_COUNTS = ("answered", "failed", "cancelled", "refused", "batches", "failed_batches")


class BatcherStats:
    def __init__(self) -> None:
        self.counts = dict.fromkeys(_COUNTS, 0)
        self.batch_sizes: deque[int] = deque(maxlen=_RECENT)
        self.latencies: deque[float] = deque(maxlen=_RECENT)

    def report(self) -> dict[str, Any]:
        return {
            **self.counts,
            "batch_size": _summary(self.batch_sizes),
            "latency": _summary(self.latencies),
        }


def _summary(values: Collection[float]) -> dict[str, float]:
    """Return the mean, three percentiles and the largest, which are 0 while there is no value."""
    ordered = np.sort(list(values) or [0])
    ranked = {f"p{share}": ordered[(len(ordered) * share - 1) // 100] for share in (50, 90, 99)}
    figures = {"mean": ordered.mean(), **ranked, "max": ordered[-1]}
    return {name: figure.item() for name, figure in figures.items()}
