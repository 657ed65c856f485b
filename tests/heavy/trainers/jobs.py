"""Small jobs under each trainer, which note the samples that they train on.

Run as a module, this is one of two ranks: it stops each job, resumes it, and reports.
"""

import itertools

import accelerate
import lightning
import numpy as np
import torch
import transformers
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.callbacks import ModelCheckpoint

import aioloader as al
from aioloader.accelerate import eval_loader, train_loader
from aioloader.transformers import TrainerMixin
from tests.heavy.ranks import report

ROWS = 22


def rows(count=ROWS):
    return al.Subset(range(count), range(count)).map(lambda index: {"id": index})


def documents(first=0):
    """Document n has 1 to 3 tokens, which count on from those of the document before."""
    ends = np.cumsum([first] + [1 + number % 3 for number in range(ROWS)])
    return al.Subset([{"id": np.arange(*pair)} for pair in itertools.pairwise(ends)], range(ROWS))


def first_token(row):
    return {"id": int(row["id"][0])}


def packed(first=0):
    """It has 22 rows, and no length."""
    return documents(first).pack(2).map(first_token)


def mixed():
    return al.mix({"small": packed(), "large": packed(100)}, {"small": 1, "large": 3})


class Stream(al.IterableDataset):
    """It has no length, and another order in each epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(ROWS)
        return ({"id": int(index)} for index in order)


class Module(lightning.LightningModule):
    def __init__(self, data):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.data, self.seen = data, []

    def training_step(self, batch):
        self.seen.append(batch["id"].tolist())
        return (self.weight - batch["id"]).square().mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        ranks = {"rank": self.trainer.global_rank, "world_size": self.trainer.world_size}
        data, size = self.data(), 8 // self.trainer.world_size
        shuffle = not isinstance(data, Stream)
        return al.DataLoader(data, size, shuffle, num_workers=0, to_device="cpu", **ranks)

    def val_dataloader(self):
        return al.DataLoader(rows(2), 2, num_workers=0, to_device="cpu")


def fit(data=rows, *, saves=None, resume=None, **options):
    module = Module(data)
    trainer = lightning.Trainer(
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=saves is not None,
        callbacks=saves,
        **options,
    )
    trainer.fit(module, ckpt_path=resume)
    return module.seen


def checkpoints(folder, **when):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)


def under_lightning(folder):
    def fit_on_ranks(**options):
        ranks = {"devices": 2, "strategy": "ddp", "plugins": [TorchElasticEnvironment()]}
        return fit(**ranks, max_epochs=3, **options)

    saves = [checkpoints(folder / "steps", every_n_train_steps=4), checkpoints(folder / "epochs")]
    return {
        "unbroken": fit_on_ranks(saves=saves),
        "4": fit_on_ranks(resume=folder / "steps" / "step=4.ckpt"),
        "3": fit_on_ranks(resume=folder / "epochs" / "step=3.ckpt"),
    }


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, id, noise=None, return_loss=True):
        return {"loss": (self.weight - id).square().mean(), "logits": id}


class Trainer(TrainerMixin, transformers.Trainer):
    def training_step(self, model, inputs, *rest):
        self.seen.append({name: np.asarray(one).tolist() for name, one in inputs.items()})
        return super().training_step(model, inputs, *rest)


def new_trainer(folder, data, batch_size, model=None, collator=None, kind=Trainer, **options):
    usual = {"save_steps": 1, "num_train_epochs": 2, "disable_tqdm": True, "report_to": []}
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=batch_size,
        per_device_eval_batch_size=batch_size,
        **usual | options,
    )
    trainer = kind(model or Regression(), arguments, collator, data)
    trainer.seen = []
    return trainer


def train(*arguments, resume=None, **options):
    trainer = new_trainer(*arguments, **options)
    trainer.train(resume and str(resume))
    return trainer.seen


def column(seen, name="id"):
    return [batch[name] for batch in seen]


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


def under_lightning_mixed(folder):
    ranks = {"devices": 2, "strategy": "ddp", "max_steps": 6}
    saves = [checkpoints(folder / "mixed-steps", every_n_train_steps=4)]
    resume = folder / "mixed-steps" / "step=4.ckpt"
    return {
        "unbroken": fit(mixed, saves=saves, plugins=[TorchElasticEnvironment()], **ranks),
        "4": fit(mixed, resume=resume, plugins=[TorchElasticEnvironment()], **ranks),
    }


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


if __name__ == "__main__":
    with report() as (folder, values):
        for job in (
            under_lightning,
            under_lightning_mixed,
            under_accelerate,
            under_accelerate_packed,
            under_transformers,
            under_transformers_packed,
            under_transformers_mixed,
        ):
            values[job.__name__.removeprefix("under_")] = job(folder)
