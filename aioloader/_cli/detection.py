"""Telling a file's format from its name, or else from its first bytes."""

import re

from aioloader._formats.registry import FORMATS, HEAD_BYTES, has_suffix
from aioloader._formats.sequential.decoding import plain_head
from aioloader._storage.protocol import File

READABLE = tuple(FORMATS)
CONVERTIBLE = (*READABLE, "csv", "images")
SUFFIXES = {name: format.suffixes for name, format in FORMATS.items()} | {"csv": "csv|tsv"}


def format_by_name(name: str) -> str | None:
    return next((format for format in SUFFIXES if has_suffix(name, SUFFIXES[format])), None)


def format_by_content(file: File) -> str | None:
    head = plain_head(file, HEAD_BYTES)
    for format in FORMATS.values():
        if format.recognises(head):
            return format.name
    return "csv" if b"\0" not in head and re.search(rb"[,;\t|]", head) else None
