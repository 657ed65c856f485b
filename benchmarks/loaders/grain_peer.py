from contextlib import contextmanager
from itertools import islice

import grain
from absl import flags

from benchmarks.datasets import collate, plain_dataset
from benchmarks.loaders import Epochs

flags.FLAGS.mark_as_parsed()


@contextmanager
def open_loader(workload, threads=0, processes=0):
    """One iterator serves every epoch, so that its workers start once."""
    data = (
        grain.MapDataset.source(plain_dataset(workload))
        .shuffle(seed=0)
        .batch(workload.batch_size, batch_fn=collate)
        .repeat()
        .to_iter_dataset(grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads))
    )
    if processes:
        data = data.mp_prefetch(grain.MultiprocessingOptions(processes, per_worker_buffer_size=2))
    batches = iter(data)
    try:
        yield Epochs(lambda _: islice(batches, workload.batches))
    finally:
        batches.close()
