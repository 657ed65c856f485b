import importlib
import itertools
import math
import sys

import psutil
import pytest
import torch
import transformers

import aioloader as al
from aioloader.transformers import TrainerMixin
from tests.heavy.numbered import ROWS, Stream, documents, mixed, packed, rows
from tests.heavy.trainers.jobs import Trainer, column, new_trainer, train


def noisy_collator(samples):
    return {**transformers.default_data_collator(samples), "noise": torch.rand(2)}


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (rows, {}),
        (rows, {"gradient_accumulation_steps": 2, "dataloader_drop_last": True}),
        (rows, {"max_steps": 8, "gradient_accumulation_steps": 3}),
        (Stream, {"max_steps": 8}),
        (packed, {"gradient_accumulation_steps": 3}),
        (packed, {"max_steps": 7, "dataloader_drop_last": True}),
        (mixed, {"max_steps": 4, "gradient_accumulation_steps": 2}),
    ],
)
def test_every_checkpoint_resumes_to_the_same_batches_and_draws(data, options, tmp_path):
    options = {"collator": noisy_collator, **options}
    trainer = new_trainer(tmp_path, data(), 6, **options)
    taken = {}

    class Count(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            taken[state.global_step] = len(trainer.seen)

    trainer.add_callback(Count())
    trainer.train()
    for step in list(taken)[:-1][:5]:
        resume = tmp_path / f"checkpoint-{step}"
        resumed = train(tmp_path / "again", data(), 6, resume=resume, **options)
        assert resumed == trainer.seen[taken[step] :], step


def test_the_training_loader_shows_the_trainers_arguments(tmp_path):
    options = {"dataloader_drop_last": True, "remove_unused_columns": False}
    trainer = new_trainer(tmp_path, rows(), 6, collator=noisy_collator, **options)
    loader = trainer.get_train_dataloader()
    assert (loader.num_workers, loader.drop_last, loader.collate_fn) == (0, True, noisy_collator)


def test_the_order_follows_the_trainers_arguments_and_the_loader_options(tmp_path):
    class InOrder(Trainer):
        loader_options = {"shuffle": False}  # noqa: RUF012

    def order(**options):
        seen = train(tmp_path, rows(), 8, num_train_epochs=1, save_strategy="no", **options)
        return list(itertools.chain(*column(seen)))

    loader = al.DataLoader(rows(), None, True, seed=5, num_workers=0)
    assert order(seed=5) == order(seed=6, data_seed=5) == column(loader)
    assert order(train_sampling_strategy="sequential") == order(kind=InOrder) == list(range(ROWS))
    with pytest.raises(ValueError, match=r"group_by_length.*loader_options"):
        order(train_sampling_strategy="group_by_length")


@pytest.mark.parametrize(("epochs", "resume"), [(3, None), (2.5, None), (3, 2), (2.5, 7)])
def test_epochs_of_buckets_are_counted_so_that_the_schedule_ends_with_them(
    epochs, resume, tmp_path
):
    class Bucketed(Trainer):
        loader_options = {"batch_sampler": al.BucketSampler("id", 12)}  # noqa: RUF012

    options = {"collator": al.PadCollate({"id": -1}), "kind": Bucketed, "num_train_epochs": epochs}
    with al.DataLoader(
        documents(),
        seed=42,
        num_workers=0,
        **Bucketed.loader_options,
        collate_fn=options["collator"],
    ) as loader:
        *whole, last = ([batch["id"].tolist() for batch in loader] for _ in range(3))
    expected = [*itertools.chain(*whole), *last[: math.ceil(len(last) * (epochs - 2))]]
    if resume:
        train(tmp_path, documents(), 1, **options)
    trainer = new_trainer(tmp_path, documents(), 1, **options)
    trainer.train(resume and str(tmp_path / f"checkpoint-{resume}"))
    assert column(trainer.seen) == expected[resume:]
    assert trainer.state.global_step == trainer.state.max_steps == len(expected)


def test_a_mix_needs_max_steps_and_cannot_be_evaluated(tmp_path):
    trainer = new_trainer(tmp_path, mixed(), 4)
    with pytest.raises(ValueError, match="max_steps must be set"):
        trainer.train()
    with pytest.raises(ValueError, match="endless"):
        trainer.evaluate(mixed())


def test_a_resume_reads_no_earlier_sample(tmp_path):
    unbroken, read = column(train(tmp_path, rows(), 8, num_train_epochs=1)), []
    data = rows().map(lambda sample: read.append(sample["id"]) or sample)
    train(tmp_path / "again", data, 8, resume=tmp_path / "checkpoint-2", num_train_epochs=1)
    assert read == unbroken[2]


@pytest.mark.parametrize("batch_size", [8, 5])
def test_a_plain_trainers_checkpoint_resumes_between_epochs(batch_size, tmp_path):
    train(tmp_path, rows(), 8, kind=transformers.Trainer)
    resumed = train(tmp_path / "again", rows(), batch_size, resume=tmp_path / "checkpoint-3")
    assert sorted(itertools.chain(*column(resumed))) == list(range(ROWS))


def test_a_plain_trainers_checkpoint_is_refused_in_mid_epoch(tmp_path):
    train(tmp_path, rows(), 8, kind=transformers.Trainer)
    resume = {"resume": tmp_path / "checkpoint-4"}
    with pytest.raises(al.StateError, match=r"without TrainerMixin.*ignore_data_skip"):
        train(tmp_path / "again", rows(), 8, **resume)
    assert len(train(tmp_path / "again", rows(), 8, ignore_data_skip=True, **resume)) == 2


def test_a_plain_trainers_last_checkpoint_is_no_epochs_end_for_a_stream(tmp_path):
    class Numbers(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(Stream())

    train(tmp_path, Numbers(), 4, kind=transformers.Trainer, max_steps=2)
    with pytest.raises(al.StateError, match="without TrainerMixin"):
        train(tmp_path / "again", Numbers(), 4, max_steps=4, resume=tmp_path / "checkpoint-2")


def test_a_training_sampler_is_followed_if_it_is_a_plain_order_and_else_refused(tmp_path):
    def with_sampler(sampler, **options):
        members = {"_get_train_sampler": lambda _, data: sampler(data), "loader_options": options}
        seen = train(tmp_path, rows(), 8, kind=type("Own", (Trainer,), members), num_train_epochs=1)
        return list(itertools.chain(*column(seen)))

    assert with_sampler(torch.utils.data.SequentialSampler) == list(range(ROWS))
    shuffled = with_sampler(torch.utils.data.RandomSampler)
    assert shuffled != sorted(shuffled) == list(range(ROWS))
    with pytest.raises(ValueError, match="_get_train_sampler"):
        with_sampler(lambda data: sorted([*range(len(data))] * 2), shuffle=True)


def test_a_subclasss_evaluation_sampler_is_used_or_refused(tmp_path):
    class Twice(Trainer):
        def _get_eval_sampler(self, eval_dataset):
            return [index for index in reversed(range(len(eval_dataset))) for _ in range(2)]

    trainer = new_trainer(tmp_path, None, 4, kind=Twice)
    assert trainer.predict(rows(3)).predictions.tolist() == [2, 2, 1, 1, 0, 0]
    for data in (packed(), Stream()):
        with pytest.raises(ValueError, match="_get_eval_sampler"):
            trainer.evaluate(data)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_persistent_workers_evaluate_the_set_that_is_given(tmp_path):
    fork = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"}
    trainer = new_trainer(tmp_path, None, 4, dataloader_persistent_workers=True, **fork)
    first, second, before = [{"id": 1}], [{"id": 2}], psutil.Process().children()
    trainer.eval_dataset = [{"id": 3}]
    losses = [trainer.evaluate(data)["eval_loss"] for data in (first, second, None, first)]
    assert losses == [1, 4, 9, 1]
    workers = psutil.Process().children(recursive=True)
    both = trainer.evaluate({"one": first, "two": first})
    assert psutil.Process().children(recursive=True) == workers != before
    assert both["eval_one_loss"] == both["eval_two_loss"] == 1
    trainer.get_eval_dataloader(first).close()
    assert psutil.Process().children() == before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_evaluation_workers_end_with_it(tmp_path):
    fork = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"}
    trainer, before = new_trainer(tmp_path, None, 4, **fork), psutil.Process().children()
    assert trainer.predict(rows()).predictions.tolist() == list(range(ROWS))
    assert psutil.Process().children() == before


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="before Trainer"):
        type("Backwards", (transformers.Trainer, TrainerMixin), {})


@pytest.mark.parametrize("package", ["accelerate", "transformers"])
def test_an_older_library_is_refused_by_name(package, monkeypatch):
    monkeypatch.setattr(sys.modules[package], "__version__", "1.2.3")
    monkeypatch.delitem(sys.modules, "aioloader.transformers")
    with pytest.raises(ImportError, match=rf"needs {package} .* this is {package} 1\.2\.3"):
        importlib.import_module("aioloader.transformers")
