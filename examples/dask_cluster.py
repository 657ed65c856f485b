"""Build batches on a Dask cluster. They are the same as those that one machine would build.

pip install distributed
python examples/dask_cluster.py                  # starts two workers on this machine
python examples/dask_cluster.py SCHEDULER FILES  # every worker must be able to read FILES
"""

import sys
from pathlib import Path

import numpy as np
from distributed import Client

import aioloader as al

SHAPES = Path(__file__).resolve().parent / "data" / "shapes.mindrecord0"
LOCAL_CLUSTER = {
    "n_workers": 2,
    "threads_per_worker": 1,
    "host": "127.0.0.1",
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
}


def weigh(sample: dict, rng: np.random.Generator) -> dict:
    """Stand in for work that is too heavy for one machine."""
    return {"label": sample["label"], "weight": rng.uniform(0.9, 1.0)}


def main(scheduler: str | None = None, files: str | Path = SHAPES) -> None:
    with Client(scheduler) if scheduler else Client(**LOCAL_CLUSTER) as client:
        data = al.read_mindrecord(files, columns=["label"]).random_map(weigh)
        loader = al.DataLoader(
            data,
            batch_size=64,
            shuffle=True,
            executor=client.get_executor(),
            # It starts no process here, but says how many jobs the cluster can run at once.
            num_workers=sum(client.nthreads().values()),
        )
        with loader:
            for epoch in range(2):
                weights = np.concatenate([batch["weight"] for batch in loader])
                print(f"Epoch {epoch}: {len(weights):,} samples, mean weight {weights.mean():.4f}")
        print(loader.stats())


if __name__ == "__main__":
    main(*sys.argv[1:])
