"""Gives each URL the service of its bucket, its repository or its server."""

from dataclasses import replace

from aioloader._storage.cache.api import Cache
from aioloader._storage.remote.address import Address, Service
from aioloader._storage.remote.options import Options


class Services:
    """The services of one dataset. Its files share them, and so what any one request has learnt."""

    def __init__(self, options: Options, lasting_cache: Cache | None) -> None:
        self.options = options
        self._lasting_cache = lasting_cache
        self._known: dict[tuple[str, str], Service] = {}

    def address(self, url: str) -> Address:
        """Parse a URL. It blocks, since a new service may read the user's credentials."""
        address = Address.parse(url, self.options)
        if address.scheme == "hf":
            from aioloader._storage.remote.hub import split_repository

            address = split_repository(address)
        key = address.scheme, address.host
        service = self._known.get(key) or self._known.setdefault(key, self._make(address))
        return replace(address, service=service)

    def _make(self, address: Address) -> Service:
        if address.scheme == "hf":
            from aioloader._storage.remote.hub import HubRepository

            return HubRepository(self.options, address.host, self._lasting_cache)
        if address.scheme in ("s3", "s3a"):
            from aioloader._storage.remote.s3 import S3Bucket

            return S3Bucket(self.options, address.host)
        return address.service
