"""Lists an S3 folder without obstore, which fails on a whole page for one key such as ``a//b``."""

import hashlib
import hmac
import time
from collections.abc import Mapping
from urllib.parse import quote, unquote_plus, urlencode, urlsplit

from aioloader._storage.remote.stores import ObjectVersion


def page_url(bucket_url: str, folder: str, *, deep: bool, token: str) -> str:
    """Return a ListObjectsV2 request, its parameters in the order in which they are signed."""
    query = {
        "continuation-token": token,
        "delimiter": "" if deep else "/",
        "encoding-type": "url",
        "list-type": "2",
        "prefix": folder and f"{folder}/",
    }
    return f"{bucket_url}?{urlencode({k: v for k, v in query.items() if v}, quote_via=quote)}"


def parse_page(body: bytes) -> tuple[dict[str, ObjectVersion], str]:
    """Return a page's objects by key, without folder markers, and the next page's token."""
    from xml.etree import ElementTree

    page, found = ElementTree.fromstring(body), {}
    encoded = page.findtext("{*}EncodingType") == "url"
    for item in page.iterfind("{*}Contents"):
        key, tag = item.findtext("{*}Key", ""), item.findtext("{*}ETag", "").strip('"')
        if not (key := unquote_plus(key) if encoded else key).endswith("/"):
            found[key] = ObjectVersion(int(item.findtext("{*}Size", "0")), tag)
    return found, page.findtext("{*}NextContinuationToken", "")


def signed_headers(
    url: str, keys: Mapping[str, str], region: str, extra: Mapping[str, str]
) -> dict[str, str]:
    """Return the headers that sign a GET with no body, by AWS Signature Version 4."""
    parts, now = urlsplit(url), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    no_body = hashlib.sha256().hexdigest()
    headers = {"host": parts.netloc, "x-amz-content-sha256": no_body, "x-amz-date": now, **extra}
    if keys.get("token"):
        headers["x-amz-security-token"] = keys["token"]
    names, lines = ";".join(sorted(headers)), [f"{k}:{v}" for k, v in sorted(headers.items())]
    request = "\n".join(["GET", parts.path or "/", parts.query, *lines, "", names, no_body])
    scope = f"{now[:8]}/{region}/s3/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    signature = f"AWS4{keys['secret_access_key']}".encode()
    for part in [*scope.split("/"), text]:
        signature = hmac.digest(signature, part.encode(), "sha256")
    return headers | {
        "authorization": f"AWS4-HMAC-SHA256 Credential={keys['access_key_id']}/{scope}, "
        f"SignedHeaders={names}, Signature={signature.hex()}"
    }
