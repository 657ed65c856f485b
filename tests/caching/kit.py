"""Small corpora, and maps whose calls and settings no fingerprint can see."""

import json
import os

import aioloader as al
from tests.promises.kit import local


def write_shards(folder, shards, rows=10):
    """Write these shards, each with its own run of numbers, and return a dataset over all there."""
    folder.mkdir(exist_ok=True)
    for shard in shards:
        lines = [f"{json.dumps({'n': rows * shard + n})}\n" for n in range(rows)]
        (folder / f"{shard}.jsonl").write_text("".join(lines))
    return al.read_jsonl(folder / "*.jsonl")


def samples(data, **options):
    with local(data, 50, collate_fn=list, **options) as loader:
        return [sample for batch in loader for sample in batch]


def entries(folder):
    return sorted(path.name for path in folder.rglob("*-samples-*"))


class Calls:
    """Counts calls in any process, in a file that is only written."""

    def __init__(self, folder):
        self.path = str(folder / "calls")
        open(self.path, "w").close()

    def __call__(self):
        with open(self.path, "a") as file:
            file.write(".")

    def taken(self):
        count = os.path.getsize(self.path)
        os.truncate(self.path, 0)
        return count


def hidden(name):
    """Read an environment variable that the caller names, as a library's own setting is read."""
    return int(os.environ.get(f"HIDDEN_{name}", 0))
