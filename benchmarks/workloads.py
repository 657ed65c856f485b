"""What is loaded, and the ratios to reach."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Self

DATA = Path(__file__).parent / "data"
WRITER = "mindspore" if find_spec("mindspore") else "aioloader"


@dataclass(frozen=True)
class Workload:
    name: str
    count: int
    batch_size: int
    shards: int = 0
    """Zero for a user's own dataset, which has no files."""
    folder: str = ""
    writer: str = WRITER
    url: str = ""
    """Where the folder is served, while it is."""
    copies: int = 1
    """The remote shards are read under this many names, which makes a longer epoch."""

    @property
    def remote(self) -> bool:
        return self.name == "remote"

    @property
    def mindrecord(self) -> bool:
        return bool(self.shards) and not self.remote

    @property
    def batches(self) -> int:
        return -(-self.count * self.copies // self.batch_size)

    @property
    def files(self) -> list[str]:
        if self.remote:
            return [f"{self.folder}/{shard:02}.tar" for shard in range(self.shards)]
        digits = len(str(self.shards - 1))
        return [f"{self.folder}/set.mindrecord{shard:0{digits}}" for shard in range(self.shards)]

    def sized(self, scale: float = 1.0, root: Path = DATA, writer: str = WRITER) -> Self:
        """Return this workload with its samples scaled, and a folder for them under ``root``."""
        count = max(round(self.count * scale), 2 * self.batch_size)
        name = f"{self.name}-{count}-in-{self.shards}" + f"-by-{writer}" * self.mindrecord
        return replace(self, count=count, folder=str(root.resolve() / name), writer=writer)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("rows", 200_000, 256, shards=4),
        Workload("tokens", 100_000, 64, shards=4),
        Workload("jpeg", 4_096, 64, shards=4),
        Workload("photos", 3_072, 64, shards=4),
        Workload("big", 4_096, 64),
        Workload("python", 100_000, 32),
        Workload("remote", 4_096, 64, shards=16),
    )
}

FASTEST = "the fastest peer"
FASTEST_GATHERING = "the fastest peer, given a hand-written gather"
TORCH_2 = "torch with 2 workers"


@dataclass(frozen=True)
class Target:
    rival: str
    """A contender, or one of the groups above, whose fastest member then counts."""
    floor: float | None
    goal: float | None = None
    ours: str = "aioloader"
    first_epoch: bool = False
    """Whether our first epoch, start-up included, must also be no slower than this rival's."""


def _torch_door(floor: float) -> tuple[Target, Target]:
    return (
        Target("torch-2-fresh", floor, ours="aioloader.torch-2-fresh"),
        Target("torch-0", 1, ours="aioloader.torch-0"),
    )


TARGETS = {
    "rows": (
        Target("MindDataset", 20, goal=50, first_epoch=True),
        Target(FASTEST, 4),
        Target(FASTEST_GATHERING, 4),
        Target("MindDataset", 15, ours="aioloader.mindspore"),
    ),
    "tokens": (
        Target("MindDataset", 12, first_epoch=True),
        Target(FASTEST, 1),
        Target(FASTEST_GATHERING, 1),
    ),
    "jpeg": (
        Target("MindDataset", 1.15, first_epoch=True),
        Target(FASTEST, 1),
        Target("no-loader-2-cores", None, goal=0.97),
        *_torch_door(1),
    ),
    "photos": (Target(TORCH_2, 1.5), Target("DALI", 1.2)),
    "big": (Target(TORCH_2, 8, goal=15, first_epoch=True), Target(FASTEST, 2), *_torch_door(5)),
    "python": (Target(TORCH_2, 6, goal=12, first_epoch=True), Target(FASTEST, 1), *_torch_door(3)),
    "remote": (
        Target("WebDataset-2", 6),
        Target("WebDataset-16", 1),
        Target("WebDataset-2", 6, ours="aioloader-no-sidecars"),
        Target("WebDataset-16-labels", 1, ours="aioloader-labels"),
        Target("WebDataset-16-labels", 1, ours="aioloader-no-sidecars-labels"),
    ),
}
