"""Small data of each kind for the trainers, in which every sample has its number."""

import itertools

import numpy as np

import aioloader as al

ROWS = 22


def rows(count=ROWS):
    return al.Subset(range(count), range(count)).map(lambda index: {"id": index})


def documents(first=0):
    """Document n has 1 to 3 tokens, which count on from those of the document before."""
    ends = np.cumsum([first] + [1 + number % 3 for number in range(ROWS)])
    return al.Subset([{"id": np.arange(*pair)} for pair in itertools.pairwise(ends)], range(ROWS))


def first_token(row):
    return {"id": int(row["id"][0])}


def packed(first=0):
    """It has 22 rows, and no length."""
    return documents(first).pack(2).map(first_token)


def mixed():
    return al.mix({"small": packed(), "large": packed(100)}, {"small": 1, "large": 3})


class Stream(al.IterableDataset):
    """It has no length, and another order in each epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(ROWS)
        return ({"id": int(index)} for index in order)
