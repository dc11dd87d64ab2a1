"""The agent's side of one connection: ACP's methods, and its words for errors.

It uses the SDK's connection and models but not its router, which lets `_meta` override a request's parameters.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from acp import RequestError, schema
from acp._transport import Transport
from acp.connection import Connection
from pydantic import BaseModel, ValidationError

from agentpool.errors import AgentPoolError, InvalidRequest, NotFound
from agentpool.events import RunCompleted, RunFailed
from agentpool.manifest import HttpMcpServerConfig, McpServerConfig, StdioMcpServerConfig
from agentpool.messages import StopReason
from agentpool.pool import AgentPool
from agentpool.requests import Caller
from agentpool_server.acp_server.content import message_of
from agentpool_server.acp_server.editor import Editor
from agentpool_server.acp_server.session import OpenSession
from agentpool_server.web import invalid_body

logger = logging.getLogger(__name__)

_INVALID_PARAMS, _INTERNAL_ERROR, _NOT_FOUND = -32602, -32603, -32002
_STOP_REASONS: dict[StopReason, Literal["max_tokens", "refusal"]] = {"max_tokens": "max_tokens", "refusal": "refusal"}

_Method = tuple[type[BaseModel], Callable[[Any], Awaitable[BaseModel | None]]]
_McpServer = schema.McpServerStdio | schema.HttpMcpServer | schema.SseMcpServer | schema.AcpMcpServer


class AcpAgent:
    def __init__(self, pool: AgentPool, caller: Caller, transport: Transport) -> None:
        self._pool = pool
        self._caller = caller
        self._connection = Connection(self._dispatch, transport, listening=False)
        self._connected = True
        self._sessions: dict[str, OpenSession] = {}
        self._open = AsyncExitStack()
        self._requests: dict[str, _Method] = {
            "initialize": (schema.InitializeRequest, self._initialize),
            "session/new": (schema.NewSessionRequest, self._new_session),
            "session/load": (schema.LoadSessionRequest, self._load_session),
            "session/prompt": (schema.PromptRequest, self._prompt),
        }
        self._notifications: dict[str, _Method] = {"session/cancel": (schema.CancelNotification, self._cancel)}

    async def serve(self) -> None:
        """Answer the editor until it leaves. Then let go of its runs, and stop its MCP servers."""
        async with self._open:
            try:
                await self._connection.main_loop()
            finally:
                self._connected = False
                await self._connection.close()

    async def _dispatch(self, method: str, params: Any, is_notification: bool) -> BaseModel | None:
        try:
            return await self._call((self._notifications if is_notification else self._requests), method, params)
        except RequestError as error:
            if not is_notification:
                raise
            logger.info("Ignored the notification %r: %s", method, error)
            return None

    async def _call(self, methods: dict[str, _Method], method: str, params: Any) -> BaseModel | None:
        if method not in methods:
            raise RequestError.method_not_found(method)
        model, handler = methods[method]
        try:
            request = model.model_validate(params or {})
        except ValidationError as error:
            raise RequestError(_INVALID_PARAMS, str(invalid_body(error))) from None
        try:
            return await handler(request)
        except RequestError:
            raise
        except NotFound as error:
            raise RequestError(_NOT_FOUND, str(error)) from None
        except InvalidRequest as error:
            raise RequestError(_INVALID_PARAMS, str(error)) from None
        except AgentPoolError as error:
            raise RequestError(_INTERNAL_ERROR, str(error)) from None
        except Exception:  # the SDK would send the exception's text
            logger.exception("%s failed unexpectedly", method)
            raise RequestError(_INTERNAL_ERROR, "Something went wrong. The server's log has the details.") from None

    async def _initialize(self, request: schema.InitializeRequest) -> schema.InitializeResponse:
        return schema.InitializeResponse(
            protocol_version=1,
            agent_info=schema.Implementation(name="agentpool", version=version("agentpool")),
            agent_capabilities=schema.AgentCapabilities(
                load_session=True,
                prompt_capabilities=schema.PromptCapabilities(image=True, embedded_context=True),
                mcp_capabilities=schema.McpCapabilities(http=True, sse=True),
            ),
            auth_methods=[],
        )

    async def _new_session(self, request: schema.NewSessionRequest) -> schema.NewSessionResponse:
        cwd, servers = _folder(request.cwd), [_mcp_config(server) for server in request.mcp_servers]
        session = await self._pool.sessions.create(self._caller, cwd=request.cwd)
        await self._open_session(session.id, session.id, cwd, servers)
        return schema.NewSessionResponse(session_id=session.id)

    async def _load_session(self, request: schema.LoadSessionRequest) -> schema.LoadSessionResponse:
        cwd, servers = _folder(request.cwd), [_mcp_config(server) for server in request.mcp_servers]
        session = await self._pool.sessions.get(self._caller, request.session_id)
        if session.cwd != request.cwd:
            await self._pool.sessions.update(self._caller, session.id, cwd=request.cwd)
        opened = await self._open_session(request.session_id, session.id, cwd, servers)
        await opened.replay()
        return schema.LoadSessionResponse()

    async def _prompt(self, request: schema.PromptRequest) -> schema.PromptResponse:
        turn = await self._session(request.session_id).prompt(message_of(request.prompt))
        try:
            ending = await asyncio.shield(turn.task)
        except asyncio.CancelledError:
            if self._connected:  # the editor withdrew the request
                await turn.cancel()
            raise
        match ending:
            case RunCompleted():
                return schema.PromptResponse(stop_reason=_STOP_REASONS.get(ending.reply.stop_reason, "end_turn"))
            case RunFailed():
                raise RequestError(_INTERNAL_ERROR, ending.error.message, {"code": ending.error.code})
            case _:
                return schema.PromptResponse(stop_reason="cancelled")

    async def _cancel(self, request: schema.CancelNotification) -> None:
        await self._session(request.session_id).cancel()

    def _session(self, name: str) -> OpenSession:
        if name not in self._sessions:
            raise NotFound(f"No session {name!r} is open here. Use session/new or session/load first.")
        return self._sessions[name]

    async def _open_session(
        self, name: str, session_id: str, cwd: Path, servers: Sequence[McpServerConfig]
    ) -> OpenSession:
        if session := self._sessions.get(name):
            session.lend(servers)
            return session
        session = OpenSession(self._pool, self._caller, Editor(self._connection, name), session_id, cwd)
        session.lend(servers)
        self._sessions[name] = await self._open.enter_async_context(session)
        return session


def _folder(cwd: str) -> Path:
    if not (folder := Path(cwd)).is_absolute():
        raise InvalidRequest(f"cwd must be an absolute path, and {cwd!r} is not.")
    return folder


def _mcp_config(server: _McpServer) -> McpServerConfig:
    name = server.name or None
    try:
        if isinstance(server, schema.McpServerStdio):
            env = {variable.name: variable.value for variable in server.env}
            return StdioMcpServerConfig(name=name, command=server.command, args=tuple(server.args), env=env)
        if isinstance(server, schema.AcpMcpServer):
            raise InvalidRequest(f"The MCP server {name!r} must use stdio, http or sse.")
        headers = {header.name: header.value for header in server.headers}
        transport = "sse" if server.type == "sse" else "streamable-http"
        return HttpMcpServerConfig(type=transport, name=name, url=server.url, headers=headers)
    except ValidationError as error:
        raise InvalidRequest(f"The MCP server {name!r} cannot be used. {invalid_body(error)}") from None
