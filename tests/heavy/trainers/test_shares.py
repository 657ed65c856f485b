"""Under every trainer, ranks that read their own shares resume on any ranks, and never hang."""

import itertools

import accelerate
import pytest

import aioloader as al
from aioloader.accelerate import train_loader
from tests.heavy.lightning_trainer.jobs import checkpoints, train
from tests.heavy.numbered import ROWS, packed, rows
from tests.heavy.ranks import run_ranks
from tests.heavy.trainers import jobs, shares
from tests.heavy.trainers.shares import KEPT, SAVED_AT, STEPS, TAKEN, TRAINERS, flat

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shares")
    shares.write_corpus(folder)
    return folder


@pytest.fixture(scope="module")
def two(folder):
    return run_ranks(2, shares.__name__, folder, "start")


@pytest.fixture(scope="module")
def three(two, folder):
    return run_ranks(3, shares.__name__, folder, "resume")


def before_the_checkpoint(two, job):
    return flat(batch for rank in two for batch in rank["unbroken"][job][:SAVED_AT])


def test_the_same_ranks_go_on_as_the_unbroken_run(two):
    for rank in two:
        assert len(rank["unbroken"]) == 6
        for job, batches in rank["unbroken"].items():
            assert len(batches) == STEPS, job
            assert rank["resumed"][job] == batches[SAVED_AT:], job


@pytest.mark.parametrize("trainer", TRAINERS)
def test_three_ranks_repeat_no_token_and_finish_an_epoch_in_equal_steps(trainer, two, three):
    job = f"{trainer} repeated"
    after = flat(batch for rank in three for batch in rank["resumed"][job])
    tokens = before_the_checkpoint(two, job) + after
    assert len(set(tokens)) == len(tokens) == 4 * (2 * SAVED_AT + 3 * (STEPS - SAVED_AT))

    job = f"{trainer} taken"
    assert [len(rank["resumed"][job]) for rank in three] == [3] * 3
    after = flat(batch for rank in three for batch in rank["resumed"][job])
    assert not set(after) & set(before_the_checkpoint(two, job))
    assert len(set(after)) >= TAKEN - 4 * SAVED_AT


@pytest.mark.parametrize("trainer", TRAINERS)
def test_one_rank_goes_on_with_all_that_two_left_of_the_corpus(trainer, two, folder, monkeypatch):
    job, everything = f"{trainer} repeated", [3 * number + at for number in KEPT for at in range(3)]
    before = before_the_checkpoint(two, job)
    monkeypatch.setattr(shares, "STEPS", SAVED_AT + -(-(len(everything) - len(before)) // 4))
    after = flat(TRAINERS[trainer](shares.DATA["repeated"](folder), folder / job, True))
    assert sorted((before + after)[: len(everything)]) == everything


@pytest.mark.parametrize("trainer", TRAINERS)
def test_finite_shares_are_refused_with_the_ways_out(trainer, two):
    for found, kind in itertools.product(two, ["stream", "packed", "mix"]):
        message = found["finite"][f"{trainer} {kind}"]
        assert all(words in message for words in ("hang", "repeat()", "take(", 'shard_by="row"'))
    by_row = flat(batch for rank in two for batch in rank["finite"][f"{trainer} by row"])
    assert len(set(by_row)) == 2 * STEPS * 4


def test_evaluation_has_each_sample_of_a_finite_stream_once(two):
    first, second = (rank["evaluated"] for rank in two)
    assert sorted(first["validated"] + second["validated"]) == KEPT
    assert sorted(first["predicted"] + second["predicted"]) == KEPT
    for found in (first, second):
        assert sorted(found["accelerate"]) == sorted(found["transformers"]) == KEPT
        assert "hang" in found["validated by block"]


def test_metrics_gathered_in_training_leave_out_the_row_that_evens_out_the_ranks(two):
    for gathered in (rank["gathered_in_training"] for rank in two):
        assert len(set(gathered)) == len(gathered) == TAKEN


def test_the_parts_of_one_model_all_read_a_finite_stream(two):
    assert two[0]["one_model"] == two[1]["one_model"]
    assert sorted(two[0]["one_model"]) == KEPT


def test_a_merged_state_may_be_loaded_before_lightning_gives_the_ranks(two):
    for rank in two:
        assert rank["loaded_beforehand"] == rank["unbroken"]["lightning repeated"][SAVED_AT:]


def test_accelerate_may_save_on_its_main_process_alone(two):
    for rank in two:
        assert rank["saved_on_main"] == rank["unbroken"]["accelerate repeated"][SAVED_AT:]


def is_odd(row):
    return row["id"] % 2


def twice(row):
    return [row, {"id": row["id"] + 100}]


KINDS = {
    "lazy filter": lambda folder: rows().random_map(lambda row, _: row).filter(is_odd),
    "flat map": lambda folder: rows(ROWS // 2).flat_map(twice),
    "finite mix": lambda folder: al.mix(
        {"a": rows(7), "b": rows(4)}, {"a": 1, "b": 1}, max_epochs={"a": 1, "b": 2}
    ),
    "first rows": lambda folder: packed().repeat().take(13),
    "first rows of a stream": lambda folder: shares.corpus(folder).take(13),
    "packed stream": lambda folder: shares.packed(folder, "1.jsonl"),
}


def two_epochs(data, seed=0):
    with al.DataLoader(data, 4, True, seed=seed, num_workers=0) as loader:
        return [batch["id"].tolist() for _ in range(2) for batch in loader]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_finite_data_trains_and_resumes_under_lightning(kind, folder, tmp_path):
    def run(**options):
        def make():
            return al.DataLoader(KINDS[kind](folder), 4, True, num_workers=0, to_device="cpu")

        return train(make, max_epochs=2, **options).seen

    expected = two_epochs(KINDS[kind](folder))
    saves = [checkpoints(tmp_path, every_n_train_steps=1)]
    assert run(saves=saves) == expected
    for step in (2, len(expected) // 2):
        assert run(resume=tmp_path / f"step={step}.ckpt") == expected[step:]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_finite_data_trains_and_resumes_under_transformers(kind, folder, tmp_path):
    data, options = KINDS[kind](folder), {}
    expected = two_epochs(data, seed=42)
    if "stream" in kind:
        with pytest.raises(ValueError, match="max_steps"):
            jobs.train(tmp_path, data, 4)
        options = {"max_steps": len(expected)}
    assert jobs.column(jobs.train(tmp_path, data, 4, **options)) == expected
    for step in (2, len(expected) // 2):
        resume = tmp_path / f"checkpoint-{step}"
        seen = jobs.train(tmp_path / "again", data, 4, resume=resume, **options)
        assert jobs.column(seen) == expected[step:]
    predicted = jobs.new_trainer(tmp_path, None, 4).predict(data).predictions.tolist()
    with al.DataLoader(data, 4, seed=42, num_workers=0) as loader:
        assert predicted == [one for batch in loader for one in batch["id"].tolist()]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_finite_data_trains_and_resumes_under_accelerate(kind, folder, tmp_path):
    def run(resumes):
        accelerator, seen = accelerate.Accelerator(cpu=True), []
        with train_loader(accelerator, KINDS[kind](folder), 4, True, num_workers=0) as loader:
            if resumes:
                accelerator.load_state(tmp_path)
            for batch in itertools.chain(loader, loader):
                seen.append(batch["id"].tolist())
                if len(seen) == 2 and not resumes:
                    accelerator.save_state(tmp_path)
        return seen

    expected = two_epochs(KINDS[kind](folder))
    assert (run(resumes=False), run(resumes=True)) == (expected, expected[2:])
