"""One of two ranks, which runs every job that needs several, and reports what each saw."""

import math

import accelerate
import numpy as np
import torch
import transformers
from transformers.distributed import DistributedConfig

import aioloader as al
from aioloader.accelerate import eval_loader, train_loader
from tests.heavy.numbered import ROWS, Stream, first_token, mixed, packed, rows
from tests.heavy.ranks import report
from tests.heavy.trainers.jobs import Regression, Trainer, column, new_model, new_trainer, train

EVALUATED = (1, 3, 4, 5, 11, 16)
"""Sizes that end in each way that two ranks with batches of 4 can."""


def under_transformers(folder):
    unbroken = train(folder / "trainer", rows(), 4, dataloader_num_workers=1)
    resumed = train(folder / "again", rows(), 4, resume=folder / "trainer" / "checkpoint-4")
    trainer = new_trainer(folder / "again", None, 4)
    sets = [rows(count) for count in (1, 5, 16, ROWS)] + [Stream()]
    predicted = [trainer.predict(data).predictions.tolist() for data in sets]
    return {"unbroken": column(unbroken), "4": column(resumed), "predicted": predicted}


def under_transformers_packed(folder):
    unbroken = train(folder / "packed", packed(), 4)
    resumed = train(folder / "again", packed(), 4, resume=folder / "packed" / "checkpoint-4")
    predicted = new_trainer(folder / "again", None, 4).predict(packed()).predictions.tolist()
    return {"unbroken": column(unbroken), "4": column(resumed), "predicted": predicted}


def under_transformers_mixed(folder):
    unbroken = train(folder / "mixed", mixed(), 4, max_steps=6)
    resume = folder / "mixed" / "checkpoint-4"
    resumed = train(folder / "again", mixed(), 4, max_steps=6, resume=resume)
    return {"unbroken": column(unbroken), "4": column(resumed)}


def under_accelerate_packed(folder):
    return under_accelerate(folder / "packed", packed)


def under_accelerate(folder, data=rows):
    def run(resume):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = Regression()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        loader = train_loader(accelerator, data(), 4, shuffle=True, num_workers=0)
        if resume:
            accelerator.load_state(folder / "accelerate")
        seen, synced = [], []
        for epoch in range(loader.state_dict()["epoch"], 2):
            loader.set_epoch(epoch)
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch)["loss"])
                    optimizer.step()
                    optimizer.zero_grad()
                seen.append(batch["id"].tolist())
                synced.append(accelerator.sync_gradients)
                if len(seen) == 2 and not resume:
                    accelerator.save_state(folder / "accelerate")
                    accelerator.wait_for_everyone()
        batches = eval_loader(accelerator, data(), 4, num_workers=0)
        gathered = [accelerator.gather_for_metrics(batch["id"]) for batch in batches]
        return seen, synced, torch.cat(gathered).tolist()

    unbroken, synced, gathered = run(resume=False)
    return {"unbroken": unbroken, "2": run(resume=True)[0], "synced": synced, "gathered": gathered}


def learning_rates(loader, accelerator, size):
    """Return each step's rate under a linear schedule, whose length ``size`` gives."""
    steps, model = size(loader), Regression()
    optimizer = torch.optim.SGD(model.parameters(), 1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    return two_epochs_of(loader, accelerator, model, optimizer, scheduler)


def two_epochs_of(loader, accelerator, model, optimizer, scheduler):
    rates = []
    for batch in (batch for _ in range(2) for batch in loader):
        with accelerator.accumulate(model):
            rates.append(scheduler.get_last_lr()[0])
            accelerator.backward(model(batch["id"])["loss"] * 0)
            optimizer.step()
            scheduler.step()
    return rates


def schedules(folder):
    """Return the rates under torch's loader and under ours, for each way of sizing a schedule."""
    samples = [{"id": index} for index in range(32)]
    tokens = al.Subset([{"id": np.arange(4)}] * 16, range(16)).pack(2)
    accumulates = {"gradient_accumulation_steps": 2}

    def both(size, our_size=None, data=samples, **options):
        accelerator = accelerate.Accelerator(cpu=True, **options)
        accelerator.prepare(Regression())  # After this, the loader's length is one rank's.
        with train_loader(accelerator, data, 4, num_workers=0) as loader:
            ours = learning_rates(loader, accelerator, our_size or size)
        return learning_rates(torch.utils.data.DataLoader(samples, 4), accelerator, size), ours

    def two_epochs(loader):
        return 2 * len(loader)

    split = accelerate.DataLoaderConfiguration(split_batches=True)
    return {
        "length": both(two_epochs),
        "accumulated": both(len, **accumulates),
        "split batches": both(two_epochs, dataloader_config=split),
        "counted": both(two_epochs, lambda loader: 2 * loader.count_steps(), tokens),
        "fixed": both(lambda loader: 100),
    }


def example_script(make_loader, warmup=0, max_steps=None, accumulation=1):
    """Return the rates and the progress bar's length, as transformers' no-trainer scripts do."""
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    model, loader, ranks = Regression(), make_loader(accelerator), accelerator.num_processes
    optimizer = torch.optim.SGD(model.parameters(), 1)
    updates = 2 * math.ceil(len(loader) / accumulation)
    scheduler = transformers.get_scheduler(
        "linear", optimizer, warmup * ranks, max_steps * ranks if max_steps else updates
    )
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    steps = len(loader)
    return {"rates": two_epochs_of(loader, accelerator, model, optimizer, scheduler), "len": steps}


def examples(folder):
    samples = [{"id": index} for index in range(43)]

    def both(**options):
        return [
            example_script(lambda _: torch.utils.data.DataLoader(samples, 4), **options),
            example_script(lambda one: train_loader(one, samples, 4, num_workers=0), **options),
        ]

    return {
        "plain": both(),
        "warm-up": both(warmup=3),
        "max steps": both(warmup=2, max_steps=12),
        "accumulated": both(warmup=1, accumulation=2),
    }


def unprepared_scheduler(folder):
    accelerator, model = accelerate.Accelerator(cpu=True), Regression()
    optimizer = torch.optim.SGD(model.parameters(), 1)
    with train_loader(accelerator, rows(), 4, num_workers=0) as loader:
        torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(loader))
        accelerator.prepare(model, optimizer)
        return refusal(list, loader)


