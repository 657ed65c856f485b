"""What a torch user writes, for either ``DataLoader``."""

from contextlib import nullcontext

import torch

from benchmarks.datasets import Rows, plain_dataset


class _Gathered(Rows):
    __getitems__ = Rows.gather


def open_with(loader_type, workload, workers, persistent=False, gather=False):
    return nullcontext(
        loader_type(
            _Gathered(workload) if gather else plain_dataset(workload),
            workload.batch_size,
            shuffle=True,
            num_workers=workers,
            persistent_workers=persistent,
            collate_fn=torch.utils.data.default_convert if gather else None,
        )
    )
