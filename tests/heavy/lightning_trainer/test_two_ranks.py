"""On two ranks, a loader takes the trainer's data-parallel ranks, and refuses any others."""

import itertools

import pytest

import aioloader as al
from tests.heavy import numbered
from tests.heavy.lightning_trainer import jobs, on_ranks
from tests.heavy.ranks import run_two_ranks

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def reports(folder):
    return run_two_ranks(on_ranks.__name__, folder)


def on_one_rank(data):
    """Return the batches of two epochs, or the first six of a mix."""
    with jobs.loader_of(data()) as loader:
        return [one["id"].tolist() for one in itertools.islice(itertools.chain(loader, loader), 6)]


def joined(first, second):
    return [sorted(one + other) for one, other in zip(first, second, strict=True)]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("rows", numbered.rows),
        ("packed", numbered.packed),
        ("mixed", numbered.mixed),
        ("stream", numbered.Stream),
    ],
)
def test_two_ranks_share_the_batches_of_one(name, data, reports):
    steps = joined(*(report[name]["unbroken"] for report in reports))
    assert steps == list(map(sorted, on_one_rank(data)))
    assert [report[name]["validated"] for report in reports] == [[0, 0], [1, 1]]


@pytest.mark.parametrize("name", on_ranks.LOADERS)
def test_a_resumed_run_goes_on_exactly_on_each_rank(name, reports):
    for runs in (report[name] for report in reports):
        assert len(runs["unbroken"]) == 6
        assert (runs["3"], runs["4"]) == (runs["unbroken"][3:], runs["unbroken"][4:])


def test_two_ranks_resume_on_one(reports, folder):
    seen = jobs.fit(resume=folder / "rows" / "steps" / "step=4.ckpt", max_epochs=2)
    assert seen == on_one_rank(numbered.rows)[4:]


@pytest.mark.parametrize("name", ["own share", "own share, torch"])
def test_the_own_states_of_two_ranks_are_refused_on_one(name, reports, folder):
    resume = folder / name / "steps" / "step=4.ckpt"
    with pytest.raises(al.StateError, match="each of 2 ranks, but this job has 1"):
        jobs.fit(jobs.Counter, resume=resume, max_epochs=2)


def test_a_loader_that_was_built_beforehand_has_a_share_only_while_the_trainer_runs(reports):
    first, second = (report["built beforehand"] for report in reports)
    assert joined(first["seen"], second["seen"]) == list(
        map(sorted, on_one_rank(numbered.rows)[3:])
    )
    assert "torch.distributed has 2" in first["afterwards"]


def test_the_estimate_counts_the_steps_of_one_rank(reports):
    assert [report["estimated"] for report in reports] == [[6, 6], [6, 6]]


def test_predictions_have_each_sample_once(reports):
    batches = itertools.chain.from_iterable(report["predicted"] for report in reports)
    assert sorted(itertools.chain(*batches)) == list(range(5))


def test_the_trainers_own_ranks_and_a_world_size_of_one_may_be_given(reports):
    for report in reports:
        assert report["given its own"] == report["rows"]["unbroken"][:3]
        assert report["whole"] == on_one_rank(numbered.rows)[:3]


def test_the_halves_of_one_model_get_the_same_batches(reports):
    assert [report["tensor parallel"] for report in reports] == [on_one_rank(numbered.rows)[:3]] * 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("given others", "world_size=4, but the trainer's data-parallel ones are"),
        ("tensor parallel, given others", "ones are rank=0 and world_size=1"),
        ("torch's stream", "Counter is an IterableDataset of torch's"),
        ("no sampler", "use_distributed_sampler=False"),
    ],
)
def test_other_ranks_and_data_that_may_shard_itself_are_refused(name, message, reports):
    assert all(message in report[name] for report in reports)
