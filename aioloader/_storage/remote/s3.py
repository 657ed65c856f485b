"""S3 and the stores that imitate it: a bucket's endpoint, region and credentials."""

import functools
import inspect
import logging
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote_plus, urlencode, urlsplit
from xml.etree import ElementTree

from anyio import to_thread

from aioloader._base.libraries import require
from aioloader._storage.errors import DeniedError, StorageError
from aioloader._storage.remote import plain_http
from aioloader._storage.remote.address import Address, Service, client_options
from aioloader._storage.remote.aws_profile import (
    AwsProfile,
    has_shared_files,
)
from aioloader._storage.remote.options import Options
from aioloader._storage.remote.refusals import (
    Refusal,
    RequestFailed,
    is_rejected_key,
    no_credentials,
)
from aioloader._storage.remote.retries import request, retrying_plain
from aioloader._storage.remote.stores import ObjectVersion, StoreSpec, list_with
from aioloader._storage.scheduler import current_scheduler

logger = logging.getLogger("aioloader")

_KEY_VARIABLES = {
    "access_key_id": "AWS_ACCESS_KEY_ID",
    "secret_access_key": "AWS_SECRET_ACCESS_KEY",
    "token": "AWS_SESSION_TOKEN",
}
_KEY_ALIASES = {
    "access_key": "access_key_id",
    "key": "access_key_id",
    "secret": "secret_access_key",
    "secret_key": "secret_access_key",
    "session_token": "token",
}
"""Other libraries' names. They are S3's alone, since Azure has an ``access_key`` of its own."""
_VIRTUAL_HOSTED = "virtual_hosted_style_request"
_ROLE_SETTINGS = (
    "container_credentials_full_uri",
    "container_credentials_relative_uri",
    "web_identity_token_file",
)
_S3FS_ONLY = re.compile(
    r"config_kwargs|use_ssl|default_(block_size|cache_type|fill_cache)|\w+_cache"
)


