"""Small sets, and ways to look at what a dataset yields."""

import traceback

import numpy as np
import pytest

import aioloader.mindspore as ds

SCHEMA = {
    "id": {"type": "int32"},
    "label": {"type": "int64"},
    "seq": {"type": "int32", "shape": [-1]},
}


def write(path, schema, rows, shards=1):
    """Write or replace a set, and return the path of its first file."""
    writer = ds.FileWriter(str(path), shards, overwrite=True)
    writer.set_header_size(1 << 14)
    writer.set_page_size(1 << 18)
    writer.add_schema(schema)
    writer.write_raw_data(rows)
    writer.commit()
    return f"{path}0" if shards > 1 else str(path)


def write_ids(path, count, shards=1, first=0):
    rows = [
        {"id": n, "label": (2, 10, 1)[n % 3], "seq": np.arange(1, 2 + n % 4, dtype=np.int32)}
        for n in range(first, first + count)
    ]
    return write(path, SCHEMA, rows, shards)


def epochs(dataset, count, column="id"):
    rows = dataset.create_dict_iterator(num_epochs=count, output_numpy=True)
    return [[row[column].tolist() for row in rows] for _ in range(count)]


def ids(dataset, column="id"):
    return epochs(dataset, 1, column)[0]


def first(dataset):
    rows = dataset.create_dict_iterator(output_numpy=True)
    row = next(rows)
    rows.stop()
    return row


def chain(parent, child):
    parent.add_child(child)
    return parent


def outcome(check, *arguments):
    """Run a check for a report that another process reads."""
    try:
        check(*arguments)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()[:4000]
    return "same"
