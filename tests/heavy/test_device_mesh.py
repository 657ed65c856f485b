"""A checkpoint of a sharded model and its loader is saved on one mesh, and resumed on another.

Run as a module, this file is one rank of the job.
"""

import itertools
import json
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import aioloader as al
from tests.heavy.ranks import report, run_ranks

DOCUMENTS, TOKENS, SAVED_AT = 60, 3, 4


class AllRanks:
    """Stands for the loader in a checkpoint, as in the guide to training loops."""

    def __init__(self, loader, group):
        self.loader, self.group = loader, group

    def state_dict(self):
        states = [None] * self.group.size()
        torch.distributed.all_gather_object(states, self.loader.state_dict(), self.group)
        return al.merge_states(states)

    def load_state_dict(self, state):
        self.loader.load_state_dict(state)


def tokenize(row):
    return {"input_ids": [TOKENS * row["id"] + at + 1 for at in range(TOKENS)]}


def run(folder, shape, resumes):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    dp = mesh["dp"]
    values = torch.zeros(6) if resumes else torch.arange(6.0)
    weight = distribute_tensor(values, mesh, [Replicate(), Shard(0)])
    data = al.read_jsonl(folder / "*.jsonl", stream=True).map(tokenize).pack(4)
    place = {"rank": dp.get_local_rank(), "world_size": dp.size()}
    with al.DataLoader(data, 1, True, num_workers=0, **place) as loader:
        checkpoint = {"weight": weight, "loader": AllRanks(loader, dp.get_group())}
        fresh_keys = list(loader.state_dict())
        if resumes:
            dcp.load(checkpoint, checkpoint_id=folder / "checkpoint")
        batches = itertools.islice(loader, None if resumes else SAVED_AT)
        tokens = [int(token) for batch in batches for token in batch["input_ids"].flat if token]
        if not resumes:
            dcp.save(checkpoint, checkpoint_id=folder / "checkpoint")
    return {"tokens": tokens, "weight": weight.full_tensor().tolist(), "keys": fresh_keys}


@pytest.mark.timeout(300)
def test_two_by_two_ranks_resume_as_three_by_one_with_every_token_once(tmp_path):
    for file in range(5):
        lines = [json.dumps({"id": number}) + "\n" for number in range(file, DOCUMENTS, 5)]
        (tmp_path / f"{file}.jsonl").write_text("".join(lines))
    before = run_ranks(4, __name__, tmp_path, "save")
    after = run_ranks(3, __name__, tmp_path, "resume")

    assert (before[0], before[2]) == (before[1], before[3])
    tokens = [token for rank in (before[0], before[2], *after) for token in rank["tokens"]]
    assert sorted(tokens) == list(range(1, DOCUMENTS * TOKENS + 1))
    assert all(rank["weight"] == list(range(6)) for rank in after)
    saved = dcp.FileSystemReader(tmp_path / "checkpoint").read_metadata().state_dict_metadata
    assert saved.keys() == {"weight", *(f"loader.{key}" for key in after[0]["keys"])}


if __name__ == "__main__":
    with report() as (top, results):
        is_resuming = sys.argv[2] == "resume"
        results.update(run(top, (3, 1) if is_resuming else (2, 2), is_resuming))
