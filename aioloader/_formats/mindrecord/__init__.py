"""MindRecord, the sharded record format of MindSpore."""

from aioloader._formats.mindrecord.schema import Field
from aioloader._formats.mindrecord.source import MindRecordSource

__all__ = ["Field", "MindRecordSource"]
