"""`/acp`, on the SDK's WebSocket and Streamable HTTP transports. A connection acts as the caller who opened it.

The SDK's own app knows neither callers nor limits, and binds its router to each connection, so its parts are used.
"""

from __future__ import annotations

import asyncio
import json
import uuid
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager, suppress
from typing import Any

from acp import RequestError
from acp._transport import Transport
from acp.http.protocol import CONNECTION_ID_HEADER, CONTENT_TYPE_SSE, SESSION_ID_HEADER, is_initialize_request
from acp.http.server import AcpServer
from acp.ws.server import _WebSocketTransport  # pyright: ignore[reportPrivateUsage]
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Message
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from agentpool.errors import InvalidRequest, NotFound
from agentpool.pool import AgentPool
from agentpool.requests import Caller
from agentpool_server.acp_server.agent import AcpHandler
from agentpool_server.acp_server.wire import admit, decode
from agentpool_server.jsonrpc import error_response
from agentpool_server.streams import HEADERS
from agentpool_server.web import caller_of

LIMIT_HEADER = b"agentpool-max-body-size"
"""Tells `agentpool attach` which lines not to pass on."""

LISTEN_WITHIN = 60
"""Seconds that an HTTP client has to open its stream. Until it does, there is no telling whether it has left."""

_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


class AcpEndpoint:
    def __init__(self, pool: AgentPool) -> None:
        self._pool = pool
        self._limit = int(pool.manifest.server.max_body_size)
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
            await AcpHandler(self._pool, caller_of(websocket), _WebSocketTransport(screened)).serve()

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
            connection_id, link = None, _HttpLink(self._pool, caller_of(request))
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
        endings = [asyncio.create_task(link.left.wait()), asyncio.create_task(self._pool.runner.bus.until_closed())]
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for ending in endings:
                ending.cancel()
            del self._links[connection_id]
            await link.close()


class _HttpLink(AcpServer):
    """The SDK's server, for one connection of one caller."""

    def __init__(self, pool: AgentPool, caller: Caller) -> None:
        super().__init__(lambda _: NotImplemented)
        self.caller = caller
        self.left = asyncio.Event()
        self._pool = pool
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
        return _Conversation(AcpHandler(self._pool, self.caller, transport, one_stream=False), transport)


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
