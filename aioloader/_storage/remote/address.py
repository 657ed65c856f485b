"""Where an object is, split into what may be shown and what is secret, and who serves it."""

from __future__ import annotations

import base64
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self
from urllib.parse import parse_qsl, quote, unquote

from aioloader._storage.cache.entries import digest
from aioloader._storage.patterns import split_url
from aioloader._storage.remote.options import Options
from aioloader._storage.remote.refusals import Refusal
from aioloader._storage.remote.stores import ObjectVersion, StoreSpec

_PLACE_VARIABLES = ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AZURE_STORAGE_ACCOUNT_NAME")

_V4 = "(algorithm|credential|date|expires|signedheaders|signature|security-token)"
_SIGNATURES = (
    *(({f"x-{cloud}-signature"}, f"x-{cloud}-{_V4}") for cloud in ("amz", "goog", "oss")),
    *(
        ({"signature", key}, f"{key}|signature|expires|policy|x-amz-security-token")
        for key in ("awsaccesskeyid", "ossaccesskeyid", "googleaccessid", "key-pair-id")
    ),
    ({"signature"}, "signature|expires"),
    ({"sig", "sv"}, "sig|s[eiprstv]|spr|sip|sk(oid|tid|[tesv])"),
)
"""For each cloud's way to sign a URL: the parameters that identify it, and all that it adds.

Any other parameter, even one called ``token``, may be what picks the object out.
"""


@dataclass(frozen=True, repr=False)
class Address:
    """Where an object is. ``name`` is the only part that is safe to show."""

    scheme: str
    host: str
    path: str
    """An object's key as it is, or a web path as the URL spelled it. No leading slash."""
    query: str
    login: str
    service: Service = field(compare=False)
    optional: bool = field(default=False, compare=False)
    """Whether the caller can do without the object, so that it is worth only a few retries."""

    @classmethod
    def parse(cls, url: str, options: Options) -> Self:
        return cls(*split_url(url), Service(options))

    def __repr__(self) -> str:
        return f"<{self.name}>"

    @property
    def options(self) -> Options:
        return self.service.options

    @property
    def is_web(self) -> bool:
        return self.scheme.startswith("http")

    @property
    def name(self) -> str:
        return f"{self.scheme}://{self.host}/{self.path}"

    @cached_property
    def identity(self) -> str:
        """A digest of all that picks the object out, which a renewed signature leaves alone."""
        if not self.is_web:
            return digest(self.name, *self.service.places())
        pairs = parse_qsl(self.query, keep_blank_values=True, errors="surrogateescape")
        names = {name.lower() for name, _ in pairs}
        signing = [added for needed, added in _SIGNATURES if needed <= names]
        kept = [
            f"{name}={value}"
            for name, value in pairs
            if not any(re.fullmatch(added, name.lower()) for added in signing)
        ]
        return digest(f"{self.login}@{self.name}" if self.login else self.name, *kept)

    def at(self, path: str) -> Address:
        """Return another path on the same server. A listing does this for each object."""
        return Address(
            self.scheme, self.host, path, self.query, self.login, self.service, self.optional
        )

    def beside(self, name: str) -> Address:
        folder, slash, _ = self.path.rpartition("/")
        return self.at(folder + slash + (quote(name) if self.is_web else name))

    def scrub(self, text: str) -> str:
        """Return the first line of a library's message, with no URL or secret in it."""
        secrets = [self.query, self.login, *self.options.secrets()]
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) > 3:
                text = text.replace(secret, "...")
        return re.sub(r"\S+://\S+", "...", text.partition("\n")[0])[:300]


class Service:
    """A server or a bucket, and what a dataset has learnt about it. It pickles with its files.

    This class serves web addresses and the stores that obstore reaches with no help. S3 and the
    Hugging Face Hub have subclasses.
    """

    retry_seconds = 180.0

    def __init__(self, options: Options) -> None:
        self.options = options
        self.has_answered = False
        self.head_is_honest = False
        """Whether a HEAD request has been seen to give an object's size."""
        self.resume_at = 0.0
        """The time, by ``time.time``, before which the server has asked for no more requests."""

    def places(self) -> list[str]:
        """Return the settings that decide which store a bucket's name refers to."""
        config = self.options.config
        named = (str(v) for k, v in config.items() if re.search("endpoint|account_name", k))
        return sorted(named) or [os.environ.get(name, "") for name in _PLACE_VARIABLES]

    async def locate(self, address: Address) -> tuple[StoreSpec, str]:
        """Return how to make a client for an object, and the object's key for that client."""
        if address.is_web:
            return web_store(address, self.options.headers)
        options, url = self.options, f"{address.scheme}://{address.host}"
        settings = {
            "client_options": client_options(options, self.places()),
            "config": options.config,
            "credential_provider": options.provider,
        }
        return StoreSpec((url, options.id), url, settings, options.ca_file), address.path

    async def recover(self, address: Address, spec: StoreSpec, refusal: Refusal) -> bool:
        """Return whether ``locate`` now gives something better than the spec that was refused."""
        return False

    async def describe(self, address: Address) -> ObjectVersion | None:
        """Return an object's version, or ``None`` to have obstore ask for it."""
        return None

    async def list_folder(self, folder: Address, *, deep: bool) -> dict[str, ObjectVersion] | None:
        """Return a folder's objects by their full paths, or ``None`` to have obstore list them."""
        return None

    async def subfolders(self, folder: Address) -> list[str] | None:
        """Return the names of the folders in a folder, or ``None`` to have obstore list them."""
        return None

    def served_as(self, address: Address, version: ObjectVersion) -> ObjectVersion:
        """Return the version that replies will show for a located object of this version."""
        return version

    def probe_url(self, spec: StoreSpec, key: str) -> str | None:
        """Return a URL whose reply shows the headers that obstore hides, if there is one."""
        if not spec.is_web:
            return None
        root, mark, query = spec.url.partition("?")
        return root + key + mark + query


def client_options(options: Options, urls: list[str]) -> dict[str, Any]:
    """Return obstore's HTTP settings. A URL that says ``http://`` is permission enough."""
    plain = any(url.lower().startswith("http://") for url in urls)
    return ({"allow_http": True} if plain else {}) | options.client


def web_store(address: Address, headers: dict[str, str]) -> tuple[StoreSpec, str]:
    """Return a client that sends these headers to a web address, and the object's key in it.

    Objects share a client if they can.
    """
    options, root = address.options, f"{address.scheme}://{address.host}"
    query = f"?{address.query}" if address.query else ""
    # obstore spells a key in its own way, and a signature covers the exact spelling.
    if re.fullmatch(r"[\w-][\w.-]*(/[\w-][\w.-]*)*", address.path, re.ASCII):
        url, key = f"{root}/{query}", address.path
    else:
        url, key = f"{root}/{address.path}{query}", ""
    if address.login:
        login = unquote(address.login if ":" in address.login else f"{address.login}:")
        headers = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"} | headers
    client = client_options(options, [root]) | {"default_headers": headers}
    identity = url, options.id, *headers.values()
    return StoreSpec(identity, url, {"client_options": client}, options.ca_file), key
