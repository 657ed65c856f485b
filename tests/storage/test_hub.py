"""``hf://`` URLs, against a stand-in for the Hub and its CDN on loopback."""

import json
import math
import os
import pickle
import time
from pathlib import Path

import pytest

import aioloader as al
from aioloader._storage.storage import Storage
from tests.storage.helpers import BLOCK, ids_of, write_rows
from tests.storage.rules import Taking
from tests.support.server import Server
from tests.support.stores import Hub, no_cloud  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_cloud")

ROOT = "hf://datasets/org/name"
FILES = {"README.md": b"hi", "data/a b": b"a" * 5000, "data/b": b"b", "data/deep/c": b"c" * 2000}


@pytest.fixture
def cdn(tmp_path):
    (tmp_path / "cdn").mkdir()
    with Server(tmp_path / "cdn") as cdn:
        yield cdn


@pytest.fixture
def hub(server, cdn):
    hub = Hub(server, cdn)
    hub.commit(FILES)
    return hub


def resolved(server):
    return [r.path.rpartition("/")[2] for r in server.requests if "/resolve/" in r.path]


async def contents(files):
    return [await file.aread(0, file.size) for file in files]


@pytest.mark.parametrize(
    ("pattern", "paths"),
    [
        ("/data/*", ["data/a b", "data/b"]),
        ("/**/c", ["data/deep/c"]),
        ("@main/data/{b,a b}", ["data/b", "data/a b"]),
        ("/data/deep", ["data/deep/c"]),
        ("", list(FILES)),
    ],
)
async def test_files_are_found_as_on_a_disk(hub, pattern, paths):
    files = await Storage().find(ROOT + pattern, in_folder=Taking())
    assert await contents(files) == [FILES[path] for path in paths]


@pytest.mark.parametrize(
    "revision", ["refs/convert/parquet", "refs%2Fconvert%2Fparquet", "~parquet"]
)
async def test_a_revision_is_pinned_to_one_commit(hub, revision):
    hub.commit({"a": b"old" * 1000, "b": b"old"}, "refs/convert/parquet")
    (file,) = await Storage().find(f"{ROOT}@{revision}/a*")
    hub.commit({"a": b"new" * 1000, "b": b"new"}, "refs/convert/parquet")
    copy = pickle.loads(pickle.dumps(file))
    assert await contents([copy, await copy.sibling("b")]) == [b"old" * 1000, b"old"]
    storage = Storage()
    (newer,) = await storage.find(f"{ROOT}@{revision}/b")
    with pytest.raises(al.DataError, match="/a has changed"):
        await contents([storage.known(newer, "a", file.size, file.version)])


@pytest.mark.slow
def test_a_redirect_is_followed_once_a_file_and_again_when_it_expires(server, cdn, hub, tmp_path):
    (tmp_path / "rows").mkdir()
    write_rows(tmp_path / "rows", files=2, rows=192)
    hub.commit({path.name: path.read_bytes() for path in (tmp_path / "rows").iterdir()})
    data = al.read_npy(f"{ROOT}/*.npy")
    assert len(data) == 384
    assert sorted(resolved(server)) == ["00.npy", "01.npy"]
    hub.expire_redirects()
    assert [n for batch in al.DataLoader(data, 16, num_workers=1) for n in ids_of(batch)] == [
        *range(384)
    ]
    assert sorted(resolved(server)) == ["00.npy", "00.npy", "01.npy", "01.npy"]
    assert cdn.bytes_sent > 5 * BLOCK


async def test_a_listing_spares_the_requests_for_sidecars_and_a_cache_those_for_files(
    server, hub, tmp_path
):
    for expected in (["a b", "b"], []):
        server.requests.clear()
        storage = Storage(al.Cache(tmp_path / "cache", BLOCK))
        files = await storage.find(f"{ROOT}/data/*")
        with pytest.raises(FileNotFoundError):
            await storage.read_small_beside(files[0], "a b.index")
        await contents(files)
        assert resolved(server) == expected


