import sys

import pytest

import aioloader as al

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="It forks.")


def calls(function, size=4):
    return al.Subset(range(size), range(size)).map(function)


def results(function, size=4, **options):
    """Return what two workers of the default kind make of the numbers up to ``size``."""
    with al.DataLoader(calls(function, size), None, **{"num_workers": 2, **options}) as loader:
        return list(loader)
