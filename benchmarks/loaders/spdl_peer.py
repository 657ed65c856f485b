from contextlib import contextmanager
from itertools import chain, count, islice

from spdl.pipeline import PipelineBuilder

from benchmarks.datasets import shuffled_batches
from benchmarks.loaders import Epochs
from benchmarks.loaders.bare import builder


@contextmanager
def open_loader(workload, threads, gather=False, thread_queue=False):
    """One pipeline serves every epoch, and whole batches pass between its stages."""
    indices = chain.from_iterable(shuffled_batches(workload, epoch) for epoch in count())
    pipeline = (
        PipelineBuilder()
        .add_source(indices)
        .pipe(builder(workload, gather), concurrency=threads, output_order="input")
        .add_sink(4)
        .build(num_threads=threads, use_thread_output_queue=thread_queue)
    )
    with pipeline.auto_stop():
        batches = iter(pipeline)
        yield Epochs(lambda _: islice(batches, workload.batches))
