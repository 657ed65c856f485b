"""Requests through urllib, where a reply's headers or redirects matter: obstore hides both.

Few datasets come here, so urllib, ssl and email are imported on use.
"""

from __future__ import annotations

import builtins
import functools
import re
import string
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from anyio import to_thread

from aioloader._storage.remote import refusals
from aioloader._storage.remote.options import Options
from aioloader._storage.remote.refusals import Refusal, RequestFailed

if TYPE_CHECKING:
    from urllib.request import OpenerDirector

_TIMEOUT_SECONDS = 15.0
_MOST_BODY_BYTES = 64 << 20
_MOST_REDIRECTS = 10
_MOST_WHOLE_BYTES = 8 << 20
"""Callers read the body of a request with no range only if the object is at most a block."""


class Reply(NamedTuple):
    url: str
    status: int
    headers: dict[str, str]
    """Their names are in lower case."""
    body: bytes

    def __repr__(self) -> str:
        return f"<reply {self.status}>"  # Its URL may be signed.

    @property
    def location(self) -> str | None:
        """The URL that it redirects to, if it does."""
        if not 300 <= self.status < 400 or "location" not in self.headers:
            return None
        return urljoin(self.url, self.headers["location"])

    @property
    def retry_after(self) -> float | None:
        """The seconds to wait, by ``Retry-After`` or else by the IETF's ``RateLimit`` header."""
        from email.utils import mktime_tz, parsedate_tz

        value = self.headers.get("retry-after", "").strip()
        if value.isdecimal():
            return float(value)
        if date := parsedate_tz(value):
            return max(mktime_tz(date) - time.time(), 0)
        reset = re.search(r";\s*t=(\d+)", self.headers.get("ratelimit", ""))
        return float(reset[1]) if reset and self.status == 429 else None

    def refused(self) -> RequestFailed:
        code = re.sub(r"\W", "", self.headers.get("x-error-code", ""))[:60]
        return RequestFailed(Refusal.of_status(self.status, code, self.retry_after))


async def send(
    method: str,
    url: str,
    headers: Mapping[str, str],
    options: Options,
    *,
    most: int = _MOST_BODY_BYTES,
) -> Reply:
    """Return the reply of any status, with ``most`` bytes of its body. No redirect is followed."""
    transport = Transport(options.client, options.ca_file)
    return await to_thread.run_sync(
        transport.send, method, url, headers, most, abandon_on_cancel=True
    )


def is_same_server(trusted: str, url: str) -> bool:
    """Return whether a secret for ``trusted`` may be sent to a URL. A move to HTTPS is allowed."""
    scheme, host = _origin(trusted)
    is_upgrade = scheme == "http" and not re.search(r":\d+$", host)
    return _origin(url) == (scheme, host) or (is_upgrade and _origin(url) == ("https", host))


def _origin(url: str) -> tuple[str, str]:
    """Return a URL's scheme and its host, which has a port only if that is not the usual one."""
    parts = urlsplit(url.lower())
    return parts.scheme, parts.netloc.removesuffix(":443" if parts.scheme == "https" else ":80")


class Transport(NamedTuple):
    """Makes blocking requests under the proxy, certificates and timeout of the user's options."""

    client: Mapping[str, Any]
    ca_file: str | None

    def follow(
        self,
        method: str,
        url: str,
        *,
        private: Mapping[str, str],
        public: Mapping[str, str],
        most: int = _MOST_BODY_BYTES,
        until: Callable[[Reply], bool] = lambda _: False,
    ) -> list[Reply]:
        """Return the redirects and then the successful reply, or raise ``RequestFailed``.

        The ``private`` headers go to the first URL's server alone. A redirect that ``until``
        accepts is the last reply.
        """
        replies: list[Reply] = []
        for _ in range(_MOST_REDIRECTS):
            reply = self.send(method, url, {**private, **public}, most)
            replies.append(reply)
            if reply.status in (200, 206):
                return replies
            if reply.location is None:
                raise reply.refused()
            if until(reply):
                return replies
            if not is_same_server(url, reply.location):
                private = {}
            url = reply.location
        raise RequestFailed(Refusal(0, refusals.REDIRECT_LOOP, False))

    def send(self, method: str, url: str, headers: Mapping[str, str], most: int) -> Reply:
        import http.client
        import ssl
        import urllib.request

        client = self.client
        lax = str(client.get("allow_invalid_certificates")).lower() == "true"
        opener = _opener(client.get("proxy_url"), client.get("root_certificate"), self.ca_file, lax)
        # Unlike obstore, urllib refuses a space or a letter outside ASCII.
        quoted = quote(url, safe=string.punctuation)
        agent = {"User-Agent": client.get("user_agent", "aioloader")}
        request = urllib.request.Request(quoted, None, {**agent, **headers}, method=method)
        limit = client.get("read_timeout")
        seconds = limit.total_seconds() if isinstance(limit, timedelta) else _TIMEOUT_SECONDS
        try:
            with opener.open(request, timeout=seconds) as reply:
                body = reply.read(most)
                if reply.length and len(body) < most:
                    raise http.client.IncompleteRead(body)
                received = {name.lower(): value for name, value in reply.headers.items()}
                return Reply(url, reply.status, received, body)
        except urllib.error.URLError as error:
            untrusted = isinstance(error.reason, ssl.SSLCertVerificationError)
            reason = refusals.UNTRUSTED if untrusted else refusals.CANNOT_CONNECT
        except (OSError, http.client.HTTPException) as error:
            reason = refusals.STALLED if isinstance(error, TimeoutError) else refusals.CUT_SHORT
        raise RequestFailed(Refusal(0, reason, reason != refusals.UNTRUSTED))


@functools.lru_cache(8)
def _opener(
    proxy: str | None, certificate: str | bytes | None, ca_file: str | None, lax: bool
) -> OpenerDirector:
    """Return an opener that treats every status alike. It is kept, as certificates load slowly."""
    import ssl
    from urllib import request

    context = ssl.create_default_context(cafile=ca_file)
    if certificate:
        pem = certificate if isinstance(certificate, str) else certificate.decode()
        context.load_verify_locations(cadata=pem)
    if lax:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    opener = request.OpenerDirector()
    opener.add_handler(request.ProxyHandler({"http": proxy, "https": proxy} if proxy else None))
    opener.add_handler(request.HTTPHandler())
    opener.add_handler(request.HTTPSHandler(context=context))
    opener.add_handler(request.UnknownHandler())
    return opener


class HeaderStore:
    """Stands in for obstore's ``HTTPStore`` where a request has private headers, such as a key.

    obstore follows redirects by itself, and takes the headers along. It drops ``Authorization``
    and ``Cookie`` for another server, but sends them if that server redirects once more. This
    client leaves every header behind for good.
    """

    def __init__(self, url: str, client: Mapping[str, Any], ca_file: str | None) -> None:
        self._url = url
        self._headers = client["default_headers"]
        self._transport = Transport(client, ca_file)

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

    def __init__(self, reply: Reply, start: int | None) -> None:
        from email.utils import parsedate_to_datetime

        headers = reply.headers
        if start is None:
            size = headers.get("content-length", "")
            if not size.isdecimal():
                raise RequestFailed(Refusal(0, refusals.NO_LENGTH, False))
        else:
            served = re.fullmatch(rf"bytes {start}-\d+/(\d+)", headers.get("content-range", ""))
            if served is None:
                raise RequestFailed(Refusal(0, refusals.IGNORES_RANGES, False))
            size = served[1]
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
