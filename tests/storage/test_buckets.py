"""S3's regions, credentials, options and listings, against a stand-in on loopback."""

import io
import os
import pickle
import re
import sys
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

import aioloader as al
from aioloader._formats.finding import DataFolders
from aioloader._storage.storage import Storage
from tests.storage.rules import Taking
from tests.support.stores import Bucket, no_cloud  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_cloud")

KEYS = {"access_key_id": "dummy", "secret_access_key": "dummy-secret"}


@pytest.fixture
def bucket(server):
    bucket = Bucket(server)
    np.save(file := io.BytesIO(), np.arange(100))
    bucket.put("a.npy", file.getvalue())
    return bucket


async def keys_of(pattern, **arguments):
    files = await Storage(options=KEYS).find(f"s3://b/{pattern}", **arguments)
    assert [await file.aread(0, file.size) for file in files] == [b"x" * f.size for f in files]
    return [file.name.removeprefix("s3://b/") for file in files]


@pytest.mark.parametrize("name", ["a.npy", "*.npy"])
@pytest.mark.slow
def test_the_region_is_found_once(server, bucket, name):
    bucket.region = "eu-west-1"
    data = al.read_npy(f"s3://b/{name}", storage_options=KEYS)
    assert sum(map(len, al.DataLoader(data, 10, num_workers=1))) == 100
    assert [request.status for request in server.requests].count(301) == 2


@pytest.mark.parametrize(
    "spell",
    [
        lambda url: {"aws_endpoint_url": url, "aws_allow_http": "true", **KEYS},
        lambda url: {"AWS_ENDPOINT_URL": url, **{f"AWS_{k.upper()}": v for k, v in KEYS.items()}},
        lambda url: {"key": "dummy", "secret": "s", "client_kwargs": {"endpoint_url": url}},
        lambda url: {"access_key": "dummy", "secret_key": "s", "endpoint_override": url},
        lambda url: {"endpoint": url, "token": None, "user_agent": "me", "use_ssl": False, **KEYS},
    ],
)
async def test_options_have_their_usual_spellings_and_outrank_the_environment(
    server, bucket, monkeypatch, spell
):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", server.url("elsewhere"))
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-other-keys")
    assert await Storage(options=spell(server.url())).find("s3://b/a.npy")
    (request,) = server.requests
    assert "Credential=dummy/" in request.headers["authorization"]
    assert "x-amz-security-token" not in request.headers


async def test_the_environment_gives_every_setting(server, bucket, monkeypatch):
    bucket.region = "ap-south-1"
    settings = {"ACCESS_KEY_ID": "me", "SECRET_ACCESS_KEY": "s", "SESSION_TOKEN": "t"}
    settings |= {"DEFAULT_REGION": bucket.region, "ENDPOINT_URL_S3": server.url()}
    for name, value in (settings | {"ENDPOINT_URL": server.url("elsewhere")}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    assert await Storage().find("s3://b/a.npy")
    assert [request.headers["x-amz-security-token"] for request in server.requests] == ["t"]


@pytest.mark.parametrize("disabled", ["true", "false"])
async def test_missing_credentials_are_named(server, bucket, monkeypatch, disabled):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", disabled)
    with pytest.raises(PermissionError, match=r"no credentials were found.*skip_signature"):
        await Storage().find("s3://b/a.npy")
    assert {r.path for r in server.requests} == (
        set() if disabled == "true" else {"latest/api/token"}
    )
    assert await Storage(options={"anon": True}).find("s3://b/a.npy")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"endpoint": "127.0.0.1:1"}, "must start with https://"),
        ({"access_key_id": "dummy\n"}, "access_key_id .* line break"),
        ({"region": 3}, "region .* must be ASCII text"),
        ({"secret_access_key": None}, "lack secret_access_key"),
    ],
)
async def test_bad_settings_are_named_before_rust_can_panic(bucket, capfd, options, words):
    with pytest.raises(OSError, match=words):
        await Storage(options=KEYS | options).find("s3://b/a.npy")
    assert not capfd.readouterr().err


async def test_a_panic_that_is_not_foreseen_is_an_ordinary_error(bucket):
    keys = {"access_key_id": "a\n", "secret_access_key": "b", "expires_at": None}
    with pytest.raises(OSError, match="obstore rejects"):
        await Storage(options={"credential_provider": lambda: keys}).find("s3://b/a.npy")


