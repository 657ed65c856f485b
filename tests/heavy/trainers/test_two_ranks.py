import itertools

import pytest

from tests.heavy.ranks import run_two_ranks
from tests.heavy.trainers import jobs
from tests.heavy.trainers.jobs import ROWS

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def reports(folder):
    return run_two_ranks(jobs.__name__, folder)


def global_batches(reports, name):
    steps = zip(*(report[name]["unbroken"] for report in reports), strict=True)
    return [sorted(first + second) for first, second in steps]


@pytest.mark.parametrize("name", ["lightning", "transformers", "accelerate"])
def test_each_epoch_has_each_sample_once_and_a_resumed_run_goes_on_exactly(name, reports):
    steps = global_batches(reports, name)
    assert steps[:3] != steps[3:6]
    for epoch in (steps[:3], steps[3:6]):
        assert sorted(itertools.chain(*epoch)) == list(range(ROWS))
    for report in reports:
        runs = report[name]
        resumed = {int(step): seen for step, seen in runs.items() if step.isdecimal()}
        assert resumed
        assert resumed == {step: runs["unbroken"][step:] for step in resumed}


def test_lightning_resumes_two_ranks_on_one(reports, folder):
    seen = jobs.fit(resume=folder / "steps" / "step=4.ckpt", max_epochs=3)
    assert list(map(sorted, seen)) == global_batches(reports, "lightning")[4:]


@pytest.mark.parametrize("batch_size", [8, 3, 20])
def test_transformers_resumes_two_ranks_on_one(batch_size, reports, folder, tmp_path):
    resume = folder / "trainer" / "checkpoint-1"
    seen = jobs.column(jobs.train(tmp_path, jobs.rows(), batch_size, resume=resume))
    steps = global_batches(reports, "transformers")
    assert sorted(itertools.chain(*seen)) == sorted(itertools.chain(*steps[1:]))
    assert batch_size != 8 or list(map(sorted, seen)) == steps[1:]


def test_evaluation_has_each_sample_once_and_in_order(reports):
    expected = [list(range(count)) for count in (1, 5, 16, ROWS)]
    for report in reports:
        assert report["transformers"]["predicted"] == [*expected, jobs.column(jobs.Stream())]
        assert report["accelerate"]["gathered"] == list(range(ROWS))


def test_accelerate_steps_on_an_epochs_last_batch(reports):
    assert [report["accelerate"]["synced"] for report in reports] == [[False, True, True] * 2] * 2
