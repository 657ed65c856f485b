"""Datasets on the Hugging Face Hub: ``hf://datasets/ORG/NAME[@REVISION]/PATH``.

The Hub's API names a revision's commit and lists its files. A file's ``resolve`` URL redirects to
a signed one on a CDN, which serves ranges until it expires. Only the Hub limits the rate of
requests, so each file's redirect is kept, and a folder is listed in place of asking about its
files. The user's cache keeps what a commit holds, for other ranks, later runs and offline mode.

``huggingface_hub`` gives the endpoint and the token, but the requests are made here. Its ``HfApi``
has one HTTP client for the whole process, so it cannot take a reader's proxy, certificates or
retry limits. It also spends 1.5 s of CPU on a listing of 100,000 files, against 0.1 s here.
"""

import contextlib
import functools
import os
import posixpath
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urljoin

import msgspec
from anyio import to_thread

from aioloader._base.libraries import require
from aioloader._storage.cache.api import Cache
from aioloader._storage.cache.entries import digest
from aioloader._storage.cache.pins import read_note, write_note
from aioloader._storage.errors import DeniedError, NotFoundError, StorageError, changed
from aioloader._storage.remote.address import Address, Service, web_store
from aioloader._storage.remote.options import Options
from aioloader._storage.remote.plain_http import Reply, Transport, is_same_server
from aioloader._storage.remote.refusals import Refusal
from aioloader._storage.remote.retries import retrying_plain
from aioloader._storage.remote.stores import ObjectVersion, StoreSpec
from aioloader._storage.scheduler import current_scheduler

T = TypeVar("T")

_PATH = re.compile(
    r"(?P<repository>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/(?:convert|pr)/[\w.-]+|[^/]+))?(?:/|$)"
)
_OWN_OPTIONS = {"endpoint", "revision", "token"}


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


class _Tree(msgspec.Struct):
    """A folder's listing: its files by their full paths, and the names of the folders in it."""

    files: dict[str, ObjectVersion]
    folders: list[str]


class _OfflineError(StorageError):
    """The cache lacks what only a request could tell."""


