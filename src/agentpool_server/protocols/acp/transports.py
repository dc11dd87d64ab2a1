"""`/acp`, on the SDK's WebSocket and Streamable HTTP transports. A connection acts as the caller who opened it.

The SDK's own app knows neither callers nor limits, and binds its router to each connection, so its parts are used.

JSON-RPC messages, one to a line, over a process's standard streams.

What every transport checks before a message reaches the SDK, and how it refuses one.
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
from starlette.types import Message
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from agentpool.errors import InvalidRequest, NotFound
from agentpool.requests import Caller
from agentpool.service import PoolService
from agentpool_server.protocols.acp.handler import AcpHandler
from agentpool_server.shared.jsonrpc import (
    INVALID_REQUEST,
    PARSE_ERROR,
    RequestId,
    error_response,
    peek_request_id,
    size_error,
)
from agentpool_server.shared.stdio import CHUNK, StdioLines
from agentpool_server.shared.streams import HEADERS
from agentpool_server.shared.web import caller_of

_RESULT = re.compile(rb'\s*\{[^{]*?"result"\s*:')


class _Envelope(BaseModel):
    """What the SDK relies on without checking."""

    model_config = ConfigDict(strict=True)

    id: RequestId = None
    method: str | None = None
    result: Any = None
    error: dict[str, Any] | None = None


def decode(data: bytes, limit: int) -> dict[str, Any]:
    """Raises `RequestError` unless this is one JSON-RPC message of at most `limit` bytes."""
    if reason := size_error(data, limit):
        raise RequestError(INVALID_REQUEST, reason)
    try:
        message = json.loads(data)
        envelope = _Envelope.model_validate(message)
    except ValidationError:
        raise RequestError.invalid_request() from None
    except (ValueError, RecursionError):
        raise RequestError.parse_error() from None
    if envelope.method is None and not envelope.model_fields_set & {"result", "error"}:
        raise RequestError.invalid_request()
    return message


async def admit(data: bytes, limit: int, send: Callable[[dict[str, Any]], Awaitable[None]]) -> dict[str, Any] | None:
    """The message for the SDK, or None once it has been refused through `send`."""
    try:
        return decode(data, limit)
    except RequestError as error:
        refusal = error_response(error.code, str(error), None if error.code == PARSE_ERROR else peek_request_id(data))
    if _RESULT.match(data[:200]):  # such as a huge file's text: it is our own request that must fail
        return refusal
    await send(refusal)
    return None


LIMIT_HEADER = b"agentpool-max-body-size"
"""Tells `agentpool attach` which lines not to pass on."""

LISTEN_WITHIN = 60
"""Seconds that an HTTP client has to open its stream. Until it does, there is no telling whether it has left."""

_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


class AcpEndpoint:
    def __init__(self, service: PoolService) -> None:
        self._service = service
        self._limit = int(service.manifest.server.max_body_size)
        self._links: dict[str, _HttpLink] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            for link in self._links.values():
                link.left.set()
            await asyncio.gather(*self._tasks)

    async def socket(self, websocket: WebSocket) -> None:
        connection_id = CONNECTION_ID_HEADER.lower().encode(), uuid.uuid4().hex.encode()
        await websocket.accept(headers=[connection_id, (LIMIT_HEADER, b"%d" % self._limit)])
        screened: Any = _ScreenedSocket(websocket, self._limit)
        with suppress(ConnectionError):
            await AcpHandler(self._service, caller_of(websocket), _WebSocketTransport(screened)).serve()

    async def http(self, request: Request) -> Response:
        if request.method == "POST":
            return await self._post(request)
        connection_id, link = self._link_of(request)
        if request.method == "DELETE":
            link.left.set()
            return Response(status_code=202)
        session = request.headers.get(SESSION_ID_HEADER)
        if refusal := link.validate_stream(connection_id=connection_id, session_id=session):
            return refusal
        stream = link.stream(connection_id, session)
        return StreamingResponse(stream, media_type=CONTENT_TYPE_SSE, headers=HEADERS)

    async def _post(self, request: Request) -> Response:
        try:
            message = decode(await request.body(), self._limit)
        except RequestError as error:
            return JSONResponse(error_response(error.code, str(error)), 400)
        if is_initialize_request(message):
            connection_id, link = None, _HttpLink(self._service, caller_of(request))
        else:
            connection_id, link = self._link_of(request)
        response = await link.handle_post(
            message,
            content_type=request.headers.get("content-type"),
            connection_id=connection_id,
            session_id=request.headers.get(SESSION_ID_HEADER),
        )
        if opened := response.headers.get(CONNECTION_ID_HEADER):
            self._links[opened] = link
            self._tasks.add(task := asyncio.create_task(self._hold(opened, link)))
            task.add_done_callback(self._tasks.discard)
        return response

    def _link_of(self, request: Request) -> tuple[str, _HttpLink]:
        if (connection_id := request.headers.get(CONNECTION_ID_HEADER)) is None:
            raise InvalidRequest(f"The header {CONNECTION_ID_HEADER} is missing. Begin with `initialize`.")
        link = self._links.get(connection_id)
        if link is None or link.caller != caller_of(request) or link.left.is_set():
            raise NotFound("There is no such connection. Begin with `initialize`.")
        return connection_id, link

    async def _hold(self, connection_id: str, link: _HttpLink) -> None:
        """Until the client leaves or the pool has drained: an open stream would hold up the server's end."""
        endings = [asyncio.create_task(link.left.wait()), asyncio.create_task(self._service.runs.bus.until_closed())]
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for ending in endings:
                ending.cancel()
            del self._links[connection_id]
            await link.close()