class S3Bucket(Service):
    """One bucket. Making one blocks, since it may read an AWS profile.

    A setting comes from the options, else the environment, else the profile. Credentials come
    from the first of: the options, the option ``profile``, the environment's keys,
    ``AWS_PROFILE`` or the default profile, and the role of the container or the machine.
    """

    def __init__(self, options: Options, bucket: str) -> None:
        super().__init__(options)
        self._bucket, self._url = bucket, f"s3://{bucket}"
        config = {
            _KEY_ALIASES.get(name, name): value
            for name, value in options.config.items()
            if not _S3FS_ONLY.fullmatch(name)
        }
        self._config = config
        """What is left for obstore, once the settings that are decided here have been taken out."""
        self._keys = {key: config.pop(key) for key in _KEY_VARIABLES if key in config}
        self._anonymous = _is_true(config.get("skip_signature", _env("AWS_SKIP_SIGNATURE")))

        profile_option = config.pop("profile", None)
        name = profile_option or _env("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
        profile = AwsProfile(name or None, self._url) if name or has_shared_files() else None
        options_decide = self._anonymous or options.provider or "access_key_id" in self._keys
        environment_decides = _env("AWS_ACCESS_KEY_ID") and not profile_option
        self._profile = None if options_decide or environment_decides else profile
        """The profile that gives the keys, if one does."""

        # As in boto3, a profile's settings hold even when the keys come from elsewhere.
        defaults = profile.settings() if profile else {}
        defaults |= getattr(options.provider, "config", {})
        self._ca_file = options.ca_file or _env("AWS_CA_BUNDLE") or defaults.get("ca_bundle", "")
        self._endpoint: str = (
            config.pop("endpoint_url_s3", None)
            or config.pop("endpoint", None)
            or _env("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
            or defaults.get("endpoint", "")
        )
        self._region: str = (
            config.pop("region", None)
            or config.pop("default_region", None)
            or _env("AWS_REGION", "AWS_DEFAULT_REGION")
            or defaults.get("region", "us-east-1")
        )
        self._check({"endpoint": self._endpoint, "region": self._region})
        if self._endpoint and not re.match(r"https?://[^/]", self._endpoint):
            raise StorageError(f"The endpoint of {self._url} must start with https:// or http://.")

        metadata_endpoint = _env("AWS_EC2_METADATA_SERVICE_ENDPOINT")
        if metadata_endpoint:  # obstore knows this setting by another name.
            config.setdefault("metadata_endpoint", metadata_endpoint.rstrip("/"))
        as_in_s3fs = options.config.get("config_kwargs", {}).get("s3", {})
        if (defaults | as_in_s3fs).get("addressing_style") == "virtual":
            self._use_virtual_host()

    def places(self) -> list[str]:
        places = super().places()
        return places if self._endpoint in places else [*places, self._endpoint]

    async def locate(self, address: Address) -> tuple[StoreSpec, str]:
        options, keys = self.options, await self._current_keys()
        config, provider = self._config | {"region": self._region}, options.provider
        if self._endpoint:
            # obstore ranks the environment's AWS_ENDPOINT_URL_S3 above a plain endpoint.
            name = "aws_endpoint_url_s3" if "AWS_ENDPOINT_URL_S3" in os.environ else "endpoint"
            config[name] = self._endpoint
        if keys and "token" not in keys and "AWS_SESSION_TOKEN" in os.environ:
            # obstore would add the environment's token, which belongs to other keys.
            provider = functools.partial(dict, keys, token=None, expires_at=None)
        else:
            config |= keys
        settings = {
            "client_options": client_options(options, [self._endpoint]),
            "config": config,
            "credential_provider": provider,
        }
        identity = self._url, options.id, *keys.values(), self._region
        ca_file = "" if self._endpoint.startswith("http://") else self._ca_file
        return StoreSpec(identity, self._url, settings, ca_file), address.path

    async def recover(self, address: Address, spec: StoreSpec, refusal: Refusal) -> bool:
        """Ask for the bucket's region after a refusal that a wrong region would cause."""
        if refusal.status not in (301, 400):
            return False
        refused = spec.settings["config"]["region"]
        with current_scheduler() as scheduler:
            async with scheduler.single_flight(f"the region of {self._url}"):
                if self._region == refused:
                    await self._find_region()
        return bool(self._region != refused)

    async def list_folder(self, folder: Address, *, deep: bool) -> dict[str, ObjectVersion]:
        async def send(store: Any, key: str) -> dict[str, ObjectVersion] | None:
            try:
                return await list_with(store, key, deep=deep)
            except Exception as error:
                if not is_rejected_key(error):
                    raise
            logger.debug("obstore rejects a key under %s, so it is listed by hand.", folder.name)
            return None

        found = await request(folder, send)
        return await self._list_by_hand(folder, deep=deep) if found is None else found

    def probe_url(self, spec: StoreSpec, key: str) -> str:
        return f"{self._bucket_url()}/{quote(key)}"

    def _use_virtual_host(self) -> None:
        """Name the bucket in the host and not in the path, unless obstore's own option is set."""
        if _VIRTUAL_HOSTED in self._config or _env(f"AWS_{_VIRTUAL_HOSTED.upper()}"):
            return
        if self._endpoint:
            parts = urlsplit(self._endpoint)
            if re.fullmatch(r"[\d.]+|.*:.*", parts.hostname or ""):
                return  # An IP address has no subdomains, so boto3 uses the path too.
            # Unlike boto3, obstore expects an endpoint that names the bucket already.
            self._endpoint = parts._replace(netloc=f"{self._bucket}.{parts.netloc}").geturl()
        self._config[_VIRTUAL_HOSTED] = True

    async def _current_keys(self) -> dict[str, str]:
        """Return the keys to sign with, or none if obstore is to get them or do without."""
        if self._anonymous or self.options.provider:
            return {}
        if self._profile:
            return self._check(await self._profile.keys())
        keys = {key: _env(name) for key, name in _KEY_VARIABLES.items()} | self._keys
        if keys["access_key_id"] != _env("AWS_ACCESS_KEY_ID"):
            keys["token"] = self._keys.get("token", "")
        if bool(keys["access_key_id"]) != bool(keys["secret_access_key"]):
            missing = "secret_access_key" if keys["access_key_id"] else "access_key_id"
            raise DeniedError(f"The credentials for {self._url} lack {missing}.")
        has_role = any(_env(f"AWS_{key.upper()}") or key in self._config for key in _ROLE_SETTINGS)
        if not (keys["access_key_id"] or has_role) and _is_true(_env("AWS_EC2_METADATA_DISABLED")):
            raise no_credentials(self._url)
        return self._check({k: v for k, v in keys.items() if v and keys["access_key_id"]})

    def _check(self, settings: dict[str, str]) -> dict[str, str]:
        """Refuse values that cannot go into a request, on which obstore would panic."""
        for name, value in settings.items():
            if not isinstance(value, str) or not re.fullmatch(r"[!-~]*", value):
                raise StorageError(
                    f"The {name} for {self._url} must be ASCII text with no space or line break."
                )
        return settings

    def _bucket_url(self) -> str:
        if not self._endpoint:
            return f"https://s3.{self._region}.amazonaws.com/{self._bucket}"
        named = _is_true(self._config.get(_VIRTUAL_HOSTED, _env(f"AWS_{_VIRTUAL_HOSTED.upper()}")))
        return self._endpoint.rstrip("/") + ("" if named else f"/{self._bucket}")

    async def _find_region(self) -> None:
        """Ask for the bucket's region, which S3 names even in reply to an unsigned request."""
        try:
            reply = await plain_http.send("HEAD", self._bucket_url(), {}, self.options)
        except RequestFailed as error:
            logger.warning("Cannot ask for the region of %s: %s.", self._url, error.refusal.reason)
            return
        region = reply.headers.get("x-amz-bucket-region", "")
        if re.fullmatch(r"[a-z0-9-]+", region) and region != self._region:
            logger.info("%s is in %s, and not in %s.", self._url, region, self._region)
            self._region = region

    async def _list_by_hand(self, folder: Address, *, deep: bool) -> dict[str, ObjectVersion]:
        """List a folder without obstore, which fails a whole page for one key such as ``a//b``."""
        query = {"list-type": "2", "encoding-type": "url"}
        if folder.path:
            query["prefix"] = f"{folder.path}/"
        if not deep:
            query["delimiter"] = "/"
        found: dict[str, ObjectVersion] = {}
        while True:
            url = f"{self._bucket_url()}?{urlencode(query, quote_via=quote)}"
            page, token = await retrying_plain(folder, functools.partial(self._list_page, url))
            found |= page
            if not token:
                return found
            query["continuation-token"] = token

    async def _list_page(self, url: str) -> tuple[dict[str, ObjectVersion], str]:
        headers = {}
        if not self._anonymous:
            headers = await to_thread.run_sync(self._sign, url, await self._keys_from_any_source())
        reply = await plain_http.send("GET", url, headers, self.options)
        if reply.status != 200:
            raise reply.refused()
        return _parse_page(reply.body)

    async def _keys_from_any_source(self) -> Mapping[str, str]:
        """Return the keys to sign with, even where obstore would have fetched them itself."""
        if self.options.provider:
            provided = self.options.provider()
            keys: Mapping[str, str] = await provided if inspect.isawaitable(provided) else provided
            return keys
        # obstore keeps the credentials of a machine's role to itself, and botocore does not.
        return await self._current_keys() or await AwsProfile(None, self._url).keys()

    def _sign(self, url: str, keys: Mapping[str, str]) -> dict[str, str]:
        """Return the headers that sign a GET. It blocks, for the import."""
        require("botocore", extra="remote", purpose=f"Listing {self._url}")
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        signed = AWSRequest("GET", url)
        if str(self._config.get("request_payer")).lower() in ("true", "requester"):
            signed.headers["x-amz-request-payer"] = "requester"
        identity = Credentials(keys["access_key_id"], keys["secret_access_key"], keys.get("token"))
        S3SigV4Auth(identity, "s3", self._region).add_auth(signed)
        return dict(signed.headers)


def _parse_page(body: bytes) -> tuple[dict[str, ObjectVersion], str]:
    """Return a page's objects by key, without folder markers, and the next page's token.

    botocore's parser takes seven times as long, which is 10 s of CPU for 100,000 objects.
    """
    page = ElementTree.fromstring(body)
    is_encoded = page.findtext("{*}EncodingType") == "url"
    found = {}
    for item in page.iterfind("{*}Contents"):
        key = item.findtext("{*}Key", "")
        key = unquote_plus(key) if is_encoded else key
        if not key.endswith("/"):
            size, tag = item.findtext("{*}Size", "0"), item.findtext("{*}ETag", "")
            found[key] = ObjectVersion(int(size), tag.strip('"'))
    return found, page.findtext("{*}NextContinuationToken", "")


def _env(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


def _is_true(value: object) -> bool:
    return str(value).lower() in ("true", "1", "yes", "on")
