"""One module a library, so that a trial imports only its own.

Each has a context manager ``open_loader(workload, **setting)``. Every pass over what it yields
is the next shuffled epoch, in batches that are mappings. ``ASYNC = True`` asks for ``async for``.
"""

from collections.abc import Callable, Iterable
from itertools import count, product


class Epochs:
    """Gives the batches of ``batches(0)`` on the first pass, of ``batches(1)`` on the next..."""

    def __init__(self, batches: Callable[[int], Iterable]):
        self._passes = map(batches, count())

    def __iter__(self):
        return iter(next(self._passes))


def shard_urls(workload, folder=""):
    names = product(range(workload.copies), range(workload.shards))
    return [f"{workload.url}/copy-{copy}/{folder}{shard:02}.tar" for copy, shard in names]