class _HttpLink(AcpServer):
    """The SDK's server, for one connection of one caller."""

    def __init__(self, service: PoolService, caller: Caller) -> None:
        super().__init__(lambda _: NotImplemented)
        self.caller = caller
        self.left = asyncio.Event()
        self._service = service
        self._patience = asyncio.get_running_loop().call_later(LISTEN_WITHIN, self.left.set)

    async def stream(self, connection_id: str, session: str | None) -> AsyncGenerator[bytes]:
        if session is None:
            self._patience.cancel()
        try:
            async for frame in self.open_stream(connection_id=connection_id, session_id=session):
                yield frame
        finally:
            if session is None:  # version 1 cannot take up a stream again
                self.left.set()

    def _connect(self, transport: Transport) -> Any:
        return _Conversation(AcpHandler(self._service, self.caller, transport, one_stream=False), transport)


class _Conversation:
    """What the SDK's server needs of a connection."""

    def __init__(self, agent: AcpHandler, transport: Transport) -> None:
        self._transport = transport
        self._serving = asyncio.create_task(agent.serve())

    async def close(self) -> None:
        await self._transport.close()
        await self._serving


class _ScreenedSocket:
    """A WebSocket as the SDK's transport uses it, which passes on only what `admit` does."""

    def __init__(self, websocket: WebSocket, limit: int) -> None:
        self._websocket = websocket
        self._limit = limit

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
                if message := await admit(data, self._limit, self.send_json):
                    return {"type": event["type"], "text": json.dumps(message)}
        return event

    async def send_json(self, message: dict[str, Any]) -> None:
        try:
            await self._websocket.send_text(_ENCODER.encode(message))
        except (WebSocketDisconnect, RuntimeError):  # Starlette's two ways to say that it is closed
            raise ConnectionError("The editor has left.") from None


LAST_WORDS = 2
"""Seconds that requests other than prompts get to be answered once the input has ended."""


class StdioTransport:
    """The SDK's `Transport`. A line that is too long or makes no sense is refused, and the next is read."""

    def __init__(self, reader: BinaryIO, writer: BinaryIO, max_line: int) -> None:
        self._lines = StdioLines(reader, writer, max_line)
        self._unwritten = bytearray()
        self._unanswered: set[RequestId] = set()
        self._writing = False
        self._changed = asyncio.Condition()

    async def carry(self, conversation: Coroutine[Any, Any, None]) -> None:
        """Run a conversation over these streams. It is cancelled if the other side stops reading for good."""
        async with asyncio.TaskGroup() as tasks:
            talking = tasks.create_task(conversation)
            writing = tasks.create_task(self._write_out())
            await asyncio.wait([talking, writing], return_when=asyncio.FIRST_COMPLETED)
            talking.cancel()
            writing.cancel()

    async def send(self, message: dict[str, Any]) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: len(self._unwritten) < CHUNK)
            self._unwritten += json.dumps(message, separators=(",", ":")).encode() + b"\n"
            if "method" not in message:
                self._unanswered.discard(message["id"])
            self._changed.notify_all()

    async def receive(self) -> dict[str, Any] | None:
        while line := await self._lines.read():
            if line.strip() and (message := await admit(line.removesuffix(b"\n"), self._lines.limit, self.send)):
                if "id" in message and message.get("method") not in (None, "session/prompt"):
                    self._unanswered.add(message["id"])
                return message
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_WORDS), self._changed:
                await self._changed.wait_for(lambda: not (self._unanswered or self._unwritten or self._writing))
        return None

    async def close(self) -> None:
        """The streams stay open: they belong to the process."""

    async def _write_out(self) -> None:
        with suppress(OSError):
            while True:
                async with self._changed:
                    self._writing = False
                    self._changed.notify_all()
                    await self._changed.wait_for(lambda: self._unwritten)
                    data, self._unwritten, self._writing = self._unwritten, bytearray(), True
                await self._lines.write(data)
