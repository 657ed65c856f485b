import warnings

import aioloader as al
from benchmarks.datasets import decode_sample, plain_dataset
from benchmarks.loaders import shard_urls
from benchmarks.photos import crop_with_vision

ASYNC = True


def open_loader(workload, workers=None, concurrency=64, persistent=True, **reading):
    """Keep the workers unless told not to, since starting them is timed in the first epoch."""
    data, size = dataset(workload, **reading), workload.batch_size
    options = {"num_workers": workers, "concurrency": concurrency, "persistent_workers": persistent}
    return al.DataLoader(data, size, shuffle=True, **options)


def dataset(workload, sidecars=True, **options):
    if workload.remote:
        # An outdated sidecar must not pass for a slow loader.
        warnings.filterwarnings("error" if sidecars else "ignore", ".*sidecar")
        return al.read_tar(shard_urls(workload, "" if sidecars else "unindexed/"), **options)
    if workload.name == "table":
        return al.read_parquet(workload.files)
    if not workload.mindrecord:
        return plain_dataset(workload)
    data = al.read_mindrecord(workload.files[0])
    if workload.name == "photos":
        return data.random_map(crop_with_vision)
    return data.map(decode_sample) if workload.name == "jpeg" else data
