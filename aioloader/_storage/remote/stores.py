"""obstore's clients, and what their replies say of an object. The courier's process uses it too."""

import os
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

_MAX_STORES = 128

_stores: dict[tuple[str, ...], Any] = {}
_making = threading.Lock()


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
        """Return a GET's options. All of an object comes from a server without ranges too."""
        return {} if length == self.size else {"range": (start, start + length)}


class StoreSpec(NamedTuple):
    """How to make a client. It holds secrets."""

    identity: tuple[str, ...]
    """Equal for objects that can share a client."""
    url: str
    is_web: bool
    settings: dict[str, Any]

    def __repr__(self) -> str:
        return "<settings of a client>"

    def kept(self) -> Any | None:
        return _stores.get(self.identity)

    def store(self) -> Any:
        """Make the client. That reads the system's certificates, so clients are kept."""
        from obstore.store import HTTPStore, from_url

        with _making:
            if (store := self.kept()) is None:
                make: Any = HTTPStore if self.is_web else from_url
                store = make(self.url, retry_config={"max_retries": 0}, **self.settings)
                for oldest in list(_stores)[: 1 - _most_stores()]:
                    _stores.pop(oldest, None)
                _stores[self.identity] = store
            return store


def hang_up() -> None:
    """Drop every client, and with it its idle connections."""
    _stores.clear()


def _most_stores() -> int:
    """Each presigned URL needs a client of its own, and each client keeps idle sockets."""
    descriptors = os.sysconf("SC_OPEN_MAX")
    return _MAX_STORES if descriptors < 0 else max(2, min(_MAX_STORES, descriptors // 16))
