import pytest

from tests.caching.kit import Calls
from tests.support.fixtures import server  # noqa: F401


@pytest.fixture
def calls(tmp_path):
    return Calls(tmp_path)
