"""Bytes: local files, object stores and the block cache. It knows no format."""

from aioloader._storage.cache import Cache
from aioloader._storage.derived import Derived
from aioloader._storage.lanes import current_lane
from aioloader._storage.leash import run_leashed
from aioloader._storage.patterns import Files, is_literal
from aioloader._storage.protocol import File, FileSet, Spans
from aioloader._storage.storage import Storage, publish

__all__ = [
    "Cache",
    "Derived",
    "File",
    "FileSet",
    "Files",
    "Spans",
    "Storage",
    "current_lane",
    "is_literal",
    "publish",
    "run_leashed",
]
