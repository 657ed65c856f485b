import itertools

import pytest

import aioloader as al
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
def test_each_epoch_has_each_sample_once(name, reports):
    steps = global_batches(reports, name)
    assert steps[:3] != steps[3:6]
    for epoch in (steps[:3], steps[3:6]):
        assert sorted(itertools.chain(*epoch)) == list(range(ROWS))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("lightning_mixed", jobs.mixed),
        ("accelerate_packed", jobs.packed),
        ("transformers_packed", jobs.packed),
        ("transformers_mixed", jobs.mixed),
    ],
)
def test_two_ranks_share_the_packed_and_mixed_rows_of_one(name, data, reports):
    seed = 42 if name.startswith("transformers") else 0
    with al.DataLoader(data(), 8, True, seed=seed, num_workers=0) as loader:
        batches = itertools.islice(itertools.chain(loader, loader), 6)
        assert global_batches(reports, name) == [sorted(batch["id"]) for batch in batches]


def test_every_resumed_run_goes_on_exactly(reports):
    for runs in (runs for report in reports for runs in report.values()):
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


@pytest.mark.parametrize(("name", "options"), [("packed", {}), ("mixed", {"max_steps": 6})])
def test_transformers_resumes_packed_and_mixed_rows_on_one_rank(
    name, options, reports, folder, tmp_path
):
    data, resume = getattr(jobs, name)(), folder / name / "checkpoint-1"
    seen = jobs.column(jobs.train(tmp_path, data, 8, resume=resume, **options))
    assert list(map(sorted, seen)) == global_batches(reports, f"transformers_{name}")[1:]


def test_evaluation_has_each_sample_once_and_in_order(reports):
    expected = [list(range(count)) for count in (1, 5, 16, ROWS)]
    for report in reports:
        assert report["transformers"]["predicted"] == [*expected, jobs.column(jobs.Stream())]
        assert report["accelerate"]["gathered"] == list(range(ROWS))
        assert report["transformers_packed"]["predicted"] == list(range(0, 2 * ROWS, 2))
        assert report["accelerate_packed"]["gathered"] == list(range(0, 2 * ROWS, 2))


@pytest.mark.parametrize("name", ["accelerate", "accelerate_packed"])
def test_accelerate_steps_on_an_epochs_last_batch(name, reports):
    assert [report[name]["synced"] for report in reports] == [[False, True, True] * 2] * 2
