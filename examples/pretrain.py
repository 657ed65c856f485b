"""Pretrain a tiny language model on streamed shards, get killed on 2 ranks, and finish on 3.

pip install ".[transformers,remote,zstd]"
python examples/pretrain.py

The corpora are packages of Python's standard library, served as ``.jsonl.zst`` shards with no
index. The tokenizer is GPT-2's, which is downloaded once. It starts torchrun twice, on this machine
alone. Copy ``make_loader`` and ``train``.
"""

import functools
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections import Counter
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
import torch.distributed as dist
from tokenizers import Tokenizer
from torch.nn.parallel import DistributedDataParallel

import aioloader as al

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

WEIGHTS = {"asyncio": 0.7, "email": 0.3}
DOCUMENTS = {"asyncio": 120, "email": 48}
SHARDS = 6
LENGTH, GLOBAL_BATCH = 32, 6
SAVE_EVERY, KILL_AT = 5, 12
END_OF_TEXT = 50256


def is_good(sample: dict) -> bool:
    """Be the quality filter: keep documents of a useful length."""
    return 40 <= len(sample["text"]) <= 400


def tokenize(tokenizer: Tokenizer, sample: dict) -> dict:
    ids = [*tokenizer.encode(sample["text"]).ids, END_OF_TEXT]
    # Only this example needs "places", which numbers every token so that it can be counted.
    places = [1000 * sample["id"] + place for place in range(len(ids))]
    return {"input_ids": ids, "labels": ids, "places": places}


def make_loader(folder: Path, url: str, rank: int, world_size: int) -> al.DataLoader:
    to_tokens = functools.partial(tokenize, Tokenizer.from_file(str(folder / "tokenizer.json")))

    def corpus(name: str):
        texts = al.read_jsonl(f"{url}/{name}-{{0..{SHARDS - 1}}}.jsonl.zst", stream=True)
        return texts.filter(is_good).map(to_tokens).pack(LENGTH)

    # Without max_epochs the mix is endless, and the job stops after a number of steps.
    corpora = {name: corpus(name) for name in WEIGHTS}
    data = al.mix(corpora, WEIGHTS, max_epochs=dict.fromkeys(WEIGHTS, 1))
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


def all_gather(own: object) -> list:
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, own)
    return everyones


def train(folder: Path, url: str, kill_at: int) -> None:
    """Be one rank: go on from the checkpoint if there is one, up to the end of the data."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    meeting = (folder / f"meeting-of-{ranks}").as_uri()
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=ranks)
    model, loader = make_model(), make_loader(folder, url, rank, ranks)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    path, log = folder / "checkpoint.pt", []
    if path.exists():
        checkpoint = torch.load(path)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        loader.load_state_dict(checkpoint["loader"])
        log = checkpoint["log"]

    def save() -> None:
        # Each rank knows only its own place. Merged, the places load on any number of ranks.
        merged = al.merge_states(all_gather(loader.state_dict()))
        if rank == 0:
            states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**states, "loader": merged, "log": log}, path.with_suffix(".new"))
            path.with_suffix(".new").replace(path)

    parallel = DistributedDataParallel(model)
    stand_in = torch.zeros((1, 2), dtype=torch.int64)
    with loader:
        batches = iter(loader)
        while True:
            batch = next(batches, None)
            if not any(all_gather(batch is not None)):
                break
            if batch is None:
                # Shares of finite data differ in length. A rank that has run out adds no gradient.
                loss, report = 0 * parallel(input_ids=stand_in, labels=stand_in).loss, None
            else:
                places = batch.pop("places")[batch["segment_ids"] > 0].tolist()
                # The batch's position_ids and use_cache keep the documents of a row apart.
                loss = parallel(**batch).loss
                report = {"loss": loss.item(), "places": places}
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

            log.append([one for one in all_gather(report) if one])
            if len(log) % SAVE_EVERY == 0:
                save()
            if (len(log), rank) == (kill_at, 1):
                os.kill(os.getpid(), signal.SIGKILL)
        save()
    dist.barrier()
    dist.destroy_process_group()


def write_shards(folder: Path) -> list[dict]:
    """Write the first paragraphs of each package as a corpus, and return all those documents."""
    documents: list[dict] = []
    for name, count in DOCUMENTS.items():
        paths = sorted(Path(sysconfig.get_path("stdlib"), name).glob("*.py"))
        texts = [text for path in paths for text in path.read_text("utf-8").split("\n\n")]
        own = [{"id": n, "text": text} for n, text in enumerate(texts[:count], len(documents))]
        for shard in range(SHARDS):
            lines = "".join(f"{json.dumps(document)}\n" for document in own[shard::SHARDS])
            (folder / f"{name}-{shard}.jsonl.zst").write_bytes(zstd.compress(lines.encode()))
        documents += own
    return documents


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def torchrun(folder: Path, url: str, ranks: int, kill_at: int = 0) -> list[list[dict]]:
    """Run one job, and return the log of steps in the checkpoint that it leaves."""
    # The ranks meet through files and talk over 127.0.0.1, so no port faces the network.
    loopback = "lo" if sys.platform == "linux" else "lo0"
    settings = {"GLOO_SOCKET_IFNAME": loopback, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
        *(f"--rdzv-endpoint={folder}/job-of-{ranks}", f"--log-dir={folder}/logs"),
        *(__file__, str(folder), url, str(kill_at)),
    ]
    job = subprocess.run(command, env=os.environ | settings, stderr=subprocess.PIPE, text=True)
    if not ("SIGKILL" in job.stderr if kill_at else job.returncode == 0):
        sys.exit(f"The job on {ranks} ranks did not end as planned:\n{job.stderr}")
    return torch.load(folder / "checkpoint.pt")["log"]


def main(folder: Path) -> None:
    tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.save(str(folder / "tokenizer.json"))
    documents = write_shards(folder)
    handler = functools.partial(QuietHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        log = torchrun(folder, url, ranks=2, kill_at=KILL_AT)
        print(f"2 ranks: killed at step {KILL_AT}. The last checkpoint is of step {len(log)}.")
        log = torchrun(folder, url, ranks=3)
        print(f"3 ranks: resumed, and finished at step {len(log)}.")
        server.shutdown()
    print(f"The loss went from {log[0][0]['loss']:.1f} to {log[-1][0]['loss']:.1f}.")

    good = list(filter(is_good, documents))
    expected = Counter(place for one in good for place in tokenize(tokenizer, one)["places"])
    trained = Counter(place for step in log for report in step for place in report["places"])
    once = sum(trained[place] == 1 for place in expected)
    print(f"The filter kept {len(good)} of {len(documents)} documents.")
    print(f"{once} of their {len(expected)} tokens were trained on exactly once.")
    sys.exit(0 if trained == expected else "The resume was not exact.")


if __name__ == "__main__":
    if len(sys.argv) == 4:
        train(Path(sys.argv[1]), url=sys.argv[2], kill_at=int(sys.argv[3]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
