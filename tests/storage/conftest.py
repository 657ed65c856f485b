import tempfile

import pytest

from aioloader._base import context
from tests.support.server import Server


@pytest.fixture
def server(tmp_path):
    (tmp_path / "served").mkdir()
    with Server(tmp_path / "served") as server:
        yield server


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The folder for temporary files, here and in child processes."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def traffic(monkeypatch):
    counters = context.Traffic()
    monkeypatch.setattr(context, "traffic", lambda: counters)
    return counters
