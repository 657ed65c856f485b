"""The table of file formats, from which the readers, the command line and manifests work."""

import codecs
import importlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from aioloader._formats.lazy import Lazy

SIDECAR_SUFFIX = ".aioidx"
MANIFEST_SUFFIX = ".aiomanifest"
COMPRESSION_SUFFIXES = "gz|bz2|xz|zstd?"

HEAD_BYTES = 512
"""How many of a file's first bytes, decompressed, are enough to recognise its format."""


@dataclass(frozen=True)
class Format:
    """Describes one format without importing it."""

    name: str
    """The value of ``--format``, and the name of its module in this package."""
    source: str
    """The name of its ``Source`` class, which is called with ``(files, columns, storage)``."""
    suffixes: str
    """A regular expression for what follows the dot in its files' names."""
    recognises: Callable[[bytes], bool]
    """Tells from ``HEAD_BYTES`` whether a file is of this format."""
    stream: str = ""
    """The name of its ``SequentialStream`` class, if it can be read with no index."""
    index: Literal["sidecar", "database"] | None = None
    """What ``aioloader index`` writes beside each file."""
    has_schema: bool = True
    """Whether the files of one dataset must agree on their columns."""
    takes_key: bool = False
    """Whether its files may be encrypted, so that its source takes a ``key``."""

    def source_class(self) -> Any:
        return getattr(importlib.import_module(f"aioloader._formats.{self.name}"), self.source)

    def lazy_source(self, files: Any, *arguments: Any, **options: Any) -> Lazy:
        """Name the source of these files, or of the set that a manifest among them lists."""
        if (manifest := manifest_among(files)) is None:
            return Lazy(self.name, self.source, files, *arguments, **options)
        return Lazy(
            "manifest.source", "ManifestSource", manifest, *arguments, format=self.name, **options
        )


def _is_mindrecord(head: bytes) -> bool:
    from aioloader._formats.mindrecord.encryption import is_encrypted

    return is_encrypted(head) or head[4:9] == b"\0\0\0\0{"


def _is_json(head: bytes) -> bool:
    return head.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"["))


# A file is of the first format that recognises it, so the loosest test comes last.
_FORMATS = (
    Format(
        "mindrecord",
        "MindRecordSource",
        r"mindrecord[\d_*?-]*",
        _is_mindrecord,
        index="database",
        takes_key=True,
    ),
    Format("parquet", "ParquetSource", "parquet|parq|pq", lambda head: head[:4] == b"PAR1"),
    Format("npy", "NpySource", "npy", lambda head: head[:6] == b"\x93NUMPY"),
    Format(
        "tar",
        "TarSource",
        "tar|tgz",
        lambda head: head[257:262] == b"ustar",
        stream="TarStream",
        index="sidecar",
        has_schema=False,
    ),
    Format(
        "jsonl",
        "JsonlSource",
        "jsonl|ndjson",
        _is_json,
        stream="JsonlStream",
        index="sidecar",
        has_schema=False,
    ),
)
FORMATS = {format.name: format for format in _FORMATS}


def manifest_among(files: Any) -> str | None:
    """Return the path or URL in a ``files`` argument if it is one manifest's, and nothing else."""
    only = files[0] if isinstance(files, list) and len(files) == 1 else files
    if not isinstance(only, str | bytes | os.PathLike):
        return None
    text = os.fsdecode(only)
    path = text.partition("?")[0] if text.lower().startswith(("http://", "https://")) else text
    return text if path.endswith(MANIFEST_SUFFIX) else None


def has_suffix(name: str, suffixes: str) -> bool:
    """Return whether a file's name ends with one of these suffixes, compressed or not."""
    pattern = rf"\.(?:{suffixes})(?:\.(?:{COMPRESSION_SUFFIXES}))?$"
    return bool(re.search(pattern, name, re.IGNORECASE))
