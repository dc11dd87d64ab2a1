"""A web server on loopback whose answers come from a function: `with Site(answer) as site: site.url, site.requests`.

`answer(request)` returns a status and a body (JSON, bytes or None), and perhaps headers. If it raises, as on a failed
assertion, the client gets a 500 and the test fails when the site closes.
"""

import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: dict  # of lists
    headers: dict  # with names in lower case
    content: bytes

    @property
    def json(self):
        return json.loads(self.content)


class Site:
    def __init__(self, answer):
        self.answer, self.requests, self.errors = answer, [], []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.site = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        if self.errors:
            raise self.errors[0]


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        site, url = self.server.site, urlsplit(self.path)
        content = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, url.path, parse_qs(url.query), headers, content)
        site.requests.append(request)
        try:
            status, body, *extra = site.answer(request)
        except Exception as error:
            site.errors.append(error)
            status, body, extra = 500, None, []
        body = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
        try:
            self.send_response(status)
            for name, value in {
                "Content-Type": "application/json",
                "Content-Length": len(body),
                **dict(*extra),
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)
        except ConnectionError:  # the client gave up
            pass

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def log_message(self, *_):
        pass
