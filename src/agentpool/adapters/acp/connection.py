"""One connection to an agent, which is one process if the agent is a program. Several sessions share it.

The two ways to reach an agent, as transports of the SDK that can say why they ended.

The agent's session that stands for one of ours: found again where that is possible, and otherwise made.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import re
import signal
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar, cast

import httpx2
import psutil
from acp import RequestError, schema
from acp._transport import Transport
from acp.connection import Connection
from acp.http.client import AcpHttpStatusError, create_http_stream
from acp.ws.client import _WebSocketTransport  # pyright: ignore[reportPrivateUsage]
from pydantic import BaseModel, ValidationError
from websockets import WebSocketException
from websockets.asyncio.client import connect

from agentpool.adapters.acp.settings import AcpLaunchSettings
from agentpool.adapters.turns import NodeNote
from agentpool.environment.execution import environment_for
from agentpool.errors import Failure, FailureCode, RunError
from agentpool.manifest import McpServerConfig, StdioMcpServerConfig, redact
from agentpool.messages import as_text, well_formed
from agentpool.network import connection_problem
from agentpool.nodes.node import Turn

logger = logging.getLogger(__name__)

GRACE = 2
"""Seconds for a program to leave after its stdin is closed, and again after SIGTERM."""
MAX_MESSAGE = 64 * 2**20
MAX_STDERR = 16 * 2**20
"""Between two messages."""
MAX_STRAY_LINES = 10_000
"""Lines on stdout that are not ACP, between two messages."""

_TAIL_SIZE = 8192
_TAIL_LINES = 10
_STRAY_LINES_LOGGED = 20
_LEADING_ESCAPES = re.compile(r"^(?:\ufeff|\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\))+")
"""A byte order mark, or what sets a terminal's colour or title. These come without a line end of their own."""
_NETWORK_ERRORS = (OSError, ValueError, ImportError, httpx2.HTTPError, AcpHttpStatusError, WebSocketException)


class AcpTransport(ABC):
    def __init__(self, setup: AcpLaunchSettings) -> None:
        self.ended: asyncio.Future[Failure] = asyncio.get_running_loop().create_future()
        self._setup = setup
        self._inbox: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()

    @abstractmethod
    async def open(self) -> None:
        """If this fails, the channel has ended."""

    @abstractmethod
    async def send(self, message: dict[str, Any]) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def receive(self) -> dict[str, Any] | None:
        return await self._inbox.get()

    def end(self, cause: str, code: FailureCode = "model_unavailable") -> None:
        """`cause` goes on from the agent's name. Only the first one counts."""
        if not self.ended.done():
            self.ended.set_result(self.failure(cause, code))
            self._inbox.put_nowait(None)

    def failure(self, cause: str, code: FailureCode) -> Failure:
        return Failure(code, self.describe(cause))

    def describe(self, cause: str) -> str:
        return self._redact(f"{self._setup.name} {cause}")

    def _redact(self, text: str) -> str:
        return redact(well_formed(text), self._setup.manifest.secrets)