def split_repository(address: Address) -> Address:
    """Return the address with its repository as the host, and the rest as the path."""
    match = _PATH.match(address.path)
    if address.host != "datasets" or not match:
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

    def __init__(self, options: Options, host: str, cache: Cache | None) -> None:
        super().__init__(options)
        match = _PATH.match(host.removeprefix("datasets/"))
        assert match is not None
        self._repository = match["repository"]
        self._revision = _revision(match["revision"], options.config.get("revision"))
        # Beside other settings, these are a bucket's, in a list that names both kinds of URL.
        own = options.config if options.config.keys() <= _OWN_OPTIONS else {}
        self._endpoint = _endpoint(own.get("endpoint"))
        self._is_offline = _is_on("HF_HUB_OFFLINE")
        self._given_token = own.get("token")
        self._token = ""
        """The token of the latest request."""
        self._cache = cache
        self._commit = ""
        self._listed: dict[str, bool] = {}
        """The folders whose files are all in ``_versions``, and whether at every depth."""
        self._asked: Counter[str] = Counter()
        """How many files of each folder were asked for by name."""
        self._versions: dict[str, ObjectVersion] = {}
        self._redirects: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        # The loader's thread may add to the dictionaries while they are being pickled.
        return {k: v.copy() if isinstance(v, dict) else v for k, v in vars(self).items()}

    def places(self) -> list[str]:
        return [self._endpoint]

    async def locate(self, address: Address) -> tuple[StoreSpec, str]:
        url = self._redirects.get(address.path) or await self._resolve(address)
        return self._store_at(url)

    async def recover(self, address: Address, spec: StoreSpec, refusal: Refusal) -> bool:
        """Forget a redirect that the CDN refuses, since its signature has probably expired."""
        if refusal.status not in (400, 401, 403, 404, 410):
            return False
        url = self._redirects.get(address.path)
        if url and self._store_at(url)[0].identity == spec.identity:  # Else it is renewed already.
            del self._redirects[address.path]
        return True

    async def describe(self, address: Address) -> ObjectVersion:
        folder = address.path.rpartition("/")[0]
        if address.path not in self._versions and not address.optional:
            await self._list_if_worthwhile(replace(address, path=folder))
        if address.path not in self._versions:
            if address.optional and self._is_listed(folder):
                raise NotFoundError(f"There is no object at {address.name}.")
            self._versions[address.path] = await self._describe_alone(address)
        return self._versions[address.path]

    async def list_folder(self, folder: Address, *, deep: bool) -> dict[str, ObjectVersion]:
        found = (await self._tree(folder, deep=deep)).files
        if found:
            self._versions |= found
            self._listed[folder.path] = deep or self._listed.get(folder.path, False)
        return found

    async def subfolders(self, folder: Address) -> list[str]:
        return (await self._tree(folder, deep=False)).folders

    def served_as(self, address: Address, version: ObjectVersion) -> ObjectVersion:
        """Check a version against the commit's, and drop its ETag, since the CDN has others."""
        if not version.matches(self._versions[address.path]):
            raise changed(address.name, f"commit {self._commit} has another version")
        return ObjectVersion(version.size, "")

    def _is_listed(self, folder: str) -> bool:
        if folder in self._listed:
            return True
        listed_deep = (name for name, deep in self._listed.items() if deep)
        return any(not name or folder.startswith(f"{name}/") for name in listed_deep)

    async def _list_if_worthwhile(self, folder: Address) -> None:
        """List a folder when a second file of it is named. One request describes a thousand."""
        with current_scheduler() as scheduler:
            async with scheduler.single_flight(f"the listing of {id(self)} {folder.path}"):
                self._asked[folder.path] += 1
                # Offline, the cache may have the listing or the file's own note, so both are tried.
                turn = 1 if self._is_offline else 2
                if self._asked[folder.path] == turn and not self._is_listed(folder.path):
                    with contextlib.suppress(_OfflineError):
                        await self.list_folder(folder, deep=False)

    async def _tree(self, folder: Address, *, deep: bool) -> _Tree:
        commit = await retrying_plain(folder, self._pin)
        url = (
            f"{self._endpoint}/api/datasets/{self._repository}/tree/{commit}"
            f"{'/' if folder.path else ''}{quote(folder.path)}?recursive={str(deep).lower()}"
        )
        return await self._noted(url, _Tree, lambda: self._list(folder, url))

    async def _list(self, folder: Address, first_page: str) -> _Tree:
        found = _Tree({}, [])
        url: str | None = first_page
        while url:
            try:
                get_page = functools.partial(self._get, url, list[_TreeItem])
                items, url = await retrying_plain(folder, get_page)
            except NotFoundError:
                if url != first_page:
                    raise
                break
            for item in items:
                if item.type == "file":
                    oid = (item.lfs and item.lfs.oid) or item.oid or self._commit
                    found.files[item.path] = ObjectVersion(item.size, oid)
                elif posixpath.dirname(item.path) == folder.path:
                    found.folders.append(posixpath.basename(item.path))
        return found

    async def _describe_alone(self, address: Address) -> ObjectVersion:
        async def ask() -> ObjectVersion | None:
            try:
                await retrying_plain(address, lambda: self._resolve(address))
            except NotFoundError:
                if address.optional:
                    return None  # That there is no sidecar is worth keeping too.
                raise
            return self._versions[address.path]

        await retrying_plain(address, self._pin)
        version: ObjectVersion | None = await self._noted(
            self._resolve_url(address), ObjectVersion | None, ask
        )
        if version is None:
            raise NotFoundError(f"There is no object at {address.name}.")
        return version

    def _store_at(self, url: str) -> tuple[StoreSpec, str]:
        return web_store(Address.parse(url, self.options), self._private_headers(url))

    def _private_headers(self, url: str) -> dict[str, str]:
        """Return the token and the user's headers, for the Hub alone and never for the CDN."""
        if not is_same_server(self._endpoint, url):
            return {}
        token = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        return token | self.options.headers

    async def _pin(self) -> str:
        """Return the revision's commit. It is asked for once, so all files are of one commit."""
        url = f"{self._endpoint}/api/datasets/{self._repository}/revision/"
        url += quote(self._revision, safe="")

        async def ask() -> str:
            return (await self._get(url, _Commit))[0].sha

        with current_scheduler() as scheduler:
            async with scheduler.single_flight(f"the commit of {id(self)}"):
                if not self._commit:
                    # A branch moves, and this request also shows that the user may read the data.
                    commit = await self._noted(url, str, ask, may_change=True)
                    self._commit = self._commit or commit
        return self._commit

    def _resolve_url(self, address: Address) -> str:
        name = f"{self._repository}/resolve/{self._commit}/{quote(address.path)}"
        return f"{self._endpoint}/datasets/{name}"

    async def _resolve(self, address: Address) -> str:
        """Learn a file's version and the URL that serves its bytes, once for all tasks."""
        path, commit = address.path, await self._pin()
        with current_scheduler() as scheduler:
            async with scheduler.single_flight(f"the redirect of {id(self)} {path}"):
                if path in self._redirects:
                    return self._redirects[path]
                replies = await self._follow("HEAD", self._resolve_url(address))
                headers = {k: v for reply in reversed(replies) for k, v in reply.headers.items()}
                last = replies[-1]
                size = headers.get("x-linked-size") or last.headers["content-length"]
                tag = headers.get("x-linked-etag") or last.headers.get("etag") or commit
                version = ObjectVersion(int(size), tag.removeprefix("W/").strip('"'))
                self._versions.setdefault(path, version)
                self._redirects[path] = url = last.location or last.url
                return url

    async def _noted(
        self, url: str, kind: Any, ask: Callable[[], Awaitable[T]], *, may_change: bool = False
    ) -> T:
        """Return what ``ask`` learns from a URL, through a note in the user's cache.

        The note of an answer that may change is used only in offline mode.
        """
        if self._cache is None:
            return await ask()
        name = f"{digest('hub, version 1', url)}-note"
        note = await to_thread.run_sync(read_note, self._cache, name)
        if note is not None and (self._is_offline or not may_change):
            kept: T = msgspec.json.decode(note, type=kind)
            return kept
        answer = await ask()
        fresh = msgspec.json.encode(answer)
        if fresh != note:
            await to_thread.run_sync(write_note, self._cache, name, fresh)
        return answer

    async def _get(self, url: str, kind: type[T]) -> tuple[T, str | None]:
        """Return a reply of the API, and the URL of its next page."""
        *_, reply = await self._follow("GET", url)
        link = re.search(r'<([^>]+)>\s*;\s*rel="?next', reply.headers.get("link", ""))
        next_page = urljoin(reply.url, link[1]) if link else None
        return msgspec.json.decode(reply.body, type=kind), next_page

    async def _follow(self, method: str, url: str) -> list[Reply]:
        """Return every reply to a request, up to a redirect that gives a file's size."""
        if self._is_offline:
            raise _OfflineError(
                f"HF_HUB_OFFLINE is set, and the cache lacks a part of hf://datasets/"
                f"{self._repository}. Unset it, or first read the data online with the same "
                "cache=aioloader.Cache(...), large enough for all of it."
            )

        def follow() -> list[Reply]:
            # A login may be renewed during a long job, so the token is asked for each time.
            self._token = _token(self._given_token)
            return Transport(self.options.client, self.options.ca_file).follow(
                method,
                url,
                private=self._private_headers(url),
                public={},
                until=lambda reply: "x-linked-size" in reply.headers,
            )

        return await to_thread.run_sync(follow, abandon_on_cancel=True)


