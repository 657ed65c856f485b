import itertools

import numpy as np
import pytest

import aioloader as al
from tests.heavy import numbered
from tests.heavy.numbered import ROWS
from tests.heavy.ranks import run_two_ranks
from tests.heavy.trainers import jobs, two_ranks

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    return run_two_ranks(two_ranks.__name__, folder)


@pytest.fixture(scope="module")
def reports(ranks):
    return [rank["runs"] for rank in ranks]


def global_batches(reports, name):
    steps = zip(*(report[name]["unbroken"] for report in reports), strict=True)
    return [sorted(first + second) for first, second in steps]


@pytest.mark.parametrize("name", ["transformers", "accelerate"])
def test_each_epoch_has_each_sample_once(name, reports):
    steps = global_batches(reports, name)
    assert steps[:3] != steps[3:6]
    for epoch in (steps[:3], steps[3:6]):
        assert sorted(itertools.chain(*epoch)) == list(range(ROWS))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("accelerate_packed", numbered.packed),
        ("transformers_packed", numbered.packed),
        ("transformers_mixed", numbered.mixed),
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


@pytest.mark.parametrize("batch_size", [8, 3, 20])
def test_transformers_resumes_two_ranks_on_one(batch_size, reports, folder, tmp_path):
    resume = folder / "trainer" / "checkpoint-1"
    seen = jobs.column(jobs.train(tmp_path, numbered.rows(), batch_size, resume=resume))
    steps = global_batches(reports, "transformers")
    assert sorted(itertools.chain(*seen)) == sorted(itertools.chain(*steps[1:]))
    assert batch_size != 8 or list(map(sorted, seen)) == steps[1:]


@pytest.mark.parametrize(("name", "options"), [("packed", {}), ("mixed", {"max_steps": 6})])
def test_transformers_resumes_packed_and_mixed_rows_on_one_rank(
    name, options, reports, folder, tmp_path
):
    data, resume = getattr(numbered, name)(), folder / name / "checkpoint-1"
    seen = jobs.column(jobs.train(tmp_path, data, 8, resume=resume, **options))
    assert list(map(sorted, seen)) == global_batches(reports, f"transformers_{name}")[1:]


def test_evaluation_has_each_sample_once_and_in_order(reports):
    expected = [list(range(count)) for count in (1, 5, 16, ROWS)]
    for report in reports:
        assert report["transformers"]["predicted"] == [*expected, jobs.column(numbered.Stream())]
        assert report["accelerate"]["gathered"] == list(range(ROWS))
        assert report["transformers_packed"]["predicted"] == list(range(0, 2 * ROWS, 2))
        assert report["accelerate_packed"]["gathered"] == list(range(0, 2 * ROWS, 2))


@pytest.mark.parametrize("name", ["accelerate", "accelerate_packed"])
def test_accelerate_steps_on_an_epochs_last_batch(name, reports):
    assert [report[name]["synced"] for report in reports] == [[False, True, True] * 2] * 2


@pytest.mark.parametrize("sized_by", ["length", "accumulated", "split batches", "counted", "fixed"])
def test_a_schedule_has_the_curve_that_it_has_under_torchs_loader(sized_by, ranks):
    for rank in ranks:
        theirs, ours = rank["schedules"][sized_by]
        assert ours == theirs
        assert ours[0] > ours[-1] > 0


@pytest.mark.parametrize("script", ["plain", "warm-up", "max steps", "accumulated"])
def test_the_no_trainer_scripts_keep_their_curve(script, ranks):
    for rank in ranks:
        theirs, ours = rank["examples"][script]
        assert ours == theirs
        assert len(ours["rates"]) == 2 * ours["len"] == 12


def test_a_scheduler_sized_for_all_ranks_must_be_prepared(ranks):
    assert all("Pass the scheduler to prepare" in rank["unprepared_scheduler"] for rank in ranks)


@pytest.mark.parametrize("data", ["in order", "shuffled", "packed"])
def test_metrics_gathered_in_training_have_no_repeats(data, ranks):
    for seen in (rank["gathered_in_training"][data] for rank in ranks):
        assert sorted(seen["ids"]) == sorted(seen["objects"]) == list(range(11))
        assert seen["means"] == [2, 2]
        assert seen["inner"] == [[0, 1, 2]]


def test_no_repeated_sample_counts_in_the_evaluations_loss(ranks, tmp_path):
    def mean_square(count):
        return np.mean(np.square(range(count)))

    alone = jobs.new_trainer(tmp_path, None, 4, jobs.new_model())
    tokens = [alone.evaluate(two_ranks.sentences(count))["eval_loss"] for count in (3, 4)]
    for losses in (rank["losses"] for rank in ranks):
        assert losses["indexed"] == pytest.approx(list(map(mean_square, two_ranks.EVALUATED)))
        assert losses["stream"] == pytest.approx(mean_square(ROWS))
        assert losses["objects"] == pytest.approx(mean_square(5))
        assert losses["tokens"] == pytest.approx(tokens)


@pytest.mark.parametrize(
    ("name", "sizes"), [("even", [6, 6]), ("trainer", [6, 6]), ("uneven", [6, 5])]
)
def test_unshuffled_batches_are_of_one_size_under_even_batches(name, sizes, ranks):
    shares = [list(itertools.chain(*rank["unshuffled"][name])) for rank in ranks]
    assert list(map(len, shares)) == sizes
    assert set(itertools.chain(*shares)) == set(range(11))


def test_an_evaluation_sampler_that_differs_by_rank_is_refused(ranks):
    assert all("another order on each rank" in rank["samplers"] for rank in ranks)


def test_packed_rows_are_refused_under_context_parallelism(ranks):
    messages = [message for rank in ranks for message in rank["context"]]
    assert ["Context parallelism drops" in message for message in messages] == [True] * 4


def test_tensor_parallel_ranks_predict_each_sample_once(ranks, tmp_path):
    alone = jobs.new_trainer(tmp_path, None, 4, jobs.new_model())
    for found in (rank["tensor"] for rank in ranks):
        assert found["labels"] == [one["labels"].tolist() for one in two_ranks.sentences(10)]
        assert found["packed"] == 4
        assert found["loss"] == pytest.approx(alone.evaluate(two_ranks.sentences(3))["eval_loss"])
        assert found["gathered"] == [[index, f"row {index}"] for index in range(10)]
        assert found["afterwards"] == [1, 1]