class AcpProcessTransport(AcpTransport, asyncio.SubprocessProtocol):
    """A child process. Not the SDK's, which hides noise, leaves stderr unread and lets grandchildren live on."""

    def __init__(self, setup: AcpLaunchSettings) -> None:
        super().__init__(setup)
        self._process: asyncio.SubprocessTransport | None = None
        self._exited = asyncio.Event()
        self._line = bytearray()
        self._stderr = b""
        self._stderr_since_message = 0
        self._stray_lines = 0
        self._last_stray_line = ""

    async def open(self) -> None:
        setup = self._setup
        environment = environment_for(setup.manifest) | setup.preset.asking_env | setup.config.env
        try:
            self._process, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: self, *setup.command, cwd=setup.home, env=environment, start_new_session=True
            )
        except (OSError, ValueError) as error:
            reason = "it is not installed, or not on the PATH" if isinstance(error, FileNotFoundError) else error
            self.end(f"cannot start the program {setup.command[0]!r}: {reason}.", "misconfigured")

    async def send(self, message: dict[str, Any]) -> None:
        if not self.ended.done() and not self._stdin.is_closing():
            self._stdin.write(json.dumps(message).encode() + b"\n")

    async def close(self) -> None:
        if self._process is None:
            return
        # Found first, since those in a process group of their own cannot be traced once their parent has gone.
        descendants = [] if self._exited.is_set() else await asyncio.to_thread(_descendants, self._process.get_pid())
        for stop in (self._stdin.close, lambda: self._signal(signal.SIGTERM), lambda: self._signal(signal.SIGKILL)):
            if not self._exited.is_set():
                stop()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(GRACE):
                        await self._exited.wait()
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.close()

    def failure(self, cause: str, code: FailureCode) -> Failure:
        text = self._redact(self._stderr.decode(errors="replace"))
        if len(self._stderr) == _TAIL_SIZE:  # the first line is cut, perhaps in the middle of a secret
            text = text.partition("\n")[2]
        tail = "\n".join([line[:300] for line in text.splitlines() if line.strip()][-_TAIL_LINES:])
        if self._stray_lines:
            cause = f"{cause} Its last line on stdout was not ACP: {self._last_stray_line!r}."
        return super().failure(f"{cause} The last lines of its stderr:\n{tail}" if tail else cause, code)

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if fd == 2:
            self._stderr = (self._stderr + data)[-_TAIL_SIZE:]
            self._stderr_since_message += len(data)
            if self._stderr_since_message > MAX_STDERR:
                self.end("flooded its stderr, and was stopped.", "model_misbehaved")
        elif not self.ended.done():
            *ends, rest = data.split(b"\n")
            for end in ends:
                self._read(self._line + end)
                self._line.clear()
            self._line += rest
            if len(self._line) > MAX_MESSAGE:
                self.end(f"sent a message of more than {MAX_MESSAGE:,} bytes.", "model_misbehaved")

    def process_exited(self) -> None:
        self._exited.set()
        self._signal(signal.SIGKILL)
        # Its last words may still be in the pipes. But those stay open if a child that left the group holds them.
        asyncio.get_running_loop().call_later(GRACE, self.connection_lost, None)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._process and (status := self._process.get_returncode()) is not None:
            self.end(f"exited with status {status}." if status >= 0 else f"was killed by signal {-status}.")

    @property
    def _stdin(self) -> asyncio.WriteTransport:
        assert self._process is not None
        return cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))

    def _signal(self, number: int) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.get_pid(), number)

    def _read(self, line: bytearray) -> None:
        if self.ended.done() or not (text := _LEADING_ESCAPES.sub("", line.decode(errors="replace")).strip()):
            return
        try:
            message = json.loads(text)
        except (ValueError, RecursionError):
            message = None
        if isinstance(message, dict) and "jsonrpc" in message:
            self._stderr_since_message = self._stray_lines = 0
            self._inbox.put_nowait(cast(dict[str, Any], message))
            return
        self._stray_lines += 1
        self._last_stray_line = self._redact(text)[:200]
        if self._stray_lines <= _STRAY_LINES_LOGGED:
            logger.warning("%s wrote a line that is not ACP to its stdout: %r", self._setup.name, self._last_stray_line)
        elif self._stray_lines > MAX_STRAY_LINES:
            self.end("flooded its stdout, and was stopped.", "model_misbehaved")


class _DirectWebSocketConnector(connect):
    """Follows no redirect, which would take headers such as `X-API-Key`, and the prompts, to another host."""

    def process_redirect(self, exc: Exception) -> Exception:
        return exc


