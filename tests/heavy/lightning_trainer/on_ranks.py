"""One of two CPU ranks: runs small Lightning jobs, and reports what each trained on or raised."""

import torch
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy

import aioloader as al
import aioloader.torch
from tests.heavy import numbered
from tests.heavy.lightning_trainer import jobs
from tests.heavy.lightning_trainer.jobs import Counter, checkpoints, loader_of
from tests.heavy.numbered import rows
from tests.heavy.ranks import report


def ddp(**options):
    return {"devices": 2, "strategy": "ddp", "plugins": [TorchElasticEnvironment()], **options}


def own_share():
    return Counter(600 * torch.distributed.get_rank())


LOADERS = {
    "rows": lambda: loader_of(rows(), 4),
    "packed": lambda: loader_of(numbered.packed(), 4),
    "mixed": lambda: loader_of(numbered.mixed(), 4),
    "stream": lambda: loader_of(numbered.Stream(), 4),
    "own share": lambda: loader_of(own_share(), 2, world_size=1),
    "own share, torch": lambda: aioloader.torch.DataLoader(own_share(), 2),
}


def resumed_runs(folder, name):
    def run(**options):
        limit = 3 if name == "mixed" else 1.0
        return jobs.train(LOADERS[name], **ddp(max_epochs=2, limit_train_batches=limit, **options))

    steps, ends = folder / name / "steps", folder / name / "ends"
    unbroken = run(saves=[checkpoints(steps, every_n_train_steps=4), checkpoints(ends)])
    return {
        "unbroken": unbroken.seen,
        "validated": unbroken.validated,
        "4": run(resume=steps / "step=4.ckpt").seen,
        "3": run(resume=ends / "step=3.ckpt").seen,
    }


class TensorParallel(jobs.Module):
    def configure_model(self):
        """Shard nothing, since only the ranks' batches matter here."""


def tensor_parallel(**ranks):
    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    module = TensorParallel(lambda: loader_of(rows(), 8, **ranks))
    jobs.new_trainer(**ddp(max_epochs=1, strategy=strategy)).fit(module)
    return module.seen


def built_beforehand():
    with loader_of(rows(), 4) as loader:
        loader.set_epoch(1)
        module = jobs.Module()
        jobs.new_trainer(**ddp(max_epochs=1)).fit(module, loader)
        return {"seen": module.seen, "afterwards": outcome(lambda: len(list(loader)))}


def estimated():
    module = jobs.train(LOADERS["packed"], estimates_in="configure_optimizers", **ddp(max_epochs=2))
    return [module.estimate, module.trainer.global_step]


def trained_on(make, **options):
    return outcome(lambda: jobs.train(make, **ddp(max_epochs=1, **options)).seen)


def outcome(job):
    try:
        return job()
    except ValueError as error:
        return str(error)


if __name__ == "__main__":
    with report() as (folder, values):
        place = {"rank": torch.distributed.get_rank(), "world_size": 2}
        for name in LOADERS:
            values[name] = resumed_runs(folder, name)
        values["built beforehand"] = built_beforehand()
        values["estimated"] = estimated()
        values["predicted"] = jobs.new_trainer(**ddp()).predict(
            jobs.Module(), al.DataLoader(rows(5), 2, num_workers=0)
        )
        values["given its own"] = trained_on(lambda: loader_of(rows(), 4, **place))
        values["whole"] = trained_on(lambda: loader_of(rows(), 8, world_size=1))
        values["given others"] = trained_on(lambda: loader_of(rows(), 4, rank=0, world_size=4))
        values["torch's stream"] = trained_on(lambda: loader_of(own_share(), 2))
        values["no sampler"] = trained_on(LOADERS["rows"], use_distributed_sampler=False)
        values["tensor parallel"] = tensor_parallel()
        values["tensor parallel, given others"] = outcome(lambda: tensor_parallel(**place))
