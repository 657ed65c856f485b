"""``aioloader bench``."""

import argparse
import time
from collections.abc import Callable
from typing import Any

from aioloader._base.errors import AioloaderError, StorageFailure, counted
from aioloader._base.waiting import run_blocking
from aioloader._cli.inputs import Inputs
from aioloader._cli.terminal import note, progress, say
from aioloader._dataset import dataset_over
from aioloader._loader import DataLoader


def bench(arguments: argparse.Namespace) -> int:
    inputs = Inputs(arguments)
    began = time.perf_counter()
    data = dataset_over(inputs.source())
    run_blocking(data.open)
    if not len(data):
        raise ValueError("The files hold no rows, so there is nothing to measure.")
    say(f"Opened {counted(len(data), 'row')} in {time.perf_counter() - began:.2f} s")

    def measure(collate_fn: Callable[[Any], Any] | None) -> None:
        with DataLoader(
            data,
            arguments.batch_size,
            True,
            num_workers=arguments.workers,
            collate_fn=collate_fn,
            world_size=1,
        ) as loader:
            _measure(loader, arguments.seconds)

    try:
        measure(None)
    except (ValueError, TypeError) as error:
        if isinstance(error, AioloaderError | StorageFailure):
            raise
        # If the fault was not in stacking the samples, this raises it again.
        measure(list)
        note("These samples cannot be stacked, so each batch is measured as a list of samples.")
    return 0


def _measure(loader: DataLoader, seconds: float) -> None:
    """Take batches for this long after the first, through as many epochs as that takes."""
    began = time.perf_counter()
    first_batch = first_epoch = None
    rows, steps, epochs = len(loader.dataset), len(loader), 0
    with progress("Loading", None, "batches") as bar:
        while first_batch is None or time.perf_counter() < first_batch + seconds:
            for step, _ in enumerate(loader, 1):
                now = time.perf_counter()
                first_batch = first_batch or now
                bar.update()
                if step == steps:
                    first_epoch, epochs = first_epoch or now, epochs + 1
                if now >= first_batch + seconds:
                    break
    stats = loader.stats()
    say(f"First batch after {first_batch - began:.2f} s")
    if first_epoch is not None:
        say(f"First epoch: {rows / (first_epoch - began):,.0f} samples/s, start-up included")
        if epochs > 1:
            say(f"Later epochs: {(stats.samples - rows) / (now - first_epoch):,.0f} samples/s")
    say()
    for line in str(stats).splitlines():
        say(line)