class AcpNetworkTransport(AcpTransport):
    """A WebSocket, or Streamable HTTP."""

    def __init__(self, setup: AcpLaunchSettings, url: str) -> None:
        super().__init__(setup)
        self._url = url
        self._transport: Transport | None = None
        self._held = contextlib.AsyncExitStack()

    async def open(self) -> None:
        headers = self._setup.config.headers
        try:
            if self._url.lower().startswith("ws"):
                socket = await _DirectWebSocketConnector(self._url, additional_headers=headers, max_size=MAX_MESSAGE)
                self._transport = _WebSocketTransport(socket)
            else:
                http = await self._held.enter_async_context(httpx2.AsyncClient(timeout=httpx2.Timeout(10, read=None)))
                self._transport = create_http_stream(self._url, client=http, headers=headers)
        except _NETWORK_ERRORS as error:
            self._lose(error)
            return
        self._held.push_async_callback(asyncio.wait, [pump := asyncio.create_task(self._pump(self._transport))])
        self._held.callback(pump.cancel)
        self._held.push_async_callback(self._transport.close)

    async def send(self, message: dict[str, Any]) -> None:
        if self._transport and not self.ended.done():
            try:
                await self._transport.send(message)
            except _NETWORK_ERRORS as error:
                self._lose(error)

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(GRACE):
                await self._held.aclose()

    async def _pump(self, transport: Transport) -> None:
        try:
            while (message := await transport.receive()) is not None:
                self._inbox.put_nowait(message)
        except _NETWORK_ERRORS as error:
            self._lose(error)
        self.end("closed the connection.")

    def _lose(self, error: Exception) -> None:
        reason = connection_problem(error) or str(error) or type(error).__name__
        self.end(f"cannot be reached: {reason.rstrip('.')}.")


def _descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


PROTOCOL_VERSION = 1
START_TIMEOUT = 120
"""The longest wait for anything but a prompt, however long the agent's own `timeout` is."""

AUTHENTICATION_REQUIRED = -32000
NOT_FOUND = -32002

_USES_KEY = re.compile("key|token|env", re.IGNORECASE)

Response = TypeVar("Response", bound=BaseModel)
Listener = Callable[[str, dict[str, Any]], Awaitable[Any]]


class AcpRequestRefused(RunError):
    """The agent answered with an error, and is still there. Its stderr would add only a stack trace."""

    def __init__(self, channel: AcpTransport, cause: str, code: FailureCode, rpc_code: int | None = None) -> None:
        super().__init__(channel.describe(cause), code)
        self.cause = cause
        self.rpc_code = rpc_code


