"""Under DeepSpeed's sequence parallelism, each batch that the ranks load makes several steps."""

import collections
import itertools

import accelerate
import numpy as np
import pytest
import transformers

import aioloader as al
from aioloader.accelerate import train_loader
from tests.heavy.numbered import ROWS, Stream, packed, rows
from tests.heavy.trainers.jobs import Trainer, column, new_model, new_trainer, train

SIZE = 2


class Adapter:
    """Iterates as ``UlyssesSPDataLoaderAdapter`` does, with a batch's parts as those of ranks."""

    def __init__(self, loader, model):
        self.loader, self.batches, self.steps = loader, iter(loader), collections.deque()

    def __iter__(self):
        return self

    def __next__(self):
        if not self.steps:
            try:
                batch = next(self.batches)
            except StopIteration:
                self.batches = iter(self.loader)
                raise
            self.steps.extend({"id": batch["id"][rank::SIZE]} for rank in range(SIZE))
        return self.steps.popleft()


class Adapting(transformers.Trainer):
    """Wraps its loader at the point where the trainer does under sequence parallelism."""

    def get_sp_size(self):
        return SIZE

    def _prepare_for_training(self, *arguments):
        self.accelerator.deepspeed_ulysses_dl_adapter = Adapter
        model, loader = super()._prepare_for_training(*arguments)
        return model, Adapter(loader, model)


class Parallel(Trainer, Adapting):
    pass


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (rows, {}),
        (rows, {"gradient_accumulation_steps": 3}),
        (packed, {}),
        (packed, {"gradient_accumulation_steps": 3}),
        (Stream, {"max_steps": 12}),
    ],
)
def test_every_epoch_is_whole_and_every_checkpoint_resumes(data, options, tmp_path):
    options = {"kind": Parallel, **options}
    unbroken = column(train(tmp_path, data(), 8, **options))
    samples = list(itertools.chain(*unbroken))
    assert len(unbroken) == 12
    assert len(set(samples[:ROWS])) == len(set(samples[ROWS:])) == ROWS

    per_step = options.get("gradient_accumulation_steps", 1)
    for step in range(1, min(8, 12 // per_step)):
        resume = tmp_path / f"checkpoint-{step}"
        resumed = train(tmp_path / "again", data(), 8, resume=resume, **options)
        assert column(resumed) == unbroken[step * per_step :], step


def test_a_part_of_a_batch_resumes_only_at_the_same_sizes(tmp_path):
    unbroken = column(train(tmp_path, rows(), 8, kind=Parallel, num_train_epochs=1))
    with pytest.raises(al.StateError, match="a part of a batch"):
        train(tmp_path / "again", rows(), 8, resume=tmp_path / "checkpoint-1")
    resume = tmp_path / "checkpoint-2"
    resumed = column(train(tmp_path / "again", rows(), 5, resume=resume, num_train_epochs=1))
    assert sorted(itertools.chain(*resumed)) == sorted(itertools.chain(*unbroken[2:]))


def test_what_would_train_wrongly_is_refused(tmp_path, monkeypatch):
    data = al.Subset([{"input_ids": np.arange(4), "labels": np.arange(4)}] * 4, range(4)).pack(8)
    trainer = new_trainer(tmp_path, data, 1, new_model())
    config = accelerate.ParallelismConfig(sp_size=SIZE)
    monkeypatch.setattr(trainer.accelerator.state, "parallelism_config", config)
    with (
        trainer.get_train_dataloader() as loader,
        pytest.raises(ValueError, match="only with flash"),
    ):
        next(iter(loader))
    with pytest.raises(ValueError, match="sequence parallelism"):
        train_loader(trainer.accelerator, rows())
