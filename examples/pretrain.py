"""Pretrain a tiny language model on three corpora, get killed on 2 ranks, and finish on 3.

pip install torch transformers pyarrow
python examples/pretrain.py

The text is Python's standard library, and the tokenizer is GPT-2's, which is downloaded once.
It starts torchrun twice, on this machine alone. Copy ``make_loader`` and ``train``.
"""

import hashlib
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from tokenizers import Tokenizer
from torch.nn.parallel import DistributedDataParallel

import aioloader as al

WEIGHTS = {"asyncio": 0.6, "email": 0.3, "json": 0.1}
LENGTH, GLOBAL_BATCH = 64, 6
STEPS, SAVE_EVERY, KILL_AT = 20, 5, 12
END_OF_TEXT = 50256


def make_loader(folder: Path, rank: int = 0, world_size: int = 1) -> al.DataLoader:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def tokenize(sample: dict) -> dict:
        ids = [*tokenizer.encode(sample["text"]).ids, END_OF_TEXT]
        return {"input_ids": ids, "labels": ids}

    def corpus(name: str):
        texts = al.read_parquet(folder / f"{name}.parquet", columns=["text"])
        return texts.map(tokenize).cache(folder / "tokens").pack(LENGTH)

    data = al.mix({name: corpus(name) for name in WEIGHTS}, WEIGHTS)
    return al.DataLoader(
        data,
        batch_size=GLOBAL_BATCH // world_size,
        shuffle=True,
        num_workers=1,
        rank=rank,
        world_size=world_size,
        to_device="cpu",
    )


def make_model() -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=END_OF_TEXT + 1, num_hidden_layers=1, **sizes))


def digests(batch: dict) -> list[str]:
    """Return a short name for each row, to compare runs by."""
    rows = torch.cat([batch[name] for name in ("input_ids", "labels", "position_ids")], dim=1)
    return [hashlib.sha256(row.numpy().tobytes()).hexdigest()[:16] for row in rows]


def train(folder: Path, kill_at: int) -> None:
    """Be one rank: go on from the checkpoint if there is one, up to the last step."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    meeting = (folder / f"meeting-of-{ranks}").as_uri()
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=ranks)
    model, loader = make_model(), make_loader(folder, rank, ranks)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    path, log = folder / "checkpoint.pt", []
    if path.exists():
        checkpoint = torch.load(path)
        log = checkpoint["log"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])

    parallel = DistributedDataParallel(model)
    with loader:
        for step, batch in enumerate(loader, len(log) + 1):  # A mix never ends by itself.
            # The batch's position_ids and use_cache keep the documents of a row apart.
            loss = parallel(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

            shares = [None] * ranks
            dist.all_gather_object(shares, digests(batch))
            log.append({"loss": loss.item(), "rows": sorted(row for one in shares for row in one)})
            if step % SAVE_EVERY == 0 and rank == 0:  # The loader's state is alike on all ranks.
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**states, "log": log}, path.with_suffix(".new"))
                path.with_suffix(".new").replace(path)
            if (step, rank) == (kill_at, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            if step == STEPS:
                break
    dist.barrier()
    dist.destroy_process_group()


def write_data(folder: Path) -> None:
    """Write each package of the standard library as a corpus, a paragraph to a document."""
    Tokenizer.from_pretrained("openai-community/gpt2").save(str(folder / "tokenizer.json"))
    for name in WEIGHTS:
        paths = sorted(Path(sysconfig.get_path("stdlib"), name).glob("*.py"))
        texts = [text for path in paths for text in path.read_text("utf-8").split("\n\n")]
        pq.write_table(pa.table({"text": texts}), folder / f"{name}.parquet")


def torchrun(folder: Path, ranks: int, kill_at: int = 0) -> list[dict]:
    """Run one job, and return the log of steps in the checkpoint that it leaves."""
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
    return torch.load(folder / "checkpoint.pt")["log"]


def main(folder: Path) -> None:
    write_data(folder)
    log = torchrun(folder, ranks=2, kill_at=KILL_AT)
    print(f"2 ranks: killed at step {KILL_AT}. The last checkpoint is of step {len(log)}.")
    log = torchrun(folder, ranks=3)
    print(f"3 ranks: resumed, and finished at step {len(log)}.")
    print(f"The loss went from {log[0]['loss']:.1f} to {log[-1]['loss']:.1f}.")

    with make_loader(folder) as loader:
        pairs = zip(log, loader, strict=False)
        same = sum(step["rows"] == sorted(digests(batch)) for step, batch in pairs)
        print("Rows by corpus:", {name: one.rows for name, one in loader.stats().sources.items()})
    print(f"{same} of {STEPS} steps had the rows of one process that was never killed.")
    sys.exit(0 if same == STEPS else "The resume was not exact.")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        train(Path(sys.argv[1]), kill_at=int(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
