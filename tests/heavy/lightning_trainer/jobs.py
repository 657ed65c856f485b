"""Small data, and a module that notes the samples that it trains on."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import aioloader as al
from tests.heavy.numbered import Stream, rows


class Counter(torch.utils.data.IterableDataset):
    """It gives ``count`` numbers in each pass, and its own state says which comes next."""

    def __init__(self, first=0, count=6):
        self.next, self.count = first, count

    def __iter__(self):
        for _ in range(self.count - self.next % self.count):
            self.next += 1
            yield {"id": self.next - 1}

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def loader_of(data, batch_size=8, **options):
    shuffle = not isinstance(data, Stream | Counter) and "batch_sampler" not in options
    return al.DataLoader(data, batch_size, shuffle, num_workers=0, to_device="cpu", **options)


class Module(lightning.LightningModule):
    """It trains on ``make_loader()``, and may ask for Lightning's estimate in one of its hooks."""

    def __init__(self, make_loader=None, estimates_in=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.make_loader, self.estimates_in = make_loader, estimates_in
        self.seen, self.validated, self.validations = [], [], 0

    def training_step(self, batch):
        batch = batch[0] if isinstance(batch, list) else batch
        self.seen.append(batch["id"].tolist())
        return (self.weight - batch["id"]).square().mean()

    def validation_step(self, batch):
        self.validated += batch["id"].tolist()

    def predict_step(self, batch):
        return batch["id"].tolist()

    def on_validation_end(self):
        self.validations += not self.trainer.sanity_checking

    def configure_optimizers(self):
        self.estimate_if("configure_optimizers")
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_start(self):
        self.estimate_if("on_train_start")

    def estimate_if(self, hook):
        if hook == self.estimates_in:
            self.estimate = self.trainer.estimated_stepping_batches

    def train_dataloader(self):
        return self.make_loader()

    def val_dataloader(self):
        return al.DataLoader(rows(2), 2, num_workers=0, to_device="cpu")


def new_trainer(saves=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"accelerator": "cpu", "num_sanity_val_steps": 0, **quiet, **options}
    return lightning.Trainer(enable_checkpointing=saves is not None, callbacks=saves, **options)


def train(make_loader, *, resume=None, estimates_in=None, **options):
    """Return the module after a run."""
    module = Module(make_loader, estimates_in)
    new_trainer(**options).fit(module, ckpt_path=resume)
    return module


def fit(data=rows, batch_size=8, **options):
    """Return the batches of a run on ``data()``."""
    return train(lambda: loader_of(data(), batch_size), **options).seen


def checkpoints(folder, **when):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)


def saved_steps(folder):
    return sorted(int(path.stem.removeprefix("step=")) for path in folder.iterdir())


class Peek(lightning.Callback):
    """Takes a batch from the training loader, as a callback does that logs some samples."""

    def on_train_start(self, trainer, _):
        next(iter(trainer.train_dataloader))

    def on_train_batch_end(self, trainer, module, *_):
        self.on_train_start(trainer, module)


class SaveInside(lightning.Callback):
    """Saves a checkpoint after a batch has been taken, and before it is trained on."""

    def __init__(self, path, step):
        self.path, self.step = path, step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.save_checkpoint(self.path)
