"""The agent's side of one ACP connection: a handler for each method.

It uses the SDK's connection and models but not its router, which lets `_meta` override a request's parameters.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Generator
from contextlib import AsyncExitStack, contextmanager, suppress
from importlib.metadata import version
from typing import Any, Literal

from acp import RequestError, schema
from acp._transport import Transport
from acp.connection import Connection
from pydantic import BaseModel, Field, ValidationError

from agentpool.errors import AgentPoolError, Forbidden, InvalidRequest, NotFound, TooManyRequests
from agentpool.manifest import HttpMcpServerConfig, McpServerConfig, StdioMcpServerConfig
from agentpool.requests import Caller
from agentpool.service import PoolService
from agentpool_server.protocols.acp.converter import prompt_message
from agentpool_server.protocols.acp.editor import NOT_FOUND, EditorConnection, SessionUpdateWriter
from agentpool_server.protocols.acp.session import AcpSession, SteeringOutcome
from agentpool_server.shared.jsonrpc import INTERNAL_ERROR, INVALID_PARAMS
from agentpool_server.shared.web import UNEXPECTED_ERROR, invalid_body, validated

logger = logging.getLogger(__name__)

_VERSION = version("agentpool")

_Method = tuple[type[BaseModel], Callable[[Any], Awaitable[BaseModel | None]]]
_OpenRequest = schema.NewSessionRequest | schema.LoadSessionRequest | schema.ResumeSessionRequest
_McpServer = schema.McpServerStdio | schema.HttpMcpServer | schema.SseMcpServer | schema.AcpMcpServer


class SteeringOptions(BaseModel):
    """`_meta.steering` of a `_session/steering` request, an extension that Claude's and Codex's adapters have too."""

    idle_behavior: Literal["promptRequired"] | None = Field(default=None, alias="idleBehavior")
    """If no turn is under way, leave the message with the editor instead of starting a turn."""


class SteeringResponse(BaseModel):
    outcome: SteeringOutcome
    reason: Literal["noRunningTurn"] | None = None


class AcpHandler:
    """Serves one editor as one caller."""

    def __init__(
        self,
        service: PoolService,
        caller: Caller,
        transport: Transport,
        *,
        ordered: bool = True,
        agent: str | None = None,
    ) -> None:
        """Set `ordered` to False if the transport may reorder messages of different sessions.

        New sessions begin with `agent`, or else with the caller's default.
        """
        self._agent = agent
        self._ordered = ordered
        self._service = service
        self._caller = caller
        self._connection = Connection(self._dispatch, transport, listening=False)
        self._editor = EditorConnection(self._connection)
        self._connected = True
        self._sessions: dict[str, AcpSession] = {}
        self._requests: dict[str, _Method] = {
            "initialize": (schema.InitializeRequest, self._initialize),
            "session/new": (schema.NewSessionRequest, self._new_session),
            "session/load": (schema.LoadSessionRequest, self._load_session),
            "session/resume": (schema.ResumeSessionRequest, self._resume_session),
            "session/list": (schema.ListSessionsRequest, self._list_sessions),
            "session/close": (schema.CloseSessionRequest, self._close_session),
            "session/delete": (schema.DeleteSessionRequest, self._delete_session),
            "session/set_mode": (schema.SetSessionModeRequest, self._set_mode),
            "session/set_config_option": (schema.SetSessionConfigOptionSelectRequest, self._set_option),
            "session/prompt": (schema.PromptRequest, self._prompt),
            "_session/steering": (schema.PromptRequest, self._steer),
        }
        self._notifications: dict[str, _Method] = {"session/cancel": (schema.CancelNotification, self._cancel)}

    async def serve(self) -> None:
        """Serve until the editor disconnects, then release its runs and stop its MCP servers."""
        async with AsyncExitStack() as stack:
            try:
                await self._connection.main_loop()
            finally:
                self._connected = False
                await self._connection.close()
                for session in self._sessions.values():
                    stack.push_async_exit(session)

    async def _dispatch(self, method: str, params: Any, is_notification: bool) -> BaseModel | None:
        methods = self._notifications if is_notification else self._requests
        try:
            if method not in methods:
                raise RequestError.method_not_found(method)
            model, handler = methods[method]
            with as_request_errors(method):
                return await handler(validated(model, params or {}))
        except RequestError as error:
            if not is_notification:
                raise
            logger.info("Ignored the notification %r: %s", method, error)
            return None

    async def _initialize(self, request: schema.InitializeRequest) -> schema.InitializeResponse:
        self._editor.capabilities = request.client_capabilities or schema.ClientCapabilities()
        if not self._ordered:  # a subagent's updates could come before its announcement
            self._editor.capabilities.subagents = None
        return schema.InitializeResponse(
            protocol_version=1,
            agent_info=schema.Implementation(name="agentpool", version=_VERSION),
            agent_capabilities=schema.AgentCapabilities(
                load_session=True,
                prompt_capabilities=schema.PromptCapabilities(image=True, audio=True, embedded_context=True),
                mcp_capabilities=schema.McpCapabilities(http=True, sse=True),
                session_capabilities=schema.SessionCapabilities(
                    list=schema.SessionListCapabilities(),
                    resume=schema.SessionResumeCapabilities(),
                    close=schema.SessionCloseCapabilities(),
                    delete=schema.SessionDeleteCapabilities(),
                ),
            ),
            auth_methods=[],
            field_meta={"steering": {"supported": True}},
        )

    async def _new_session(self, request: schema.NewSessionRequest) -> schema.NewSessionResponse:
        session = await self._open_session(None, request)
        return schema.NewSessionResponse(session_id=session.id, **(await session.open(replay=False)).response_fields())

    async def _load_session(self, request: schema.LoadSessionRequest) -> schema.LoadSessionResponse:
        session = await self._open_session(request.session_id, request)
        return schema.LoadSessionResponse(**(await session.open(replay=True)).response_fields())

    async def _resume_session(self, request: schema.ResumeSessionRequest) -> schema.ResumeSessionResponse:
        session = await self._open_session(request.session_id, request)
        return schema.ResumeSessionResponse(**(await session.open(replay=False)).response_fields())

    async def _list_sessions(self, request: schema.ListSessionsRequest) -> schema.ListSessionsResponse:
        # Sessions without a `cwd` use the default folder, so the store cannot filter by that folder.
        default_cwd = str(await self._service.session_root(self._caller, None))
        cwd, cursor = None if request.cwd == default_cwd else request.cwd, request.cursor
        while True:
            page = await self._service.sessions.recent(self._caller, cwd=cwd, after=cursor)
            found = [
                schema.SessionInfo(
                    session_id=s.id, cwd=s.cwd or default_cwd, title=s.title, updated_at=s.updated_at.isoformat()
                )
                for s in page.items
                if request.cwd in (None, s.cwd or default_cwd)
            ]
            cursor = page.next
            if found or cursor is None:
                return schema.ListSessionsResponse(sessions=found, next_cursor=cursor)

    async def _close_session(self, request: schema.CloseSessionRequest) -> schema.CloseSessionResponse:
        await self._close(request.session_id)
        return schema.CloseSessionResponse()

    async def _delete_session(self, request: schema.DeleteSessionRequest) -> schema.DeleteSessionResponse:
        stored = await self._service.sessions.get(self._caller, request.session_id)
        for name in [name for name, session in self._sessions.items() if session.id == stored.id]:
            with suppress(NotFound):  # it was closed meanwhile
                await self._close(name)
        await self._service.sessions.delete(self._caller, stored.id)
        return schema.DeleteSessionResponse()

    async def _set_mode(self, request: schema.SetSessionModeRequest) -> schema.SetSessionModeResponse:
        await self._session(request.session_id).set_option("agent", request.mode_id)
        return schema.SetSessionModeResponse()

    async def _set_option(
        self, request: schema.SetSessionConfigOptionSelectRequest
    ) -> schema.SetSessionConfigOptionResponse:
        settings = await self._session(request.session_id).set_option(request.config_id, request.value)
        return schema.SetSessionConfigOptionResponse(config_options=settings.options())

    async def _prompt(self, request: schema.PromptRequest) -> schema.PromptResponse:
        turn = await self._session(request.session_id).prompt(prompt_message(request.prompt))
        try:
            return await turn.response()
        except asyncio.CancelledError:
            if self._connected:  # the editor withdrew the request
                await turn.cancel()
            raise

    async def _steer(self, request: schema.PromptRequest) -> SteeringResponse:
        options = validated(SteeringOptions, (request.field_meta or {}).get("steering") or {})
        session, message = self._session(request.session_id), prompt_message(request.prompt)
        if (outcome := await session.steer(message, may_start=options.idle_behavior is None)) == "promptRequired":
            return SteeringResponse(outcome=outcome, reason="noRunningTurn")
        return SteeringResponse(outcome=outcome)

    async def _cancel(self, request: schema.CancelNotification) -> None:
        await self._session(request.session_id).cancel()

    def _session(self, name: str) -> AcpSession:
        if name not in self._sessions:
            raise NotFound(f"No session {name!r} is open here. Use session/new or session/load first.")
        return self._sessions[name]

    async def _open_session(self, name: str | None, request: _OpenRequest) -> AcpSession:
        """Open the stored session with this id or alias, or else a new session."""
        service, caller = self._service, self._caller
        if request.additional_directories or request.system_prompt:
            raise InvalidRequest("additionalDirectories and systemPrompt are not supported.")
        requested = request.mcp_servers or ()
        servers = [_mcp_config(server) for server in requested] if caller.is_admin else []
        folder = await service.session_root(caller, request.cwd)
        if name is None:
            node = self._agent and service.nodes_for(caller)[self._agent].name
            stored = await service.sessions.create(caller, cwd=request.cwd, node=node)
        elif (stored := await service.sessions.get(caller, name)).cwd != request.cwd:
            await service.sessions.update(caller, stored.id, cwd=request.cwd)
        name = name or stored.id
        if not (session := self._sessions.get(name)):
            writer = SessionUpdateWriter(self._editor, name, folder)
            session = self._sessions[name] = AcpSession(service, caller, writer, stored.id, folder)
            await session.__aenter__()
        session.set_mcp_servers(servers)
        if requested and not caller.is_admin:
            names = ", ".join(server.name or "one without a name" for server in requested)
            session.queue_notice(f"Only an admin may add MCP servers, so this session works without: {names}.")
        return session

    async def _close(self, name: str) -> None:
        async with AsyncExitStack() as stack:
            session = stack.push_async_exit(self._session(name))
            del self._sessions[name]
            await session.cancel_own_turns()


@contextmanager
def as_request_errors(method: str) -> Generator[None]:
    """Convert every exception to `RequestError`. The SDK would send any other exception's text to the editor."""
    try:
        yield
    except RequestError:
        raise
    except NotFound as error:
        raise RequestError(NOT_FOUND, str(error)) from None
    except (InvalidRequest, Forbidden) as error:
        raise RequestError(INVALID_PARAMS, str(error)) from None
    except TooManyRequests as error:
        raise RequestError(INTERNAL_ERROR, str(error), {"code": error.code, "retryAfter": error.retry_after}) from None
    except AgentPoolError as error:
        raise RequestError(INTERNAL_ERROR, str(error)) from None
    except Exception:
        logger.exception("%s failed unexpectedly", method)
        raise RequestError(INTERNAL_ERROR, UNEXPECTED_ERROR) from None


def _mcp_config(server: _McpServer) -> McpServerConfig:
    name = server.name or None
    try:
        if isinstance(server, schema.McpServerStdio):
            env = {variable.name: variable.value for variable in server.env}
            return StdioMcpServerConfig(
                name=name, command=server.command, args=tuple(server.args), env=env, optional=True
            )
        if isinstance(server, schema.AcpMcpServer):
            raise InvalidRequest(f"The MCP server {name!r} must use stdio, http or sse.")
        headers = {header.name: header.value for header in server.headers}
        transport = "sse" if server.type == "sse" else "streamable-http"
        return HttpMcpServerConfig(type=transport, name=name, url=server.url, headers=headers, optional=True)
    except ValidationError as error:
        raise InvalidRequest(f"The MCP server {name!r} cannot be used. {invalid_body(error)}") from None
