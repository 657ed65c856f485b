"""Fixtures that several folders import into their conftest."""

import pytest

from tests.support.server import Server


@pytest.fixture
def server(tmp_path):
    (tmp_path / "served").mkdir()
    with Server(tmp_path / "served") as server:
        yield server
