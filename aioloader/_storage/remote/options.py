"""The user's ``storage_options``, in the spellings of obstore, s3fs, boto3, pyarrow and polars."""

import inspect
import os
import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

from aioloader._base.errors import log_fallback

_ALIASES = {
    "anon": "skip_signature",
    "anonymous": "skip_signature",
    "endpoint_override": "endpoint",
    "endpoint_url": "endpoint",
    "profile_name": "profile",
    "region_name": "region",
    "requester_pays": "request_payer",
}
_CLIENT_OPTION = re.compile(
    r"(?:azure_|google_)?(allow_http|allow_invalid_certificates|default_(?:content_type|headers)"
    r"|http[12]_\w+|pool_\w+|proxy_\w+|randomize_addresses|root_certificate"
    r"|(?:connect_|read_)?timeout|user_agent)"
)
_CLIENT_DEFAULTS = {"read_timeout": "15s", "timeout": "5m", "pool_idle_timeout": "5s"}


class Options:
    """The options, sorted by who takes them. Printing shows no value."""

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise TypeError(f"storage_options must be a mapping, not {type(options).__name__}.")
        given = _respelled(options)
        for nested in ("config", "client_kwargs"):
            given = _respelled(given.pop(nested, None)) | given
        self.retry = _take_retry_settings(given)
        """The limits on retries and the backoff's settings, with times in seconds."""
        self.client = _take_client_settings(given)
        """obstore's HTTP settings."""
        verify = given.pop("verify", True)
        if verify is False:
            self.client["allow_invalid_certificates"] = True
        self.ca_file = None if isinstance(verify, bool) else os.fspath(verify)
        self.provider: Any = given.pop("credential_provider", None)
        self.config = given
        """The settings of the store itself."""
        self.id = os.urandom(8).hex()
        """Equal in every copy, so that copies share their connections."""

    def __getstate__(self) -> dict[str, Any]:
        if self.provider_pickles:
            return vars(self)
        return vars(self) | {"provider": _CredentialSnapshot(self.provider)}

    @cached_property
    def provider_pickles(self) -> bool:
        """Whether workers get the credential provider itself. Those of boto3 hold a lock."""
        if self.provider is not None:
            import cloudpickle

            try:
                cloudpickle.dumps(self.provider)
            except Exception:
                log_fallback("The credential provider stays in this process.")
                return False
        return True

    @property
    def headers(self) -> dict[str, str]:
        """The user's headers, for the servers that the user's URLs name."""
        return dict(self.client.get("default_headers") or {})

    def secrets(self) -> list[str]:
        values = [*self.config.values(), *self.client.values(), *self.headers.values()]
        return [value for value in values if isinstance(value, str)]


def _respelled(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Give each option one name, and drop those that are ``None``, as from ``os.environ.get``."""
    named = ((str(key).lower().removeprefix("aws_"), v) for key, v in (options or {}).items())
    return {_ALIASES.get(key, key): value for key, value in named if value is not None}


def _take_retry_settings(given: dict[str, Any]) -> dict[str, float]:
    """Remove the settings for retries from the options, and return them in one flat mapping."""
    retry = _respelled(given.pop("retry_config", None))
    retry |= _respelled(retry.pop("backoff", None))
    retry |= {name: given.pop(name) for name in ("max_retries", "retry_timeout") if name in given}
    return {name: _number(name, value) for name, value in retry.items()}


def _take_client_settings(given: dict[str, Any]) -> dict[str, Any]:
    """Remove the HTTP settings from the options, and return them as obstore takes them."""
    client: dict[str, Any] = _CLIENT_DEFAULTS | _respelled(given.pop("client_options", None))
    for name in list(given):
        match = _CLIENT_OPTION.fullmatch(name)
        if match:
            client[match[1]] = given.pop(name)
    headers = given.pop("headers", None)
    if headers:
        client["default_headers"] = {**headers, **client.get("default_headers", {})}
    for name, value in dict(client.get("default_headers") or {}).items():
        _check_header(name, value)
    for name, value in client.items():
        # obstore takes "15s" or a timedelta, but not the bare seconds that other libraries do.
        if name.endswith("timeout") and re.fullmatch(r"[\d.]+(e.+)?", str(value)):
            client[name] = timedelta(seconds=_number(name, value))
    return client


def _check_header(name: str, value: object) -> None:
    """Refuse a value that no request can hold, since a client's own error would quote it."""
    if not isinstance(value, str | bytes) or re.search(r"[\0\r\n]", os.fsdecode(value)):
        raise ValueError(
            f"The header {name!r} in storage_options must be text with no line break. If its "
            "value comes from a file, strip it."
        )


def _number(name: str, value: Any) -> float:
    """Return a count or a time in seconds. It is checked now, and not at a run's first fault."""
    try:
        return value.total_seconds() if isinstance(value, timedelta) else float(value)
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} in storage_options must be a number, not {value!r}. Times are in seconds."
        ) from None


class _CredentialSnapshot:
    """Stands in, in a worker, for a credential provider that cannot be pickled.

    A worker downloads only what it misses in the cache, so it seldom needs credentials.
    """

    def __init__(self, provider: Any) -> None:
        self.config = getattr(provider, "config", {})
        self._credentials = None if inspect.iscoroutinefunction(provider) else provider()
        if inspect.iscoroutine(self._credentials):
            self._credentials.close()
            self._credentials = None

    def __call__(self) -> Any:
        expiry = self._credentials and self._credentials.get("expires_at")
        if self._credentials is None or (expiry and expiry < datetime.now(UTC)):
            raise PermissionError(
                "a worker cannot renew credentials, as the provider cannot be pickled. Use the "
                "option profile, or a provider that makes its session when it is called"
            )
        return self._credentials
