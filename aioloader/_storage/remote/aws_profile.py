"""An AWS profile, read through boto3: its settings, and credentials that renew themselves."""

import configparser
import os
import re
from typing import Any

from anyio import to_thread

from aioloader._base.libraries import require
from aioloader._storage.errors import DeniedError
from aioloader._storage.remote.refusals import no_credentials
from aioloader._storage.scheduler import current_scheduler

_SHARED_FILES = {
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
}
_IDENTITY = re.compile(r"aws_access_key_id|credential_process|role_arn|login_session|sso_\w+")


def shared_files() -> list[str]:
    paths = (os.path.expanduser(os.environ.get(*one)) for one in _SHARED_FILES.items())
    return [path for path in paths if os.path.isfile(path)]


def default_profile_has_identity() -> bool:
    """Return whether boto3 would sign as the default profile. This needs no boto3."""
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(shared_files(), encoding="utf-8")
    except (configparser.Error, UnicodeError):  # Its message may quote a line that holds a key.
        return True
    return parser.has_section("default") and any(map(_IDENTITY.fullmatch, parser["default"]))


class AwsProfile:
    """A named profile, or boto3's default chain.

    boto3's credentials hold locks, so a pickle is only the name, and a worker that has to download
    makes a session of its own.
    """

    def __init__(self, name: str | None, url: str) -> None:
        self._name, self._url = name, url
        self._credentials: Any = None
        self._keys: dict[str, str] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return AwsProfile, (self._name, self._url)

    def settings(self) -> dict[str, str]:
        """Return what the profile has of a region, an endpoint, an addressing style and a CA file.

        It blocks.
        """
        session = self._session()
        config = self._call(session.get_scoped_config)
        services = session.full_config.get("services", {}).get(config.get("services"), {})
        endpoint = services.get("s3", {}).get("endpoint_url") or config.get("endpoint_url")
        if session.get_config_variable("ignore_configured_endpoint_urls"):
            endpoint = None
        settings = {
            "region": config.get("region"),
            "endpoint": endpoint,
            "addressing_style": (config.get("s3") or {}).get("addressing_style"),
            "ca_bundle": config.get("ca_bundle"),
        }
        return {name: value for name, value in settings.items() if value}

    async def keys(self) -> dict[str, str]:
        """Return the current keys, by obstore's names. Renewing them happens on a thread."""
        if self._is_stale():
            with current_scheduler() as scheduler:
                async with scheduler.single_flight(f"the keys of {id(self)}"):
                    if self._is_stale():
                        await to_thread.run_sync(self._renew, abandon_on_cancel=True)
        return self._keys

    def _is_stale(self) -> bool:
        return not self._keys or getattr(self._credentials, "refresh_needed", bool)()

    def _renew(self) -> None:
        self._credentials = self._credentials or self._call(self._session().get_credentials)
        if self._credentials is None:
            raise no_credentials(self._url)
        frozen = self._call(self._credentials.get_frozen_credentials)
        keys = {"access_key_id": frozen.access_key, "secret_access_key": frozen.secret_key}
        self._keys = keys | ({"token": frozen.token} if frozen.token else {})

    def _session(self) -> Any:
        require("boto3", extra="aws", purpose=f"Reading {self._url} with an AWS profile")
        return require("botocore.session", extra="aws", purpose="boto3").Session(profile=self._name)

    def _call(self, function: Any) -> Any:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            return function()
        except (BotoCoreError, ClientError) as error:
            problem = str(error)
        raise DeniedError(
            f"Cannot read {self._url} with the AWS profile {self._name or 'default'!r}: {problem}"
        )
