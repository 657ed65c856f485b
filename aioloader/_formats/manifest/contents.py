"""What a manifest holds, and the bytes that it is kept as.

Version 1 is the JSON object of ``Manifest``, compressed with gzip. Version 2 adds ``nulls``
to the summary of a Parquet set. A manifest with no summary is still written as version 1.
"""

import gzip
import hashlib
import io
import zlib
from typing import Annotated, Any

import msgspec

from aioloader._base.errors import DataError

VERSION = 2
MAX_BYTES = 256 << 20
"""The most that a manifest may take, compressed or not. That is about a million shards."""

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 48)]


class Shard(msgspec.Struct, frozen=True, gc=False):
    """One file of the set."""

    path: str
    """Where it is, relative to the manifest's folder."""
    size: _Count
    version: str
    """Its ``File.version`` where it was indexed. A copy has another."""
    fingerprint: str
    """A hash of some of its bytes, by which a copy is recognised."""
    block_rows: list[_Count]


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """All that a loader needs to know of a set before it reads the first sample."""

    version: int
    format: str
    location: str
    """The ``location_digest`` of where it was written, which tells the original from a copy."""
    schema: dict[str, str]
    dtypes: dict[str, str]
    window: Annotated[int, msgspec.Meta(ge=1, lt=1 << 48)]
    block_bytes: _Count
    summary: dict[str, Any] | None = None
    """What a ``SummarizingSource`` has worked out from all the files together."""
    shards: Annotated[list[Shard], msgspec.Meta(min_length=1)]


class _Versioned(msgspec.Struct):
    version: int


def location_digest(name: str) -> str:
    """Identify a path or a URL without revealing it, since a manifest may be published."""
    return hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:16]


def encode(manifest: Manifest) -> bytes:
    text = msgspec.json.encode(manifest)
    if len(text) > MAX_BYTES:
        raise ValueError(
            f"The manifest would take over {MAX_BYTES >> 20} MiB. Write several, for parts of "
            "the set, and join their datasets with +."
        )
    return gzip.compress(text, 6, mtime=0)


def decode(data: bytes, name: str) -> Manifest:
    """Parse and check the bytes of the file with this name, or raise ``DataError``."""
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            text = file.read(MAX_BYTES + 1)
        check_size(len(text), name)
        if not 1 <= (version := msgspec.json.decode(text, type=_Versioned).version) <= VERSION:
            raise DataError(
                f"{name} is a manifest of version {version}, and this aioloader reads up to "
                f"version {VERSION}. Upgrade aioloader, or write the manifest again."
            )
        manifest = msgspec.json.decode(text, type=Manifest)
    except (
        OSError,
        EOFError,
        zlib.error,
        ValueError,
        msgspec.DecodeError,
        RecursionError,
    ) as error:
        raise damaged(name, str(error)) from None
    for shard in manifest.shards:
        if not is_below(shard.path):
            raise DataError(f"{name} lists {shard.path!r}, which is not inside its folder.")
    return manifest


def damaged(name: str, reason: str) -> DataError:
    return DataError(
        f"{name} is damaged, or is not a manifest ({reason}). "
        "Write it again with `aioloader index --manifest`."
    )


def check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise DataError(f"{name} holds over {MAX_BYTES >> 20} MiB, the most that a manifest may.")


def is_below(path: str) -> bool:
    """Return whether a relative path stays inside the folder that it starts from."""
    return "\0" not in path and {"", ".", ".."}.isdisjoint(path.split("/"))
