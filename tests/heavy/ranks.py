"""Runs a script as the CPU ranks of one job, which meet on the loopback interface."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import torch.distributed


def run_two_ranks(module, folder, *arguments):
    return run_ranks(2, module, folder, *arguments)


def run_ranks(count, module, folder, *arguments):
    """Return what each rank wrote with ``report``."""
    (folder / "store").unlink(missing_ok=True)
    names = [str(rank) for rank in range(count)]
    command = [sys.executable, "-m", module, folder, *arguments]
    shared = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "GROUP_RANK": "0"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"PYTHONPATH": str(Path(__file__).parents[2]), "HF_HUB_OFFLINE": "1"}
    shared |= {"OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in names:
            env = {**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank}
            log = stack.enter_context(open(folder / f"{rank}.log", "w"))
            ranks.append(subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log))
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        for rank, process in enumerate(ranks):
            assert process.wait(280) == 0, (folder / f"{rank}.log").read_text()
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in names]


@contextlib.contextmanager
def report():
    """Join the job as one rank, and yield its folder and a dict to fill for the test."""
    folder, rank, values = Path(sys.argv[1]), int(os.environ["RANK"]), {}
    size = int(os.environ["WORLD_SIZE"])
    # A file in place of the TCP store, which would listen on every interface.
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", rank=rank, world_size=size
    )
    yield folder, values
    (folder / f"rank{rank}.json").write_text(json.dumps(values))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
