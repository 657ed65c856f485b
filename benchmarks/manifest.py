"""What opening many remote shards costs one rank: ``python -m benchmarks.manifest``.

It compares a pattern with a manifest, on a loopback server that takes 20 ms a request. The server
runs in this process, so its own work is in the times.
"""

import argparse
import contextlib
import io
import os
import tarfile
import tempfile
import time
from pathlib import Path

import aioloader as al
from aioloader._cli import main as command
from tests.support.server import Server

ROWS = 16


def write_set(folder, shards):
    with tarfile.open(first := folder / "00000.tar", "w") as archive:
        for row in range(ROWS):
            archive.addfile(tarfile.TarInfo(f"{row}.cls"), io.BytesIO())
    for number in range(1, shards):
        os.link(first, folder / f"{number:05}.tar")
    with contextlib.redirect_stdout(io.StringIO()):
        if command(["index", str(folder), "--manifest", str(folder / "set.aiomanifest")]):
            raise SystemExit(1)


def measure(server, name, ranks):
    server.requests.clear()
    began = time.perf_counter()
    data = al.read_tar(server.url(name))
    len(data)
    print(f"{name}: open in {time.perf_counter() - began:.2f} s, {len(server.requests):,} requests")
    server.requests.clear()
    with al.DataLoader(data, ROWS, shuffle=True, rank=0, world_size=ranks) as loader:
        rows = sum(len(batch["cls"]) for batch in loader)
    shards = {request.path.partition(".")[0] for request in server.requests}
    print(
        f"  one rank of {ranks}: {rows:,} rows from {len(shards):,} shards, "
        f"{len(server.requests):,} more requests, done at {time.perf_counter() - began:.2f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=10_000)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--no-pattern", action="store_true", help="measure the manifest alone")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Server(folder, latency=0.02) as server:
        write_set(Path(folder), arguments.shards)
        measure(server, "set.aiomanifest", arguments.ranks)
        if not arguments.no_pattern:
            measure(server, f"{{00000..{arguments.shards - 1:05}}}.tar", arguments.ranks)


if __name__ == "__main__":
    main()
