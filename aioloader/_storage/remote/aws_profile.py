"""An AWS profile, read by botocore: its settings, and credentials that renew themselves.

obstore has a ``Boto3CredentialProvider``, which does not serve here. It cannot be pickled, so
neither the workers nor the download process could renew the keys. And it claims that any keys last
30 minutes, which for a role's keys with 16 minutes left is 14 minutes of refused requests.
"""

import os
from collections.abc import Callable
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


def has_shared_files() -> bool:
    """Return whether there is a file that a profile could be in. If not, botocore is not needed."""
    paths = (os.environ.get(variable, default) for variable, default in _SHARED_FILES.items())
    return any(os.path.isfile(os.path.expanduser(path)) for path in paths)


class AwsProfile:
    """A named profile or, with no name, botocore's default chain. ``url`` is for messages.

    botocore's credentials hold locks, so a pickle is only the name, and a worker that has to
    download makes a session of its own.
    """

    def __init__(self, name: str | None, url: str) -> None:
        self._name, self._url = name, url
        self._credentials: Any = None
        self._keys: dict[str, str] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return AwsProfile, (self._name, self._url)

    def settings(self) -> dict[str, str]:
        """Return the region, endpoint, addressing style and CA file that it sets. It blocks."""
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
        if not self._keys:
            return True
        # Only credentials that expire have this method.
        return hasattr(self._credentials, "refresh_needed") and self._credentials.refresh_needed()

    def _renew(self) -> None:
        if self._credentials is None:
            self._credentials = self._call(self._session().get_credentials)
        if self._credentials is None:
            raise no_credentials(self._url)
        frozen = self._call(self._credentials.get_frozen_credentials)
        keys = {"access_key_id": frozen.access_key, "secret_access_key": frozen.secret_key}
        if frozen.token:
            keys["token"] = frozen.token
        self._keys = keys

    def _session(self) -> Any:
        purpose = f"Reading {self._url} with an AWS profile"
        sessions = require("botocore.session", extra="remote", purpose=purpose)
        return sessions.Session(profile=self._name)

    def _call(self, function: Callable[[], Any]) -> Any:
        """Return ``function()``. botocore's error is not chained, as its cause may quote a key."""
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            return function()
        except (BotoCoreError, ClientError) as error:
            problem = str(error)
        raise DeniedError(
            f"Cannot read {self._url} with the AWS profile {self._name or 'default'!r}: {problem}"
        )
