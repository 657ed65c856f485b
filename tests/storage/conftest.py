import tempfile

import pytest

from aioloader._base.context import IOStats
from tests.support.fixtures import server  # noqa: F401


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The folder for temporary files, here and in child processes."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def io_counts(monkeypatch):
    counters = IOStats()
    monkeypatch.setattr("aioloader._base.context.IOStats", lambda: counters)
    return counters
