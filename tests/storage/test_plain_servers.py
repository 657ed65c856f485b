"""Web servers that are less able than an object store."""

import contextlib
import io
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import aioloader as al

ROWS = np.arange(100_000).reshape(100, -1)


class Handler(BaseHTTPRequestHandler):
    """Sends one file with no ETag and no date. The path names its other shortcoming."""

    def do_GET(self):
        habit, file = self.path.strip("/"), io.BytesIO()
        np.save(file, ROWS)
        if habit in ("redirect", "circle"):
            return self.reply(302, {"Location": "/no-head" if habit == "redirect" else self.path})
        if habit == "no-head" and self.command == "HEAD":
            return self.reply(405, {})
        if habit == "token" and self.headers["Authorization"] != "Bearer open-sesame":
            return self.reply(401, {})
        body, status, headers = file.getvalue(), 200, {}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            headers["Content-Range"] = f"bytes {asked[1]}-{asked[2]}/{len(body)}"
            body, status = body[int(asked[1]) : int(asked[2]) + 1], 206
        if habit != "no-length":
            headers["Content-Length"] = str(len(body))
        return self.reply(status, headers, body)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.parametrize("habit", ["plain", "no-head", "redirect"])
@pytest.mark.parametrize("options", [{}, {"headers": {"X-Key": "dummy"}}])  # Two different clients.
def test_it_is_read(site, habit, options):
    assert (al.read_npy(site + habit, storage_options=options)[99] == ROWS[99]).all()


@pytest.mark.parametrize(
    ("habit", "words"),
    [("no-length", "sends no Content-Length.*download it"), ("circle", "redirects too many")],
)
def test_it_is_refused_in_plain_words(site, habit, words):
    with pytest.raises(OSError, match=f"{habit}: the server {words}"):
        len(al.read_npy(site + habit))


def test_headers_are_sent_and_timeouts_may_be_seconds(site):
    options = {"headers": {"Authorization": "Bearer open-sesame"}, "timeout": 30.5}
    assert len(al.read_npy(site + "token", storage_options=options)) == len(ROWS)
    with pytest.raises(PermissionError):
        len(al.read_npy(site + "token"))
