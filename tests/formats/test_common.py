import threading
import time

import numpy as np
import pytest

from aioloader._base.arrays import grouped
from aioloader._storage.bulk import map_in_threads


@pytest.mark.parametrize(
    ("keys", "groups"), [([], {}), ([3, -1, 3, 0], {-1: [1], 0: [3], 3: [0, 2]})]
)
def test_positions_are_grouped_by_key(keys, groups):
    found = [(key, at.tolist()) for key, at in grouped(np.array(keys, np.int64))]
    assert found == list(groups.items())


async def test_more_threads_join_one_that_waits():
    together = threading.Barrier(2, timeout=20)

    def slow(item):
        if item:
            together.wait()
        else:
            time.sleep(0.2)
        return -item

    assert await map_in_threads(slow, range(3)) == [0, -1, -2]
