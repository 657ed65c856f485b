"""The one consumer of every contender's batches, and the check of what it was given."""

import time

import numpy as np

from benchmarks.datasets import Jpegs, plain_dataset
from benchmarks.photos import is_crop_of

_PAGE = 4096
_SPOTS = 8


class WrongOutput(Exception):
    """An epoch was not a shuffle of the workload's samples."""


def label_and_probe(sample):
    """In a worker, reduce a remote sample to its label and one byte of each page of its JPEG."""
    return {"cls": sample["cls"], "probe": sample["jpg"][::_PAGE]}


class Epoch:
    """Touches every page of each batch, and keeps what ``check`` needs once the clock stops."""

    def __init__(self, workload):
        self.first_batch_at = None
        self._workload = workload
        self._labels = []
        self._spots = []
        self._probed = False
        self._spacing = max(workload.batches // _SPOTS, 1)
        self.take = self._take_jpegs if workload.remote else self._take_arrays

    def _take_arrays(self, batch):
        data, labels = batch["data"], batch["label"]
        if not isinstance(data, np.ndarray):
            data, labels = data.numpy(), labels.numpy()
        data.ravel()[:: _PAGE // data.itemsize].tobytes()
        self._note(data, np.array(labels))

    def _take_jpegs(self, batch):
        self._probed = "probe" in batch
        for jpeg in batch.get("jpg", ()):
            jpeg[::_PAGE]
        self._note(
            batch["probe" if self._probed else "jpg"], [int(label) for label in batch["cls"]]
        )

    def _note(self, data, labels):
        step = len(self._labels)
        self._labels.append(labels)
        if step % self._spacing == 0:
            self.first_batch_at = self.first_batch_at or time.perf_counter()
            row = step % len(labels)
            self._spots.append((int(labels[row]), np.array(data[row])))

    def check(self, previous=None):
        """Raise unless each sample came once, in a fresh shuffle, with the right content."""
        order, count = self._order(), self._workload.count
        lost = np.flatnonzero(~np.isin(np.arange(count), order))
        if len(lost):
            raise WrongOutput(f"{len(lost)} sample(s) were lost, starting with {lost[0]}.")
        if not np.array_equal(np.sort(order), np.arange(count).repeat(self._workload.copies)):
            raise WrongOutput("Samples were repeated or made up.")
        if max(map(len, self._labels)) > self._workload.batch_size:
            raise WrongOutput("A batch was larger than the workload's.")
        if not 0.25 < np.mean(np.diff(order) > 0) < 0.75:
            raise WrongOutput("The samples were not shuffled.")
        if previous is not None and np.array_equal(order, previous._order()):
            raise WrongOutput("Two epochs came in the same order.")
        dataset, matches = plain_dataset(self._workload), np.array_equal
        if self._workload.name == "photos":  # Each contender draws its own crops.
            dataset, matches = Jpegs(self._workload), is_crop_of
        for label, data in self._spots:
            expected = dataset[label]["data"]
            if not matches(expected[::_PAGE] if self._probed else expected, data):
                raise WrongOutput(f"Sample {label} has the wrong content.")

    def _order(self):
        return np.concatenate(self._labels or [[]]).astype(np.int64)
