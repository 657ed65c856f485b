"""A loop with no loader."""

from contextlib import nullcontext

from benchmarks.datasets import Rows, collate, plain_dataset, shuffled_batches
from benchmarks.loaders import Epochs


def builder(workload, gather):
    """Return a function from a batch's indices to the batch."""
    dataset = plain_dataset(workload)
    if gather and isinstance(dataset, Rows):
        return dataset.gather
    return lambda indices: collate([dataset[index] for index in indices.tolist()])


def open_loader(workload):
    build = builder(workload, gather=True)
    return nullcontext(Epochs(lambda epoch: map(build, shuffled_batches(workload, epoch))))
