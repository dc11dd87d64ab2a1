"""Limits on the size of requests and of their JSON, enforced as the data arrives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator
from contextlib import contextmanager

from pydantic import ByteSize
from starlette import status
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Send

from agentpool.errors import InvalidRequest, TooManyRequests
from agentpool.json_limits import request_meter
from agentpool.manifest import ServerConfig
from agentpool.requests import Caller

SMALL_BODY = 64 * 2**10
"""A body up to this size is always read, so that large uploads hold up no ordinary request."""
MIN_UPLOAD_SHARE = 128 * 2**20
"""The bytes of one caller's unfinished bodies, or twice `server.max_body_size` if that is more."""
UPLOAD_SHARES = 4
"""All callers together have this many times as much."""

_UPLOAD_RETRY_AFTER = 5


class RequestLimits:
    """Enforces `server.max_body_size` and the limits on JSON by wrapping ASGI channels."""

    def __init__(self, config: ServerConfig) -> None:
        self._size = int(config.max_body_size)
        self._json_meter = config.json_meter
        self._upload_share = max(MIN_UPLOAD_SHARE, 2 * self._size)
        self._uploading = Counter[tuple[str, str] | None]()
        """The bytes of each caller's large bodies that have not ended. Requests without a credential share None."""
        readable = ByteSize(self._size).human_readable(decimal=self._size % 1000 == 0, separator=" ")
        self._readable_size = readable.replace(".0 ", " ")
        self._too_large = f"The request's body is over the limit of {self._readable_size}."

    def check_content_length(self, headers: Headers) -> None:
        length = headers.get("content-length", "")
        if length.isdecimal() and (len(length) > 18 or int(length) > self._size):
            raise HTTPException(413, self._too_large)

    @contextmanager
    def limit_body(self, receive: Receive, caller: Caller | None) -> Generator[Receive]:
        sender = caller and (caller.workspace, caller.user)
        received, counted, meter = 0, 0, self._json_meter()
        request_meter.set(meter)

        def count(size: int) -> None:
            nonlocal counted
            if size != counted:
                self._count_upload(sender, size - counted)
                counted = size

        async def limited_receive() -> Message:
            nonlocal received
            message = await receive()
            chunk = message.get("body", b"")
            received += len(chunk)
            if received > self._size:
                raise HTTPException(413, self._too_large)
            count(received if received > SMALL_BODY and message.get("more_body") else 0)
            meter.check(chunk)
            return message

        try:
            yield limited_receive
        finally:
            count(0)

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

    def _count_upload(self, sender: tuple[str, str] | None, added: int) -> None:
        share, uploading = self._upload_share, self._uploading
        if added > 0 and (uploading[sender] + added > share or uploading.total() + added > UPLOAD_SHARES * share):
            raise TooManyRequests("Too many large requests are being sent at once.", _UPLOAD_RETRY_AFTER)
        uploading[sender] += added
        if not uploading[sender]:
            del uploading[sender]

    def _violation(self, data: bytes) -> str | None:
        if len(data) > 2 * self._size:  # up to twice the limit, the protocol sends its own error
            return f"The message is over the limit of {self._readable_size}."
        try:
            self._json_meter().check(data)
        except InvalidRequest as error:
            return str(error)
        return None