class AcpConnection:
    def __init__(self, setup: AcpLaunchSettings) -> None:
        self.capabilities = schema.AgentCapabilities()
        self.listeners: dict[str, Listener] = {}
        """Who gets the agent's updates and requests, by its id for the session. The rest are dropped or refused."""
        self.sessions: dict[str, str] = {}
        """The sessions that are open here, the least recently used first, with the mark of what each has seen."""
        self.users = 0
        self._setup = setup
        self._auth_methods: list[str] = []
        """Those that the agent carries out by itself, without a terminal."""
        self._authenticating = asyncio.Lock()
        self._channel = AcpNetworkTransport(setup, setup.config.url) if setup.config.url else AcpProcessTransport(setup)
        self.ended = self._channel.ended
        self._connection = Connection(self._receive, self._channel)
        self._idle: asyncio.TimerHandle | None = None
        self._starting = asyncio.create_task(self._start())
        self.closed = asyncio.create_task(self._close_at_end())

    def hold(self) -> None:
        self.users += 1
        if self._idle:
            self._idle.cancel()

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self._idle = asyncio.get_running_loop().call_later(self._setup.config.idle_timeout, self.stop, "was idle.")

    def stop(self, cause: str, code: FailureCode = "model_unavailable") -> None:
        self._channel.end(cause, code)

    def error(self, cause: str, code: FailureCode) -> RunError:
        """With the last lines of stderr."""
        return RunError(self._channel.failure(cause, code).message, code)

    async def ready(self) -> None:
        """Raises `RunError`."""
        await asyncio.wait([self._starting])
        self._check()

    async def request(self, method: str, params: BaseModel, kind: type[Response]) -> Response:
        """Make a request that needs no model, and authenticate if the agent demands it. Raises as `exchange`."""
        try:
            return await self._request(method, params, kind)
        except AcpRequestRefused as refusal:
            await self.authenticate_after(refusal)
        return await self._request(method, params, kind)

    async def authenticate_after(self, refusal: AcpRequestRefused) -> None:
        """Authenticate if that is what the refusal demands and the agent offers a way. Otherwise raise `RunError`."""
        chosen, offered = self._setup.config.auth_method, self._auth_methods
        if refusal.rpc_code != AUTHENTICATION_REQUIRED or not (chosen or offered):
            raise refusal
        # A method that reads a key is preferred, since the others tend to wait for a person at a browser.
        methods = [chosen] if chosen else [method for method in offered if _USES_KEY.search(method)] or offered
        reasons: list[str] = []
        async with self._authenticating:
            for method in methods:
                try:
                    request = schema.AuthenticateRequest(method_id=method)
                    await self._request("authenticate", request, schema.AuthenticateResponse)
                except AcpRequestRefused as error:
                    reasons.append(f"With {method!r} it {error.cause}")
                else:
                    return
        advice = (
            f"Sign in to it, give it a key in `env`, or set `auth_method` (it offers {', '.join(offered) or 'none'})."
        )
        raise AcpRequestRefused(self._channel, " ".join([refusal.cause, *reasons, advice]), "model_refused")

    async def _request(self, method: str, params: BaseModel, kind: type[Response]) -> Response:
        """An agent that does not answer in time is stopped."""
        patience = min(self._setup.config.timeout, START_TIMEOUT)
        try:
            async with asyncio.timeout(patience):
                return await self.exchange(method, params, kind)
        except TimeoutError:
            self.stop(f"did not answer {method} within {patience:g} s.", "timed_out")
            raise self._loss() from None

    async def exchange(self, method: str, params: BaseModel, kind: type[Response]) -> Response:
        """Raises `RunError`, which is `AcpRequestRefused` unless the link has ended."""
        self._check()
        wire = params.model_dump(mode="json", by_alias=True, exclude_none=True, exclude_unset=True)
        try:
            return kind.model_validate(await self._connection.send_request(method, wire) or {})
        except ConnectionError:
            self.stop("sent a message that could not be read.", "model_misbehaved")
            raise self._loss() from None
        except RequestError as error:
            code = "model_refused" if error.code == AUTHENTICATION_REQUIRED else "model_unavailable"
            raise AcpRequestRefused(
                self._channel, f"failed at {method}: {_words_of(error)}.", code, error.code
            ) from None
        except ValidationError:
            raise AcpRequestRefused(self._channel, f"gave an invalid answer to {method}.", "model_misbehaved") from None

    async def cancel(self, session_id: str) -> None:
        await self._channel.send({"jsonrpc": "2.0", "method": "session/cancel", "params": {"sessionId": session_id}})

    async def _start(self) -> None:
        config = self._setup.config
        files = config.allow_file_operations
        offer = schema.InitializeRequest(
            protocol_version=PROTOCOL_VERSION,
            client_info=schema.Implementation(name="agentpool", version=version("agentpool")),
            client_capabilities=schema.ClientCapabilities(
                fs=schema.FileSystemCapabilities(read_text_file=files, write_text_file=files),
                terminal=config.allow_terminal,
            ),
        )
        await self._channel.open()
        try:
            agreed = await self._request("initialize", offer, schema.InitializeResponse)
        except RunError as error:
            if isinstance(error, AcpRequestRefused):
                self.stop(error.cause, error.failure.code)
            return
        if agreed.protocol_version != PROTOCOL_VERSION:
            self.stop(f"speaks version {agreed.protocol_version} of ACP, not {PROTOCOL_VERSION}.", "misconfigured")
        self.capabilities = agreed.agent_capabilities or self.capabilities
        # The SDK fills in the type `terminal` for a method that names no type.
        offered = agreed.auth_methods or ()
        self._auth_methods = [method.id for method in offered if "type" not in method.model_fields_set]

    async def _close_at_end(self) -> None:
        await asyncio.wait([self.ended])
        if isinstance(
            self._channel, AcpNetworkTransport
        ):  # it may hang in connecting, whereas a process must be known to be ended
            self._starting.cancel()
        await asyncio.wait([self._starting])
        await self._connection.close()

    async def _receive(self, method: str, params: Any, is_notification: bool) -> Any:
        fields = cast(dict[str, Any], params) if isinstance(params, dict) else {}
        if listener := self.listeners.get(str(fields.get("sessionId"))):
            if not is_notification or method == "session/update":
                return await listener(method, fields)
        elif not is_notification:
            raise RequestError(-32800, "No prompt is open in this session.")
        return None

    def _check(self) -> None:
        if self.ended.done():
            raise self._loss()

    def _loss(self) -> RunError:
        return RunError(self.ended.result().message, self.ended.result().code)


