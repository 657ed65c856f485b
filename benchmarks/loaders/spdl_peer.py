from contextlib import contextmanager
from itertools import chain, count, islice

from spdl.pipeline import PipelineBuilder

from benchmarks.datasets import collate, plain_dataset, shuffled_batches
from benchmarks.loaders import Epochs


@contextmanager
def open_loader(workload, threads, thread_queue=False):
    """One pipeline serves every epoch, and whole batches pass between its stages."""
    dataset = plain_dataset(workload)

    def build(indices):
        return collate([dataset[index] for index in indices.tolist()])

    indices = chain.from_iterable(shuffled_batches(workload, epoch) for epoch in count())
    pipeline = (
        PipelineBuilder()
        .add_source(indices)
        .pipe(build, concurrency=threads, output_order="input")
        .add_sink(4)
        .build(num_threads=threads, use_thread_output_queue=thread_queue)
    )
    with pipeline.auto_stop():
        batches = iter(pipeline)
        yield Epochs(lambda _: islice(batches, workload.batches))
