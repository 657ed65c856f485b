"""What a MindSpore user writes, for either ``MindDataset``."""

from contextlib import nullcontext

from benchmarks.datasets import decode


def open_with(dataset_type, workload, readers):
    data = dataset_type(workload.files[0], num_parallel_workers=readers, shuffle=True)
    if workload.name == "jpeg":
        data = data.map(decode, ["data"], num_parallel_workers=2, python_multiprocessing=False)
    batches = data.batch(workload.batch_size)
    return nullcontext(batches.create_dict_iterator(num_epochs=-1, output_numpy=True))
