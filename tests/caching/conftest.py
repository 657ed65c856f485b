import pytest

from tests.caching.kit import Calls


@pytest.fixture
def calls(tmp_path):
    return Calls(tmp_path)
