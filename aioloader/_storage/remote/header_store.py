"""A web client for requests with headers of the user's, such as an API key.

obstore follows redirects by itself, and takes the headers along. It drops ``Authorization`` and
``Cookie`` for another server, but sends them if that server redirects once more. This stands in for
the part of its ``HTTPStore`` that we use, and leaves every header behind for good.
"""

from __future__ import annotations

import builtins
import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from anyio import to_thread

from aioloader._storage.remote import plain_http, refusals
from aioloader._storage.remote.refusals import Refusal, RequestFailed

_MOST_WHOLE_BYTES = 8 << 20
"""Callers read the body of a request with no range only if the object is at most a block."""


class HeaderStore:
    def __init__(self, url: str, client: Mapping[str, Any], ca_file: str | None) -> None:
        self._url = url
        self._headers = client["default_headers"]
        self._transport = plain_http.Transport(client, ca_file)

    def get(self, key: str, *, options: Mapping[str, Any]) -> Download:
        root, mark, query = self._url.partition("?")
        span = options.get("range")
        replies = self._transport.follow(
            "HEAD" if options.get("head") else "GET",
            root + key + mark + query,
            private=self._headers,
            public={"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {},
            most=span[1] - span[0] if span else _MOST_WHOLE_BYTES,
        )
        return Download(replies[-1], span[0] if span else None)

    async def get_async(self, key: str, *, options: Mapping[str, Any]) -> Download:
        return await to_thread.run_sync(
            lambda: self.get(key, options=options), abandon_on_cancel=True
        )


class Download:
    """A successful reply, with the members of obstore's ``GetResult``."""

    def __init__(self, reply: plain_http.Reply, start: int | None) -> None:
        headers = reply.headers
        if start is None:
            size, lack = headers.get("content-length", ""), refusals.NO_LENGTH
        else:
            served = re.fullmatch(rf"bytes {start}-\d+/(\d+)", headers.get("content-range", ""))
            size, lack = served[1] if served else "", refusals.IGNORES_RANGES
        if not size.isdecimal():
            raise RequestFailed(Refusal(0, lack, False))
        date = headers.get("last-modified")
        modified = parsedate_to_datetime(date) if date else datetime.fromtimestamp(0, UTC)
        self.meta = {"size": int(size), "e_tag": headers.get("etag"), "last_modified": modified}
        self._body = reply.body

    def stream(self, min_chunk_size: int) -> Iterator[builtins.bytes]:
        yield self._body

    async def bytes_async(self) -> builtins.bytes:
        return self._body

    def bytes(self) -> builtins.bytes:
        return self._body
