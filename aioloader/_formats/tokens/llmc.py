"""The header that llm.c, and the nanoGPT variants that followed it, put before a file's tokens.

It is 256 little-endian ``int32``: a magic number, a version, the count of tokens, and zeros.
"""

import struct
from typing import Any

import numpy as np

from aioloader._base.errors import DataError
from aioloader._storage.protocol import File

HEADER_BYTES = 1024
FIELDS = struct.Struct("<III")

_DTYPES: dict[int, np.dtype[Any]] = {20240520: np.dtype("<u2"), 20240801: np.dtype("<u4")}
"""By magic number: GPT-2's tokens, and Llama 3's."""
_EVALUATION_MAGIC = 20240522


def stored_dtype(file: File, head: bytes, given: np.dtype[Any] | None) -> np.dtype[Any] | None:
    """Return the dtype of a file that starts with this header, or ``None`` for any other file."""
    if len(head) < FIELDS.size:
        return None
    magic, _, tokens = FIELDS.unpack_from(head)
    if magic == _EVALUATION_MAGIC:
        raise DataError(
            f"{file.name} holds llm.c's multiple-choice examples, and not a run of tokens."
        )
    if magic not in _DTYPES:
        return None
    dtype = _DTYPES[magic]
    # Some forks keep GPT-2's magic number for wider tokens, which the file's size then confirms.
    is_wide = file.size == HEADER_BYTES + 4 * tokens
    if given is not None and given.itemsize == 4 and is_wide:
        return given.newbyteorder("<")
    if file.size != (size := HEADER_BYTES + tokens * dtype.itemsize):
        raise DataError(
            f"{file.name} has {file.size:,} bytes, but its llm.c header calls for {size:,}, with "
            f"{tokens:,} {dtype} tokens. Copy it again, or pass dtype= if its tokens are wider."
        )
    return dtype
