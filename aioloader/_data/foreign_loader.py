"""Seeding ``random_map`` under torch's own loader, which tells a dataset no seed and no epoch."""

import sys
from typing import Any

_FETCHERS = "torch.utils.data._utils.fetch"
"""The module through which torch's and torchdata's loaders read a dataset."""


def seed_under_torch() -> int:
    """Return a seed from torch's global generator if the caller is torch's loader, or else 0.

    Transforms that are written for torch draw from that generator too. The loader seeds it in each
    worker, and it moves on from one epoch to the next, in persistent workers as well.
    """
    if _FETCHERS not in sys.modules or not _is_under_torch():
        return 0
    torch = sys.modules["torch"]
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def _is_under_torch() -> bool:
    if sys.modules["torch.utils.data"].get_worker_info() is not None:
        return True
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != _FETCHERS:
        frame = frame.f_back
    return frame is not None
