"""A connection to an ACP agent, and the agent's sessions that are open on it."""

from __future__ import annotations

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any, TypeVar

from acp import RequestError, schema
from acp.connection import Connection
from pydantic import BaseModel, ValidationError

from agentpool.adapters.acp.settings import AcpLaunchSettings
from agentpool.adapters.acp.transports import AcpNetworkTransport, AcpProcessTransport
from agentpool.adapters.turns import NodeNote
from agentpool.errors import FailureCode, RunError
from agentpool.manifest import McpServerConfig, StdioMcpServerConfig
from agentpool.messages import as_dict, as_text
from agentpool.nodes.node import Turn

logger = logging.getLogger(__name__)

PROTOCOL_VERSION = 1
MAX_OPEN_SESSIONS = 64
"""The limit for one connection, if the agent can close sessions."""

AUTHENTICATION_REQUIRED = -32000
NOT_FOUND = -32002

_SESSION_NOTE = "acp.session"
_READS_KEY = re.compile("key|token|env", re.IGNORECASE)

_Response = TypeVar("_Response", bound=BaseModel)
_Listener = Callable[[str, dict[str, Any]], Awaitable[Any]]
_McpServer = schema.HttpMcpServer | schema.SseMcpServer | schema.AcpMcpServer | schema.McpServerStdio
_SessionResponse = schema.NewSessionResponse | schema.LoadSessionResponse | schema.ResumeSessionResponse


class AcpRequestRefused(RunError):
    """The agent answered with an error and is still running. Its stderr is left out: it would add only a traceback."""

    def __init__(self, message: str, code: FailureCode, problem: str, rpc_code: int | None) -> None:
        super().__init__(message, code)
        self.problem = problem
        """The message without the agent's name."""
        self.rpc_code = rpc_code


@dataclass(frozen=True, slots=True)
class AcpRemoteSession:
    """The agent's session that mirrors a local session. It is stored as a session note, so keep the field names."""

    id: str
    cwd: str
    seen: str
    """The id of the last input that it was sent."""
    cost: float = 0
    """The total cost that the agent has reported, in US dollars."""

    @classmethod
    async def load(cls, turn: Turn) -> AcpRemoteSession | None:
        stored = await NodeNote.of(turn, _SESSION_NOTE).read()
        return cls(**stored) if stored else None

    async def save(self, turn: Turn) -> None:
        await NodeNote.of(turn, _SESSION_NOTE).write(asdict(self))

    @staticmethod
    async def forget(turn: Turn) -> None:
        """Make the next turn start a new session, which gets the conversation so far as text."""
        await NodeNote.of(turn, _SESSION_NOTE).write(None)


