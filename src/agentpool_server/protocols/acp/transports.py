"""ACP's transports: WebSocket and Streamable HTTP at `/acp`, and stdio. Each validates messages before the SDK does.

A network connection acts as the caller who opened it. The SDK's ASGI app has no notion of callers or size limits, and
binds its own router to each connection, so this module uses only that app's parts.
"""

from __future__ import annotations

import asyncio
import json
import re
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, BinaryIO

from acp import RequestError
from acp._transport import Transport
from acp.http.protocol import CONNECTION_ID_HEADER, CONTENT_TYPE_SSE, SESSION_ID_HEADER, is_initialize_request
from acp.http.server import AcpServer
from acp.ws.server import _WebSocketTransport  # pyright: ignore[reportPrivateUsage]
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import request_response, websocket_session
from starlette.types import ASGIApp, Message
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from agentpool.errors import InvalidRequest, NotFound
from agentpool.manifest import ServerConfig
from agentpool.requests import Caller
from agentpool.service import PoolService
from agentpool_server.protocols.acp.handler import AcpHandler
from agentpool_server.shared.jsonrpc import (
    CHUNK_SIZE,
    INVALID_REQUEST,
    PARSE_ERROR,
    RequestId,
    StdioLines,
    error_response,
    limit_error,
    peek_request_id,
)
from agentpool_server.shared.streams import STREAM_HEADERS
from agentpool_server.shared.web import caller_of

LIMIT_HEADER = b"agentpool-max-body-size"
"""Gives `agentpool attach` the size limit, so that it can reject longer lines itself."""
STREAM_OPEN_TIMEOUT = 60
"""Seconds that an HTTP client has to open its stream. Until then, a disconnect cannot be detected."""
EOF_GRACE = 2
"""Seconds after the end of stdin in which requests other than prompts may still be answered."""

_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_RESULT = re.compile(rb'\s*\{[^{]*?"result"\s*:')


class AcpEndpoint:
    """The `/acp` routes, and their open HTTP connections."""

    def __init__(self, service: PoolService) -> None:
        self._service = service
        self._config = service.manifest.server
        self._connections: dict[str, _HttpConnection] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def serve(self) -> AsyncGenerator[ASGIApp]:
        http, websocket = request_response(self.http), websocket_session(self.websocket)
        try:
            yield lambda scope, receive, send: (http if scope["type"] == "http" else websocket)(scope, receive, send)
        finally:
            for connection in self._connections.values():
                connection.closed.set()
            await asyncio.gather(*self._tasks)

    async def websocket(self, websocket: WebSocket) -> None:
        connection_id = CONNECTION_ID_HEADER.lower().encode(), uuid.uuid4().hex.encode()
        await websocket.accept(headers=[connection_id, (LIMIT_HEADER, b"%d" % self._config.max_body_size)])
        validating: Any = _ValidatingSocket(websocket, self._config)
        transport, agent = _WebSocketTransport(validating), websocket.query_params.get("agent") or None
        with suppress(ConnectionError):
            await AcpHandler(self._service, caller_of(websocket), transport, agent=agent).serve()

    async def http(self, request: Request) -> Response:
        if request.method == "POST":
            return await self._post(request)
        connection_id, connection = self._connection_of(request)
        if request.method == "DELETE":
            connection.closed.set()
            return Response(status_code=202)
        session = request.headers.get(SESSION_ID_HEADER)
        if rejection := connection.validate_stream(connection_id=connection_id, session_id=session):
            return rejection
        stream = connection.stream(connection_id, session)
        return StreamingResponse(stream, media_type=CONTENT_TYPE_SSE, headers=STREAM_HEADERS)

    async def _post(self, request: Request) -> Response:
        try:
            message = _decode_message(await request.body(), self._config)
        except RequestError as error:
            return JSONResponse(error_response(error.code, str(error)), 400)
        if is_initialize_request(message):
            connection_id, connection = None, _HttpConnection(self._service, caller_of(request))
        else:
            connection_id, connection = self._connection_of(request)
        response = await connection.handle_post(
            message,
            content_type=request.headers.get("content-type"),
            connection_id=connection_id,
            session_id=request.headers.get(SESSION_ID_HEADER),
        )
        if opened := response.headers.get(CONNECTION_ID_HEADER):
            self._connections[opened] = connection
            self._tasks.add(task := asyncio.create_task(self._close_when_done(opened, connection)))
            task.add_done_callback(self._tasks.discard)
        return response

    def _connection_of(self, request: Request) -> tuple[str, _HttpConnection]:
        if (connection_id := request.headers.get(CONNECTION_ID_HEADER)) is None:
            raise InvalidRequest(f"The header {CONNECTION_ID_HEADER} is missing. Begin with `initialize`.")
        connection = self._connections.get(connection_id)
        if connection is None or connection.caller != caller_of(request) or connection.closed.is_set():
            raise NotFound("There is no such connection. Begin with `initialize`.")
        return connection_id, connection

    async def _close_when_done(self, connection_id: str, connection: _HttpConnection) -> None:
        """Close a connection when its client leaves or the pool has drained. An open stream would block shutdown."""
        waits = [
            asyncio.create_task(connection.closed.wait()),
            asyncio.create_task(self._service.runs.bus.until_closed()),
        ]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
            del self._connections[connection_id]
            await connection.close()


