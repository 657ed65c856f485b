"""``aioloader.mindspore`` gives what real MindSpore gives, on files that either one wrote."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PIPELINES = 100

pytestmark = pytest.mark.timeout(600)  # The first test waits for the whole report.


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("against")
    command = [
        sys.executable,
        "-m",
        "tests.mindspore_door.against_mindspore",
        folder,
        str(PIPELINES),
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_random_pipelines_on_random_schemas_give_the_same_rows(report):
    outcomes = [report[f"pipeline {seed}"] for seed in range(PIPELINES)]
    assert [outcome for outcome in outcomes if outcome != "same"] == []


def test_long_seeded_orders_are_the_same(report):
    assert report["long_orders"] == "same"


def test_mindspores_transforms_tensors_and_model_work_with_our_datasets(report):
    assert report["with_their_library"] == "same"


def failures(outcomes):
    assert outcomes
    return {name: outcome for name, outcome in outcomes.items() if outcome != "same"}


def test_every_random_transform_varies_by_sample_and_epoch_and_repeats_under_a_seed(report):
    assert failures(report["transforms"]) == {}


def test_random_draws_have_mindspores_odds_wherever_a_map_runs(report):
    assert failures(report["draws"]) == {}


def test_the_other_names_that_scripts_use_work_as_in_mindspore(report):
    assert failures(report["scripts"]) == {}


def test_under_a_key_mindspores_own_code_writes_no_plain_text(tmp_path):
    command = [sys.executable, "-m", "tests.mindspore_door.under_a_key", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert failures(json.loads(done.stdout.splitlines()[-1])) == {}
