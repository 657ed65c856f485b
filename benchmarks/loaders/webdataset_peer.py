import warnings
from contextlib import nullcontext

import webdataset
from torch.utils.data import DataLoader

from benchmarks.consumer import label_and_probe
from benchmarks.loaders import shard_urls


def _columns(samples):
    return {key: [sample[key] for sample in samples] for key in samples[0] if "__" not in key}


def _unchanged(batch):
    return batch


def open_loader(workload, workers, labels=False):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    data = webdataset.WebDataset(shard_urls(workload), shardshuffle=workload.shards)
    data = data.map(label_and_probe) if labels else data
    data = data.shuffle(100).batched(workload.batch_size, collation_fn=_columns)
    return nullcontext(DataLoader(data, None, num_workers=workers, collate_fn=_unchanged))
