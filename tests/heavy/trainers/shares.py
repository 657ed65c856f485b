"""Jobs on streamed files under each trainer. Run as a module, this file is one of their ranks."""

import json
import sys

import accelerate
import torch
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy

import aioloader as al
from aioloader.accelerate import eval_loader, train_loader
from tests.heavy.lightning_trainer import jobs as lightning_jobs
from tests.heavy.lightning_trainer.on_ranks import TensorParallel, outcome
from tests.heavy.ranks import report
from tests.heavy.trainers import jobs

FILES = (40, 25, 31, 28, 36, 20)
"""The documents in each file. No two ranks' shares are of one size."""
DOCUMENTS = sum(FILES)
KEPT = [number for number in range(DOCUMENTS) if number % 7]
STEPS, SAVED_AT, TAKEN = 6, 2, 21


def write_corpus(folder):
    numbers = iter(range(DOCUMENTS))
    for file, count in enumerate(FILES):
        lines = [json.dumps({"id": next(numbers)}) + "\n" for _ in range(count)]
        (folder / f"{file}.jsonl").write_text("".join(lines))


def corpus(folder, files="*.jsonl"):
    return al.read_jsonl(folder / files, stream=True).filter(lambda row: row["id"] % 7)


def packed(folder, files="*.jsonl"):
    """A row has two tokens and a document three, so many states are in mid-document."""
    documents = corpus(folder, files).map(
        lambda row: {"id": [3 * row["id"] + at for at in range(3)]}
    )
    return documents.pack(2).map(lambda row: {"id": row["id"]})


def flat(batches):
    return torch.cat([torch.tensor(batch).flatten() for batch in batches]).tolist()


DATA = {
    "repeated": lambda folder: packed(folder).repeat(),
    "taken": lambda folder: corpus(folder).repeat().take(TAKEN),
}


def ranks():
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def lightning_options():
    if ranks() == 1:
        return {}
    return {"devices": ranks(), "strategy": "ddp", "plugins": [TorchElasticEnvironment()]}


def shuffled(data, **options):
    return al.DataLoader(data, 2, True, num_workers=0, to_device="cpu", **options)


def under_lightning(data, folder, resumes, **options):
    saves = None if resumes else [lightning_jobs.checkpoints(folder, every_n_train_steps=SAVED_AT)]
    limit = {"max_epochs": 1} if has_end(data) else {"max_steps": STEPS}
    return lightning_jobs.train(
        lambda: shuffled(data, **options),
        resume=folder / f"step={SAVED_AT}.ckpt" if resumes else None,
        saves=saves,
        **limit,
        **lightning_options(),
    ).seen


def under_transformers(data, folder, resumes, **options):
    class Trainer(jobs.Trainer):
        loader_options = options

    limit = {"num_train_epochs": 1} if has_end(data) else {"max_steps": STEPS}
    saves = {"save_strategy": "no"} if resumes else {"save_steps": SAVED_AT}
    trainer = jobs.new_trainer(folder, data, 2, kind=Trainer, **limit, **saves)
    trainer.train(str(folder / f"checkpoint-{SAVED_AT}") if resumes else None)
    assert trainer.state.global_step == trainer.state.max_steps
    return jobs.column(trainer.seen)


def under_accelerate(data, folder, resumes, saves_on_main=False, **options):
    accelerator, seen = accelerate.Accelerator(cpu=True), []
    with train_loader(accelerator, data, 2, True, num_workers=0, **options) as loader:
        if resumes:
            accelerator.load_state(folder)
        for step, batch in enumerate(loader, 1 + SAVED_AT * resumes):
            seen.append(batch["id"].tolist())
            if step == SAVED_AT and (accelerator.is_main_process or not saves_on_main):
                accelerator.save_state(folder)
            if step == STEPS and not has_end(data):
                break
    accelerator.wait_for_everyone()
    return seen


TRAINERS = {
    "lightning": under_lightning,
    "transformers": under_transformers,
    "accelerate": under_accelerate,
}


def has_end(data):
    return ".take(" in repr(data)


def run_all(folder, resumes):
    return {
        f"{trainer} {kind}": run(data(folder), folder / f"{trainer} {kind}", resumes)
        for trainer, run in TRAINERS.items()
        for kind, data in DATA.items()
    }


def finite(folder):
    """Return what each trainer makes of data that ends, with each rank's share and by row."""
    mix = al.mix({"a": corpus(folder)}, {"a": 1}, max_epochs={"a": 1})
    kinds = {"stream": corpus(folder), "packed": packed(folder), "mix": mix}
    found = {}
    for trainer, run in TRAINERS.items():
        for kind, data in kinds.items():
            found[f"{trainer} {kind}"] = outcome(lambda: run(data, folder / "none", False))  # noqa: B023
        found[f"{trainer} by row"] = run(packed(folder), folder / trainer, False, shard_by="row")
    return found


class Validated(lightning_jobs.Module):
    def validation_step(self, batch):
        self.validated += batch["id"].tolist()
        self.log("mean", batch["id"].float().mean(), on_step=True, sync_dist=True, batch_size=1)


def evaluated(folder):
    def under_lightning(method, **options):
        module, trainer = Validated(), lightning_jobs.new_trainer(**lightning_options())
        with al.DataLoader(corpus(folder), 4, num_workers=0, to_device="cpu", **options) as loader:
            results = getattr(trainer, method)(module, loader)
        return module.validated or flat(results)

    accelerator = accelerate.Accelerator(cpu=True)
    batches = eval_loader(accelerator, corpus(folder), 4, num_workers=0)
    trainer = jobs.new_trainer(folder / "none", None, 4)
    return {
        "validated": under_lightning("validate"),
        "validated by block": outcome(lambda: under_lightning("validate", shard_by="block")),
        "predicted": under_lightning("predict"),
        "accelerate": flat(accelerator.gather_for_metrics(one["id"]).tolist() for one in batches),
        "transformers": trainer.predict(corpus(folder)).predictions.tolist(),
    }


def gathered_in_training(folder):
    accelerator = accelerate.Accelerator(cpu=True)
    with train_loader(accelerator, DATA["taken"](folder), 2, num_workers=0) as loader:
        return flat(accelerator.gather_for_metrics(batch["id"]).tolist() for batch in loader)


def one_model(folder):
    """Both ranks hold parts of one model, so they read all of a finite stream."""
    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    module = TensorParallel(lambda: shuffled(corpus(folder)))
    options = lightning_options() | {"strategy": strategy, "max_epochs": 1}
    lightning_jobs.new_trainer(**options).fit(module)
    return flat(module.seen)


def loaded_beforehand(folder):
    """Return the batches of a loader that has a merged state before it knows its ranks."""
    checkpoint = torch.load(folder / "lightning repeated" / f"step={SAVED_AT}.ckpt")
    with shuffled(DATA["repeated"](folder)) as loader:
        loader.load_state_dict(checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"][0])
        steps = STEPS - SAVED_AT
        return lightning_jobs.train(lambda: loader, max_steps=steps, **lightning_options()).seen


def saved_on_main(folder):
    data = DATA["repeated"](folder)
    under_accelerate(data, folder / "main", False, saves_on_main=True)
    return under_accelerate(data, folder / "main", True)


if __name__ == "__main__":
    with report() as (top, values):
        if sys.argv[2] == "start":
            values["unbroken"] = run_all(top, resumes=False)
            for job in (
                finite,
                evaluated,
                gathered_in_training,
                loaded_beforehand,
                saved_on_main,
                one_model,
            ):
                values[job.__name__] = job(top)
        values["resumed"] = run_all(top, resumes=True)
