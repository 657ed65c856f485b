"""A set of files of which some are local and some remote."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

import numpy as np

from aioloader._base.arrays import Bytes, Indices
from aioloader._storage.local.file import LocalFile
from aioloader._storage.local.fileset import LocalSet
from aioloader._storage.protocol import File, FileSet, Spans
from aioloader._storage.remote.file import RemoteFile, RemoteSet
from aioloader._storage.spans import scatter


def fileset(files: Sequence[File]) -> FileSet:
    local = [file for file in files if isinstance(file, LocalFile)]
    remote = [file for file in files if isinstance(file, RemoteFile)]
    if len(local) + len(remote) != len(files):
        raise TypeError("A file set is made of the files that Storage.find returns.")
    if not remote:
        return LocalSet(local)
    return MixedSet(files, LocalSet(local), RemoteSet(remote)) if local else RemoteSet(remote)


class MixedSet:
    """A ``FileSet`` that passes each range to the local or the remote set that has its file."""

    def __init__(self, files: Sequence[File], local: FileSet, remote: FileSet) -> None:
        self.files = tuple(files)
        self._sets = {False: local, True: remote}
        self._is_remote = np.array([file.remote for file in files])
        ranks = np.cumsum(self._is_remote), np.cumsum(~self._is_remote)
        self._numbers = np.where(self._is_remote, *ranks) - 1

    def hold(self, spans: Spans) -> AbstractAsyncContextManager[object]:
        return self._sets[True].hold(self._share(spans, remote=True)[1])

    def read(self, spans: Spans) -> list[bytes]:
        parts = [b""] * len(spans.file)
        for remote, files in self._sets.items():
            rows, share = self._share(spans, remote=remote)
            scatter(parts, rows.tolist(), files.read(share))
        return parts

    def join(self, spans: Spans) -> Bytes:
        return np.frombuffer(bytearray().join(self.read(spans)), np.uint8)

    def gather(self, file: Indices, start: Indices, out: Bytes) -> None:
        out[...] = self.join(Spans(file, start, np.full(len(file), out.shape[1]))).reshape(
            out.shape
        )

    def _share(self, spans: Spans, *, remote: bool) -> tuple[Indices, Spans]:
        rows = np.flatnonzero(self._is_remote[spans.file] == remote)
        return rows, Spans(self._numbers[spans.file[rows]], spans.start[rows], spans.length[rows])
