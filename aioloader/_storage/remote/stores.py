"""obstore's clients, and what their replies say. The download process uses it too."""

import os
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from aioloader._base.processes import fork_safe

_MAX_STORES = 128

_stores: dict[tuple[str, ...], Any] = {}
_making = fork_safe(threading.Lock())


class ObjectVersion(NamedTuple):
    """What tells one version of an object from another."""

    size: int
    tag: str
    """The ETag, else the time of the last change, else nothing."""

    @classmethod
    def of(cls, meta: Mapping[str, Any]) -> "ObjectVersion":
        # Listings and replies differ in how they quote an ETag.
        tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
        time = int(meta["last_modified"].timestamp())
        return cls(meta["size"], tag or (str(time) if time else ""))

    def matches(self, served: "ObjectVersion") -> bool:
        """Return whether a reply is of this version. With no tag, only the size can tell."""
        return served.size == self.size and self.tag in ("", served.tag)

    def asking_for(self, start: int, length: int) -> dict[str, Any]:
        """Return a GET's options. A whole object needs no range, which some servers ignore."""
        return {} if length == self.size else {"range": (start, start + length)}


class StoreSpec(NamedTuple):
    """How to make a client. It holds secrets."""

    identity: tuple[str, ...]
    """Equal for objects that can share a client."""
    url: str
    settings: dict[str, Any]
    ca_file: str | None = None
    """A file of further certificates to trust."""

    def __repr__(self) -> str:
        return "<settings of a client>"

    @property
    def is_web(self) -> bool:
        return self.url.startswith("http")

    @property
    def headers(self) -> dict[str, str]:
        return dict(self.settings["client_options"].get("default_headers") or {})

    def kept(self) -> Any | None:
        return _stores.get(self.identity)

    def store(self) -> Any:
        """Make the client. That reads the system's certificates, so clients are kept."""
        with _making:
            store = self.kept()
            if store is None:
                store = self._new_store()
                surplus = len(_stores) + 1 - _most_stores()
                for oldest in list(_stores)[: max(surplus, 0)]:
                    _stores.pop(oldest, None)
                _stores[self.identity] = store
            return store

    def _new_store(self) -> Any:
        if self.is_web and self.headers:
            from aioloader._storage.remote.plain_http import HeaderStore

            return HeaderStore(self.url, self.settings["client_options"], self.ca_file)

        from obstore.store import HTTPStore, S3Store, from_url

        settings: dict[str, Any] = self.settings | {"retry_config": {"max_retries": 0}}
        if self.ca_file:
            with open(self.ca_file, "rb") as file:
                trusted = {"root_certificate": file.read()}
            settings["client_options"] = trusted | settings["client_options"]
        if self.url.startswith("s3://"):  # from_url loses some of S3's settings.
            return S3Store(self.url.removeprefix("s3://"), **settings)
        return HTTPStore(self.url, **settings) if self.is_web else from_url(self.url, **settings)


async def list_with(store: Any, folder: str, *, deep: bool) -> dict[str, ObjectVersion]:
    """Return the objects in a folder by their full paths, at any depth or only the first."""
    if deep:
        listed = await store.list(folder or None).collect_async()
    else:
        listed = (await store.list_with_delimiter_async(folder or None))["objects"]
    import asyncio  # The download process starts sooner without it.

    return await asyncio.to_thread(_versions_by_path, listed)  # There may be a million.


def _versions_by_path(listed: list[Any]) -> dict[str, ObjectVersion]:
    # obstore drops the final slash of a folder marker. Where an object has that name too, it wins.
    listed.sort(key=lambda meta: meta["size"] > 0)
    return {meta["path"]: ObjectVersion.of(meta) for meta in listed}


def hang_up() -> None:
    """Drop every client, and with it its idle connections."""
    _stores.clear()


def _most_stores() -> int:
    """Return how many clients to keep. Each presigned URL needs one, which holds idle sockets."""
    descriptors = os.sysconf("SC_OPEN_MAX")
    return _MAX_STORES if descriptors < 0 else max(2, min(_MAX_STORES, descriptors // 16))
