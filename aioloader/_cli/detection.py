"""Telling a file's format from its name, or else from its first bytes."""

import codecs
import re

from aioloader._formats.mindrecord.encryption import is_encrypted
from aioloader._formats.sequential.decoding import Decoder
from aioloader._storage.protocol import File

READABLE = ("mindrecord", "tar", "jsonl", "parquet", "npy")
CONVERTIBLE = (*READABLE, "csv", "images")

_SUFFIX = re.compile(
    r"\.(?:(?P<mindrecord>mindrecord[\d_*?-]*)|(?P<tar>tar|tgz)|(?P<jsonl>jsonl|ndjson)"
    r"|(?P<parquet>parquet)|(?P<npy>npy)|(?P<csv>csv|tsv))(?:\.(?:gz|bz2|xz|zst))?$",
    re.IGNORECASE,
)
_HEAD_BYTES = 512
_STEP_BYTES = 64 << 10


def format_by_name(name: str) -> str | None:
    match = _SUFFIX.search(name)
    return match.lastgroup if match else None


def format_by_content(file: File) -> str | None:
    head = _head(file)
    if is_encrypted(head) or (head[4:9] == b"\0\0\0\0{"):
        return "mindrecord"
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head[257:262] == b"ustar":
        return "tar"
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if text.startswith((b"{", b"[")):
        return "jsonl"
    return "csv" if b"\0" not in text and re.search(rb"[,;\t|]", text) else None


def _head(file: File) -> bytes:
    """Return the first bytes, decompressed. Some formats give none before a whole block."""
    decoder, head = Decoder(file.name, file.size, text=True), b""
    for start in range(0, file.size, _STEP_BYTES):
        for piece in decoder.feed(file.read(start, min(_STEP_BYTES, file.size - start))):
            head += piece
            if len(head) >= _HEAD_BYTES:
                return head[:_HEAD_BYTES]
    return head + b"".join(decoder.finish())
