"""Train with DDP on 2 ranks, get killed in mid-epoch, and finish on 3 with each sample used once.

pip install torch
python examples/elastic_ddp.py

It starts torchrun twice, on this machine alone. ``train`` is the part to copy.
"""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import aioloader as al

SAMPLES, FEATURES = 2003, 8
GLOBAL_BATCH = 60
SAVE_EVERY, KILL_AT = 10, 15
PAD = {"id": -1, "x": np.zeros(FEATURES, np.float32), "y": 0.0}


def jitter(sample: dict, rng: np.random.Generator) -> dict:
    return {**sample, "x": sample["x"] + rng.normal(0, 0.1, FEATURES).astype(np.float32)}


def make_loader(folder: Path, rank: int = 0, world_size: int = 1) -> al.DataLoader:
    data = al.read_mindrecord(folder / "train.mindrecord0").random_map(jitter)
    return al.DataLoader(
        data,
        batch_size=GLOBAL_BATCH // world_size,
        shuffle=True,
        num_workers=1,
        rank=rank,
        world_size=world_size,
        padded_sample=PAD,
    )


def make_model() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = torch.nn.Linear(FEATURES, 1)
    return model, torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)


def learn(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: dict) -> torch.Tensor:
    """Take one step, in which fill counts for nothing, and return the ids that it used."""
    ids, x, y = (torch.from_numpy(batch[name]) for name in ("id", "x", "y"))
    errors = (model(x).squeeze(1) - y)[ids >= 0]
    # DDP averages over the ranks, and the loss is the mean over a whole global batch.
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    optimizer.zero_grad()
    (errors.square().sum() * ranks / GLOBAL_BATCH).backward()
    optimizer.step()
    return ids[ids >= 0]


def train(folder: Path, kill_at: int) -> None:
    """Be one rank: go on from the checkpoint if there is one, to the end of the epoch."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    meeting = (folder / f"meeting-of-{ranks}").as_uri()
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=ranks)
    model, optimizer = make_model()
    loader = make_loader(folder, rank, ranks)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    path, step, uses = folder / "checkpoint.pt", 0, torch.zeros(SAMPLES, dtype=torch.int64)
    if path.exists():
        checkpoint = torch.load(path)
        step, uses = checkpoint["step"], checkpoint["uses"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])

    def save() -> None:
        # One file, replaced in one move: the weights and the position can never disagree.
        if rank == 0:  # The loader's state is the same on every rank.
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**states, "step": step, "uses": uses}, path.with_suffix(".new"))
            path.with_suffix(".new").replace(path)

    parallel = DistributedDataParallel(model)
    with loader:
        for batch in loader:
            used = learn(parallel, optimizer, batch).bincount(minlength=SAMPLES)
            dist.all_reduce(used)
            step, uses = step + 1, uses + used
            if step % SAVE_EVERY == 0:
                save()
            if (step, rank) == (kill_at, 1):
                os.kill(os.getpid(), signal.SIGKILL)
    save()
    dist.barrier()
    dist.destroy_process_group()


def write_data(folder: Path) -> None:
    rng = np.random.default_rng(0)
    weights = rng.normal(size=FEATURES)
    with al.MindRecordWriter(folder / "train.mindrecord", shards=2) as writer:
        for at, x in enumerate(rng.normal(size=(SAMPLES, FEATURES)).astype(np.float32)):
            writer.write({"id": at, "x": x, "y": float(x @ weights)})


def torchrun(folder: Path, ranks: int, kill_at: int = 0) -> dict:
    """Run one job, and return the checkpoint that it leaves."""
    # The ranks meet through files and talk over 127.0.0.1, so no port faces the network.
    loopback = "lo" if sys.platform == "linux" else "lo0"
    settings = {"GLOO_SOCKET_IFNAME": loopback, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
        *(f"--rdzv-endpoint={folder}/job-of-{ranks}", f"--log-dir={folder}/logs"),
        *(__file__, str(folder), str(kill_at)),
    ]
    job = subprocess.run(command, env=os.environ | settings, stderr=subprocess.PIPE, text=True)
    if not ("SIGKILL" in job.stderr if kill_at else job.returncode == 0):
        sys.exit(f"The job on {ranks} ranks did not end as planned:\n{job.stderr}")
    return torch.load(folder / "checkpoint.pt")


def main(folder: Path) -> None:
    write_data(folder)
    saved = torchrun(folder, ranks=2, kill_at=KILL_AT)
    print(f"2 ranks: killed at step {KILL_AT}. The last checkpoint is of step {saved['step']}.")
    saved = torchrun(folder, ranks=3)
    print(f"3 ranks: resumed, and finished the epoch at step {saved['step']}.")
    once = int((saved["uses"] == 1).sum())
    print(f"{once} of {SAMPLES} samples were used exactly once.")

    model, optimizer = make_model()
    with make_loader(folder) as loader:
        for batch in loader:
            learn(model, optimizer, batch)
    gap = max((saved["model"][name] - one).abs().max() for name, one in model.state_dict().items())
    print(f"The weights are within {gap:.0e} of those of one process that was never killed.")
    sys.exit(0 if once == SAMPLES and gap < 1e-4 else "The resume was not exact.")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        train(Path(sys.argv[1]), kill_at=int(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
