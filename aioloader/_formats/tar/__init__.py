"""Tar shards, as WebDataset writes them."""

from aioloader._formats.tar.archive import Tar, TarSource, TarStream

__all__ = ["Tar", "TarSource", "TarStream"]
