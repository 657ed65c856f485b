"""Routes that make the loopback server answer as S3 or as the Hugging Face Hub does."""

import hashlib
import json
import os
import re
from urllib.parse import parse_qsl, quote

import pytest


@pytest.fixture
def no_cloud(monkeypatch, tmp_path, server):
    """An environment with no credentials, in which every default leads to the test's server."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "HF_", "HUGGING_FACE_")):
            monkeypatch.delenv(name)
    for name in ("AWS_ENDPOINT_URL", "AWS_EC2_METADATA_SERVICE_ENDPOINT", "HF_ENDPOINT"):
        monkeypatch.setenv(name, server.url().rstrip("/"))
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", server.url().rstrip("/"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "HF_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    # huggingface_hub has read these from the environment already.
    hub_settings = {
        "ENDPOINT": os.environ["HF_ENDPOINT"],
        "HF_TOKEN_PATH": str(tmp_path / "HF_HOME" / "token"),
        "HF_STORED_TOKENS_PATH": str(tmp_path / "HF_HOME" / "stored_tokens"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
    }
    for name, value in hub_settings.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


class Bucket:
    """The bucket ``b``. Its keys may be any text, and it lists two at a time."""

    def __init__(self, server, region="us-east-1"):
        self.region, self.objects, self._root = region, {}, server.root
        server.route = self

    def put(self, key, data=b"x"):
        self.objects[key] = self._root / hashlib.md5(key.encode()).hexdigest()
        self.objects[key].write_bytes(data)

    def __call__(self, request):
        if request.path.partition("/")[0] != "b":
            return 404, {}
        signature = request.headers.get("authorization", "/us-east-1/s3/")
        if f"/{self.region}/s3/" not in signature:
            return 301, {"x-amz-bucket-region": self.region}
        query = dict(parse_qsl(request.query))
        if "list-type" in query:
            return 200, {}, self._list(query).encode()
        return self.objects.get(request.path[2:], (404, {}))

    def _list(self, query):
        prefix, rows = query.get("prefix", ""), {}
        spell = quote if "encoding-type" in query else str
        for key in sorted(key for key in self.objects if key.startswith(prefix)):
            if "delimiter" in query and "/" in key[len(prefix) :]:
                folder = key[: key.index("/", len(prefix)) + 1]
                rows[folder] = f"<CommonPrefixes><Prefix>{spell(folder)}</Prefix></CommonPrefixes>"
            else:
                status = self.objects[key].stat()
                rows[key] = (
                    f"<Contents><Key>{spell(key)}</Key><Size>{status.st_size}</Size>"
                    f'<ETag>"{status.st_size:x}-{status.st_mtime_ns:x}"</ETag>'
                    "<LastModified>2024-01-01T00:00:00.000Z</LastModified></Contents>"
                )
        at = int(query.get("continuation-token", 0))
        page = "".join(list(rows.values())[at : at + 2])
        page += f"<NextContinuationToken>{at + 2}</NextContinuationToken>" * (at + 2 < len(rows))
        page += "<EncodingType>url</EncodingType>" * (spell is quote)
        return f"<ListBucketResult>{page}</ListBucketResult>"


class Hub:
    """The dataset ``org/name``. Files over 1,000 bytes are served by ``cdn``, as LFS files are."""

    def __init__(self, server, cdn, token=None):
        self.token, self.refs, self.commits, self.epoch = token, {}, {}, 0
        self._server, self._cdn = server, cdn
        server.route, cdn.route = self, self._download

    def commit(self, files, ref="main"):
        sha = self.refs[ref] = f"{len(self.commits):040x}"
        self.commits[sha] = {path: hashlib.sha256(data).hexdigest() for path, data in files.items()}
        for path, oid in self.commits[sha].items():
            (self._cdn.root / oid).write_bytes(files[path])
        return sha

    def expire_redirects(self):
        self.epoch += 1

    def __call__(self, request):
        if self.token and request.headers.get("authorization") != f"Bearer {self.token}":
            return 401, {"X-Error-Code": "GatedRepo"}
        if match := re.fullmatch("api/datasets/org/name/revision/(.+)", request.path):
            if (sha := self.refs.get(match[1], match[1])) not in self.commits:
                return 404, {"X-Error-Code": "RevisionNotFound"}
            return 200, {}, json.dumps({"id": "org/name", "sha": sha}).encode()
        if match := re.fullmatch(r"api/datasets/org/name/tree/(\w+)/?(.*)", request.path):
            return self._tree(request, *match.groups())
        if match := re.fullmatch(r"datasets/org/name/resolve/(\w+)/(.+)", request.path):
            if (oid := self.commits[match[1]].get(match[2])) is None:
                return 404, {"X-Error-Code": "EntryNotFound"}
            headers = {"X-Repo-Commit": match[1], "X-Linked-Etag": f'"{oid}"'}
            if (size := self._size(oid)) <= 1000:
                return 307, headers | {"Location": f"/api/resolve-cache/{oid}"}
            signed = self._cdn.url(f"{oid}?Expires={self.epoch}&Signature=s3cret")
            return 302, headers | {"Location": signed, "X-Linked-Size": size}
        if match := re.fullmatch(r"api/resolve-cache/(\w+)", request.path):
            return self._cdn.root / match[1]
        return 404, {"X-Error-Code": "RepoNotFound"}

    def _tree(self, request, sha, folder):
        query, prefix, items = dict(parse_qsl(request.query)), folder and f"{folder}/", {}
        for path, oid in sorted(self.commits[sha].items()):
            if not path.startswith(prefix):
                continue
            child, slash, _ = path.removeprefix(prefix).partition("/")
            if slash:
                items[child] = {"type": "directory", "path": prefix + child, "oid": "0", "size": 0}
            if not slash or query["recursive"] == "true":
                items[path] = {"type": "file", "path": path, "oid": oid, "size": self._size(oid)}
                if self._size(oid) > 1000:
                    items[path] |= {"oid": "pointer", "lfs": {"oid": oid, "size": self._size(oid)}}
        if not items:
            return 404, {"X-Error-Code": "EntryNotFound"}
        at, headers = int(query.get("cursor", 0)), {}
        if at + 2 < len(items):
            rest = f"{quote(request.path)}?recursive={query['recursive']}&cursor={at + 2}"
            headers["Link"] = f'<{self._server.url(rest)}>; rel="next"'
        return 200, headers, json.dumps(list(items.values())[at : at + 2]).encode()

    def _size(self, oid):
        return (self._cdn.root / oid).stat().st_size

    def _download(self, request):
        return None if f"Expires={self.epoch}&" in request.query else (403, {})
