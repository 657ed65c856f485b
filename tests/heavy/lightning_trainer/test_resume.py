"""Every checkpoint of a run resumes to the batches that the run went on with."""

import itertools
import pickle

import lightning
import pytest
import torch

import aioloader as al
from tests.heavy.lightning_trainer.jobs import (
    Counter,
    Module,
    Peek,
    SaveInside,
    checkpoints,
    fit,
    loader_of,
    new_trainer,
    saved_steps,
    train,
)
from tests.heavy.numbered import ROWS, Stream, mixed, packed, rows

SAVES = {
    "step": {"every_n_train_steps": 1},
    "epoch": {"save_on_train_epoch_end": True},
    "validation": {"save_on_train_epoch_end": False},
}
RUNS = {
    "epochs": {"max_epochs": 3},
    "steps": {"max_steps": 9},
    "reloaded": {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1},
    "steps, reloaded": {"max_steps": 9, "reload_dataloaders_every_n_epochs": 1},
    "short epochs": {"max_steps": 6, "limit_train_batches": 2},
}
RUNS["short epochs, reloaded"] = RUNS["short epochs"] | {"reload_dataloaders_every_n_epochs": 1}


def epochs_of(data, steps):
    loader = al.DataLoader(data(), 8, data is not Stream, num_workers=0)
    epochs = (itertools.islice(loader, steps) for _ in range(3))
    return [batch["id"].tolist() for batch in itertools.chain.from_iterable(epochs)]


@pytest.mark.parametrize(
    ("data", "run"),
    [
        *itertools.product([rows, Stream], RUNS),
        (packed, "epochs"),
        (packed, "steps, reloaded"),
        (mixed, "short epochs"),
        (mixed, "short epochs, reloaded"),
    ],
)
@pytest.mark.parametrize("save", SAVES)
def test_a_checkpoint_resumes_exactly(data, run, save, tmp_path):
    options = RUNS[run]
    unbroken = fit(data, saves=[checkpoints(tmp_path, **SAVES[save])], **options)
    assert unbroken == epochs_of(data, options.get("limit_train_batches"))
    steps = saved_steps(tmp_path)
    assert len(steps) >= 3
    for step in steps[:-1][:4]:
        resumed = fit(data, resume=tmp_path / f"step={step}.ckpt", **options)
        assert resumed == unbroken[step:], step


@pytest.mark.parametrize("data", [rows, Stream])
def test_a_run_that_max_steps_stopped_goes_on_in_its_epoch(data, tmp_path):
    first = fit(data, saves=[checkpoints(tmp_path, save_on_train_epoch_end=True)], max_steps=4)
    rest = fit(data, resume=tmp_path / "step=4.ckpt", max_steps=9)
    assert first + rest == epochs_of(data, None)


@pytest.mark.parametrize("data", [rows, Stream])
def test_a_checkpoint_from_inside_a_step_has_that_batch_again(data, tmp_path):
    saves = [SaveInside(tmp_path / "inside.ckpt", 4), checkpoints(tmp_path)]
    unbroken = fit(data, saves=saves, max_epochs=2)
    assert fit(data, resume=tmp_path / "inside.ckpt", max_epochs=2) == unbroken[4:]


def test_the_users_own_choice_of_epoch_wins_and_the_loader_still_pickles():
    data = al.Subset([{"id": index} for index in range(ROWS)], range(ROWS))
    loader = al.DataLoader(data, 8, True, num_workers=0, to_device="cpu")
    loader.set_epoch(1)
    module = train(lambda: loader, max_epochs=1)
    assert module.seen == epochs_of(rows, None)[3:6]
    assert pickle.loads(pickle.dumps(loader)).state_dict()["epoch"] == 2
    loader.close()


@pytest.mark.parametrize("save", ["step", "epoch"])
@pytest.mark.parametrize("data", [rows, packed, mixed])
@pytest.mark.parametrize("is_kept", [False, True])
def test_a_run_that_asks_for_the_estimate_resumes_exactly(data, save, is_kept, tmp_path):
    def run(**more):
        kept = loader_of(data())
        make = (lambda: kept) if is_kept else (lambda: loader_of(data()))
        limits = {"max_epochs": 3, "limit_train_batches": 3 if data is mixed else 1.0}
        with kept:
            return train(make, estimates_in="configure_optimizers", **limits, **more)

    unbroken = run(saves=[checkpoints(tmp_path, **SAVES[save])])
    for step in saved_steps(tmp_path)[1:3][: 1 + (save == "step")]:
        resumed = run(resume=tmp_path / f"step={step}.ckpt")
        assert (resumed.seen, resumed.estimate) == (unbroken.seen[step:], 9), step


@pytest.mark.parametrize("batch_size", [2, 3, 11])
def test_a_resume_with_another_global_batch_finishes_the_epoch(batch_size, tmp_path):
    first = fit(rows, 4, saves=[checkpoints(tmp_path, **SAVES["step"])], max_epochs=1)[:3]
    make = lambda: loader_of(rows(), batch_size)  # noqa: E731
    resumed = train(make, resume=tmp_path / "step=3.ckpt", max_epochs=1)
    assert sorted(itertools.chain(*first, *resumed.seen)) == list(range(ROWS))
    assert resumed.validations == 1


