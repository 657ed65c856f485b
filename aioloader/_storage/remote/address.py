"""A URL and the options that reach it, split into what may be shown and what is secret."""

import base64
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property
from typing import Any, Self
from urllib.parse import parse_qsl, quote, unquote

from aioloader._storage.cache.entries import digest
from aioloader._storage.remote.stores import StoreSpec

_SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss", "azure", "adl", "http", "https")
_ALIASES = {
    "anon": "skip_signature",
    "endpoint_url": "endpoint",
    "key": "access_key_id",
    "secret": "secret_access_key",
}
_CLIENT_OPTIONS = ("allow_http", "connect_timeout", "read_timeout", "timeout")
_CLIENT_DEFAULTS = {"read_timeout": "15s", "timeout": "5m", "pool_idle_timeout": "5s"}
_PLACE_VARIABLES = ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AZURE_STORAGE_ACCOUNT_NAME")
_SIGNING = re.compile(
    r"x-(amz|goog|oss)-(algorithm|credential|date|expires|signedheaders|signature|security-token)"
    r"|(aws|oss)accesskeyid|googleaccessid|signature|expires|policy|key-pair-id|(access_)?token"
    r"|sig|s[eiprstv]|spr|sip|sk(oid|tid|[tesv])",
    re.IGNORECASE,
)


class Options:
    """The user's ``storage_options``, sorted by who takes them. Printing shows no value."""

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise TypeError(f"storage_options must be a mapping, not {type(options).__name__}.")
        given = {_ALIASES.get(key, key): value for key, value in (options or {}).items()}
        self.retry: dict[str, Any] = dict(given.pop("retry_config", None) or {})
        self.client: dict[str, Any] = dict(given.pop("client_options", None) or {})
        self.client |= {key: given.pop(key) for key in _CLIENT_OPTIONS if key in given}
        if headers := given.pop("headers", None):
            self.client["default_headers"] = {**headers, **self.client.get("default_headers", {})}
        for key, value in self.client.items():
            if key.endswith("timeout") and isinstance(value, int | float):
                self.client[key] = timedelta(seconds=value)
        self.provider: object = given.pop("credential_provider", None)
        self.config: dict[str, Any] = dict(given.pop("config", None) or {}) | given
        self.token = os.urandom(8).hex()
        """Equal in every copy, so that copies share their connections."""

    def places(self) -> list[str]:
        """Return the settings that decide which service a bucket's name refers to."""
        named = (str(v) for k, v in self.config.items() if re.search("endpoint|account_name", k))
        return sorted(named) or [os.environ.get(name, "") for name in _PLACE_VARIABLES]

    def secrets(self) -> list[str]:
        headers = self.client.get("default_headers") or {}
        values = [*self.config.values(), *self.client.values(), *dict(headers).values()]
        return [value for value in values if isinstance(value, str)]


@dataclass(frozen=True, repr=False)
class Address:
    """Where an object is. ``name`` is the only part that is safe to show."""

    scheme: str
    host: str
    path: str
    """An object's key as it is, or a web path as the URL spelled it. No leading slash."""
    query: str
    login: str
    options: Options = field(compare=False)

    @classmethod
    def parse(cls, url: str, options: Options) -> Self:
        scheme, _, rest = url.partition("://")
        scheme = scheme.lower()
        if scheme not in _SCHEMES:
            raise ValueError(
                f"{scheme}:// is not a known kind of URL. Use s3://, gs://, az://, http://, "
                "https://, file:// or a path."
            )
        query = login = ""
        if scheme.startswith("http"):
            rest, _, query = rest.partition("#")[0].partition("?")
        host, _, path = rest.partition("/")
        if scheme.startswith("http"):
            login, _, host = host.rpartition("@")
            if re.search(r":(?!\d+$)[^]]*$", host):  # It may be half of a password.
                raise ValueError("A URL has a bad port. In a password, write / ? # as %2F %3F %23.")
        elif ":" in host:
            raise ValueError(f"Keys go in storage_options, and not in a {scheme}:// URL.")
        if not host:
            raise ValueError(f"The URL {scheme}:///{path} names no host or bucket.")
        return cls(scheme, host, path, query, login, options)

    def __repr__(self) -> str:
        return f"<{self.name}>"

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
            return digest(self.name, *self.options.places())
        pairs = parse_qsl(self.query, keep_blank_values=True)
        return digest(self.name, *(f"{k}={v}" for k, v in pairs if not _SIGNING.fullmatch(k)))

    def beside(self, name: str) -> Self:
        folder, slash, _ = self.path.rpartition("/")
        return replace(self, path=folder + slash + (quote(name) if self.is_web else name))

    def split(self) -> tuple[StoreSpec, str]:
        """Return how to make a client for this object, and its key for that client."""
        (url, key), options = self._split_url(), self.options
        settings: dict[str, Any] = {"client_options": self._client_options()}
        if not self.is_web:
            settings |= {"config": options.config, "credential_provider": options.provider}
        return StoreSpec((url, self.login, options.token), url, self.is_web, settings), key

    def _split_url(self) -> tuple[str, str]:
        """Return the URL of a store, which objects share if they can, and the key within it."""
        root, query = f"{self.scheme}://{self.host}", f"?{self.query}" if self.query else ""
        if not self.is_web:
            return root, self.path
        # obstore spells a key in its own way, and a signature covers the exact spelling.
        if re.fullmatch(r"[\w-][\w.-]*(/[\w-][\w.-]*)*", self.path, re.ASCII):
            return f"{root}/{query}", self.path
        return f"{root}/{self.path}{query}", ""

    def _client_options(self) -> dict[str, Any]:
        places = [self.name] if self.is_web else self.options.places()
        client: dict[str, Any] = dict(_CLIENT_DEFAULTS)
        if any(place.startswith("http://") for place in places):
            client["allow_http"] = True
        client |= self.options.client
        if self.login:
            login = unquote(self.login if ":" in self.login else f"{self.login}:")
            header = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
            client["default_headers"] = header | dict(client.get("default_headers") or {})
        return client

    def scrub(self, text: str) -> str:
        """Return the first line of a library's message, with no URL or secret in it."""
        secrets = [self.query, self.login, *self.options.secrets()]
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) > 3:
                text = text.replace(secret, "...")
        return re.sub(r"\S+://\S+", "...", text.partition("\n")[0])[:300]
