"""The courier's process: ranges of objects, streamed into drafts in the cache.

It tries each errand once, on a thread of its own. Retrying, and wording errors, are the parent's.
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
from typing import NamedTuple

from aioloader._base.channel import frame, read_frame
from aioloader._storage import entries
from aioloader._storage.stores import Stamp, StoreSpec

_CHUNK_BYTES = 64 << 10
"""Small enough to be written while it is still in the processor's cache."""

_WATCH_SECONDS = 0.5


class Errand(NamedTuple):
    spec: StoreSpec
    key: str
    stamp: Stamp
    start: int
    length: int
    draft: str


def main(socket_fd: str, parent: str) -> None:
    """Run errands until the parent hangs up or dies. An empty message is echoed."""
    channel, sending = socket.socket(fileno=int(socket_fd)), threading.Lock()

    def answer(number: int, body: bytes) -> None:
        reply = b""
        try:
            reply = body and pickle.dumps(_run(pickle.loads(body)))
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


def _run(errand: Errand) -> bool | Exception:
    """Return whether the entry is now whole, or the error that obstore raised."""
    try:
        fd = os.open(errand.draft, os.O_WRONLY)
    except OSError:
        return False
    try:
        fits = os.fstat(fd).st_size == errand.length + entries.OVERHEAD
        return fits and _stream(errand, fd)
    except OSError:
        return False
    except Exception as error:
        # A download takes two descriptors here, and one in the parent.
        return False if os.strerror(errno.EMFILE) in str(error) else error
    finally:
        os.close(fd)


def _stream(errand: Errand, fd: int) -> bool:
    spec, key, stamp, start, length, _ = errand
    reply, written = spec.store().get(key, options=stamp.asking_for(start, length)), 0
    if Stamp.of(reply.meta) != stamp:
        return False
    for chunk in reply.stream(min_chunk_size=_CHUNK_BYTES):
        if written + len(chunk) > length:
            return False
        entries.write_at(fd, chunk, written)
        written += len(chunk)
    if written == length:
        entries.write_at(fd, entries.trailer(length), length)
    return written == length
