"""One of two CPU ranks: trains under each trainer, and writes down the samples that it saw."""

import multiprocessing
import sys
import warnings

import accelerate
import lightning
import torch
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from torch.nn.parallel import DistributedDataParallel

from aioloader.torch import DataLoader, Dataset, DistributedSampler
from tests.heavy.ranks import report

SAMPLES, BATCH, EPOCHS = 32, 4, 2
ON_TWO_RANKS = {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}


class Line(Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        ours = multiprocessing.current_process().name.startswith("DataLoaderWorker")
        return {"id": index, "x": torch.tensor([index / SAMPLES]), "ours": ours}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        torch.nn.init.zeros_(self.layer.weight)
        torch.nn.init.zeros_(self.layer.bias)
        self.seen, self.ours = [], True

    def forward(self, batch):
        self.seen += batch["id"].tolist()
        self.ours &= bool(batch["ours"].all())
        return (self.layer(batch["x"]) - 3 * batch["x"]).square().mean()

    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        return shuffled(persistent_workers=True)


def shuffled(**options):
    return DataLoader(Line(), BATCH, shuffle=True, num_workers=1, **options)


def fit(model, optimizer, loader, backward, set_epoch=lambda epoch: None):
    for epoch in range(EPOCHS):
        set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            backward(model(batch))
            optimizer.step()


def plain_ddp(model, folder):
    sampler = DistributedSampler(Line())
    loader = DataLoader(Line(), BATCH, sampler=sampler, num_workers=1)
    wrapped, optimizer = DistributedDataParallel(model), model.configure_optimizers()
    fit(wrapped, optimizer, loader, torch.Tensor.backward, sampler.set_epoch)


def new_trainer(**limits):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    plugins = [TorchElasticEnvironment()]
    return lightning.Trainer(**ON_TWO_RANKS, **quiet, **limits, max_epochs=EPOCHS, plugins=plugins)


def trainer(model, folder):
    new_trainer().fit(model, shuffled())


def trainer_resumed(model, folder):
    class Save(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 5:
                trainer.save_checkpoint(folder / "step5.ckpt")

    new_trainer(max_steps=5, callbacks=[Save()]).fit(model)
    new_trainer().fit(model, ckpt_path=folder / "step5.ckpt")


def fabric(model, folder):
    fabric = lightning.Fabric(**ON_TWO_RANKS, plugins=[TorchElasticEnvironment()])
    fabric.launch()
    wrapped, optimizer = fabric.setup(model, model.configure_optimizers())
    fit(wrapped, optimizer, fabric.setup_dataloaders(shuffled()), fabric.backward)


def accelerate_prepared(model, folder):
    accelerator = accelerate.Accelerator(cpu=True)
    fit(*accelerator.prepare(model, model.configure_optimizers(), shuffled()), accelerator.backward)


def accelerate_sampler(model, folder):
    accelerator = accelerate.Accelerator(cpu=True)
    sampler = DistributedSampler(Line(), accelerator.num_processes, accelerator.process_index)
    loader = DataLoader(Line(), BATCH, sampler=sampler, num_workers=1)
    prepared = accelerator.prepare(model, model.configure_optimizers())
    fit(*prepared, loader, accelerator.backward, sampler.set_epoch)


if __name__ == "__main__":
    with report() as (folder, values), warnings.catch_warnings(record=True) as caught:
        for name in sys.argv[2:]:
            globals()[name](model := Model(), folder)
            weight = model.layer.weight.item()
            values[name] = {"seen": model.seen, "ours": model.ours, "weight": weight}
        values["warned"] = " ".join(str(one.message) for one in caught)
