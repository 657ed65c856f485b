"""Telling a file's format from its name, or else from its first bytes."""

import re

from aioloader._formats.decoding import as_text, plain_head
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
    text = as_text(head)
    # Binary data may pass for UTF-16, but then it seldom starts with a line of printable text.
    first_line = text.partition("\n")[0].replace("\t", " ").rstrip("\r")
    is_text = b"\0" not in head or ("\0" not in text and first_line.isprintable())
    return "csv" if is_text and re.search(r"[,;\t|]", text) else None
