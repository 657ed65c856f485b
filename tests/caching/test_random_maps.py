"""``pack`` refuses a map whose draws its own cache would freeze."""

import os
import random

import numpy as np
import pytest

from tests.packing.kit import indexed, job, tokens_in
from tests.promises.kit import told

HELD = np.random.default_rng(0)


async def awaited(n):
    return [random.randrange(1 << 30)]


def from_a_library(n):
    return [int.from_bytes(getattr(os, "u" + "random")(3))]


DRAWING = {
    "python": lambda n: [random.randrange(1 << 30)],
    "numpy": lambda n: [np.random.randint(1 << 30)],
    "held, in one sample": lambda n: [HELD.integers(1 << 30) if n == 300 else 1],
    "fresh, in one sample": lambda n: [np.random.default_rng().integers(1 << 30) * (n == 40)],
    "unseen": from_a_library,
    "awaited": awaited,
}


@pytest.mark.parametrize(("how", "workers"), [*((how, 0) for how in DRAWING), ("python", 1)])
def test_a_map_that_draws_is_refused(how, workers):
    data = indexed(range(400)).map(DRAWING[how]).pack(16)
    with pytest.raises(ValueError, match="random_map") as raised:
        job(data, 8, num_workers=workers, on_error="skip")
    assert "Raised by sample" in told(raised.value)


def test_draws_that_repeat_or_are_not_packed_or_were_cached_on_purpose_are_accepted():
    numbers = indexed(range(1, 65))
    for data, columns in [
        (numbers.map(lambda n: [random.Random(n).randrange(1, 99)]), None),
        (numbers.map(lambda n: {"input_ids": [n], "id": os.urandom(4)}), ["input_ids"]),
        (numbers.map_many(lambda some: [[len(some)]] * len(some)), None),
        (numbers.map(lambda n: [random.randrange(1, 99)]).cache(), None),
    ]:
        assert len(tokens_in(job(data.pack(16, columns=columns), 2)[0])) == 64


@pytest.mark.parametrize("how", ["python", "unseen", "awaited"])
def test_a_map_that_draws_in_a_late_part_is_refused(how):
    data = indexed(range(1500)).map(lambda n: [1]) + indexed(range(20)).map(DRAWING[how])
    with pytest.raises(ValueError, match="random_map"):
        job(data.pack(16), 8)
