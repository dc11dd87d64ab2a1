"""Bounds what a client sends, as it arrives.

Measures how deeply JSON is nested without parsing it, in constant memory.
"""

from __future__ import annotations

from itertools import accumulate

from starlette import status
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Send

from agentpool.errors import InvalidRequest
from agentpool.manifest import ServerConfig

_SLICE = 2**16
_PADDING = b" \t\r\n\xef\xbb\xbf"
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes, one level down or up
_IRRELEVANT = bytes(set(range(256)) - set(b'[]{}"'))


class JsonDepthMeter:
    """Follows one document, which may arrive in pieces. One that opens with no bracket is let be."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._depth = 0
        self._is_json: bool | None = None
        self._in_string = False
        self._escape = b""

    def check(self, data: bytes) -> None:
        """Take the next piece. Raises `InvalidRequest` once the document is too deep."""
        for start in range(0, len(data), _SLICE):
            piece = data[start : start + _SLICE]
            if self._is_json is None and (opening := piece.lstrip(_PADDING)):
                self._is_json = opening.startswith((b"[", b"{"))
            if self._is_json:
                self._descend(self._brackets_in(piece))

    def _brackets_in(self, piece: bytes) -> bytes:
        """Those outside strings, as steps."""
        piece = (self._escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.translate(_STEPS, _IRRELEVANT).split(b'"')
        outside = parts[self._in_string :: 2]
        self._in_string ^= len(parts) % 2 == 0
        return b"".join(outside)

    def _descend(self, steps: bytes) -> None:
        downs, depths = steps.count(1), accumulate(memoryview(steps).cast("b"), initial=self._depth)
        if self._depth + downs > self._limit and max(depths) > self._limit:
            raise InvalidRequest(f"The JSON is nested over {self._limit} deep, which server.max_json_depth allows.")
        self._depth += 2 * downs - len(steps)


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
