import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.support import fallbacks, leaks

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--heavy", action="store_true", help="also collect tests/heavy")


def pytest_ignore_collect(collection_path, config):
    if collection_path == config.rootpath / "tests" / "gpu":  # `make test-gpu` runs these.
        return True
    heavy = collection_path == config.rootpath / "tests" / "heavy"
    return True if heavy and not config.getoption("--heavy") else None


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.is_relative_to(config.rootpath / "tests" / "heavy"):
            item.add_marker(pytest.mark.heavy)


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    """Fail any test that leaves a process, a thread of ours or shared memory."""
    if sys.platform != "linux":
        yield
        return
    before = leaks.holdings()
    yield
    leaks.assert_released(before)


@pytest.fixture(autouse=True)
def no_fast_path_fails_unnoticed(request):
    """Fail any test in which a slower path hides an error that the test has not declared."""
    marks = request.node.iter_markers("falls_back")
    with fallbacks.expecting(*(pattern for mark in marks for pattern in mark.args)):
        yield
