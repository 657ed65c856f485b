"""Parquet files. pyarrow decodes a row group once, into records that can be read at random."""
