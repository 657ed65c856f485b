"""Finding out what one token file holds, from its header, its index or the user's arguments."""

import posixpath
import struct
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.errors import DataError, printable
from aioloader._formats import npy
from aioloader._formats.tokens import megatron
from aioloader._storage.protocol import File
from aioloader._storage.storage import Storage

INDEX_SUFFIX = ".idx"

_PACKED = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip"}
_PACKED_SUFFIXES = (".gz", ".zst", ".zstd", ".zip", ".npz")


# llm.c, and the nanoGPT variants that followed it, put a header of 256 little-endian int32 before
# a file's tokens: a magic number, a version, the count of tokens, and zeros.
_LLMC_HEADER_BYTES = 1024
_LLMC_FIELDS = struct.Struct("<III")

_LLMC_DTYPES: dict[int, np.dtype[Any]] = {20240520: np.dtype("<u2"), 20240801: np.dtype("<u4")}
"""By magic number: GPT-2's tokens, and Llama 3's."""
_LLMC_EVALUATION_MAGIC = 20240522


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
    """Read a file's header and index, and check that they fit it, each other and ``options``."""
    head = await file.aread(0, min(file.size, _LLMC_FIELDS.size))
    _refuse_compressed(file, head)
    header = await _own_header(file, head, options)
    dtype, offset = header or (options.dtype, options.offset)
    documents = None
    if options.length is None or header is None:
        # With both dtype and length, an index is only a check on them.
        is_needed = options.length is None or dtype is None
        index = await _open_index(file, options, storage, is_needed)
        if index is not None:
            dtype = _agreed(dtype, index.header.dtype, index.name)
            size = offset + await index.token_bytes()
            if size != file.size:
                raise DataError(
                    f"{file.name} has {file.size:,} bytes, but {index.name} calls for {size:,}. "
                    "One of them is cut short or damaged, or they were not written together."
                )
            if options.length is None:
                documents = await index.documents()
    assert dtype is not None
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


async def _own_header(
    file: File, head: bytes, options: TokenOptions
) -> tuple[np.dtype[Any], int] | None:
    """Return the dtype and the offset that the file itself gives, if it has a header."""
    if head.startswith(npy.MAGIC):
        kind = "a .npy"
        dtype, offset = await _describe_npy(file)
    else:
        kind = "an llm.c"
        stored = _llmc_dtype(file, head, options.dtype)
        if stored is None:
            return None
        dtype, offset = stored, _LLMC_HEADER_BYTES
    if options.offset not in (0, offset):
        raise ValueError(
            f"{printable(file.name)} is {kind} file, with its own header. Leave out offset."
        )
    return _agreed(options.dtype, dtype, file.name), offset


async def _describe_npy(file: File) -> tuple[np.dtype[Any], int]:
    header = await npy.read_header(file)
    if len(header.shape) != 1 or header.dtype.kind not in "iu":
        raise DataError(
            f"{file.name} holds {header.dtype} of shape {header.shape}, but tokens are integers "
            "along one axis. Use read_npy to read its rows."
        )
    return header.dtype, header.offset


def _agreed(given: np.dtype[Any] | None, stored: np.dtype[Any], name: str) -> np.dtype[Any]:
    if given is not None and given.newbyteorder("=") != stored.newbyteorder("="):
        raise ValueError(
            f"{printable(name)} says that the tokens are stored as {stored}, not {given}. "
            "Leave out dtype."
        )
    return stored


async def _open_index(
    file: File, options: TokenOptions, storage: Storage, is_needed: bool
) -> megatron.Index | None:
    """Return the index beside a file. Unless it ``is_needed``, it may be absent or foreign."""
    name = posixpath.splitext(file.name)[0] + INDEX_SUFFIX
    base = posixpath.basename(name)
    base = unquote(base) if name.startswith(("http://", "https://")) else base
    try:
        # Documents need all of an index, and rows only a few of its bytes.
        whole = await storage.read_small_beside(file, base) if options.length is None else None
        content = await storage.find_beside(file, base) if whole is None else whole
    except (FileNotFoundError, PermissionError) as error:  # S3 may answer 403 for a missing key.
        if not is_needed:
            return None
        if options.length is None:
            missing, way_out = "where its documents end", "length= to read rows of that many tokens"
        else:
            missing, way_out = "how its tokens are stored", 'dtype=, such as "uint16"'
        raise ValueError(
            f"{printable(file.name)} does not say {missing}, and there is no readable index "
            f"{printable(name)}. Pass {way_out}."
        ) from error
    try:
        return await megatron.Index.open(content, name)
    except megatron.UnknownIndexError:
        if is_needed:
            raise
        return None


def _llmc_dtype(file: File, head: bytes, given: np.dtype[Any] | None) -> np.dtype[Any] | None:
    """Return the dtype of a file that starts with llm.c's header, and otherwise ``None``."""
    if len(head) < _LLMC_FIELDS.size:
        return None
    magic, _, tokens = _LLMC_FIELDS.unpack_from(head)
    if magic == _LLMC_EVALUATION_MAGIC:
        raise DataError(
            f"{file.name} holds llm.c's multiple-choice examples, and not a run of tokens."
        )
    if magic not in _LLMC_DTYPES:
        return None
    dtype = _LLMC_DTYPES[magic]
    # Some forks keep GPT-2's magic number for wider tokens, which the file's size then confirms.
    is_wide = file.size == _LLMC_HEADER_BYTES + 4 * tokens
    if given is not None and given.itemsize == 4 and is_wide:
        return given.newbyteorder("<")
    size = _LLMC_HEADER_BYTES + tokens * dtype.itemsize
    if file.size != size:
        raise DataError(
            f"{file.name} has {file.size:,} bytes, but its llm.c header calls for {size:,}, with "
            f"{tokens:,} {dtype} tokens. Copy it again, or pass dtype= if its tokens are wider."
        )
    return dtype