@pytest.mark.parametrize("source", ["option", "variable", "file"])
async def test_the_token_goes_to_the_hub_and_not_to_the_cdn(cdn, hub, monkeypatch, source):
    hub.token, options = "hf_dummy", {}
    with pytest.raises(PermissionError, match=r"GatedRepo.*HF_TOKEN"):
        await Storage().find(f"{ROOT}/data/*")
    if source == "option":
        options["token"] = hub.token
    elif source == "variable":
        monkeypatch.setenv("HF_TOKEN", hub.token)
    else:
        os.mkdir(home := os.environ["HF_HOME"])
        Path(home, "token").write_text(f"{hub.token}\n")
    files = await Storage(options=options).find(f"{ROOT}/data/*")
    assert await contents(files) == [FILES["data/a b"], FILES["data/b"]]
    assert [request.headers.get("authorization") for request in cdn.requests] == [None]


async def test_the_users_headers_go_to_the_hub_and_not_to_the_cdn(server, cdn, hub):
    files = await Storage(options={"headers": {"X-Key": "dummy"}}).find(f"{ROOT}/data/*")
    assert await contents(files) == [FILES["data/a b"], FILES["data/b"]]
    assert {request.headers.get("x-key") for request in server.requests} == {"dummy"}
    assert {request.headers.get("x-key") for request in cdn.requests} == {None}


async def test_a_login_is_renewed_when_it_has_expired_and_followed_when_it_changes(server, hub):
    def renew(request):
        answer = {"access_token": "hf_new", "expires_in": 1 << 22, "token_type": "bearer"}
        if request.method != "POST":
            return hub(request)
        return 200, {"Connection": "close"}, json.dumps(answer).encode()

    os.mkdir(home := os.environ["HF_HOME"])
    Path(home, "token").write_text("hf_old")
    Path(home, "stored_tokens").write_text(
        "[oauth-me]\nhf_token = hf_old\nrefresh_token = dummy\nexpires_at = 1\n"
    )
    server.route, hub.token = renew, "hf_new"
    files = await Storage().find(f"{ROOT}/data/*")
    assert await contents(files[1:]) == [b"b"]
    hub.token = "hf_newer"
    Path(home, "token").write_text(hub.token)
    assert await contents(files[:1]) == [FILES["data/a b"]]