def test_short_epochs_of_a_stream_with_a_state_lose_no_sample(tmp_path):
    options = {"max_epochs": 3, "limit_train_batches": 2}
    endless = lambda: Counter(count=1000)  # noqa: E731
    unbroken = fit(endless, 1, saves=[checkpoints(tmp_path)], **options)
    assert unbroken == [[number] for number in range(6)]
    assert fit(endless, 1, resume=tmp_path / "step=2.ckpt", **options) == unbroken[2:]


def two_sources(size):
    return al.mix({"a": rows(100), "b": rows(size)}, {"a": 1, "b": 1})


@pytest.mark.parametrize("save", ["step", "epoch"])
def test_a_mix_that_does_not_fit_its_checkpoint_is_refused(save, tmp_path):
    options = {"max_epochs": 2, "limit_train_batches": 2}
    fit(lambda: two_sources(30), saves=[checkpoints(tmp_path, **SAVES[save])], **options)
    with pytest.raises(al.StateError, match="30"):
        fit(lambda: two_sources(31), resume=tmp_path / "step=2.ckpt", **options)


def test_a_reloaded_mix_that_does_not_fit_is_refused_unless_it_is_told_to_start_anew():
    def run(starts_anew):
        sizes = itertools.count(30)

        def make():
            loader = loader_of(two_sources(next(sizes)))
            if starts_anew:
                loader.load_state_dict(loader.state_dict())
            return loader

        options = {"limit_train_batches": 2, "reload_dataloaders_every_n_epochs": 1}
        return train(make, max_epochs=2, **options).seen

    with pytest.raises(al.StateError, match="start the data from its beginning"):
        run(starts_anew=False)
    assert run(starts_anew=True)[2:] == epochs_of(lambda: two_sources(31), 2)[:2]


def test_a_reload_may_go_from_a_mix_to_other_data():
    stages = iter([mixed, rows])
    options = {"limit_train_batches": 3, "reload_dataloaders_every_n_epochs": 1}
    assert fit(lambda: next(stages)(), max_epochs=2, **options)[3:] == epochs_of(rows, None)[3:6]


def test_a_checkpoint_of_torchs_loader_resumes_only_from_an_epochs_end(tmp_path):
    make = lambda: torch.utils.data.DataLoader(rows(), 8)  # noqa: E731
    steps, epochs = checkpoints(tmp_path / "steps", **SAVES["step"]), checkpoints(tmp_path / "ends")
    train(make, saves=[steps, epochs], max_epochs=1)
    with pytest.raises(al.StateError, match="mid-epoch without this loader's state"):
        fit(resume=tmp_path / "steps" / "step=1.ckpt", max_epochs=2)
    assert fit(resume=tmp_path / "ends" / "step=3.ckpt", max_epochs=2) == epochs_of(rows, None)[3:6]


def test_a_checkpoint_of_another_number_of_loaders_is_refused_where_it_would_restart_a_mix(
    tmp_path,
):
    options = {"limit_train_batches": 3, "resume": None}
    both = lambda: [loader_of(rows()), loader_of(mixed())]  # noqa: E731
    train(both, saves=[checkpoints(tmp_path)], max_epochs=1, **options)
    options["resume"] = tmp_path / "step=3.ckpt"
    with pytest.raises(al.StateError, match="states of 2 training loaders, but this run has 1"):
        fit(mixed, max_epochs=2, **options)
    assert fit(rows, max_epochs=2, **options) == epochs_of(rows, None)[3:6]


@pytest.mark.parametrize("data", [rows, packed, mixed])
def test_a_callback_that_reads_the_loader_moves_neither_the_run_nor_its_checkpoints(data, tmp_path):
    def run(*callbacks, **options):
        return fit(
            data,
            saves=[*callbacks, checkpoints(tmp_path / "ends")],
            max_epochs=2,
            limit_train_batches=3,
            **options,
        )

    unbroken = run()
    assert run(Peek(), checkpoints(tmp_path, every_n_train_steps=2)) == unbroken
    assert run(Peek(), resume=tmp_path / "step=2.ckpt") == unbroken[2:]


def test_an_old_lightning_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(lightning, "__version__", "2.4.0")
    with pytest.raises(ImportError, match=r"or later, but this is lightning 2\.4\.0"):
        new_trainer().validate(Module(), loader_of(rows()))


def test_a_stream_that_is_kept_across_reloads_resumes_exactly_or_is_refused(tmp_path):
    options = RUNS["reloaded"]

    def run_on_one_loader(**more):
        with loader_of(Counter(), 2) as loader:
            return train(lambda: loader, **options, **more).seen

    unbroken = run_on_one_loader(saves=[checkpoints(tmp_path, **SAVES["epoch"])])
    assert unbroken == [[n, n + 1] for n in range(0, 18, 2)]
    assert run_on_one_loader(resume=tmp_path / "step=3.ckpt") == unbroken[3:]
    stream = Counter()
    with pytest.raises(al.StateError, match="return the same loader"):
        fit(lambda: stream, 2, resume=tmp_path / "step=3.ckpt", **options)
