"""`agentpool attach`: ACP on stdio, relayed to a daemon. An editor waits for it, so it imports next to nothing."""

from __future__ import annotations

import json
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, cast
from urllib.parse import urlsplit

import typer

from agentpool.errors import InvalidRequest, Unavailable
from agentpool_server.security.admin_key import read_admin_key

if TYPE_CHECKING:
    from websockets.sync.client import ClientConnection

LAST_WORDS = 2
"""Seconds that open requests get to be answered once the input has ended."""

_SCHEMES = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}
_WHEN_REFUSED = "Check the key (--key or AGENTPOOL_KEY), and that it serves ACP and allows this host name."


def attach(
    url: Annotated[str, typer.Argument(metavar="URL", help="The daemon's address, or its /acp.")],
    key: Annotated[
        str | None,
        typer.Option("--key", metavar="KEY", envvar="AGENTPOOL_KEY", help="An API key or token. Or set AGENTPOOL_KEY."),
    ] = None,
) -> None:
    """Connect an editor to a running daemon. It speaks ACP on stdio."""
    from websockets.exceptions import InvalidStatus, WebSocketException
    from websockets.sync.client import connect

    endpoint, relay = _endpoint(url), _Relay()
    headers = _credentials(key or read_admin_key(endpoint))
    try:
        with connect(
            endpoint,
            additional_headers=headers,
            max_size=None,
            max_queue=None,
            compression=None,
            proxy=None,
            ping_timeout=60,
        ) as daemon:
            relay.run(daemon)
    except BrokenPipeError:  # the editor has stopped reading
        return
    except (OSError, WebSocketException) as error:
        refused = isinstance(error, InvalidStatus) and error.response.status_code in (401, 403)
        advice = _WHEN_REFUSED if refused else "Is `agentpool serve` running there, with ACP?"
        reason = f"Cannot reach agentpool at {url}: {error}. {advice}"
        relay.await_request()
    else:
        if relay.editor_left:
            return
        reason = f"The connection to agentpool at {url} was lost. Once it runs again, reopen the session."
    relay.fail(reason)
    raise Unavailable(reason)


class _Relay:
    def __init__(self) -> None:
        self.editor_left = False
        self._open: list[object] = []
        """The ids of the editor's requests that have no answer yet."""
        self._changed = threading.Condition()

    def run(self, daemon: ClientConnection) -> None:
        """Until either side leaves."""
        from websockets.exceptions import ConnectionClosed

        threading.Thread(target=self._pass_on, args=[daemon], daemon=True).start()
        with suppress(ConnectionClosed):
            while True:
                self._write(daemon.recv(decode=False))

    def await_request(self) -> None:
        """An editor shows the error for a request, but seldom what its agent wrote to stderr."""
        if not sys.stdin.isatty():
            next((line for line, request in self._lines() if request), None)

    def fail(self, reason: str) -> None:
        with self._changed, suppress(BrokenPipeError):
            for request_id in list(self._open):
                error = {"code": -32603, "message": reason}
                self._write(json.dumps({"jsonrpc": "2.0", "id": request_id, "error": error}).encode())

    def _pass_on(self, daemon: ClientConnection) -> None:
        from websockets.exceptions import ConnectionClosed

        assert daemon.response is not None
        limit = int(daemon.response.headers.get("agentpool-max-body-size", sys.maxsize))
        with suppress(ConnectionClosed, BrokenPipeError):
            for line, _ in self._lines():
                # The daemon refuses a message by its beginning. Far more than that would end the connection.
                data = line[: limit + 1]
                daemon.send(data, text=_is_text(data))
            with self._changed:
                self._changed.wait_for(lambda: not self._open, LAST_WORDS)
            self.editor_left = True
            daemon.close()

    def _lines(self) -> Iterator[tuple[bytes, bool]]:
        """Each line of the input, and whether it is a request."""
        # Not `sys.stdin`, whose lock this thread would hold while the process exits.
        with open(0, "rb", closefd=False) as stdin, suppress(ConnectionError):
            for line in filter(None, map(bytes.strip, stdin)):
                message = _parsed(line)
                if is_request := "id" in message and "method" in message:
                    with self._changed:
                        self._open.append(message["id"])
                yield line, is_request

    def _write(self, line: bytes) -> None:
        message = _parsed(line)
        with self._changed:
            sys.stdout.buffer.write(line + b"\n")
            sys.stdout.buffer.flush()
            if "method" not in message and "id" in message and message["id"] in self._open:
                self._open.remove(message["id"])
                self._changed.notify_all()


def _endpoint(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in _SCHEMES and parts.hostname and parts.port != 0:
            path = parts.path.rstrip("/").removesuffix("/acp") + "/acp"
            return parts._replace(scheme=_SCHEMES[parts.scheme], path=path, fragment="").geturl()
    raise InvalidRequest(f"{url!r} is not a daemon's address, such as http://127.0.0.1:8000.")


def _credentials(key: str | None) -> dict[str, str]:
    if key and not (key.isascii() and key.isprintable()):
        raise InvalidRequest("The key may hold only printable ASCII characters.")
    return {"Authorization": f"Bearer {key}"} if key else {}


def _parsed(line: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(message := json.loads(line), dict):
            return cast("dict[str, Any]", message)
    return {}


def _is_text(data: bytes) -> bool:
    """A text frame that is not UTF-8 would end the connection. A binary one gets an error like any bad line."""
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
