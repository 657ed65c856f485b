"""A secret reaches the server that it is meant for, and neither another server nor a message."""

import math
import subprocess
import sys
import traceback

import pytest

import aioloader as al
import aioloader.mindspore as ds
from aioloader._storage.remote.plain_http import is_same_server
from tests.storage.helpers import ids_of, write_rows
from tests.support.server import Server


@pytest.mark.parametrize("name", ["X-Api-Key", "Authorization", "Cookie"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_header_stays_behind_when_a_redirect_names_another_server(server, name, workers):
    def first_route(request):
        if request.headers.get(name.lower()) != "s3cret":
            return 401, {}
        if not request.path.startswith("moved/"):
            return 307, {"Location": f"/moved/{request.path}"}
        if request.method == "HEAD":  # So that no one request can vouch for the others.
            return server.root / "00.npy"
        return 302, {"Location": other.url("once-more")}

    def other_route(request):
        return (302, {"Location": "/00.npy"}) if request.path == "once-more" else None

    write_rows(server.root, files=1, rows=192)
    with Server(server.root) as other:
        server.route, other.route = first_route, other_route
        data = al.read_npy(server.url("00.npy"), storage_options={"headers": {name: "s3cret"}})
        with al.DataLoader(data, 16, num_workers=workers) as loader:
            assert [n for batch in loader for n in ids_of(batch)] == list(range(192))
        assert {request.headers.get(name.lower()) for request in other.requests} == {None}


@pytest.mark.parametrize(
    ("trusted", "url", "is_same"),
    [
        ("https://a/x", "https://A:443/y", True),
        ("http://a:80/x", "https://a/x", True),
        ("https://a/x", "http://a/x", False),
        ("http://a:81/x", "https://a:81/x", False),
        ("http://a/x", "https://a:8443/x", False),
        ("https://a/x", "https://b.a/x", False),
    ],
)
def test_a_server_is_the_same_on_its_usual_port_and_after_a_move_to_https(trusted, url, is_same):
    assert is_same_server(trusted, url) is is_same


@pytest.mark.parametrize("fault", [503, "drop", "cut", "stall"])
def test_a_request_with_headers_is_retried(server, fault):
    write_rows(server.root, files=1, rows=4)
    options = {"headers": {"X-Api-Key": "s3cret"}, "read_timeout": 0.5}
    server.inject(fault, times=2)
    assert len(list(al.read_npy(server.url("00.npy"), storage_options=options))) == 4
    assert len(server.requests) > 2


READERS = {
    "jsonl": al.read_jsonl,
    "stream": lambda url: al.read_jsonl(url, stream=True),
    "tar": al.read_tar,
    "npy": al.read_npy,
    "parquet": al.read_parquet,
    "mindrecord": al.read_mindrecord,
    "tokens": al.read_tokens,
    "images": al.read_image_folder,
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.filterwarnings("ignore:.*no sidecar index")
def test_no_error_prints_a_urls_password(server, caplog, reader):
    password = "hunter" + "2"  # A traceback quotes the lines of this file.
    place = f"me:{password}@127.0.0.1:{server.port}"
    for name in ("junk", "junk.bin", "junk.idx", "junk.aiomanifest"):
        (server.root / name).write_bytes(b"junk" * 300)
    server.inject(403, times=math.inf, path="denied")
    names = ["absent", "denied", "junk", "junk.bin", "junk.idx", "junk.aiomanifest", "folder/", "*"]
    urls = [f"http://{place}/{name}" for name in names]
    # A URL that went through pathlib has one slash.
    urls += [f"{start}{place}/a" for start in ("http:/", " http://", "ftp://", "file://", "s3://")]
    urls += [f"{start}{place}/a" for start in ("", "//", "://", "http:", "http:///", "http//")]
    urls += [f"http:/{place}/*", f"hf://{place}/a", f"{place}/*", f"{place}/a.aiomanifest"]
    urls += [f"me:a/{password}@127.0.0.1/a", f"http:/{password}@127.0.0.1/a"]
    urls += [f"{start}127.0.0.1/a?sig={password}" for start in ("", "http:/", " http://")]
    for url in urls:
        with pytest.raises((OSError, ValueError, al.DataError)) as caught:
            list(READERS[reader](url))
        assert password not in "".join(traceback.format_exception(caught.value)) + caplog.text
        assert password not in repr(caught.value)
        assert password not in repr(READERS[reader](url))


def test_a_path_that_only_looks_like_a_login_is_read(tmp_path, monkeypatch):
    (tmp_path / "12:00").mkdir()
    write_rows(tmp_path / "12:00", files=1, rows=2)
    (tmp_path / "12:00/00.npy").rename(tmp_path / "12:00/a@2x.npy")
    monkeypatch.chdir(tmp_path)
    assert len(al.read_npy("12:00/a@2x.npy")) == len(al.read_npy("./*:00/a@*")) == 2


def test_a_url_in_the_wrong_place_is_refused_without_its_password(server):
    url = f"http://me:s3cret@127.0.0.1:{server.port}/a.mindrecord"
    for call in (ds.MindDataset, ds.FileReader, lambda url: al.read_image_folder([url])):
        with pytest.raises((TypeError, ValueError), match="URL") as caught:
            call(url)
        assert "s3cret" not in str(caught.value)
    done = subprocess.run([sys.executable, "-m", "aioloader", url], capture_output=True, text=True)
    assert f"invalid choice: 'http://127.0.0.1:{server.port}/" in done.stderr


@pytest.mark.parametrize("value", ["s3cret\n", b"s3cret\r\n"])
def test_a_header_with_a_line_break_is_refused_without_its_value(server, value):
    with pytest.raises(ValueError, match=r"'X-Key'.*line break") as caught:
        al.read_jsonl(server.url("a"), storage_options={"headers": {"X-Key": value}})
    assert "s3cret" not in str(caught.value)
