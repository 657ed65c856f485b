"""Bytes: local files, object stores and the block cache. It knows no format."""
