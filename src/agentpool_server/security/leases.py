"""Ends a stream or a WebSocket whose credential has expired, or no longer names the same caller."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

from starlette import status
from starlette.requests import HTTPConnection
from starlette.types import Message, Receive, Send

from agentpool.errors import Unavailable
from agentpool_server.security.credentials import credentials_in
from agentpool_server.security.identity import Authenticator, Unauthenticated

POLL_INTERVAL = 0.5
"""Seconds between two looks at a silent connection."""

REASON = "The credential has expired, or has been revoked or changed."
_CLOSING = {"code": status.WS_1008_POLICY_VIOLATION, "reason": REASON}


class CredentialRecheck:
    """Stands between a connection and its route. A response that is sent in one piece passes unchecked.

    A route that streams may put a function under `agentpool.cut` in the scope. Given the reason, it returns the
    protocol's error frame, which is then the last thing sent.
    """

    def __init__(self, identity: Authenticator, connection: HTTPConnection, receive: Receive, send: Send) -> None:
        self._identity = identity
        self._connection = connection
        self._credentials = credentials_in(connection)  # now, before the guard hides a WebSocket's
        self._receive = receive
        self._send = send
        self._checked = identity.config
        self._began = time.time()
        self._check_at = math.inf
        self._ended = False
        self._watching: asyncio.Task[None] | None = None

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "websocket.receive" and not await self._holds():
            return {"type": "websocket.disconnect", **_CLOSING}
        return message

    async def send(self, message: Message) -> None:
        kind = message["type"]
        is_piece = kind == "http.response.body" and (message.get("more_body") or self._watching)
        if is_piece:
            self._watch()
        if not (await self._holds() if is_piece or kind == "websocket.send" else not self._ended):
            return
        self._ended = kind == "websocket.close" or (kind == "http.response.body" and not message.get("more_body"))
        await self._send(message)
        if kind == "websocket.accept" or (kind == "http.response.start" and _is_event_stream(message)):
            self._watch()

    def close(self) -> None:
        if self._watching:
            self._watching.cancel()

    def _watch(self) -> None:
        if self._watching is None:
            self._check_at = self._identity.next_check(self._credentials, self._began)
            self._watching = asyncio.create_task(self._poll())

    async def _poll(self) -> None:
        with suppress(OSError, RuntimeError):  # what ASGI servers raise for a connection that has just closed
            while True:
                await asyncio.sleep(POLL_INTERVAL)
                if not await self._holds():
                    return

    async def _holds(self) -> bool:
        config, now = self._identity.config, time.time()
        if not self._ended and (config is not self._checked or now >= self._check_at):
            if await self._is_the_same_caller():
                self._checked, self._check_at = config, self._identity.next_check(self._credentials, now)
            else:
                await self._end()
        return not self._ended

    async def _is_the_same_caller(self) -> bool:
        try:
            bearer = await self._identity.bearer_of(self._credentials, self._connection)
        except (Unavailable, Unauthenticated):
            return False
        return bearer == self._connection.scope.get("agentpool.caller")

    async def _end(self) -> None:
        """To the route, the client then has left."""
        if self._ended:
            return None
        self._ended = True
        if self._connection.scope["type"] == "websocket":
            return await self._send({"type": "websocket.close", **_CLOSING})
        cut: Callable[[str], bytes] | None = self._connection.scope.get("agentpool.cut")
        return await self._send({"type": "http.response.body", "body": cut(REASON) if cut else b""})


def _is_event_stream(start: Message) -> bool:
    headers = start.get("headers", ())
    return any(name == b"content-type" and value.startswith(b"text/event-stream") for name, value in headers)
