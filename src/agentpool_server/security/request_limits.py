"""Limits on the size and JSON depth of requests, enforced as the data arrives."""

from __future__ import annotations

from itertools import accumulate

from pydantic import ByteSize
from starlette import status
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Send

from agentpool.errors import InvalidRequest
from agentpool.manifest import ServerConfig

_SLICE = 2**16
_PADDING = b" \t\r\n\xef\xbb\xbf"
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_IRRELEVANT = bytes(set(range(256)) - set(b'[]{}"'))


class RequestLimits:
    """Enforces `server.max_body_size` and `server.max_json_depth` by wrapping ASGI channels."""

    def __init__(self, config: ServerConfig) -> None:
        self._size = int(config.max_body_size)
        self._depth = config.max_json_depth
        self._readable_size = ByteSize(self._size).human_readable(separator=" ").replace(".0 ", " ")
        self._too_large = f"The request's body is over the limit of {self._readable_size}."

    def check_content_length(self, headers: Headers) -> None:
        length = headers.get("content-length", "")
        if length.isdecimal() and (len(length) > 18 or int(length) > self._size):
            raise HTTPException(413, self._too_large)

    def limit_body(self, receive: Receive) -> Receive:
        received, nesting = 0, JsonDepthMeter(self._depth)

        async def limited_receive() -> Message:
            nonlocal received
            message = await receive()
            chunk = message.get("body", b"")
            received += len(chunk)
            if received > self._size:
                raise HTTPException(413, self._too_large)
            nesting.check(chunk)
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
            JsonDepthMeter(self._depth).check(data)
        except InvalidRequest as error:
            return str(error)
        return None


class JsonDepthMeter:
    """Tracks the nesting depth of one JSON document, chunk by chunk, in constant memory and without parsing it.

    Data that does not start with a bracket is ignored.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._depth = 0
        self._is_json: bool | None = None
        self._in_string = False
        self._escape = b""

    def check(self, data: bytes) -> None:
        """Consume the next chunk. Raises `InvalidRequest` when the document exceeds the limit."""
        for start in range(0, len(data), _SLICE):
            chunk = data[start : start + _SLICE]
            if self._is_json is None and (opening := chunk.lstrip(_PADDING)):
                self._is_json = opening.startswith((b"[", b"{"))
            if self._is_json:
                self._track_depth(self._bracket_steps(chunk))

    def _bracket_steps(self, chunk: bytes) -> bytes:
        """Return the brackets outside strings as signed bytes: 1 to open, -1 to close."""
        chunk = (self._escape + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if chunk.endswith(b"\\") else b""
        parts = chunk.translate(_STEPS, _IRRELEVANT).split(b'"')
        outside = parts[self._in_string :: 2]
        self._in_string ^= len(parts) % 2 == 0
        return b"".join(outside)

    def _track_depth(self, steps: bytes) -> None:
        opened, depths = steps.count(1), accumulate(memoryview(steps).cast("b"), initial=self._depth)
        if self._depth + opened > self._limit and max(depths) > self._limit:
            raise InvalidRequest(f"The JSON is nested over {self._limit} deep, which server.max_json_depth allows.")
        self._depth += 2 * opened - len(steps)
