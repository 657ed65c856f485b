"""AWS profiles through botocore, against a stand-in for S3 on loopback, with dummy keys."""

import io
import json
import os
import pickle
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

import aioloader as al
from aioloader._storage.storage import Storage
from tests.support.fixtures import server  # noqa: F401
from tests.support.stores import Bucket, no_cloud  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_cloud")


@pytest.fixture
def requests(server):  # noqa: F811
    """The requests to a bucket in the region of the profile ``work``."""
    np.save(file := io.BytesIO(), np.arange(100))
    Bucket(server, "eu-west-1").put("a.npy", file.getvalue())
    keys = "[{0}]\naws_access_key_id = {0}-key\naws_secret_access_key = dummy\n"
    Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"]).write_text(
        keys.format("default") + keys.format("work")
    )
    Path(os.environ["AWS_CONFIG_FILE"]).write_text("[profile work]\nregion = eu-west-1\n")
    return server.requests


def signers(requests):
    signed = (request.headers.get("authorization", "") for request in requests)
    return {match[1] for header in signed if (match := re.search("Credential=([^/]+)", header))}


@pytest.mark.parametrize("way", ["option", "variable", "default"])
def test_a_profile_gives_the_keys_and_the_region(requests, monkeypatch, way):
    if way == "variable":
        monkeypatch.setenv("AWS_PROFILE", "work")
    data = al.read_npy(
        "s3://b/a.npy", storage_options={"profile": "work" if way == "option" else None}
    )
    assert sum(map(len, al.DataLoader(data, 10, num_workers=1))) == 100
    assert signers(requests) == {"default-key" if way == "default" else "work-key"}
    assert any(request.status == 301 for request in requests) == (way == "default")


@pytest.mark.parametrize("keys", ["options", "variables", "provider", "none"])
async def test_a_profiles_settings_hold_when_the_keys_come_from_elsewhere(
    server,  # noqa: F811
    monkeypatch,
    keys,
):
    """The server is the proxy too, so that the bucket's host name needs no lookup."""
    (server.root / "a").write_bytes(b"x")
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(
        f"[profile store]\nregion = eu-north1\nendpoint_url = http://localhost:{server.port}\n"
        "s3 =\n  addressing_style = virtual\n"
    )
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_PROFILE", "store")
    given = {"access_key_id": "mine", "secret_access_key": "dummy"}
    options = {
        "options": given,
        "variables": {},
        "provider": {"credential_provider": lambda: given | {"expires_at": None}},
        "none": {"skip_signature": True},
    }[keys]
    if keys == "variables":
        for name, value in given.items():
            monkeypatch.setenv(f"AWS_{name.upper()}", value)
    assert await Storage(options=options | {"proxy_url": server.url()}).find("s3://bucket/a")
    (request,) = server.requests
    assert request.headers["host"] == f"bucket.localhost:{server.port}"
    if keys != "none":
        assert re.search(r"Credential=mine/\d+/eu-north1/s3/", request.headers["authorization"])


async def test_credentials_that_expire_are_renewed_in_a_copy_too(requests, tmp_path):
    def issue(key):
        expiry = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
        keys = {"AccessKeyId": key, "SecretAccessKey": "dummy", "SessionToken": "t"}
        (tmp_path / "keys").write_text(json.dumps({"Version": 1, "Expiration": expiry, **keys}))
        requests.clear()

    Path(os.environ["AWS_CONFIG_FILE"]).write_text(
        f"[profile role]\ncredential_process = cat {tmp_path / 'keys'}\n"
    )
    issue("first")
    (file,) = await Storage(options={"profile": "role"}).find("s3://b/a.npy")
    issue("second")
    await file.sibling("a.npy")
    assert signers(requests) == {"second"}
    issue("third")
    assert await pickle.loads(pickle.dumps(file)).aread(1, 5) == b"NUMPY"
    assert signers(requests) == {"third"}


async def test_a_missing_profile_is_named(requests):
    with pytest.raises(PermissionError, match="AWS profile 'typo'"):
        await Storage(options={"profile": "typo"}).find("s3://b/a.npy")
    assert not requests
