"""A loopback HTTP server over a folder, with ranges, ETags, a request log and injected faults.

with Server(tmp_path, latency=0.02, rate=25e6) as server:
    server.inject(503, times=2)
    data = aioloader.read_tar(server.url("shard-{0..3}.tar"))
    ...
    assert server.bytes_sent < 2 * size
"""

import contextlib
import os
import re
import socket
import threading
import time
from dataclasses import dataclass, field
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import unquote, urlsplit

_PIECE_BYTES = 256 << 10


@dataclass
class Request:
    method: str
    path: str
    """The file's name in the folder."""
    query: str
    headers: dict = field(default_factory=dict)
    status: int = 0
    start: int = 0
    length: int = 0
    """The size of the body that the reply promised."""
    hangups: int = 0
    """How many connections had ended before it."""


class Server:
    """Serves ``root`` until closed. Its attributes may be changed while it runs.

    ``latency`` is in seconds a request, and ``rate`` in bytes a second for each connection.
    ``etags`` is ``"strong"``, ``"weak"`` or ``None``. With ``signature``, a request whose query
    lacks that text gets a 403 that quotes the query. Clearing the event ``gate`` holds back
    the second half of every body. ``route`` is called with each ``Request``, and may return a
    reply as ``(status, headers, body)``, or the path of the file to serve in its place.
    """

    def __init__(self, root, *, latency=0.0, rate=None, ranges=True, etags="strong", signature=""):
        self.root = Path(root)
        self.latency, self.rate = latency, rate
        self.ranges, self.etags, self.signature = ranges, etags, signature
        self.route = lambda request: None
        self.requests: list[Request] = []
        self.peak_in_flight = 0
        self.gate = threading.Event()
        self.gate.set()
        self._in_flight = self._hangups = 0
        self._faults = []
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._connections = []
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port = self._listener.getsockname()[1]
        self._acceptor = threading.Thread(target=self._accept, name="test-server", daemon=True)
        self._acceptor.start()

    def url(self, name=""):
        return f"http://127.0.0.1:{self.port}/{name}"

    @property
    def bytes_sent(self):
        """The bytes of files that replies have promised so far."""
        return sum(request.length for request in self.requests)

    @property
    def connections(self):
        return len(self._connections)

    def inject(self, fault, *, times=1, path=None):
        """Spoil the next requests, or those for one file.

        ``fault`` is a status code, ``"drop"`` (no reply), ``"cut"`` (half a body) or ``"stall"``
        (half a body, then silence). ``times`` may be ``math.inf``.
        """
        with self._changed:
            self._faults.append([fault, times, path])

    def heal(self):
        with self._changed:
            self._faults.clear()

    def wait_for(self, condition, timeout=30):
        """Block until ``condition()``, which is tried again at each request."""
        with self._changed:
            assert self._changed.wait_for(condition, timeout), "The server waited in vain."

    def hung_up(self, timeout=10):
        """Wait for the clients to close every connection, and tell whether they did."""
        for _, thread in self._connections:
            thread.join(timeout)
            if thread.is_alive():
                return False
        return True

    def close(self):
        if self._closing.is_set():
            return
        self._closing.set()
        self.gate.set()
        socket.create_connection(("127.0.0.1", self.port)).close()
        self._acceptor.join()
        self._listener.close()
        for connection, thread in self._connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _accept(self):
        while True:
            connection, address = self._listener.accept()
            if self._closing.is_set():
                connection.close()
                return
            thread = threading.Thread(
                target=self._serve, args=(connection, address), name="test-server", daemon=True
            )
            self._connections.append((connection, thread))
            thread.start()

    def _serve(self, connection, address):
        with connection, contextlib.suppress(OSError):
            _Handler(connection, address, self)
        with self._changed:
            self._hangups += 1

    def _take_fault(self, path):
        with self._changed:
            for entry in self._faults:
                if entry[1] > 0 and entry[2] in (None, path):
                    entry[1] -= 1
                    return entry[0]
        return None

    def _count(self, step):
        with self._changed:
            self._in_flight += step
            self.peak_in_flight = max(self.peak_in_flight, self._in_flight)

    def _record(self, request):
        with self._changed:
            request.hangups = self._hangups
            self.requests.append(request)
            self._changed.notify_all()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        self.entry = Request(self.command, unquote(url.path).lstrip("/"), url.query)
        self.entry.headers = {name.lower(): value for name, value in self.headers.items()}
        # Counted only until the reply starts, so that a client's next request never overlaps it.
        server._count(1)
        server._closing.wait(server.latency)
        server._count(-1)
        fault = server._take_fault(self.entry.path)
        routed = server.route(self.entry)
        path = routed if isinstance(routed, Path) else server.root / self.entry.path
        if fault == "drop":
            server._record(self.entry)
            self.close_connection = True
        elif isinstance(fault, int):
            self._refuse(fault)
        elif isinstance(routed, tuple):
            self._reply(*routed)
        elif server.signature not in url.query:
            self._refuse(403)
        elif ".." in path.parts or not path.is_file():
            self._refuse(404)
        else:
            with path.open("rb") as file:
                self._send_file(file, fault)

    do_HEAD = do_POST = do_PUT = do_GET

    def _refuse(self, status):
        self._reply(status, {}, f"Refused: {self.path}".encode())

    def _reply(self, status, headers, body=b""):
        self._send_head(status, {"Content-Length": len(body)} | headers)
        if self.command != "HEAD":
            self.wfile.write(body)

    def _send_head(self, status, headers):
        self.entry.status = status
        self.server._record(self.entry)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _send_file(self, file, fault):
        server, status = self.server, os.fstat(file.fileno())
        size, start, stop, code = status.st_size, 0, status.st_size, 200
        headers = {"Last-Modified": formatdate(status.st_mtime, usegmt=True)}
        if server.etags:
            etag = f'"{size:x}-{status.st_mtime_ns:x}"'
            headers["ETag"] = etag if server.etags == "strong" else f"W/{etag}"
            wanted = self.headers["If-Match"]
            if wanted and (wanted != etag or server.etags == "weak"):
                return self._refuse(412)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if asked and server.ranges:
            start, stop, code = int(asked[1]), min(size, int(asked[2] or size) + 1), 206
            if start >= size:
                return self._refuse(416)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        if self.command == "GET":
            self.entry.start, self.entry.length = start, stop - start
        self._send_head(code, headers | {"Content-Length": stop - start})
        return self._send_body(file, start, self.entry.length, fault)

    def _send_body(self, file, start, length, fault):
        self._send_paced(file, start, length // 2)
        if fault == "stall":
            self.connection.recv(1)  # Until the client hangs up.
        if fault:
            self.close_connection = True
            return
        self.server.gate.wait()
        self._send_paced(file, start + length // 2, length - length // 2)

    def _send_paced(self, file, start, length):
        rate, began = self.server.rate, time.monotonic()
        for done in range(0, length, _PIECE_BYTES):
            count = min(_PIECE_BYTES, length - done)
            if rate:
                time.sleep(max(0, began + (done + count) / rate - time.monotonic()))
            self.connection.sendfile(file, start + done, count)

    def log_message(self, *_):
        pass
