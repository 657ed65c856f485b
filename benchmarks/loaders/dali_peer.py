from contextlib import nullcontext
from itertools import chain, count

import numpy as np
from nvidia.dali import fn, pipeline_def

from benchmarks.datasets import Jpegs, shuffled_batches
from benchmarks.loaders import Epochs
from benchmarks.photos import SIDE


def open_loader(workload, threads):
    """One pipeline on the CPU serves every epoch, and decodes only each crop."""
    stored = Jpegs(workload)

    def encoded():
        for indices in chain.from_iterable(shuffled_batches(workload, epoch) for epoch in count()):
            yield [np.frombuffer(stored[index]["data"], np.uint8) for index in indices], indices

    @pipeline_def(batch_size=workload.batch_size, num_threads=threads, device_id=None)
    def graph():
        jpegs, labels = fn.external_source(encoded, num_outputs=2)
        crops = fn.decoders.image_random_crop(
            jpegs, device="cpu", random_area=[0.08, 1], random_aspect_ratio=[3 / 4, 4 / 3]
        )
        return fn.resize(crops, size=[SIDE, SIDE]), labels

    pipeline = graph()
    pipeline.build()

    def batches(_):
        for _ in range(workload.batches):
            images, labels = pipeline.run()
            yield {"data": images.as_array(), "label": labels.as_array()}

    return nullcontext(Epochs(batches))
