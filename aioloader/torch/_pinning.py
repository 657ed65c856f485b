"""``pin_memory=True``: whether it applies here, and pinning off the consumer's thread."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from aioloader.torch._program import WorkerResult, caught


def wants_pinning(loader: DataLoader[Any]) -> bool:
    """Let torch decide, and warn, through an empty loader that draws from its own generator."""
    if not loader.pin_memory:
        return False
    empty: Any = ()
    probe = DataLoader(
        empty,
        pin_memory=True,
        pin_memory_device=loader.pin_memory_device,
        generator=torch.Generator(torch.get_default_device()),
    )
    return bool(iter(probe)._pin_memory)


def pinner() -> Callable[[WorkerResult], WorkerResult]:
    """Return a function that pins a batch, on any thread, for this thread's device."""
    device = torch.accelerator.current_device_index()

    def pin(result: WorkerResult) -> WorkerResult:
        try:
            torch.accelerator.set_device_index(device)
            batch = pin_memory(result.batch)  # type: ignore[no-untyped-call]
        except Exception:
            batch = caught(f"in pin memory thread for device {device}")
        return result._replace(batch=batch)

    return pin
