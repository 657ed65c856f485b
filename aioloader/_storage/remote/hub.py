"""Datasets on the Hugging Face Hub: ``hf://datasets/ORG/NAME[@REVISION]/PATH``.

The Hub's API names a revision's commit and lists its files. A file's ``resolve`` URL redirects to
a signed one on a CDN, which serves ranges until it expires. Only the Hub limits the rate of
requests, so each file's redirect is kept.
"""

import functools
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

import msgspec

from aioloader._storage.errors import NotFoundError, changed
from aioloader._storage.remote import plain_http
from aioloader._storage.remote.address import Address, Service, web_store
from aioloader._storage.remote.options import Options
from aioloader._storage.remote.plain_http import Reply
from aioloader._storage.remote.refusals import Refusal, RequestFailed
from aioloader._storage.remote.retries import retrying_plain
from aioloader._storage.remote.stores import ObjectVersion, StoreSpec
from aioloader._storage.scheduler import current_scheduler

T = TypeVar("T")

_PATH = re.compile(
    r"(?P<repository>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/(?:convert|pr)/[\w.-]+|[^/]+))?(?:/|$)"
)
_MOST_REDIRECTS = 8


class _Commit(msgspec.Struct):
    sha: str


class _Stored(msgspec.Struct):
    oid: str = ""


class _TreeItem(msgspec.Struct):
    type: str
    path: str
    size: int = 0
    oid: str = ""
    lfs: _Stored | None = None


def split_repository(address: Address) -> Address:
    """Return the address with its repository as the host, and the rest as the path."""
    if address.host != "datasets" or not (match := _PATH.match(address.path)):
        raise ValueError(
            f"{address.name} does not name a dataset on the Hub. Write it as "
            "hf://datasets/ORG/NAME/PATTERN, or with NAME@REVISION."
        )
    return replace(
        address, host=f"datasets/{match[0].rstrip('/')}", path=address.path[match.end() :]
    )


