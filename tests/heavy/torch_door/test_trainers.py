import subprocess
import sys
from pathlib import Path

import pytest

from tests.heavy.ranks import run_two_ranks

pytestmark = pytest.mark.timeout(300)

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
    return run_two_ranks("tests.heavy.torch_door.trainers", folder, *TRAINERS)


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


def test_accelerates_prepare_warns_that_it_replaces_the_loader(reports):
    assert ["replaces this loader" in report["warned"] for report in reports] == [True, True]
