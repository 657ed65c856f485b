"""An index kept in a file beside its shard."""

import dataclasses
import hashlib
import posixpath
from urllib.parse import unquote

import msgspec

from aioloader._base.deferred import to_thread
from aioloader._formats.finding import SIDECAR_SUFFIX
from aioloader._formats.sequential.index import BadIndex, Index
from aioloader._formats.sequential.record_format import RecordFormat
from aioloader._storage.protocol import File
from aioloader._storage.storage import Storage, publish

_PROBE_BYTES = 16 << 10
_PROBES = 4


async def load(storage: Storage, file: File, record_format: type[RecordFormat]) -> Index | None:
    """Return the file's sidecar index if there is one. Raise ``BadIndex`` if it does not fit.

    A remote shard is compared by size alone, because a look at its bytes would cost each rank
    a download from every shard. Any other change that moves a row is found when it is read.
    """
    try:
        data = await storage.read_beside(file, _name(file))
    except (FileNotFoundError, PermissionError):
        # A presigned URL opens one object, and S3 answers 403 for a key that one may not list.
        return None
    index = await Index.load(data, record_format, file.size)
    # With no row to read, nothing would show a change later.
    compare = not file.remote or not index.facts.rows
    if compare and index.facts.fingerprint != await to_thread.run_sync(_fingerprint, file):
        raise BadIndex("it is out of date: the shard has other content")
    return index


async def save(file: File, index: Index) -> str:
    """Write the file's sidecar, and return its path or URL."""
    fingerprint = await to_thread.run_sync(_fingerprint, file)
    facts = msgspec.structs.replace(index.facts, fingerprint=fingerprint)
    data = await to_thread.run_sync(dataclasses.replace(index, facts=facts).to_bytes)
    await publish(file, _name(file), data)
    return file.name + SIDECAR_SUFFIX


def _name(file: File) -> str:
    name = posixpath.basename(file.name) + SIDECAR_SUFFIX
    return unquote(name) if file.name.startswith(("http://", "https://")) else name


def _fingerprint(file: File) -> str:
    """Hash evenly spread probes, from the first byte to the last. They cover a small file."""
    length = min(_PROBE_BYTES, file.size)
    starts = {(file.size - length) * probe // (_PROBES - 1) for probe in range(_PROBES)}
    probes = b"".join(file.read(start, length) for start in sorted(starts))
    return hashlib.sha256(probes).hexdigest()[:32]
