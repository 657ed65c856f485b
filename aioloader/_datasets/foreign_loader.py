"""Warning when torch's own loader reads a dataset whose random draws it cannot vary."""

import sys
import warnings
import weakref
from typing import Any

from aioloader._datasets.context import CURRENT_BATCH
from aioloader._datasets.node import Node

_TORCH_LOADERS = (
    "torch.utils.data.dataloader",
    "torch.utils.data._utils.worker",
    "torchdata.stateful_dataloader",
)
_DEEPEST_CALLER = 16

_warned_of: "weakref.WeakSet[Node]" = weakref.WeakSet()


def warn_if_under_torch(node: Node) -> None:
    """Warn, once for each dataset, if the caller is torch's loader. It passes on no epoch."""
    if not node.traits.random_maps or "torch" not in sys.modules:
        return
    if CURRENT_BATCH.get(None) is not None or node in _warned_of:
        return
    frame: Any = sys._getframe(1)
    for _ in range(_DEEPEST_CALLER):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_TORCH_LOADERS):
            _warned_of.add(node)
            warn_of_repeated_draws(stacklevel=4)
            return
        # aioloader.torch warns by itself, in the main process.
        if module.startswith("aioloader.torch") or (frame := frame.f_back) is None:
            return


def warn_of_repeated_draws(stacklevel: int) -> None:
    warnings.warn(
        "Under a torch loader, random_map draws the same numbers in every epoch. "
        "Use aioloader.DataLoader, or use map and draw from the global generators.",
        stacklevel=stacklevel,
    )
