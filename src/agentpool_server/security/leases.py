"""Ends a WebSocket or an event feed whose credential a reload has taken away."""

from __future__ import annotations

from starlette import status
from starlette.requests import HTTPConnection
from starlette.types import Message, Receive, Send

from agentpool.errors import Unavailable
from agentpool_server.security.credentials import credentials_in
from agentpool_server.security.identity import Identity

_CLOSING = {"code": status.WS_1008_POLICY_VIOLATION, "reason": "The credential has been revoked or changed."}


class Lease:
    """Stands between a connection and its route. Once `server.auth` has changed, the next message checks again."""

    def __init__(self, identity: Identity, connection: HTTPConnection, receive: Receive, send: Send) -> None:
        self._identity = identity
        self._connection = connection
        self._credentials = credentials_in(connection)
        self._receive = receive
        self._send = send
        self._checked = identity.config
        self._ended = False

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "websocket.receive" and not await self._holds():
            return {"type": "websocket.disconnect", **_CLOSING}
        return message

    async def send(self, message: Message) -> None:
        streams = message["type"] == "websocket.send" or message.get("more_body")
        if await self._holds() if streams else not self._ended:
            await self._send(message)

    async def _holds(self) -> bool:
        if not self._ended and (config := self._identity.config) is not self._checked:
            if await self._is_the_same_caller():
                self._checked = config
            else:
                await self._end()
        return not self._ended

    async def _is_the_same_caller(self) -> bool:
        try:
            bearer = await self._identity.bearer_of(self._credentials, self._connection)
        except Unavailable:
            return False
        return bearer == self._connection.scope.get("agentpool.caller")

    async def _end(self) -> None:
        """To the route, the client then has left."""
        if not self._ended:
            self._ended = True
            is_socket = self._connection.scope["type"] == "websocket"
            await self._send({"type": "websocket.close", **_CLOSING} if is_socket else {"type": "http.response.body"})
