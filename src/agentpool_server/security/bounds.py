"""Bounds what a client sends, as it arrives."""

from __future__ import annotations

from starlette import status
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Send

from agentpool.errors import InvalidRequest
from agentpool.manifest import ServerConfig
from agentpool_server.security.nesting import JsonDepthMeter


class RequestLimits:
    def __init__(self, config: ServerConfig) -> None:
        self._size = int(config.max_body_size)
        self._depth = config.max_json_depth
        self._too_large = f"The request's body is over the limit of {self._size} bytes."

    def check_announced(self, headers: Headers) -> None:
        length = headers.get("content-length", "")
        if length.isdecimal() and (len(length) > 18 or int(length) > self._size):
            raise HTTPException(413, self._too_large)

    def on_body(self, receive: Receive) -> Receive:
        received, nesting = 0, JsonDepthMeter(self._depth)

        async def bounded() -> Message:
            nonlocal received
            message = await receive()
            piece = message.get("body", b"")
            received += len(piece)
            if received > self._size:
                raise HTTPException(413, self._too_large)
            nesting.check(piece)
            return message

        return bounded

    def on_socket(self, receive: Receive, send: Send) -> tuple[Receive, Send]:
        """A message that is out of bounds closes the socket. To the route, the client has left."""
        closed = False

        async def bounded() -> Message:
            nonlocal closed
            message = await receive()
            if (reason := self._fault_of(message.get("bytes") or (message.get("text") or "").encode())) is None:
                return message
            closed, ending = True, {"code": status.WS_1009_MESSAGE_TOO_BIG, "reason": reason}
            await send({"type": "websocket.close", **ending})
            return {"type": "websocket.disconnect", **ending}

        async def unless_closed(message: Message) -> None:
            if not closed:
                await send(message)

        return bounded, unless_closed

    def _fault_of(self, data: bytes) -> str | None:
        if len(data) > 2 * self._size:  # one that is less far over gets its protocol's own error
            return f"The message is over the limit of {self._size} bytes."
        try:
            JsonDepthMeter(self._depth).check(data)
        except InvalidRequest as error:
            return str(error)
        return None
