"""Every checkpoint of a run resumes to the batches that the run went on with."""

import itertools
import pickle

import lightning
import pytest

import aioloader as al
from tests.heavy.trainers.jobs import ROWS, Module, Stream, checkpoints, fit, mixed, packed, rows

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
    steps = sorted(int(path.stem.removeprefix("step=")) for path in tmp_path.iterdir())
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
    class Save(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 4:
                trainer.save_checkpoint(tmp_path / "inside.ckpt")

    unbroken = fit(data, saves=[Save(), checkpoints(tmp_path)], max_epochs=2)
    assert fit(data, resume=tmp_path / "inside.ckpt", max_epochs=2) == unbroken[4:]


def test_the_users_own_choice_of_epoch_wins_and_the_loader_still_pickles():
    data = al.Subset([{"id": index} for index in range(ROWS)], range(ROWS))
    loader = al.DataLoader(data, 8, True, num_workers=0, to_device="cpu")
    loader.set_epoch(1)
    module = Module(rows)
    module.train_dataloader = lambda: loader
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(module)
    assert module.seen == epochs_of(rows, None)[3:6]
    assert pickle.loads(pickle.dumps(loader)).state_dict()["epoch"] == 2
    loader.close()
