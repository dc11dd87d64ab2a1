import json
import threading
from collections import defaultdict, namedtuple
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.protocols.a2a.client import MANIFEST, connect, unique
from tests.support.daemon import DEADLINE, Daemon, write_manifest

ReceivedRequest = namedtuple("ReceivedRequest", "headers body")


class WebhookServer(ThreadingHTTPServer):
    """A caller's own server on loopback, which receives notifications and serves a file."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.requests = defaultdict(list)
        self.statuses = {}
        self.gates = {}

    def new_url(self, *statuses, gate=None):
        """A new URL. It answers with these statuses and then with 200, once the `gate` is set."""
        url = f"http://127.0.0.1:{self.server_port}/{unique()}"
        self.statuses[url], self.gates[url] = list(statuses), gate
        return url


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        url = f"http://127.0.0.1:{self.server.server_port}{self.path}"
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.requests[url].append(ReceivedRequest(self.headers, body and json.loads(body)))
        if gate := self.server.gates.get(url):
            gate.wait(DEADLINE)
        statuses = self.server.statuses.get(url)
        with suppress(ConnectionError):
            self.send_response(statuses.pop(0) if statuses else 200)
            self.send_header("location", f"{url}/moved")
            self.send_header("content-type", "image/png")
            self.end_headers()
            self.wfile.write(b"pixels")

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture(scope="package")
def webhooks():
    with WebhookServer() as webhooks:
        thread = threading.Thread(target=webhooks.serve_forever)
        thread.start()
        yield webhooks
        webhooks.shutdown()
        thread.join()


@pytest.fixture(scope="package")
def daemon(upstream, tmp_path_factory):
    with Daemon(write_manifest(tmp_path_factory.mktemp("a2a"), MANIFEST), "--protocol", "a2a") as daemon:
        yield daemon


@pytest.fixture(params=["JSONRPC", "HTTP+JSON"])
def binding(request):
    return request.param


@pytest.fixture
async def client(daemon, binding):
    async with connect(daemon, binding=binding) as client:
        yield client


@pytest.fixture
async def streamer(daemon, binding):
    async with connect(daemon, binding=binding, streaming=True) as client:
        yield client
