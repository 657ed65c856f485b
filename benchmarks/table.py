"""The ``table`` workload: Parquet files of 16 ``float32`` features and an ``int64`` label."""

import numpy as np

_FEATURES = ("data", *(f"feature_{number}" for number in range(1, 16)))
"""The first has the name under which the consumer checks every workload's content."""
_GROUP_ROWS = 125_000


def feature_of(labels, number=0):
    """Return a feature that follows from the labels, and has as many values as real ones."""
    hashed = (np.asarray(labels) * 2_654_435_761 + number * 40_503) % (1 << 24)
    return (hashed / (1 << 24)).astype(np.float32)


def write_files(workload):
    import pyarrow as pa
    import pyarrow.parquet as pq

    shares = np.array_split(np.arange(workload.count), workload.shards)
    for path, labels in zip(workload.files, shares, strict=True):
        columns = {name: feature_of(labels, number) for number, name in enumerate(_FEATURES)}
        pq.write_table(pa.table(columns | {"label": labels}), path, _GROUP_ROWS)
