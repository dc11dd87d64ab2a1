import json
from contextlib import ExitStack

import httpx2
import pytest
from websockets.sync.client import connect

from tests.security.team import LEAKS, MANIFEST, bearer, rpc
from tests.support.daemon import DEADLINE, Daemon, write_manifest


@pytest.fixture(scope="package")
def daemon(upstream, tmp_path_factory):
    config = write_manifest(tmp_path_factory.mktemp("security"), MANIFEST, {"leaks.py": LEAKS})
    with Daemon(config, "--log-level", "debug", allow_traceback=True) as daemon:
        yield daemon


@pytest.fixture(scope="package")
def http(daemon):
    """An HTTP client for each user. The client for None has no credential."""
    with ExitStack() as stack:
        yield {
            user: stack.enter_context(
                httpx2.Client(base_url=daemon.url, headers=user and bearer(user), timeout=DEADLINE)
            )
            for user in (None, "ann", "bob", "boss", "rival", "site", "clerk")
        }


class Editor:
    """ACP on a WebSocket, one request at a time."""

    def __init__(self, socket):
        self.socket = socket
        self.call("initialize", protocolVersion=1)

    def call(self, method, **params):
        self.socket.send(json.dumps(rpc(method, **params)))
        return self.until(lambda message: "method" not in message)

    def until(self, wanted):
        while not wanted(message := json.loads(self.socket.recv(DEADLINE))):
            assert message.get("method") != "session/request_permission"
        return message


@pytest.fixture
def editor(daemon):
    with ExitStack() as stack:
        url = f"ws://127.0.0.1:{daemon.port}/acp"
        yield lambda user: Editor(stack.enter_context(connect(url, additional_headers=bearer(user), proxy=None)))
