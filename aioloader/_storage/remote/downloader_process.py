"""The download process: it asks servers about objects, and streams blocks into the cache.

It tries each job once, on a thread of its own. Retrying, and wording errors, are the parent's.
"""

import contextlib
import errno
import gc
import importlib
import os
import pickle
import socket
import threading
import time
from typing import Any, NamedTuple

from aioloader._base.processes import frame, read_frame
from aioloader._storage.cache import entries, pins
from aioloader._storage.remote.stores import ObjectVersion, StoreSpec

_CHUNK_BYTES = 64 << 10
"""Small enough to be written while it is still in the processor's cache."""

_WATCH_SECONDS = 0.5


class VersionRequest(NamedTuple):
    """Returns an object's version, and its body too if that has at most ``most`` bytes."""

    options: dict[str, Any]
    most: int

    def run(self, store: Any, key: str) -> tuple[ObjectVersion, bytes | None]:
        reply = store.get(key, options=self.options)
        version = ObjectVersion.of(reply.meta)
        return version, bytes(reply.bytes()) if version.size <= self.most else None


class FillRequest(NamedTuple):
    """Writes a range of one version as an entry, and returns ``True`` if that worked."""

    placeholder: str
    version: ObjectVersion
    start: int
    length: int

    def run(self, store: Any, key: str) -> bool:
        with contextlib.suppress(OSError), pins.draft_for_parent(self.placeholder) as draft:
            if draft.room == entries.stored_size(self.length):
                options = self.version.asking_for(self.start, self.length)
                if self._write(store.get(key, options=options), draft.writer):
                    draft.publish()
                    return True
        return False

    def _write(self, reply: Any, writer: entries.EntryWriter) -> bool:
        if not self.version.matches(ObjectVersion.of(reply.meta)):
            return False
        for chunk in reply.stream(min_chunk_size=_CHUNK_BYTES):
            if writer.size + len(chunk) > self.length:
                return False
            writer.write(chunk)
        return writer.size == self.length


def main(socket_fd: str, parent: str) -> None:
    """Run jobs until the parent hangs up or dies. An empty message is echoed."""
    channel, sending = socket.socket(fileno=int(socket_fd)), threading.Lock()

    def answer(number: int, body: bytes) -> None:
        reply = b""
        try:
            reply = body and pickle.dumps(_run(*pickle.loads(body)))
        finally:
            with sending, contextlib.suppress(ConnectionError):
                channel.sendall(frame(number, reply))

    def watch() -> None:
        while os.getppid() == int(parent):  # A fork of it may keep the socket open.
            time.sleep(_WATCH_SECONDS)
        os._exit(0)

    try:
        threading.Thread(target=watch).start()
        with contextlib.suppress(ImportError):  # The parent says how to install it.
            importlib.import_module("obstore.store")
        gc.enable()
        incoming = channel.makefile("rb")
        while message := read_frame(incoming):
            threading.Thread(target=answer, args=message).start()
    finally:
        os._exit(0)


def _run(spec: StoreSpec, key: str, job: VersionRequest | FillRequest) -> Any:
    """Return the result, the error that obstore raised, or ``False`` to leave it to the parent."""
    try:
        store = spec.store()
    except BaseException:  # The parent meets the same error, or panic, and words it.
        return False
    try:
        return job.run(store, key)
    except Exception as error:
        # A download takes two descriptors here, and one in the parent.
        return False if os.strerror(errno.EMFILE) in str(error) else error
