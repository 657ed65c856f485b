"""Messages over a child's socket: a job's number, a length, and that many bytes."""

import asyncio
import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import IO

_HEADER = struct.Struct("<qQ")
_CHUNK = 256 << 10


def frame(job: int, body: bytes) -> bytes:
    return _HEADER.pack(job, len(body)) + body


def read_frame(file: IO[bytes]) -> tuple[int, bytes] | None:
    """Block for the next message, or return ``None`` once the other end has gone."""
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size:
        return None
    job, length = _HEADER.unpack(header)
    body = file.read(length)
    return (job, body) if len(body) == length else None


class Channel:
    """The parent's end of a child's socket. It runs on the current loop, and never blocks."""

    def __init__(
        self,
        end: socket.socket,
        receive: Callable[[int, bytes], None],
        hung_up: Callable[[], None] = lambda: None,
    ) -> None:
        self._socket = end
        self._receive = receive
        self._hung_up = hung_up
        self._loop = asyncio.get_running_loop()
        self._incoming = bytearray()
        self._outgoing: deque[memoryview] = deque()
        end.setblocking(False)
        self._loop.add_reader(end.fileno(), self._read)

    def send(self, job: int, body: Sequence[bytes]) -> None:
        """Send a message that is in pieces. Large ones are not copied."""
        idle, length = not self._outgoing, sum(map(len, body))
        pieces = [_HEADER.pack(job, length), *body]
        self._outgoing += map(memoryview, pieces if length > _CHUNK else [b"".join(pieces)])
        if idle and not self._write():
            self._loop.add_writer(self._socket.fileno(), self._resume)

    def poll(self) -> None:
        """Send and receive what can be now, without the loop."""
        if self._socket.fileno() >= 0:
            self._write()
            self._read()

    def close(self) -> None:
        if self._socket.fileno() < 0:
            return
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()

    def _resume(self) -> None:
        if self._write():
            self._loop.remove_writer(self._socket.fileno())

    def _write(self) -> bool:
        """Send what the socket takes, and tell whether that was all."""
        while self._outgoing:
            try:
                sent = self._socket.send(self._outgoing[0], socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return False
            except OSError:
                self._outgoing.clear()
                break
            rest = self._outgoing.popleft()[sent:]
            if rest:
                self._outgoing.appendleft(rest)
        return True

    def _read(self) -> None:
        try:
            chunk = self._socket.recv(_CHUNK)
        except BlockingIOError:
            return
        except OSError:
            chunk = b""
        if not chunk:
            self._loop.remove_reader(self._socket.fileno())
            self._hung_up()
        incoming = self._incoming
        incoming += chunk
        while len(incoming) >= _HEADER.size:
            job, length = _HEADER.unpack_from(incoming)
            end = _HEADER.size + length
            if len(incoming) < end:
                return
            body = bytes(memoryview(incoming)[_HEADER.size : end])
            del incoming[:end]
            self._receive(job, body)
