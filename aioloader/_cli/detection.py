"""Telling a file's format from its name, or else from its first bytes."""

import re

from aioloader._formats.registry import FORMATS, HEAD_BYTES, has_suffix
from aioloader._formats.sequential.decoding import Decoder
from aioloader._storage.protocol import File

READABLE = tuple(FORMATS)
CONVERTIBLE = (*READABLE, "csv", "images")
SUFFIXES = {name: format.suffixes for name, format in FORMATS.items()} | {"csv": "csv|tsv"}

_STEP_BYTES = 64 << 10


def format_by_name(name: str) -> str | None:
    return next((format for format in SUFFIXES if has_suffix(name, SUFFIXES[format])), None)


def format_by_content(file: File) -> str | None:
    head = _head(file)
    for format in FORMATS.values():
        if format.recognises(head):
            return format.name
    return "csv" if b"\0" not in head and re.search(rb"[,;\t|]", head) else None


def _head(file: File) -> bytes:
    """Return the first bytes, decompressed. Some formats give none before a whole block."""
    decoder, head = Decoder(file.name, file.size, text=True), b""
    for start in range(0, file.size, _STEP_BYTES):
        for piece in decoder.feed(file.read(start, min(_STEP_BYTES, file.size - start))):
            head += piece
            if len(head) >= HEAD_BYTES:
                return head[:HEAD_BYTES]
    return head + b"".join(decoder.finish())