async def test_the_token_is_withheld_if_the_user_has_opted_out(server, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    for token, sent in ((None, None), (True, "Bearer hf_dummy")):
        server.requests.clear()
        await contents(await Storage(options={"token": token}).find(f"{ROOT}/data/b"))
        assert {request.headers.get("authorization") for request in server.requests} == {sent}


@pytest.mark.filterwarnings("ignore:.*no sidecar index")
@pytest.mark.parametrize("pattern", ["", "/*.jsonl", "/0.jsonl", "/{0..2}.jsonl"])
def test_offline_the_cache_serves_or_the_error_says_why(
    server, cdn, hub, tmp_path, monkeypatch, pattern
):
    def rows(folder):
        return list(al.read_jsonl(ROOT + pattern, cache=al.Cache(tmp_path / folder, 1 << 26)))

    hub.commit({f"{n}.jsonl": b'{"id": %d}\n' % n * (1 + 200 * n) for n in range(3)})
    online = rows("cache")
    server.requests.clear()
    cdn.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert rows("cache") == online
    with pytest.raises(OSError, match="HF_HUB_OFFLINE is set"):
        rows("empty")
    assert server.requests == cdn.requests == []


@pytest.mark.parametrize(("online", "offline"), [(["*"], "b"), (["a", "b"], "{a,b}")])
async def test_offline_the_files_may_be_named_in_another_way(
    hub, tmp_path, monkeypatch, online, offline
):
    async def read(pattern):
        storage = Storage(al.Cache(tmp_path / "cache", BLOCK))
        return await contents(await storage.find(f"{ROOT}/{pattern}"))

    hub.commit({"a": b"a", "b": b"b"})
    for pattern in online:
        await read(pattern)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert (await read(offline))[-1] == b"b"


async def test_a_cache_does_not_hide_that_a_branch_has_moved(hub, tmp_path):
    for data in (b"old", b"new"):
        hub.commit({"a": data})
        files = await Storage(al.Cache(tmp_path / "cache", BLOCK)).find(f"{ROOT}/*")
        assert await contents(files) == [data]


async def test_the_option_revision_is_obeyed(hub):
    hub.commit({"data/b": b"tagged"}, "v1")
    storage = Storage(options={"revision": "v1"})
    for root in (ROOT, f"{ROOT}@v1"):
        assert await contents(await storage.find(f"{root}/data/b")) == [b"tagged"]
    with pytest.raises(ValueError, match="revision 'main', and storage_options 'v1'"):
        await storage.find(f"{ROOT}@main/data/b")


async def test_files_that_are_named_one_by_one_are_listed_together(server, hub, tmp_path):
    hub.commit({f"data/{n}": b"x" for n in range(6)})

    async def requests_to_open():
        server.requests.clear()
        storage = Storage(al.Cache(tmp_path / "cache", BLOCK))
        files = await storage.find(f"{ROOT}/data/{{0..5}}")
        with pytest.raises(FileNotFoundError):
            await storage.read_small_beside(files[5], "5.index")
        return [request.path for request in server.requests]

    await requests_to_open()
    assert len(resolved(server)) <= 1
    assert await requests_to_open() == ["api/datasets/org/name/revision/main"]
    with pytest.raises(FileNotFoundError, match="data/6"):
        await Storage().find(f"{ROOT}/data/{{0..6}}")


async def test_the_rate_limit_is_waited_out(server, hub):
    def limit_once(request):
        times.append(time.monotonic())
        return (429, {"RateLimit": '"api";r=0;t=1'}) if len(times) == 1 else hub(request)

    times, server.route = [], limit_once
    assert await Storage().find(f"{ROOT}/data/b")
    assert times[1] - times[0] >= 1


async def test_a_cdn_that_always_refuses_is_an_error(server, cdn, hub):
    files = await Storage().find(f"{ROOT}/data/a b")
    cdn.inject(403, times=math.inf)
    with pytest.raises(PermissionError, match="data/a b is denied") as caught:
        await contents(files)
    assert "s3cret" not in str(caught.value)
    assert len(resolved(server)) == 3


@pytest.mark.parametrize(
    ("url", "kind", "words"),
    [
        ("hf://org/name/a", ValueError, "hf://datasets/ORG/NAME"),
        ("hf://datasets/org/typo/*", FileNotFoundError, "RepoNotFound"),
        (f"{ROOT}@typo/data/b", FileNotFoundError, "RevisionNotFound"),
        (f"{ROOT}/data/typo", FileNotFoundError, "EntryNotFound"),
        (f"{ROOT}/typo/*", FileNotFoundError, "No object matches"),
        (f"{ROOT}/data", IsADirectoryError, "is a folder"),
    ],
)
async def test_each_bad_name_has_its_own_message(hub, url, kind, words):
    with pytest.raises(kind, match=words):
        await Storage().find(url)


async def test_an_endpoint_with_no_scheme_is_named(server, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"127.0.0.1:{server.port}")
    with pytest.raises(ValueError, match="HF_ENDPOINT"):
        await Storage().find(f"{ROOT}/data/b")


def test_a_folder_of_images_costs_one_redirect_an_image(server, hub):
    images = {
        f"pets/{kind}/{n} é#?%.jpg": kind.encode() * (1 + 400 * n)
        for kind in ("cat", "wild dog")
        for n in range(3)
    }
    hub.commit(images | {"README.md": b"hi"})
    data = al.read_image_folder(f"{ROOT}/pets")
    assert data.classes == ["cat", "wild dog"]
    with al.DataLoader(data, 6, num_workers=1) as loader:
        for [batch] in (loader, loader):
            assert batch["image"] == list(images.values())
            assert batch["label"].tolist() == [0, 0, 0, 1, 1, 1]
    assert len(resolved(server)) == len(images)


def test_the_classes_of_a_sibling_split_cost_no_listing_of_its_images(server, hub):
    hub.commit(dict.fromkeys(["train/cat/1.jpg", "train/dog/1.jpg", "val/dog/1.jpg"], b"x"))
    with pytest.raises(ValueError, match="lacks the class 'cat'"):
        len(al.read_image_folder(f"{ROOT}/val"))
    deep = [request.path for request in server.requests if "recursive=true" in request.query]
    assert {path.rpartition("/")[2] for path in deep} == {"val"}
