"""MindRecord, the sharded record format of MindSpore."""

import importlib
from typing import TYPE_CHECKING

from aioloader._formats.mindrecord.header import Field
from aioloader._formats.mindrecord.node import MindRecordNode

if TYPE_CHECKING:
    from aioloader._formats.mindrecord.database import rebuild_index
    from aioloader._formats.mindrecord.writer import MindRecordWriter, SetWriter
else:
    _WRITING = {"MindRecordWriter": "writer", "SetWriter": "writer", "rebuild_index": "database"}

    def __getattr__(name: str) -> object:
        """Import the writing side on use, since every pool of readers imports this package."""
        if name not in _WRITING:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_WRITING[name]}"), name)


__all__ = ["Field", "MindRecordNode", "MindRecordWriter", "SetWriter", "rebuild_index"]
