"""A webhook receiver on loopback. Like Discord, it refuses a `content` of over 2,000 characters."""

import json
import socket
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.support.daemon import DEADLINE, wait_until

ALWAYS_DOWN = [(503, {})] * 1000
"""Answers that outlast the retries, however slowly a test goes on."""


class Post(NamedTuple):
    body: dict
    headers: dict
    query: str


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.posts = defaultdict(list)
        """By path, without its slash. Those that were refused count too."""
        self.answers = defaultdict(list)
        """By path: the statuses and headers of its next answers."""
        self._open = set()

    def process_request(self, request, client_address):
        self._open.add(request)
        super().process_request(request, client_address)

    def close_request(self, request):
        super().close_request(request)
        self._open.discard(request)

    def settle(self):
        """Wait until every connection so far has been dealt with. They are accepted in order, so ours is the last."""
        with socket.create_connection(self.server_address, DEADLINE) as last:
            last.shutdown(socket.SHUT_WR)
            last.recv(1)
        wait_until(lambda: not self._open)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        path, _, query = self.path[1:].partition("?")
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        status, headers = self.server.answers[path].pop(0) if self.server.answers[path] else (200, {})
        self.server.posts[path].append(Post(body, dict(self.headers), query))
        self.send_response(400 if len(body.get("content", "")) > 2000 else status)
        for name, value in {"content-length": "0", **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def receiving():
    with Receiver() as receiver:
        threading.Thread(target=receiver.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield receiver
        finally:
            receiver.shutdown()
