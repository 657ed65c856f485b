"""``aioloader.torch.DataLoader`` resumes after the batches that Lightning has trained on."""

import lightning
import pytest
import torch
from torch.utils import data

import aioloader as al
from aioloader.torch import DataLoader
from tests.heavy.lightning_trainer.jobs import (
    Counter,
    Peek,
    SaveInside,
    checkpoints,
    saved_steps,
    train,
)
from tests.heavy.numbered import rows

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.. may lead to deadlocks")


def shuffled():
    return DataLoader(rows(), 8, shuffle=True, generator=torch.Generator().manual_seed(0))


def by_epoch():
    sampler = data.DistributedSampler(rows(), 1, 0)
    return DataLoader(rows(), 8, sampler=sampler, num_workers=1)


def stream():
    return DataLoader(Counter(), 2)


def stream_in_a_worker():
    return DataLoader(Counter(), 2, num_workers=1, persistent_workers=True)


def long_stream():
    return DataLoader(Counter(count=1000), 2)


class Sized(data.IterableDataset):
    """It has a length, so Lightning never reads to its end, and it has no state."""

    def __len__(self):
        return 3

    def __iter__(self):
        return ({"id": index} for index in range(3))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (shuffled, {"max_epochs": 3}),
        (shuffled, {"max_steps": 9, "estimates_in": "configure_optimizers"}),
        (by_epoch, {"max_epochs": 3, "estimates_in": "configure_optimizers"}),
        (stream, {"max_epochs": 3}),
        (stream, {"max_steps": 9}),
        (long_stream, {"max_epochs": 3, "limit_train_batches": 2}),
    ],
)
@pytest.mark.parametrize("save", [{"every_n_train_steps": 1}, {"save_on_train_epoch_end": True}])
def test_a_checkpoint_resumes_exactly(make, options, save, tmp_path):
    unbroken = train(make, saves=[checkpoints(tmp_path, **save)], **options).seen
    steps = saved_steps(tmp_path)
    assert len(steps) >= 3
    for step in steps[:-1][:4]:
        resumed = train(make, resume=tmp_path / f"step={step}.ckpt", **options).seen
        assert resumed == unbroken[step:], step


@pytest.mark.parametrize("make", [shuffled, stream])
def test_a_checkpoint_from_inside_a_step_has_that_batch_again(make, tmp_path):
    saves = [SaveInside(tmp_path / "inside.ckpt", 4), checkpoints(tmp_path)]
    unbroken = train(make, saves=saves, max_epochs=2).seen
    assert train(make, resume=tmp_path / "inside.ckpt", max_epochs=2).seen == unbroken[4:]


def test_a_stream_with_no_state_resumes_only_from_an_epochs_end(tmp_path):
    def run(**options):
        return train(lambda: DataLoader(Sized()), max_steps=6, **options).seen

    run(saves=[checkpoints(tmp_path, every_n_train_steps=1)])
    assert run(resume=tmp_path / "step=3.ckpt") == [[0], [1], [2]]
    with pytest.raises(al.StateError, match="no state of its own"):
        run(resume=tmp_path / "step=2.ckpt")


def test_a_checkpoint_of_torchs_own_loader_is_refused_in_mid_epoch(tmp_path):
    saves = [checkpoints(tmp_path, every_n_train_steps=1)]
    train(lambda: data.DataLoader(rows(), 8), saves=saves, max_epochs=1)
    with pytest.raises(al.StateError, match="without this loader's state"):
        train(shuffled, resume=tmp_path / "step=1.ckpt", max_epochs=1)


@pytest.mark.parametrize("make", [by_epoch, stream_in_a_worker])
def test_a_callback_that_reads_the_loader_moves_neither_the_run_nor_its_checkpoints(make, tmp_path):
    def run(*callbacks, **options):
        return train(
            make, saves=[*callbacks, checkpoints(tmp_path / "ends")], max_epochs=2, **options
        ).seen

    unbroken = run()
    assert run(Peek(), checkpoints(tmp_path, every_n_train_steps=2)) == unbroken
    assert run(Peek(), resume=tmp_path / "step=2.ckpt") == unbroken[2:]


def test_an_old_lightning_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(lightning, "__version__", "2.4.0")
    with pytest.raises(ImportError, match=r"needs Lightning 2\.5\.0 or later"):
        train(shuffled, max_epochs=1)
