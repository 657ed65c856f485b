"""Finding which run of rows each of many shuffled indices is in."""

import numpy as np

from aioloader._base.arrays import Indices

_BUCKETS_PER_RUN = 32
_MAX_BUCKETS = 1 << 16


class RunFinder:
    """Does what ``common.run_of`` does, several times as fast where the indices are shuffled.

    A binary search mispredicts half its branches. Here a table gives the run in which each
    bucket of indices starts, and only the indices that lie beyond that run are searched for.
    """

    def __init__(self, ends: Indices) -> None:
        """Index the runs that stop at ``ends``. An index beyond the last gets ``len(ends)``."""
        last = int(ends.max(initial=0))
        self._ends = np.append(ends, np.iinfo(np.int64).max)
        self._shift = (last // min(_BUCKETS_PER_RUN * len(ends) + 1, _MAX_BUCKETS)).bit_length()
        starts = np.arange((last >> self._shift) + 1) << self._shift
        self._first_runs = ends.searchsorted(starts, "right")

    def __call__(self, indices: Indices) -> Indices:
        runs: Indices = self._first_runs.take(indices >> self._shift, mode="clip")
        beyond = np.flatnonzero(indices >= self._ends.take(runs))
        runs[beyond] = self._ends.searchsorted(indices[beyond], "right")
        return runs