def _words_of(error: RequestError) -> str:
    data: Any = error.data
    details = cast(dict[str, Any], data).get("details", data) if isinstance(data, dict) else data
    return f"{error}: {as_text(details)}".rstrip(".") if details else str(error).rstrip(".")


MAX_OPEN = 64
"""The most sessions that stay open in one process, if it can close them."""

_NOTE = "acp.session"

_Server = schema.HttpMcpServer | schema.SseMcpServer | schema.AcpMcpServer | schema.McpServerStdio
_Opened = schema.NewSessionResponse | schema.LoadSessionResponse | schema.ResumeSessionResponse


@dataclass(frozen=True, slots=True)
class AcpRemoteSession:
    id: str
    cwd: str
    seen: str
    """The mark of the last turn that it was given."""
    cost: float = 0
    """All that it has reported, in US dollars."""

    @classmethod
    async def of(cls, turn: Turn) -> AcpRemoteSession | None:
        found = await NodeNote.of(turn, _NOTE).read()
        return cls(**found) if found else None

    async def save(self, turn: Turn) -> None:
        await NodeNote.of(turn, _NOTE).write(asdict(self))

    @staticmethod
    async def forget(turn: Turn) -> None:
        """The next turn gets a new session, with the conversation so far as text."""
        await NodeNote.of(turn, _NOTE).write(None)

    def is_open_on(self, link: AcpConnection) -> bool:
        """Not if it has since had turns through another link."""
        return link.sessions.get(self.id) == self.seen


async def reopen(setup: AcpLaunchSettings, link: AcpConnection, session: AcpRemoteSession) -> bool:
    """Whether the agent still has the session. No one listens to it yet, so what the agent replays is dropped."""
    if session.is_open_on(link):
        return True
    await _make_room(link)
    servers = list(_servers(setup, link))
    opened: _Opened | None = None
    if _abilities(link).resume is not None:
        with contextlib.suppress(AcpRequestRefused):
            resume = schema.ResumeSessionRequest(session_id=session.id, cwd=session.cwd, mcp_servers=servers)
            opened = await link.request("session/resume", resume, schema.ResumeSessionResponse)
    if opened is None and link.capabilities.load_session:
        with contextlib.suppress(AcpRequestRefused):
            load = schema.LoadSessionRequest(session_id=session.id, cwd=session.cwd, mcp_servers=servers)
            opened = await link.request("session/load", load, schema.LoadSessionResponse)
    if opened is not None:
        await _set_asking_mode(setup, link, session.id, opened)
    return opened is not None


