"""Limits on the size of requests and of their JSON, enforced as the data arrives."""

from __future__ import annotations

from pydantic import ByteSize
from starlette import status
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Send

from agentpool.errors import InvalidRequest
from agentpool.json_limits import request_meter
from agentpool.manifest import ServerConfig


class RequestLimits:
    """Enforces `server.max_body_size` and the limits on JSON by wrapping ASGI channels."""

    def __init__(self, config: ServerConfig) -> None:
        self._size = int(config.max_body_size)
        self._json_meter = config.json_meter
        self._readable_size = ByteSize(self._size).human_readable(separator=" ").replace(".0 ", " ")
        self._too_large = f"The request's body is over the limit of {self._readable_size}."

    def check_content_length(self, headers: Headers) -> None:
        length = headers.get("content-length", "")
        if length.isdecimal() and (len(length) > 18 or int(length) > self._size):
            raise HTTPException(413, self._too_large)

    def limit_body(self, receive: Receive) -> Receive:
        received, meter = 0, self._json_meter()
        request_meter.set(meter)

        async def limited_receive() -> Message:
            nonlocal received
            message = await receive()
            chunk = message.get("body", b"")
            received += len(chunk)
            if received > self._size:
                raise HTTPException(413, self._too_large)
            meter.check(chunk)
            return message

        return limited_receive

    def limit_websocket(self, receive: Receive, send: Send) -> tuple[Receive, Send]:
        """Close the socket when a message exceeds a limit. The route sees an ordinary disconnect."""
        closed = False

        async def limited_receive() -> Message:
            nonlocal closed
            message = await receive()
            if (reason := self._violation(message.get("bytes") or (message.get("text") or "").encode())) is None:
                return message
            closed, close_fields = True, {"code": status.WS_1009_MESSAGE_TOO_BIG, "reason": reason}
            await send({"type": "websocket.close", **close_fields})
            return {"type": "websocket.disconnect", **close_fields}

        async def send_unless_closed(message: Message) -> None:
            if not closed:
                await send(message)

        return limited_receive, send_unless_closed

    def _violation(self, data: bytes) -> str | None:
        if len(data) > 2 * self._size:  # up to twice the limit, the protocol sends its own error
            return f"The message is over the limit of {self._readable_size}."
        try:
            self._json_meter().check(data)
        except InvalidRequest as error:
            return str(error)
        return None