@pytest.mark.parametrize("hours", [1, -1])
@pytest.mark.falls_back("provider stays")
async def test_a_provider_that_cannot_be_pickled_lends_its_credentials(bucket, hours):
    def provider():
        with lock:
            return KEYS | {"expires_at": datetime.now(UTC) + timedelta(hours=hours)}

    lock = threading.Lock()
    (file,) = await Storage(options={"credential_provider": provider}).find("s3://b/a.npy")
    copy = pickle.loads(pickle.dumps(file))
    if hours > 0:
        assert await copy.aread(1, 5) == b"NUMPY"
    else:
        with pytest.raises(PermissionError, match="provider cannot be pickled"):
            await copy.aread(1, 5)


@pytest.mark.parametrize("odd", [[], ["set//odd", "set/./odd", "set/deep/../odd"]])
async def test_markers_and_empty_odd_keys_do_not_break_a_listing(bucket, odd):
    for key in ("set/", "set/deep/", "set/void/", "set/old_$folder$", "set/_SUCCESS", "set/empty"):
        bucket.put(key, b"")
    for key in ("set/a b+c%", "set/deep/d", "set/.hidden/e"):
        bucket.put(key)
    for key in odd:
        bucket.put(key, b"")
    data = ["set/a b+c%", "set/deep/d", "set/empty"]
    assert await keys_of("set/*") == ["set/_SUCCESS", data[0], data[2]]
    assert await keys_of("set/**") == ["set/_SUCCESS", *data]
    for folder in ("set", "set/"):
        assert await keys_of(folder, in_folder=DataFolders("", checks=False)) == data


async def test_data_under_a_key_that_cannot_be_read_is_never_left_out(bucket):
    for key in ("set/a", "set//odd"):
        bucket.put(key)
    with pytest.raises(OSError, match=r"Cannot read s3://b/set//odd.*Rename it"):
        await keys_of("set/**")
    assert await keys_of("set/a*") == ["set/a"]


@pytest.mark.parametrize("name", ["account_key", "access_key", "AZURE_STORAGE_ACCESS_KEY"])
async def test_azures_options_keep_their_names(server, name):
    (server.root / "container").mkdir()
    (server.root / "container" / "a").write_bytes(b"x")
    options = {"account_name": "me", "endpoint": server.url().rstrip("/"), name: "ZHVtbXk="}
    assert await Storage(options=options).find("az://container/a")
    assert server.requests[0].headers["authorization"].startswith("SharedKey me:")


async def test_without_botocore_a_profile_is_refused(server, bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    assert await Storage(options=KEYS).find("s3://b/a.npy")
    Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"]).write_text("[default]\naws_access_key_id = a\n")
    with pytest.raises(ImportError, match=r"AWS profile.*remote"):
        await Storage().find("s3://b/a.npy")
    assert len(server.requests) == 1


async def test_a_listing_by_hand_has_the_signature_that_the_server_expects(server, bucket):
    bucket.put("a b/é+~//odd", b"")
    for name in "xyz":
        bucket.put(f"a b/é+~/{name}")
    options = KEYS | {"token": "session", "requester_pays": True}
    assert len(await Storage(options=options).find("s3://b/a b/é+~/**")) == 3
    by_hand = [request for request in server.requests if "encoding-type" in request.query]
    assert len(by_hand) == 2
    signer = S3SigV4Auth(Credentials(*KEYS.values(), "session"), "s3", bucket.region)
    for request in by_hand:
        names, signature = re.search(
            r"SignedHeaders=(.*), Signature=(.*)", request.headers["authorization"]
        ).groups()
        assert {"x-amz-request-payer", "x-amz-security-token"} <= set(names.split(";"))
        headers = {name: request.headers[name] for name in names.split(";")}
        received = AWSRequest("GET", f"{server.url(request.path)}?{request.query}", headers)
        received.context["timestamp"] = headers["x-amz-date"]
        text = signer.string_to_sign(received, signer.canonical_request(received))
        assert signature == signer.signature(text, received)


async def test_a_folder_may_have_brackets_in_its_name(bucket):
    for key in ("set[v1]/a", "set[v1]/b", "set1/c", "v2/d"):
        bucket.put(key)
    for pattern in ("set[v1]/*", "set[v1]/[ab]", "set[v1]/{a,b}", "set[v1]"):
        assert await keys_of(pattern, in_folder=Taking()) == ["set[v1]/a", "set[v1]/b"]
    assert await keys_of("v[12]/*") == ["v2/d"]
