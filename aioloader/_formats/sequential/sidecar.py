"""An index kept in a file beside its shard."""

import dataclasses
import posixpath
from urllib.parse import unquote

import msgspec
from anyio import to_thread

from aioloader._base.errors import DataError
from aioloader._base.layout import BLOCK_BYTES
from aioloader._formats.common import fingerprint
from aioloader._formats.finding import SIDECAR_SUFFIX
from aioloader._formats.sequential.index import BadIndex, Index, parse_header
from aioloader._formats.sequential.record_format import RecordFormat
from aioloader._storage.protocol import File
from aioloader._storage.storage import Storage, publish


async def load(storage: Storage, file: File, record_format: type[RecordFormat]) -> Index | None:
    """Return the file's sidecar index if there is one. Raise ``BadIndex`` if it does not fit.

    A remote shard is compared by size alone, because a look at its bytes would cost each rank
    a download from every shard. Any other change that moves a row is found when it is read.
    """
    try:
        data = await storage.read_small_beside(file, _name(file))
        if data is None:
            data = await _read_large(file, record_format)
    except (FileNotFoundError, PermissionError):
        # A presigned URL opens one object, and S3 answers 403 for a key that one may not list.
        return None
    except (OSError, DataError) as error:
        raise BadIndex(f"it cannot be read ({str(error).rstrip('.')})") from None
    index = await Index.load(data, record_format, file.size)
    # With no row to read, nothing would show a change later.
    compare = not file.remote or not index.header.rows
    if compare and index.header.fingerprint != await fingerprint(file):
        raise BadIndex("it is out of date: the shard has other content")
    return index


async def save(file: File, index: Index) -> str:
    """Write the file's sidecar, and return its path or URL."""
    header = msgspec.structs.replace(index.header, fingerprint=await fingerprint(file))
    data = await to_thread.run_sync(dataclasses.replace(index, header=header).to_bytes)
    await publish(file, _name(file), data)
    return file.name + SIDECAR_SUFFIX


async def _read_large(file: File, record_format: type[RecordFormat]) -> bytes:
    """Read a large sidecar, but only once its header has accounted for its size."""
    sidecar = await file.sibling(_name(file))
    head = await sidecar.aread(0, min(sidecar.size, BLOCK_BYTES))
    parse_header(head, sidecar.size, record_format, file.size)
    return head + await sidecar.aread(len(head), sidecar.size - len(head))


def _name(file: File) -> str:
    name = posixpath.basename(file.name) + SIDECAR_SUFFIX
    return unquote(name) if file.name.startswith(("http://", "https://")) else name
