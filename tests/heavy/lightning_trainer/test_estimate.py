"""``estimated_stepping_batches`` is the number of steps that the run takes, or an error."""

import lightning
import numpy as np
import pytest
import torch

import aioloader as al
from tests.heavy.lightning_trainer.jobs import Counter, loader_of, new_trainer, train
from tests.heavy.numbered import Stream, mixed, packed, rows

LENGTHS = np.random.default_rng(0).integers(1, 9, 40)


class Growing:
    """Its documents are longer in each epoch, and so there are more buckets of them."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {"id": np.full(2 + 2 * self.epoch, index)}


def packed_rows():
    return loader_of(packed(), 4)


def buckets():
    sampler = al.BucketSampler("id", max_tokens=12)
    return loader_of(Growing(), 1, batch_sampler=sampler, collate_fn=al.PadCollate())


def whole_documents():
    data = al.Subset([{"id": np.full(size, at)} for at, size in enumerate(LENGTHS)], range(40))
    return loader_of(data.pack(9, split=False), 2)


def beside_plain_rows():
    return [packed_rows(), loader_of(rows(8), 4)]


@pytest.mark.parametrize("make", [packed_rows, buckets, whole_documents, beside_plain_rows])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate_grad_batches": 4},
        {"limit_train_batches": 3},
        {"max_steps": 7},
        {"max_steps": 1000},
    ],
    ids=str,
)
def test_the_estimate_is_the_steps_taken(make, options):
    module = train(make, estimates_in="configure_optimizers", max_epochs=3, **options)
    assert module.estimate == module.trainer.global_step
    assert module.trainer.max_steps == options.get("max_steps", -1)
    assert module.seen == train(make, max_epochs=3, **options).seen


def test_no_epoch_is_cut_to_the_length_of_the_first():
    module = train(buckets, estimates_in="configure_optimizers", max_epochs=3)
    assert (module.estimate, module.validations) == (2 + 4 + 6, 3)


def test_the_estimate_is_right_once_the_data_is_being_read():
    module = train(whole_documents, estimates_in="on_train_start", max_epochs=3)
    assert module.estimate == module.trainer.global_step
    assert module.seen == train(whole_documents, max_epochs=3).seen


def test_a_late_estimate_does_not_change_the_epoch_of_a_dataset_that_is_being_read():
    with pytest.raises(ValueError, match="Ask for it in configure_optimizers"):
        train(buckets, estimates_in="on_train_start", max_epochs=3)


@pytest.mark.parametrize("data", [mixed, Stream])
def test_data_that_cannot_be_counted_needs_max_steps(data):
    def estimate(**options):
        return train(
            lambda: loader_of(data()), estimates_in="configure_optimizers", **options
        ).estimate

    with pytest.raises(ValueError, match="max_steps or limit_train_batches"):
        estimate(max_epochs=1)
    assert estimate(max_steps=2) == estimate(max_epochs=1, max_steps=2) == 2
    assert estimate(max_epochs=2, limit_train_batches=2) == 4


def test_a_loader_with_a_length_leaves_the_trainers_class_alone(monkeypatch):
    plain = property(lightning.Trainer.max_steps.fget)
    monkeypatch.setattr(lightning.Trainer, "max_steps", plain)
    module = train(lambda: loader_of(rows()), estimates_in="configure_optimizers", max_epochs=2)
    assert (module.estimate, lightning.Trainer.max_steps) == (6, plain)


def test_a_later_trainer_on_torchs_loader_gets_lightnings_own_estimate():
    def estimate(make):
        return train(make, estimates_in="configure_optimizers", max_epochs=1).estimate

    assert estimate(packed_rows) == 6
    assert estimate(lambda: torch.utils.data.DataLoader(Counter(), 2)) == -1


def test_a_run_that_never_asks_counts_nothing_and_other_trainers_are_unchanged(monkeypatch):
    monkeypatch.delattr(al.DataLoader, "count_steps")
    assert len(train(packed_rows, max_epochs=1).seen) == 6
    assert new_trainer(max_steps=5).max_steps == 5
