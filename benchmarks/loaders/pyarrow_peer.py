"""A hand-written loop over Parquet.

It shuffles the row groups and the rows within each, so it mixes less than aioloader does.
"""

from contextlib import ExitStack, contextmanager

import numpy as np
import pyarrow.parquet as pq

from benchmarks.loaders import Epochs


@contextmanager
def open_loader(workload, threads):
    def batches(epoch):
        rng, size = np.random.default_rng(epoch), workload.batch_size
        for choice in rng.permutation(len(groups)):
            file, number = groups[choice]
            group = file.read_row_group(number, use_threads=threads)
            order = rng.permutation(len(group))
            columns = {name: group[name].to_numpy()[order] for name in group.column_names}
            for start in range(0, len(order), size):
                yield {name: column[start : start + size] for name, column in columns.items()}

    with ExitStack() as stack:
        files = [stack.enter_context(pq.ParquetFile(path)) for path in workload.files]
        groups = [(file, number) for file in files for number in range(file.num_row_groups)]
        yield Epochs(batches)