class _HttpConnection(AcpServer):
    """An instance of the SDK's server for a single connection of a single caller."""

    def __init__(self, service: PoolService, caller: Caller) -> None:
        super().__init__(lambda _: NotImplemented)
        self.caller = caller
        self.closed = asyncio.Event()
        self._service = service
        self._open_timer = asyncio.get_running_loop().call_later(STREAM_OPEN_TIMEOUT, self.closed.set)

    async def stream(self, connection_id: str, session: str | None) -> AsyncGenerator[bytes]:
        if session is None:
            self._open_timer.cancel()
        try:
            async for frame in self.open_stream(connection_id=connection_id, session_id=session):
                yield frame
        finally:
            if session is None:  # ACP version 1 cannot resume a stream
                self.closed.set()

    def _connect(self, transport: Transport) -> Any:
        return _HandlerTask(AcpHandler(self._service, self.caller, transport, ordered=False), transport)


class _HandlerTask:
    """Runs a handler behind the interface that the SDK's server expects of a connection."""

    def __init__(self, handler: AcpHandler, transport: Transport) -> None:
        self._transport = transport
        self._serving = asyncio.create_task(handler.serve())

    async def close(self) -> None:
        await self._transport.close()
        await self._serving


class _ValidatingSocket:
    """Wraps a WebSocket for the SDK's transport, and rejects invalid messages."""

    def __init__(self, websocket: WebSocket, config: ServerConfig) -> None:
        self._websocket = websocket
        self._config = config

    @property
    def client_state(self) -> WebSocketState:
        return self._websocket.client_state

    @property
    def application_state(self) -> WebSocketState:
        return self._websocket.application_state

    async def close(self) -> None:
        await self._websocket.close()

    async def receive(self) -> Message:
        while (event := await self._websocket.receive())["type"] == "websocket.receive":
            data = event["text"].encode() if event.get("text") is not None else event["bytes"]
            with suppress(ConnectionError):
                if message := await _validate_or_reject(data, self._config, self.send_json):
                    return {"type": event["type"], "text": json.dumps(message)}
        return event

    async def send_json(self, message: dict[str, Any]) -> None:
        try:
            await self._websocket.send_text(_ENCODER.encode(message))
        except (WebSocketDisconnect, RuntimeError):  # Starlette raises either for a closed socket
            raise ConnectionError("The editor has left.") from None


class StdioTransport:
    """The SDK's `Transport` over stdio. An oversized or invalid line gets an error, and reading continues."""

    def __init__(self, reader: BinaryIO, writer: BinaryIO, config: ServerConfig) -> None:
        self._config = config
        self._lines = StdioLines(reader, writer, config.max_body_size)
        self._unwritten = bytearray()
        self._unanswered: set[RequestId] = set()
        self._writing = False
        self._changed = asyncio.Condition()

    async def run(self, handler: Coroutine[Any, Any, None]) -> None:
        """Run a handler over this transport. It is cancelled if the editor closes its end of stdout."""
        async with asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(handler)
            writing = tasks.create_task(self._flush_forever())
            await asyncio.wait([serving, writing], return_when=asyncio.FIRST_COMPLETED)
            serving.cancel()
            writing.cancel()

    async def send(self, message: dict[str, Any]) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: len(self._unwritten) < CHUNK_SIZE)
            self._unwritten += _ENCODER.encode(message).encode() + b"\n"
            if "method" not in message:
                self._unanswered.discard(message["id"])
            self._changed.notify_all()

    async def receive(self) -> dict[str, Any] | None:
        while line := await self._lines.read():
            if line.strip() and (
                message := await _validate_or_reject(line.removesuffix(b"\n"), self._config, self.send)
            ):
                if "id" in message and message.get("method") not in (None, "session/prompt"):
                    self._unanswered.add(message["id"])
                return message
        with suppress(TimeoutError):
            async with asyncio.timeout(EOF_GRACE), self._changed:
                await self._changed.wait_for(lambda: not (self._unanswered or self._unwritten or self._writing))
        return None

    async def close(self) -> None:
        """The streams stay open: they belong to the process."""

    async def _flush_forever(self) -> None:
        with suppress(OSError):
            while True:
                async with self._changed:
                    self._writing = False
                    self._changed.notify_all()
                    await self._changed.wait_for(lambda: self._unwritten)
                    data, self._unwritten, self._writing = self._unwritten, bytearray(), True
                await self._lines.write(data)


class _Envelope(BaseModel):
    """The fields of a message that the SDK uses without validating them."""

    model_config = ConfigDict(strict=True)

    id: RequestId = None
    method: str | None = None
    result: Any = None
    error: dict[str, Any] | None = None


def _decode_message(data: bytes, config: ServerConfig) -> dict[str, Any]:
    """Parse one JSON-RPC message that is within the limits, or raise `RequestError`."""
    if reason := limit_error(data, config):
        raise RequestError(INVALID_REQUEST, reason)
    try:
        message = json.loads(data.decode("utf-8-sig"))  # given bytes, it would read UTF-16, which no limit measures
        envelope = _Envelope.model_validate(message)
    except ValidationError:
        raise RequestError.invalid_request() from None
    except (ValueError, RecursionError):
        raise RequestError.parse_error() from None
    if envelope.method is None and not envelope.model_fields_set & {"result", "error"}:
        raise RequestError.invalid_request()
    return message


async def _validate_or_reject(
    data: bytes, config: ServerConfig, send: Callable[[dict[str, Any]], Awaitable[None]]
) -> dict[str, Any] | None:
    """Return the message to pass to the SDK, or send an error and return None."""
    try:
        return _decode_message(data, config)
    except RequestError as error:
        rejection = error_response(error.code, str(error), None if error.code == PARSE_ERROR else peek_request_id(data))
    if _RESULT.match(data[:200]):  # an oversized response, such as a file's text, fails our own request
        return rejection
    await send(rejection)
    return None
