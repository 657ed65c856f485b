"""Telling a file's format from its name, or else from its first bytes."""

import re

from aioloader._formats.decoding import plain_head
from aioloader._formats.finding import has_suffix
from aioloader._formats.registry import HEAD_BYTES, recognisable_formats
from aioloader._storage.protocol import File

READABLE = tuple(format.name for format in recognisable_formats())
CONVERTIBLE = (*READABLE, "csv", "images")
SUFFIXES = {format.name: format.suffixes for format in recognisable_formats()} | {"csv": "csv|tsv"}


def format_by_name(name: str) -> str | None:
    return next((format for format in SUFFIXES if has_suffix(name, SUFFIXES[format])), None)


def format_by_content(file: File) -> str | None:
    head = plain_head(file, HEAD_BYTES)
    for format in recognisable_formats():
        if format.recognises is not None and format.recognises(head):
            return format.name
    return "csv" if b"\0" not in head and re.search(rb"[,;\t|]", head) else None
