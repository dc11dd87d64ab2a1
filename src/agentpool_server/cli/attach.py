"""`agentpool attach`: relays ACP between stdio and a daemon. Editors wait for it to start, so it imports little."""

from __future__ import annotations

import json
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, cast
from urllib.parse import urlencode, urlsplit

import typer

from agentpool.errors import InvalidRequest, Unavailable
from agentpool_server.security.local_access import read_admin_key

if TYPE_CHECKING:
    from websockets.sync.client import ClientConnection

_RESPONSE_GRACE = 2
"""Seconds to wait for the responses to pending requests after stdin closes."""

_SCHEMES = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}
_REFUSED_ADVICE = "Check the key (--key or AGENTPOOL_KEY), and that it serves ACP and allows this host name."


def attach(
    url: Annotated[str, typer.Argument(metavar="URL", help="The daemon's address, or its /acp.")],
    key: Annotated[
        str | None,
        typer.Option("--key", metavar="KEY", envvar="AGENTPOOL_KEY", help="An API key or token. Or set AGENTPOOL_KEY."),
    ] = None,
    agent: Annotated[
        str | None, typer.Option("--agent", metavar="NAME", help="The agent that new sessions begin with.")
    ] = None,
) -> None:
    """Connect an editor to a running daemon. It speaks ACP on stdio."""
    from websockets.exceptions import InvalidStatus, WebSocketException
    from websockets.sync.client import connect

    endpoint, relay = _websocket_url(url, agent), _Relay()
    headers = _auth_headers(key or read_admin_key(endpoint))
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
        advice = _REFUSED_ADVICE if refused else "Is `agentpool serve` running there, with ACP?"
        reason = f"Cannot reach agentpool at {url}: {error}. {advice}"
        relay.wait_for_request()
    else:
        if relay.editor_closed:
            return
        reason = f"The connection to agentpool at {url} was lost. Once it runs again, reopen the session."
    relay.fail_pending(reason)
    raise Unavailable(reason)


class _Relay:
    """Copies JSON-RPC lines in both directions, and tracks requests so that they can be failed on a disconnect."""

    def __init__(self) -> None:
        self.editor_closed = False
        self._pending: list[object] = []
        """The ids of the editor's unanswered requests."""
        self._changed = threading.Condition()

    def run(self, daemon: ClientConnection) -> None:
        """Relay until either side disconnects."""
        from websockets.exceptions import ConnectionClosed

        threading.Thread(target=self._forward_stdin, args=[daemon], daemon=True).start()
        with suppress(ConnectionClosed):
            while True:
                self._write_stdout(daemon.recv(decode=False))

    def wait_for_request(self) -> None:
        """Wait for a request to fail. Editors show a request's error, but seldom an agent's stderr."""
        if not sys.stdin.isatty():
            next((line for line, request in self._read_stdin() if request), None)

    def fail_pending(self, reason: str) -> None:
        """Answer every pending request with an error."""
        with self._changed, suppress(BrokenPipeError):
            for request_id in list(self._pending):
                error = {"code": -32603, "message": reason}
                self._write_stdout(json.dumps({"jsonrpc": "2.0", "id": request_id, "error": error}).encode())

    def _forward_stdin(self, daemon: ClientConnection) -> None:
        from websockets.exceptions import ConnectionClosed

        assert daemon.response is not None
        limit = int(daemon.response.headers.get("agentpool-max-body-size", sys.maxsize))
        with suppress(ConnectionClosed, BrokenPipeError):
            for line, _ in self._read_stdin():
                # One byte over the limit gets an error response. A far larger frame would close the connection.
                data = line[: limit + 1]
                daemon.send(data, text=_is_utf8(data))
            with self._changed:
                self._changed.wait_for(lambda: not self._pending, _RESPONSE_GRACE)
            self.editor_closed = True
            daemon.close()

    def _read_stdin(self) -> Iterator[tuple[bytes, bool]]:
        """Each line of stdin, and whether it is a request."""
        # Not `sys.stdin`, whose lock this thread would hold while the process exits.
        with open(0, "rb", closefd=False) as stdin, suppress(ConnectionError):
            for line in filter(None, map(bytes.strip, stdin)):
                message = _parse_message(line)
                if is_request := "id" in message and "method" in message:
                    with self._changed:
                        self._pending.append(message["id"])
                yield line, is_request

    def _write_stdout(self, line: bytes) -> None:
        message = _parse_message(line)
        with self._changed:
            sys.stdout.buffer.write(line + b"\n")
            sys.stdout.buffer.flush()
            if "method" not in message and "id" in message and message["id"] in self._pending:
                self._pending.remove(message["id"])
                self._changed.notify_all()


def _websocket_url(url: str, agent: str | None) -> str:
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in _SCHEMES and parts.hostname and parts.port != 0:
            path = parts.path.rstrip("/").removesuffix("/acp") + "/acp"
            query = "&".join(filter(None, [parts.query, agent and urlencode({"agent": agent})]))
            return parts._replace(scheme=_SCHEMES[parts.scheme], path=path, query=query, fragment="").geturl()
    raise InvalidRequest(f"{url!r} is not a daemon's address, such as http://127.0.0.1:8000.")


def _auth_headers(key: str | None) -> dict[str, str]:
    if key and not (key.isascii() and key.isprintable()):
        raise InvalidRequest("The key may hold only printable ASCII characters.")
    return {"Authorization": f"Bearer {key}"} if key else {}


def _parse_message(line: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(message := json.loads(line), dict):
            return cast("dict[str, Any]", message)
    return {}


def _is_utf8(data: bytes) -> bool:
    """Whether this can be a text frame. Invalid UTF-8 there ends the connection; a binary frame only gets an error."""
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
