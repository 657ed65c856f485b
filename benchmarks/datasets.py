"""Each workload as a user would write it, with ``__getitem__`` and ``__len__``.

A sample holds ``data`` and ``label``. The label is the sample's index, so every epoch can be
checked.
"""

import io
import mmap

import numpy as np

from benchmarks.photos import crop_with_pillow
from benchmarks.table import feature_of

_CROP = (138, 75, 362, 299)
"""The middle 224 x 224 of 500 x 375."""


def decode(jpeg):
    from PIL import Image  # Workers of the other workloads should not pay for this import.

    return np.asarray(Image.open(io.BytesIO(jpeg)).crop(_CROP))


def decode_sample(sample):
    return {"data": decode(sample["data"]), "label": sample["label"]}


def collate(samples):
    """The plainest collation, for loaders that bring none."""
    return {key: np.array([sample[key] for sample in samples]) for key in samples[0]}


def shuffled_batches(workload, epoch):
    order = np.random.default_rng(epoch).permutation(workload.count)
    size = workload.batch_size
    return (order[start : start + size] for start in range(0, workload.count, size))


class _Counted:
    def __init__(self, workload):
        self._workload = workload

    def __len__(self):
        return self._workload.count

    def __reduce__(self):
        # A worker maps the files again, instead of receiving a copy of them.
        return type(self), (self._workload,)


class Rows(_Counted):
    """Rows of a memory-mapped ``.npy``."""

    def __init__(self, workload):
        super().__init__(workload)
        # A plain, writable view: np.memmap indexes slowly, and torch warns of read-only arrays.
        self._rows = np.asarray(np.load(f"{workload.folder}/rows.npy", mmap_mode="c"))

    def __getitem__(self, index):
        return {"data": self._rows[index], "label": index}

    def gather(self, indices):
        indices = np.asarray(indices)
        return {"data": self._rows.take(indices, axis=0), "label": indices}


class Jpegs(_Counted):
    """JPEGs end to end in one flat file."""

    def __init__(self, workload):
        super().__init__(workload)
        self._bounds = np.load(f"{workload.folder}/bounds.npy").tolist()
        with open(f"{workload.folder}/jpegs.bin", "rb") as file:
            self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def __getitem__(self, index):
        return {"data": self._bytes[self._bounds[index] : self._bounds[index + 1]], "label": index}


class Images(Jpegs):
    def __getitem__(self, index):
        return decode_sample(super().__getitem__(index))


class Photos(Jpegs):
    def __getitem__(self, index):
        return crop_with_pillow(super().__getitem__(index))


class Table(_Counted):
    """The one feature of the table that is checked."""

    def __getitem__(self, index):
        return {"data": feature_of(index), "label": index}


class Big(_Counted):
    def __getitem__(self, index):
        return {"data": np.full((3, 224, 224), index, np.float32), "label": index}


class Dicts(_Counted):
    """About 2 µs of Python a sample."""

    def __getitem__(self, index):
        digest = index
        for salt in range(29):
            digest = (digest * 31 + salt) % 65_521
        return {"data": digest, "weight": digest / 65_521, "label": index}


def plain_dataset(workload):
    kinds = {
        "jpeg": Images,
        "photos": Photos,
        "remote": Jpegs,
        "big": Big,
        "python": Dicts,
        "table": Table,
    }
    return kinds.get(workload.name, Rows)(workload)
