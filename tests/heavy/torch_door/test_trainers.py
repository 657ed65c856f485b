import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
TRAINERS = [
    "plain_ddp",
    "trainer",
    "trainer_resumed",
    "fabric",
    "accelerate_prepared",
    "accelerate_sampler",
]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, HERE / "trainers.py", folder, *TRAINERS]
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0", "OMP_NUM_THREADS": "1"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in "01":
            env = {**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank}
            log = stack.enter_context(open(folder / f"{rank}.log", "w"))
            ranks.append(subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log))
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        for rank, process in enumerate(ranks):
            assert process.wait(110) == 0, (folder / f"{rank}.log").read_text()
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize("name", TRAINERS)
def test_two_ranks_train_on_each_sample_once_an_epoch(name, reports):
    first, second = (report[name] for report in reports)
    assert len(first["seen"]) == len(second["seen"]) == 32
    epochs = [first["seen"][at : at + 16] + second["seen"][at : at + 16] for at in (0, 16)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(32))
    assert epochs[0] != epochs[1]
    assert first["weight"] == second["weight"] > 0.5


@pytest.mark.parametrize("name", TRAINERS)
def test_only_accelerates_prepare_bypasses_our_workers(name, reports):
    assert [report[name]["ours"] for report in reports] == [name != "accelerate_prepared"] * 2


def test_the_example_runs(tmp_path):
    example = HERE.parents[2] / "examples" / "torch_migration.py"
    done = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "The same batches as torch: True" in done.stdout
    assert "Resumed with the same 6 batches: True" in done.stdout
