"""A folder served on loopback with an object store's delays: ``python -m benchmarks.server DIR``.

It prints its address, and ends when its input is closed. ``/copy-N/a.tar`` is ``/a.tar`` again.
"""

import contextlib
import os
import re
import subprocess
import sys
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

LATENCY = 0.020
BYTES_PER_SECOND = 25e6
_CHUNK = 256 << 10


@contextlib.contextmanager
def served(workload):
    """Yield the workload, with the ``url`` of a server in another process if it is remote."""
    if not workload.remote:
        yield workload
        return
    command = [sys.executable, "-m", __name__, workload.folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, cwd=Path(__file__).parents[1], **pipes) as server:
        yield replace(workload, url=server.stdout.readline().strip())


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        if body := self._answer():
            self._send_paced(*body)

    def _answer(self):
        """Send the head of the reply, and return the path, start and end of its body."""
        time.sleep(LATENCY)
        if (path := self.server.files.get(re.sub(r"^/copy-\d+", "", self.path))) is None:
            return self._send_head(404, {"Content-Length": 0})
        status = path.stat()
        start, stop = 0, status.st_size
        headers = {
            "Accept-Ranges": "bytes",
            "ETag": f'"{status.st_size:x}-{status.st_mtime_ns:x}"',
            "Last-Modified": self.date_time_string(status.st_mtime),
        }
        if self.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
            return self._send_head(412, {"Content-Length": 0})
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(span[1]), min(int(span[2] or stop) + 1, stop)
            if start >= stop:
                return self._send_head(416, {"Content-Length": 0})
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        self._send_head(206 if span else 200, {**headers, "Content-Length": stop - start})
        return path, start, stop

    def _send_head(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_paced(self, path, start, stop):
        due = time.monotonic()
        with open(path, "rb") as file:
            for offset in range(start, stop, _CHUNK):
                size = min(_CHUNK, stop - offset)
                # A reader that fell behind earns one chunk of credit at most, as on a real link.
                due = max(due + size / BYTES_PER_SECOND, time.monotonic())
                time.sleep(max(due - time.monotonic(), 0))
                while size:  # socket.sendfile would take CPU time from the contenders.
                    sent = os.sendfile(self.connection.fileno(), file.fileno(), offset, size)
                    offset, size = offset + sent, size - sent

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        paths = filter(Path.is_file, root.rglob("*"))
        self.files = {f"/{path.relative_to(root)}": path for path in paths}


if __name__ == "__main__":
    server = Server(Path(sys.argv[1]))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    sys.stdin.read()
