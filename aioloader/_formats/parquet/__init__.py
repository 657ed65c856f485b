"""Parquet files. pyarrow decodes a row group once, into records that can be read at random."""

from aioloader._formats.parquet.source import ParquetSource

__all__ = ["ParquetSource"]
