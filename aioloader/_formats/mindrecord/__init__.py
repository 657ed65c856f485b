"""MindRecord, the sharded record format of MindSpore."""

from aioloader._formats.mindrecord.database import rebuild_index
from aioloader._formats.mindrecord.schema import Field
from aioloader._formats.mindrecord.setwriter import SetWriter
from aioloader._formats.mindrecord.source import MindRecordSource
from aioloader._formats.mindrecord.writer import MindRecordWriter

__all__ = ["Field", "MindRecordSource", "MindRecordWriter", "SetWriter", "rebuild_index"]
