"""Finding out what one token file holds, from its header, its index or the user's arguments."""

import posixpath
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.deferred import to_thread
from aioloader._base.errors import DataError
from aioloader._formats import npy
from aioloader._formats.tokens import megatron
from aioloader._storage.protocol import File
from aioloader._storage.storage import Storage

INDEX_SUFFIX = ".idx"

_PACKED = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip"}
_PACKED_SUFFIXES = (".gz", ".zst", ".zstd", ".zip", ".npz")


class TokenOptions(NamedTuple):
    """The arguments of ``read_tokens`` that decide what a sample holds."""

    dtype: np.dtype[Any] | None
    length: int | None
    overlap: int
    offset: int


class TokenFile(NamedTuple):
    """Where a file's tokens are."""

    dtype: np.dtype[Any]
    offset: int
    """The bytes before the first token."""
    tokens: int
    documents: Indices | None
    """The token at which each document starts, and ``tokens`` last. ``None`` under ``length``."""


async def describe(file: File, options: TokenOptions, storage: Storage) -> TokenFile:
    """Read a file's header and index, as far as ``options`` need them, and check that they fit."""
    head = await file.aread(0, min(file.size, len(npy.MAGIC)))
    _refuse_compressed(file, head)
    dtype, offset, documents = options.dtype, options.offset, None
    if head == npy.MAGIC:
        dtype, offset = await _describe_npy(file, options)
    if options.length is None or dtype is None:
        name, data = await _read_index(file, options, storage)
        dtype = _agreed(dtype, megatron.parse_header(data, name).dtype, name)
        if options.length is None:
            documents = await to_thread.run_sync(megatron.document_edges, data, name)
            if (size := offset + int(documents[-1]) * dtype.itemsize) != file.size:
                raise DataError(
                    f"{file.name} has {file.size:,} bytes, but {name} calls for {size:,}. One of "
                    "them is cut short or damaged, or they were not written together."
                )
    tokens, rest = divmod(file.size - offset, dtype.itemsize)
    if tokens < 0 or rest:
        raise DataError(
            f"{file.name} has {file.size:,} bytes, which is not offset={offset} and a whole number "
            f"of {dtype} tokens. It is cut short, or dtype or offset is wrong."
        )
    return TokenFile(dtype, offset, tokens, documents)


def _refuse_compressed(file: File, head: bytes) -> None:
    # Any bytes may be tokens, so the name must say so too.
    for magic, kind in _PACKED.items():
        if head.startswith(magic) and file.name.endswith(_PACKED_SUFFIXES):
            raise DataError(f"{file.name} is compressed with {kind}. Unpack it to read its tokens.")


async def _describe_npy(file: File, options: TokenOptions) -> tuple[np.dtype[Any], int]:
    header = await npy.read_header(file)
    if len(header.shape) != 1 or header.dtype.kind not in "iu":
        raise DataError(
            f"{file.name} holds {header.dtype} of shape {header.shape}, but tokens are integers "
            "along one axis. Use read_npy to read its rows."
        )
    if options.offset not in (0, header.offset):
        raise ValueError(f"{file.name} is a .npy file, with its own header. Leave out offset.")
    return _agreed(options.dtype, header.dtype, file.name), header.offset


def _agreed(given: np.dtype[Any] | None, stored: np.dtype[Any], name: str) -> np.dtype[Any]:
    if given is not None and given.newbyteorder("=") != stored.newbyteorder("="):
        raise ValueError(
            f"{name} says that the tokens are stored as {stored}, not {given}. Leave out dtype."
        )
    return stored


async def _read_index(file: File, options: TokenOptions, storage: Storage) -> tuple[str, bytes]:
    """Return the index's full name and its bytes, or under ``length`` only its header's."""
    name = posixpath.splitext(file.name)[0] + INDEX_SUFFIX
    base = posixpath.basename(name)
    base = unquote(base) if name.startswith(("http://", "https://")) else base
    try:
        if options.length is None:
            return name, await storage.read_beside(file, base)
        index = await file.sibling(base)
        return name, await index.aread(0, min(index.size, megatron.HEADER.size))
    except (FileNotFoundError, PermissionError) as error:  # S3 may answer 403 for a missing key.
        missing, way_out = (
            ("where its documents end", "length= to read rows of that many tokens")
            if options.length is None
            else ("how its tokens are stored", 'dtype=, such as "uint16"')
        )
        raise ValueError(
            f"{file.name} does not say {missing}, and there is no readable index {name}. "
            f"Pass {way_out}."
        ) from error
