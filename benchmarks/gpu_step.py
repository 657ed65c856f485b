"""Times a small training step on a GPU, fed by our loaders and by torch's.

Run it with ``python -m benchmarks.gpu_step``. It needs only torch beside this package.
"""

import importlib.util
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import aioloader as al

SAMPLES, BATCH, WORKERS, ROUNDS = 16_384, 128, 4, 5


class Crops:
    """Random 224-pixel crops of a few pictures in memory, so that no decoder sets the pace."""

    def __init__(self) -> None:
        self.pictures = np.random.default_rng(0).integers(256, size=(64, 256, 256, 3), dtype="u1")

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        top, left = np.random.randint(32, size=2)
        return self.pictures[index % 64, top : top + 224, left : left + 224].copy(), index % 10


def training_step() -> Callable[[Any, Any], None]:
    """Return a step of a five-layer convolutional network, in bfloat16."""
    import torch
    from torch import nn

    layers: list[nn.Module] = []
    for before, after in [(3, 64), (64, 128), (128, 256), (256, 512), (512, 512)]:
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))
    model.to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(images: Any, labels: Any) -> None:
        images, labels = images.cuda(non_blocking=True), labels.cuda(non_blocking=True)
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(images.permute(0, 3, 1, 2) / 255), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def feeds() -> dict[str, Iterable[Any]]:
    import torch

    import aioloader.torch

    data = Crops()
    shared = {"batch_size": BATCH, "shuffle": True, "num_workers": WORKERS}
    batch = [one.cuda() for one in torch.utils.data.default_collate([data[0]] * BATCH)]
    return {
        "No loader: one batch that is on the GPU": [batch] * (SAMPLES // BATCH),
        'aioloader, to_device="cuda"': al.DataLoader(data, **shared, to_device="cuda"),
        'aioloader, to_device="cuda" and persistent_workers': al.DataLoader(
            data, **shared, to_device="cuda", persistent_workers=True
        ),
        "aioloader.torch, pin_memory": aioloader.torch.DataLoader(data, **shared, pin_memory=True),
        "torch, pin_memory": torch.utils.data.DataLoader(data, **shared, pin_memory=True),
        "torch, pin_memory and persistent_workers": torch.utils.data.DataLoader(
            data, **shared, pin_memory=True, persistent_workers=True
        ),
    }


def main() -> None:
    if importlib.util.find_spec("torch") is None:
        print("Skipped: torch is not installed.")
        return
    import torch

    if not torch.cuda.is_available():
        print("Skipped: torch sees no GPU.")
        return
    step, loaders = training_step(), feeds()
    times: dict[str, list[float]] = {name: [] for name in loaders}
    for _ in range(1 + ROUNDS):
        for name, loader in loaders.items():
            began = time.perf_counter()
            for images, labels in loader:
                step(images, labels)
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - began) * 1000 / (SAMPLES // BATCH))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {WORKERS} workers")
    for name, (_, *timed) in times.items():  # The first round warms up.
        spread = f"{min(timed):.1f} to {max(timed):.1f}"
        print(f"{name:50} {statistics.median(timed):5.1f} ms a step ({spread})")


if __name__ == "__main__":
    main()
