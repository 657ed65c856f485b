"""Small requests through urllib, for replies whose headers matter: obstore hides them."""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from aioloader._base.deferred import to_thread
from aioloader._storage.remote import refusals
from aioloader._storage.remote.options import Options
from aioloader._storage.remote.refusals import Refusal, RequestFailed

if TYPE_CHECKING:
    from urllib.request import OpenerDirector

_TIMEOUT_SECONDS = 30.0
_MOST_BODY_BYTES = 64 << 20


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    """Their names are in lower case."""
    body: bytes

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
    return await to_thread.run_sync(
        _send, method, url, headers, options, most, abandon_on_cancel=True
    )


def _send(method: str, url: str, headers: Mapping[str, str], options: Options, most: int) -> Reply:
    import http.client
    import ssl
    import urllib.request

    client = options.client
    lax = str(client.get("allow_invalid_certificates")).lower() == "true"
    opener = _opener(client.get("proxy_url"), client.get("root_certificate"), options.ca_file, lax)
    request = urllib.request.Request(url, None, {"User-Agent": "aioloader", **headers})
    request.method = method
    try:
        with opener.open(request, timeout=_TIMEOUT_SECONDS) as reply:
            body = reply.read(most)
            if reply.length and len(body) < most:
                raise http.client.IncompleteRead(body)
            return Reply(reply.status, {k.lower(): v for k, v in reply.headers.items()}, body)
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
