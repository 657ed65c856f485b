"""The block cache on local disk."""

import os


class Cache:
    def __init__(self, path: str | os.PathLike[str], max_bytes: int) -> None:
        self.path = os.path.abspath(path)
        self.max_bytes = max_bytes