async def create(setup: AcpLaunchSettings, link: AcpConnection, cwd: Path) -> str:
    await _make_room(link)
    new = schema.NewSessionRequest(cwd=str(cwd), mcp_servers=list(_servers(setup, link)))
    opened = await link.request("session/new", new, schema.NewSessionResponse)
    await _set_asking_mode(setup, link, opened.session_id, opened)
    return opened.session_id


async def _set_asking_mode(setup: AcpLaunchSettings, link: AcpConnection, session_id: str, opened: _Opened) -> None:
    """A program's settings, or a session that it stored, may name a mode that does not ask. Raises `RunError`."""
    if not (asking := setup.preset.asking_modes):
        return
    if opened.modes:
        if opened.modes.current_mode_id not in asking:
            mode = schema.SetSessionModeRequest(session_id=session_id, mode_id=asking[0])
            await link.request("session/set_mode", mode, schema.SetSessionModeResponse)
        return
    for option in opened.config_options or ():
        if "mode" in (option.category, option.id) and option.current_value not in asking:
            value = schema.SetSessionConfigOptionSelectRequest(
                session_id=session_id, config_id=option.id, value=asking[0]
            )
            await link.request("session/set_config_option", value, schema.SetSessionConfigOptionResponse)


async def _make_room(link: AcpConnection) -> None:
    """Clients that name no session would otherwise fill the agent's memory, with one session for each request."""
    if len(link.sessions) < MAX_OPEN or _abilities(link).close is None:
        return
    if oldest := next((session_id for session_id in link.sessions if session_id not in link.listeners), None):
        del link.sessions[oldest]
        with contextlib.suppress(AcpRequestRefused):
            await link.request(
                "session/close", schema.CloseSessionRequest(session_id=oldest), schema.CloseSessionResponse
            )


def _abilities(link: AcpConnection) -> schema.SessionCapabilities:
    return link.capabilities.session_capabilities or schema.SessionCapabilities()


def missing_servers(setup: AcpLaunchSettings, link: AcpConnection) -> str | None:
    """What to tell the agent of the MCP servers that it does not get.

    Raises:
        RunError: One of them is listed for this very agent, and is not optional.
    """
    names: list[str] = []
    for loc, server in setup.manifest.mcp_servers_of(setup.name).items():
        reason = setup.objection_to(server) or (None if _can_reach(link, server) else f"it cannot use {server.type}")
        if reason:
            names.append(name := server.name or ".".join(map(str, loc)))
            if loc[0] == "agents" and not server.optional:
                advice = "Remove the server, or mark it `optional`."
                raise RunError(f"{setup.name} cannot get the MCP server {name}: {reason}. {advice}", "misconfigured")
    return f"These MCP servers and their tools are not available to you: {', '.join(names)}." if names else None


def _can_reach(link: AcpConnection, server: McpServerConfig) -> bool:
    takes = link.capabilities.mcp_capabilities or schema.McpCapabilities()
    return server.type == "stdio" or bool(takes.sse if server.type == "sse" else takes.http)


def _servers(setup: AcpLaunchSettings, link: AcpConnection) -> Iterator[_Server]:
    for number, server in enumerate(setup.mcp_servers, 1):
        name = server.name or f"server{number}"
        if isinstance(server, StdioMcpServerConfig):
            # ACP cannot say where a server starts, and the manifest's paths count on its folder.
            args = ["-c", 'cd "$0" && exec "$@"', str(setup.manifest.folder / server.cwd), server.command, *server.args]
            env = [schema.EnvVariable(name=key, value=value) for key, value in server.env.items()]
            yield schema.McpServerStdio(name=name, command="/bin/sh", args=args, env=env)
        elif _can_reach(link, server):
            headers = [schema.HttpHeader(name=key, value=value) for key, value in server.headers.items()]
            kind = schema.SseMcpServer if server.type == "sse" else schema.HttpMcpServer
            yield kind(name=name, url=server.url, headers=headers)
        else:
            logger.warning("%s does not get the MCP server %s: it cannot use %s", setup.name, name, server.type)
