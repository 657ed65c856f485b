"""``torch.distributed.checkpoint`` resumes every kind of data. It loads only a fresh state's keys.

Run as a module, this file is one rank of the job.
"""

import itertools
import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import aioloader as al
from tests.heavy.ranks import report, run_two_ranks
from tests.order import stored_jobs
from tests.promises.kit import local

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

STORED = json.loads((Path(__file__).parents[1] / "golden" / "jobs-v2.json").read_text())


class Sparse(al.IterableDataset):
    """A stream whose own state gains keys as it goes, and holds a tensor."""

    def __init__(self):
        self.state = {}

    def __iter__(self):
        for row in range(int(self.state.get("next", 0)), 40):
            self.state = {"next": torch.tensor(row + 1), row: [{"seen": True}]}
            yield row
        self.state = {}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


OTHER_JOBS = {
    "stream with a state": lambda: (Sparse(), {"batch_size": 3}),
    "filtered stream": lambda: (Sparse().filter(lambda row: row % 3), {"batch_size": 3}),
    "own sampler": lambda: (range(40), {"batch_size": 3, "sampler": range(39, 0, -1)}),
}


def loader_of(name, folder):
    data, options = OTHER_JOBS[name]() if name in OTHER_JOBS else stored_jobs.make_job(name, folder)
    place = {} if name == "own sampler" else {"rank": torch.distributed.get_rank(), "world_size": 2}
    return local(data, **place, **options)


def take(batches, count):
    return [stored_jobs.ids_of(batch) for batch in itertools.islice(batches, count)]


def save_and_resume(name, folder, steps):
    """Return the batches that follow a checkpoint, in an unbroken run and in a resumed one."""
    checkpoint = folder / f"{name} {steps}"
    with loader_of(name, folder) as loader:
        take(batches := iter(loader), steps)
        dcp.save({"loader": loader}, checkpoint_id=checkpoint)
        unbroken = take(batches, 3) or take(loader, 3)
    with loader_of(name, folder) as loader:
        dcp.load({"loader": loader}, checkpoint_id=checkpoint)
        resumed = take(loader, 3)
    keys = sorted(dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata)
    return unbroken, resumed, keys


def test_two_ranks_resume_exactly_from_the_start_the_middle_and_the_end(tmp_path):
    stored_jobs.write_files(tmp_path)
    ranks = run_two_ranks(__name__, tmp_path)
    assert len(ranks[0]) == 3 * (len(STORED) + len(OTHER_JOBS))
    for results in ranks:
        for name, (unbroken, resumed, _) in results.items():
            assert unbroken, name
            assert resumed == unbroken, name
        assert len({tuple(keys) for _, _, keys in results.values()}) == 1
    assert ranks[0]["mix of packs 2"][0] != ranks[1]["mix of packs 2"][0]


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("name", STORED)
def test_an_older_checkpoint_resumes_exactly_or_is_refused_and_converted(tmp_path, name, partial):
    state, ranks = STORED[name].values()
    stored_jobs.write_files(tmp_path)
    dcp.save({"loader": state}, checkpoint_id=(checkpoint := tmp_path / "checkpoint"))
    planner = dcp.DefaultLoadPlanner(allow_partial_load=partial)
    with stored_jobs.loader_of(name, tmp_path, 1) as loader:
        if state["version"] == 1:
            dcp.load({"loader": loader}, checkpoint_id=checkpoint, planner=planner)
        else:
            with pytest.raises(
                (al.StateError, dcp.CheckpointException), match=r"left keys|Missing"
            ):
                dcp.load({"loader": loader}, checkpoint_id=checkpoint, planner=planner)
            dcp_to_torch_save(checkpoint, tmp_path / "whole.pt")
            loader.load_state_dict(torch.load(tmp_path / "whole.pt")["loader"])
        assert take(loader, 7) == ranks[1][0]


if __name__ == "__main__":
    with report() as (top, results):
        for job, count in itertools.product([*STORED, *OTHER_JOBS], (0, 2, 30)):
            results[f"{job} {count}"] = save_and_resume(job, top, count)
