import pytest

import aioloader.mindspore as ds
from aioloader.mindspore import _forwarding
from tests.mindspore_door.sets import write_ids


@pytest.fixture(autouse=True)
def _fresh_settings(monkeypatch, tmp_path):
    for name in ("_seed", "_workers", "_prefetch_size", "_callback_timeout", "_start_method"):
        monkeypatch.setattr(ds.config, name, getattr(ds.config, name))
    monkeypatch.setattr(_forwarding, "_settings", {})
    monkeypatch.delenv("MS_DEV_MINDRECORD_SHARD_BY_BLOCK", raising=False)
    for variable, folder in (("XDG_RUNTIME_DIR", "memory"), ("XDG_CACHE_HOME", "disk")):
        (tmp_path / folder).mkdir()
        monkeypatch.setenv(variable, str(tmp_path / folder))
    yield
    ds.set_enc_key(None)


@pytest.fixture(scope="session")
def ten(tmp_path_factory):
    """Ten rows in files of 4, 3 and 3."""
    return write_ids(tmp_path_factory.mktemp("ten") / "ten", 10, shards=3)


@pytest.fixture
def plain(ten):
    return ds.MindDataset(ten, shuffle=False)
