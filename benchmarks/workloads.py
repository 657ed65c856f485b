"""What is loaded, and who is compared with whom."""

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
        return bool(self.shards) and self.name not in ("remote", "table")

    @property
    def batches(self) -> int:
        return -(-self.count * self.copies // self.batch_size)

    @property
    def files(self) -> list[str]:
        if self.remote:
            return [f"{self.folder}/{shard:02}.tar" for shard in range(self.shards)]
        if self.name == "table":
            return [f"{self.folder}/{shard}.parquet" for shard in range(self.shards)]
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
        Workload("table", 2_000_000, 1_024, shards=4),
        Workload("jpeg", 4_096, 64, shards=4),
        Workload("photos", 3_072, 64, shards=4),
        Workload("big", 4_096, 64),
        Workload("python", 100_000, 32),
        Workload("remote", 4_096, 64, shards=16),
    )
}