class AcpConnection:
    """One connection to an agent, which for a program is one process. Several sessions share it."""

    def __init__(self, settings: AcpLaunchSettings, environment: dict[str, str]) -> None:
        self.settings = settings
        self.environment = environment
        self.folders: set[str] = set()
        """The working folders that `environment` is known to be right for."""
        self.capabilities = schema.AgentCapabilities()
        self.listeners: dict[str, _Listener] = {}
        """By remote session id. A session without a listener has its updates dropped and its requests refused."""
        self.users = 0
        self._sessions: dict[str, str] = {}
        """The `seen` of each open session, by its id, the least recently used first."""
        self._auth_methods: list[str] = []
        """The methods that the agent can complete by itself, without a terminal."""
        self._auth_lock = asyncio.Lock()
        url = settings.config.url
        self._transport = AcpNetworkTransport(settings, url) if url else AcpProcessTransport(settings, environment)
        self._rpc = Connection(self._receive, self._transport)
        self._idle_timer: asyncio.TimerHandle | None = None
        self._initializing = asyncio.create_task(self._initialize())
        self.ended = self._transport.ended
        self.closed = asyncio.create_task(self._close_when_ended())

    def acquire(self) -> None:
        self.users += 1
        if self._idle_timer:
            self._idle_timer.cancel()

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            timeout = self.settings.config.idle_timeout
            self._idle_timer = asyncio.get_running_loop().call_later(timeout, self.stop, "was idle.")

    def stop(self, problem: str, code: FailureCode = "model_unavailable") -> None:
        self._transport.end(problem, code)

    def error(self, problem: str, code: FailureCode) -> RunError:
        """An error that quotes the last lines of the program's stderr."""
        return RunError(self._transport.failure(problem, code).message, code)

    async def wait_until_ready(self) -> None:
        """Raises `RunError` if the connection has ended."""
        await asyncio.wait([self._initializing])
        if self.ended.done():
            raise self._ended_error()

    def has_session(self, session: AcpRemoteSession) -> bool:
        """Whether the session is open here, and has had no later turn on another connection."""
        return self._sessions.get(session.id) == session.seen

    def mark_used(self, session: AcpRemoteSession) -> None:
        self._sessions.pop(session.id, None)
        self._sessions[session.id] = session.seen

    async def create_session(self, cwd: str) -> str:
        await self._evict_session()
        request = schema.NewSessionRequest(cwd=cwd, mcp_servers=list(self._mcp_servers()))
        opened = await self._request("session/new", request, schema.NewSessionResponse)
        await self._set_asking_mode(opened.session_id, opened)
        return opened.session_id

    async def reopen_session(self, session: AcpRemoteSession) -> bool:
        """Return whether the agent still has the session. It has no listener yet, so a replayed history is dropped."""
        if self.has_session(session):
            return True
        await self._evict_session()
        servers = list(self._mcp_servers())
        opened: _SessionResponse | None = None
        if self._session_capabilities.resume is not None:
            with suppress(AcpRequestRefused):
                resume = schema.ResumeSessionRequest(session_id=session.id, cwd=session.cwd, mcp_servers=servers)
                opened = await self._request("session/resume", resume, schema.ResumeSessionResponse)
        if opened is None and self.capabilities.load_session:
            with suppress(AcpRequestRefused):
                load = schema.LoadSessionRequest(session_id=session.id, cwd=session.cwd, mcp_servers=servers)
                opened = await self._request("session/load", load, schema.LoadSessionResponse)
        if opened is not None:
            await self._set_asking_mode(session.id, opened)
        return opened is not None

    def missing_servers_notice(self) -> str | None:
        """A text that tells the agent which of the manifest's MCP servers it does not get.

        Raises:
            RunError: A missing server is listed in this agent's own entry, and is not optional.
        """
        agent = self.settings.name
        names: list[str] = []
        for loc, server in self.settings.manifest.mcp_servers_of(agent).items():
            unsupported = None if self._supports(server) else f"it cannot use {server.type}"
            if reason := self.settings.reason_to_withhold(server) or unsupported:
                names.append(name := server.name or ".".join(map(str, loc)))
                if loc[0] == "agents" and not server.optional:
                    advice = "Remove the server, or mark it `optional`."
                    raise RunError(f"{agent} cannot get the MCP server {name}: {reason}. {advice}", "misconfigured")
        return f"These MCP servers and their tools are not available to you: {', '.join(names)}." if names else None

    async def prompt(self, request: schema.PromptRequest) -> schema.PromptResponse:
        """Send a prompt and wait for its end, without a timeout. Raises like `_send`."""
        return await self._send("session/prompt", request, schema.PromptResponse)

    async def cancel(self, session_id: str) -> None:
        await self._transport.send({"jsonrpc": "2.0", "method": "session/cancel", "params": {"sessionId": session_id}})

    async def authenticate_after(self, refusal: AcpRequestRefused) -> None:
        """Authenticate if the refusal demands it and the agent offers a method. Otherwise raise `RunError`."""
        chosen, offered = self.settings.config.auth_method, self._auth_methods
        if refusal.rpc_code != AUTHENTICATION_REQUIRED or not (chosen or offered):
            raise refusal
        # A method that reads a key is preferred, since the others tend to wait for a person at a browser.
        methods = [chosen] if chosen else [method for method in offered if _READS_KEY.search(method)] or offered
        problems = [refusal.problem]
        async with self._auth_lock:
            for method in methods:
                try:
                    request = schema.AuthenticateRequest(method_id=method)
                    await self._send_with_timeout("authenticate", request, schema.AuthenticateResponse)
                except AcpRequestRefused as error:
                    problems.append(f"With {method!r} it {error.problem}")
                else:
                    return
        advice = f"give it a key in `env`, or set `auth_method` (it offers {', '.join(offered) or 'none'})"
        raise self._refusal(f"{' '.join(problems)} Sign in to it, {advice}.", "model_refused")

    async def _initialize(self) -> None:
        config = self.settings.config
        files = config.allow_file_operations
        request = schema.InitializeRequest(
            protocol_version=PROTOCOL_VERSION,
            client_info=schema.Implementation(name="agentpool", version=version("agentpool")),
            client_capabilities=schema.ClientCapabilities(
                fs=schema.FileSystemCapabilities(read_text_file=files, write_text_file=files),
                terminal=config.allow_terminal,
            ),
        )
        await self._transport.open()
        try:
            response = await self._send_with_timeout("initialize", request, schema.InitializeResponse)
        except RunError as error:
            if isinstance(error, AcpRequestRefused):
                self.stop(error.problem, error.failure.code)
            return
        if response.protocol_version != PROTOCOL_VERSION:
            self.stop(f"speaks version {response.protocol_version} of ACP, not {PROTOCOL_VERSION}.", "misconfigured")
        self.capabilities = response.agent_capabilities or self.capabilities
        # The SDK fills in the type `terminal` for a method that names no type.
        self._auth_methods = [m.id for m in response.auth_methods or () if "type" not in m.model_fields_set]

    async def _close_when_ended(self) -> None:
        await asyncio.wait([self.ended])
        if self.settings.config.url:  # connecting may hang, whereas a process must finish starting to be killed
            self._initializing.cancel()
        await asyncio.wait([self._initializing])
        await self._rpc.close()

    async def _receive(self, method: str, params: Any, is_notification: bool) -> Any:
        fields = as_dict(params)
        if listener := self.listeners.get(str(fields.get("sessionId"))):
            if not is_notification or method == "session/update":
                return await listener(method, fields)
        elif not is_notification:
            raise RequestError(-32800, "No prompt is open in this session.")
        return None

    async def _request(self, method: str, params: BaseModel, response_type: type[_Response]) -> _Response:
        """Send a request with a timeout. If the agent demands authentication, do that and retry once."""
        try:
            return await self._send_with_timeout(method, params, response_type)
        except AcpRequestRefused as refusal:
            await self.authenticate_after(refusal)
        return await self._send_with_timeout(method, params, response_type)

    async def _send_with_timeout(self, method: str, params: BaseModel, response_type: type[_Response]) -> _Response:
        timeout = self.settings.request_timeout
        try:
            async with asyncio.timeout(timeout):
                return await self._send(method, params, response_type)
        except TimeoutError:
            self.stop(f"did not answer {method} within {timeout:g} s.", "timed_out")
            raise self._ended_error() from None

    async def _send(self, method: str, params: BaseModel, response_type: type[_Response]) -> _Response:
        """Raises `AcpRequestRefused`, or a plain `RunError` if the connection has ended."""
        if self.ended.done():
            raise self._ended_error()
        body = params.model_dump(mode="json", by_alias=True, exclude_none=True, exclude_unset=True)
        try:
            return response_type.model_validate(await self._rpc.send_request(method, body) or {})
        except ConnectionError:
            self.stop("sent a message that could not be read.", "model_misbehaved")
            raise self._ended_error() from None
        except RequestError as error:
            code = "model_refused" if error.code == AUTHENTICATION_REQUIRED else "model_unavailable"
            raise self._refusal(f"failed at {method}: {_describe(error)}.", code, error.code) from None
        except ValidationError:
            raise self._refusal(f"gave an invalid answer to {method}.", "model_misbehaved") from None

    def _refusal(self, problem: str, code: FailureCode, rpc_code: int | None = None) -> AcpRequestRefused:
        return AcpRequestRefused(self._transport.describe(problem), code, problem, rpc_code)

    def _ended_error(self) -> RunError:
        return RunError(self.ended.result().message, self.ended.result().code)

    async def _set_asking_mode(self, session_id: str, opened: _SessionResponse) -> None:
        """Leave a mode that acts without permission, which the program's settings or a stored session may select."""
        if not (modes := self.settings.preset.asking_modes):
            return
        if opened.modes:
            if opened.modes.current_mode_id not in modes:
                mode = schema.SetSessionModeRequest(session_id=session_id, mode_id=modes[0])
                await self._request("session/set_mode", mode, schema.SetSessionModeResponse)
            return
        for option in opened.config_options or ():
            if "mode" in (option.category, option.id) and option.current_value not in modes:
                value = schema.SetSessionConfigOptionSelectRequest(
                    session_id=session_id, config_id=option.id, value=modes[0]
                )
                await self._request("session/set_config_option", value, schema.SetSessionConfigOptionResponse)

    async def _evict_session(self) -> None:
        """At the limit, close the oldest idle session. Clients that name no session open one with every request."""
        if len(self._sessions) < MAX_OPEN_SESSIONS or self._session_capabilities.close is None:
            return
        if oldest := next((session_id for session_id in self._sessions if session_id not in self.listeners), None):
            del self._sessions[oldest]
            with suppress(AcpRequestRefused):
                request = schema.CloseSessionRequest(session_id=oldest)
                await self._request("session/close", request, schema.CloseSessionResponse)

    @property
    def _session_capabilities(self) -> schema.SessionCapabilities:
        return self.capabilities.session_capabilities or schema.SessionCapabilities()

    def _supports(self, server: McpServerConfig) -> bool:
        supported = self.capabilities.mcp_capabilities or schema.McpCapabilities()
        return server.type == "stdio" or bool(supported.sse if server.type == "sse" else supported.http)

    def _mcp_servers(self) -> Iterator[_McpServer]:
        agent, folder = self.settings.name, self.settings.manifest.folder
        for number, server in enumerate(self.settings.mcp_servers, 1):
            name = server.name or f"server{number}"
            if isinstance(server, StdioMcpServerConfig):
                # ACP has no field for a server's working folder, and the manifest's relative paths depend on it.
                args = ["-c", 'cd "$0" && exec "$@"', str(folder / server.cwd), server.command, *server.args]
                env = [schema.EnvVariable(name=key, value=value) for key, value in server.env.items()]
                yield schema.McpServerStdio(name=name, command="/bin/sh", args=args, env=env)
            elif self._supports(server):
                headers = [schema.HttpHeader(name=key, value=value) for key, value in server.headers.items()]
                server_type = schema.SseMcpServer if server.type == "sse" else schema.HttpMcpServer
                yield server_type(name=name, url=server.url, headers=headers)
            else:
                logger.warning("%s does not get the MCP server %s: it cannot use %s", agent, name, server.type)


def _describe(error: RequestError) -> str:
    details = as_dict(error.data).get("details", error.data)
    return f"{error}: {as_text(details)}".rstrip(".") if details else str(error).rstrip(".")