def gathered_in_training(folder):
    def gathered(data, **options):
        accelerator = accelerate.Accelerator(cpu=True)
        gather, seen = accelerator.gather_for_metrics, {"ids": [], "objects": [], "means": []}
        with train_loader(accelerator, data, 4, num_workers=0, **options) as loader:
            for batch in loader:
                seen["ids"] += accelerator.gather_for_metrics(batch)["id"].tolist()
                seen["objects"] += accelerator.gather_for_metrics(batch["id"].tolist())
                seen["means"].append(len(accelerator.gather_for_metrics(torch.ones(()))))
                inner = accelerator.prepare(torch.utils.data.DataLoader(range(3), 2))
                seen["inner"] = [accelerator.gather_for_metrics(one).tolist() for one in inner]
        assert accelerator.gather_for_metrics == gather
        return seen

    tokens = al.Subset([{"id": np.arange(11)}], [0]).pack(1).map(first_token)
    return {
        "in order": gathered(rows(11)),
        "shuffled": gathered(rows(11), shuffle=True),
        "packed": gathered(tokens),
    }


def sentences(count):
    """Return samples that have other numbers of labels, so that their weights in a loss differ."""
    tokens = np.random.default_rng(0).integers(1, 32, (count, 8))
    masked = [np.where(np.arange(8) < at % 6, -100, row) for at, row in enumerate(tokens)]
    return [{"input_ids": one, "labels": two} for one, two in zip(tokens, masked, strict=True)]


def losses(folder):
    regression = new_trainer(folder / "losses", None, 4)
    by_object = new_trainer(folder / "losses", None, 4, eval_use_gather_object=True)
    language = new_trainer(folder / "losses", None, 4, new_model())
    return {
        "indexed": [regression.evaluate(rows(count))["eval_loss"] for count in EVALUATED],
        "stream": regression.evaluate(Stream())["eval_loss"],
        "objects": by_object.evaluate(rows(5))["eval_loss"],
        "tokens": [language.evaluate(sentences(count))["eval_loss"] for count in (3, 4)],
    }


def unshuffled(folder):
    """Return the batches of rows that do not divide among the ranks."""

    def batches(even_batches):
        config = accelerate.DataLoaderConfiguration(even_batches=even_batches)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        with train_loader(accelerator, rows(11), 4, num_workers=0) as loader:
            return [batch["id"].tolist() for batch in loader]

    in_order = {"train_sampling_strategy": "sequential", "num_train_epochs": 1}
    trained = column(train(folder / "unshuffled", rows(11), 4, **in_order))
    return {"even": batches(True), "uneven": batches(False), "trainer": trained}


def refusal(function, *arguments):
    try:
        function(*arguments)
    except ValueError as error:
        return str(error)
    return "It was not refused."


def samplers(folder):
    class ByRank(Trainer):
        def _get_eval_sampler(self, eval_dataset):
            return torch.utils.data.DistributedSampler(eval_dataset)

    return refusal(new_trainer(folder / "samplers", None, 4, kind=ByRank).evaluate, rows())


def packed_sentences():
    return al.Subset(sentences(8), range(8)).pack(16)


def under_context_parallelism(folder):
    def options():
        return {"parallelism_config": accelerate.ParallelismConfig(cp_size=2)}

    trainer = new_trainer(folder / "context", packed_sentences(), 2, new_model(), **options())
    with train_loader(trainer.accelerator, packed_sentences(), 2, num_workers=0) as loader:
        return [refusal(trainer.train), refusal(list, loader)]


def under_tensor_parallelism(folder):
    if torch.distributed.get_rank() == 0:
        new_model().save_pretrained(folder / "model")
    torch.distributed.barrier()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "model", distributed_config=DistributedConfig(tp_size=2)
    )
    trainer = new_trainer(folder / "tensor", None, 4, model, save_strategy="no")
    accelerator, numbered = trainer.accelerator, []
    for batch in eval_loader(accelerator, rows(10), 4, num_workers=0):
        names = [f"row {index}" for index in batch["id"]]
        tensors = accelerator.gather_for_metrics(batch)
        numbered += zip(tensors["id"].tolist(), accelerator.gather_for_metrics(names), strict=True)
    return {
        "labels": trainer.predict(sentences(10)).label_ids.tolist(),
        "packed": len(trainer.predict(packed_sentences()).predictions),
        "loss": trainer.evaluate(sentences(3))["eval_loss"],
        "gathered": numbered,
        "afterwards": accelerator.gather_for_metrics(torch.ones(1)).tolist(),
    }


if __name__ == "__main__":
    with report() as (folder, values):
        values["runs"] = {
            job.__name__.removeprefix("under_"): job(folder)
            for job in (
                under_accelerate,
                under_accelerate_packed,
                under_transformers,
                under_transformers_packed,
                under_transformers_mixed,
            )
        }
        for job in (
            schedules,
            examples,
            unprepared_scheduler,
            gathered_in_training,
            losses,
            unshuffled,
            samplers,
        ):
            values[job.__name__] = job(folder)
        accelerate.ParallelismConfig._validate_accelerator = lambda *_: None  # It refuses CPUs.
        values["context"] = under_context_parallelism(folder)
        values["tensor"] = under_tensor_parallelism(folder)