def _revision(in_url: str | None, option: object) -> str:
    if option is not None and not (isinstance(option, str) and option):
        raise ValueError(f"revision must be a branch, a tag or a commit, not {option!r}.")
    named = {
        "refs/convert/parquet" if name == "~parquet" else name
        for name in (in_url and unquote(in_url), option)
        if name
    }
    if len(named) > 1:
        raise ValueError(
            f"The URL names the revision {in_url!r}, and storage_options {option!r}. Leave one out."
        )
    return named.pop() if named else "main"


def _endpoint(given: str | None) -> str:
    url: str = given or os.environ.get("HF_ENDPOINT") or _library("constants").ENDPOINT
    if not re.match(r"https?://[^/@]+(/|$)", url):
        raise ValueError(
            "HF_ENDPOINT, or the option endpoint, must start with https:// and hold no password."
        )
    return url.rstrip("/")


def _token(given: str | bool | None) -> str:
    """Return the token to send now, or an empty text. This renews a login that has expired."""
    if given is None and _is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        return ""
    try:
        found: str = (_library("utils").get_token_to_send(given) or "").strip()
    except (OSError, _library("errors").OIDCError) as error:
        raise DeniedError(f"Cannot get a Hugging Face token: {error}") from None
    if not re.fullmatch(r"[!-~]*", found):
        raise DeniedError("The Hugging Face token holds a space or a character that no token has.")
    return found


def _is_on(name: str) -> bool:
    """Return whether one of ``huggingface_hub``'s switches is on.

    That library reads its variables when it is imported, which transformers may have done before
    the script set them. So the environment is read too, here and for the endpoint.
    """
    constants = _library("constants")
    set_later = os.environ.get(name, "").upper() in constants.ENV_VARS_TRUE_VALUES
    return set_later or bool(getattr(constants, name))


def _library(module: str) -> Any:
    return require(f"huggingface_hub.{module}", extra="remote", purpose="Reading an hf:// URL")
