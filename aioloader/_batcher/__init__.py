"""Answering a service's requests in batches."""

from aioloader._batcher.batcher import Batcher

__all__ = ["Batcher"]