class HubRepository(Service):
    """One revision of one dataset, pinned to a commit by its first request. Making one blocks."""

    retry_seconds = 600.0
    """The Hub counts requests over five minutes."""

    def __init__(self, options: Options, host: str) -> None:
        super().__init__(options)
        match = _PATH.match(host.removeprefix("datasets/"))
        assert match is not None
        self._repository = match["repository"]
        revision = unquote(match["revision"] or "main")
        self._revision = "refs/convert/parquet" if revision == "~parquet" else revision
        # Beside other settings, these two are a bucket's, in a list that names both kinds of URL.
        own = options.config if options.config.keys() <= {"endpoint", "token"} else {}
        endpoint = own.get("endpoint") or os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
        if not re.match(r"https?://[^/]", endpoint):
            raise ValueError("HF_ENDPOINT, or the option endpoint, must start with https://.")
        self._endpoint = endpoint.rstrip("/")
        self._token = _find_token(own.get("token"))
        self._commit = ""
        self._listed: dict[str, bool] = {}
        """The folders whose files are all in ``_versions``, and whether at every depth."""
        self._versions: dict[str, ObjectVersion] = {}
        self._redirects: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        # The loader's thread may add to the dictionaries while they are being pickled.
        return {k: v.copy() if isinstance(v, dict) else v for k, v in vars(self).items()}

    def places(self) -> list[str]:
        return [self._endpoint]

    async def locate(self, address: Address) -> tuple[StoreSpec, str]:
        if (url := self._redirects.get(address.path)) is None:
            url = await self._resolve(address)
        return self._store_at(url)

    async def recover(self, address: Address, spec: StoreSpec, refusal: Refusal) -> bool:
        if refusal.status not in (400, 401, 403, 404, 410):
            return False
        url = self._redirects.get(address.path)
        if url and self._store_at(url)[0].identity == spec.identity:  # Else it is renewed already.
            del self._redirects[address.path]
        return True

    async def describe(self, address: Address) -> ObjectVersion:
        if address.path not in self._versions:
            if address.optional and self._is_listed(address.path.rpartition("/")[0]):
                raise NotFoundError(f"There is no object at {address.name}.")
            await retrying_plain(address, lambda: self._resolve(address))
        return self._versions[address.path]

    async def list_folder(self, folder: Address, *, deep: bool) -> dict[str, ObjectVersion]:
        commit = await retrying_plain(folder, self._pin)
        url: str | None = (
            f"{self._endpoint}/api/datasets/{self._repository}/tree/{commit}"
            f"{'/' if folder.path else ''}{quote(folder.path)}?recursive={str(deep).lower()}"
        )
        found: dict[str, ObjectVersion] = {}
        while url:
            try:
                get_page = functools.partial(self._get, url, list[_TreeItem])
                items, url = await retrying_plain(folder, get_page)
            except NotFoundError:
                if found:
                    raise
                return {}
            for item in items:
                if item.type == "file":
                    oid = (item.lfs and item.lfs.oid) or item.oid or commit
                    found[item.path] = ObjectVersion(item.size, oid)
        self._versions |= found
        self._listed[folder.path] = deep or self._listed.get(folder.path, False)
        return found

    def served_as(self, address: Address, version: ObjectVersion) -> ObjectVersion:
        """Check a version against the commit's, and drop its ETag, since the CDN has others."""
        if not version.matches(self._versions[address.path]):
            raise changed(address.name, f"commit {self._commit} has another version")
        return ObjectVersion(version.size, "")

    def _is_listed(self, folder: str) -> bool:
        above = (name for name, deep in self._listed.items() if deep)
        return folder in self._listed or any(not a or folder.startswith(f"{a}/") for a in above)

    def _store_at(self, url: str) -> tuple[StoreSpec, str]:
        return web_store(Address.parse(url, self.options), self._authorization(url))

    def _authorization(self, url: str) -> dict[str, str]:
        """Return the token's header, for the Hub alone and never for the CDN."""
        at_hub = urlsplit(url)[:2] == urlsplit(self._endpoint)[:2]
        return {"Authorization": f"Bearer {self._token}"} if self._token and at_hub else {}

    async def _pin(self) -> str:
        with current_scheduler() as scheduler:
            async with scheduler.single_flight(f"the commit of {id(self)}"):
                if not self._commit:
                    path = f"{self._repository}/revision/{quote(self._revision, safe='')}"
                    commit, _ = await self._get(f"{self._endpoint}/api/datasets/{path}", _Commit)
                    self._commit = self._commit or commit.sha
        return self._commit

    async def _resolve(self, address: Address) -> str:
        """Learn a file's version and the URL that serves its bytes, once for all tasks."""
        path, commit = address.path, await self._pin()
        with current_scheduler() as scheduler:
            async with scheduler.single_flight(f"the redirect of {id(self)} {path}"):
                if (url := self._redirects.get(path)) is not None:
                    return url
                url = f"{self._endpoint}/datasets/{self._repository}/resolve/{commit}/{quote(path)}"
                url, replies = await self._follow("HEAD", url)
                headers = {k: v for reply in reversed(replies) for k, v in reply.headers.items()}
                size = headers.get("x-linked-size") or replies[-1].headers["content-length"]
                tag = headers.get("x-linked-etag") or replies[-1].headers.get("etag") or commit
                version = ObjectVersion(int(size), tag.removeprefix("W/").strip('"'))
                self._versions.setdefault(path, version)
                self._redirects[path] = url
                return url

    async def _get(self, url: str, kind: type[T]) -> tuple[T, str | None]:
        """Return a reply of the API, and the URL of its next page."""
        url, (*_, reply) = await self._follow("GET", url)
        link = re.search(r'<([^>]+)>\s*;\s*rel="?next', reply.headers.get("link", ""))
        return msgspec.json.decode(reply.body, type=kind), urljoin(url, link[1]) if link else None

    async def _follow(self, method: str, url: str) -> tuple[str, list[Reply]]:
        """Return the last URL and every reply, up to a redirect that gives a file's size."""
        replies = []
        for _ in range(_MOST_REDIRECTS):
            headers = {"Accept-Encoding": "identity", **self._authorization(url)}
            headers |= self.options.client.get("default_headers") or {}
            replies.append(reply := await plain_http.send(method, url, headers, self.options))
            if reply.status == 200:
                return url, replies
            if not 300 <= reply.status < 400 or "location" not in reply.headers:
                raise reply.refused()
            url = urljoin(url, reply.headers["location"])
            if "x-linked-size" in reply.headers:
                return url, replies
        raise RequestFailed(Refusal(0, "the server redirects too many times", False))


def _find_token(given: str | bool | None) -> str:
    """Return the token from where the Hub's own client looks for it. ``False`` means none."""
    if given is False:
        return ""
    env = os.environ.get
    token = given if isinstance(given, str) else env("HF_TOKEN") or env("HUGGING_FACE_HUB_TOKEN")
    if not token:
        home = env("HF_HOME") or f"{env('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
        path = Path(env("HF_TOKEN_PATH") or f"{home}/token").expanduser()
        token = path.read_text() if os.access(path, os.R_OK) else ""
    if not re.fullmatch(r"[!-~]*", token.strip()):
        raise ValueError("The Hugging Face token holds a space or a character that no token has.")
    return token.strip()
