"""The connection to one MCP server: calls, resources and reconnection."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import math
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import anyio
import httpx2
import mcp_types as types
from mcp import Client
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError
from pydantic_ai.exceptions import ToolFailed

from agentpool.errors import NotFound, Unavailable, first_error
from agentpool.manifest import McpServerConfig, StdioMcpServerConfig
from agentpool.messages import File
from agentpool.network import connection_problem, status_problem
from agentpool.tools.mcp_calls import HeldCallLost, McpCalls, repair_result, resource_part, tool_output
from agentpool.tools.mcp_dialog import InputRound, SignInNeeded
from agentpool.tools.mcp_transports import open_transport
from agentpool.tools.resources import Resource

logger = logging.getLogger(__name__)

_Page = TypeVar("_Page", types.ListToolsResult, types.ListResourcesResult)
_Result = TypeVar("_Result")

COOL_DOWN = 3.0
"""Seconds between a failed attempt to connect and the next."""

MAX_TIMEOUTS = 2
"""After this many calls in a row have timed out, a server that also ignores a harmless request is restarted."""
_PROBE_TIMEOUT = 5.0

_HTTP_ERROR = "Server returned an error response"  # the SDK's message for a status with no JSON-RPC error
_NO_SUCH_RESOURCE = (-32002, types.INVALID_PARAMS)  # before and since protocol 2026-07-28


class McpConnection:
    """Connects on demand, and again after the server has gone away.

    Each attempt runs in its own task, because the SDK's client must be exited in the task that entered it.
    """

    def __init__(self, config: McpServerConfig, folder: Path, auth: httpx2.Auth | None = None) -> None:
        self.label = config.name or _default_label(config)
        self.tools: Sequence[types.Tool] = ()
        """The last listing, which is kept while the server is down."""
        self.instructions: str | None = None
        self.network_problem: str | None = None
        """Why the last attempt failed, if the cause was the network or an HTTP status. It holds no secret."""
        self.challenge: dict[str, str] | None = None
        """Set if the last attempt was refused for want of a sign-in: the parameters of `WWW-Authenticate`."""
        self._auth = auth
        self._open_calls = 0
        self._config = config
        self._folder = folder
        self._is_open = False
        self._attempt: _Attempt | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._retry_at = 0.0
        self._last_problem: str | None = None
        self._timed_out = False

    @property
    def problem(self) -> str | None:
        """Why the last attempt failed. It may quote the server, so it is for the operator alone."""
        return self.network_problem or self._last_problem

    @property
    def is_up(self) -> bool:
        return self._attempt is not None and self._attempt.client is not None

    @property
    def is_down(self) -> bool:
        """A server that demands a sign-in is neither up nor down."""
        return not self.is_up and self.challenge is None

    @property
    def is_busy(self) -> bool:
        return bool(self._open_calls or (self._attempt and self._attempt.calls.is_holding))

    def open(self) -> None:
        """Allow connecting, until `close`."""
        self._is_open = True

    async def close(self) -> None:
        self._is_open = False
        if self._attempt:
            self._disconnect(self._attempt)
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def connect(self, *, required: bool = False, max_wait: float = math.inf) -> None:
        """Try to connect. A failure is logged, not raised.

        Unless the server is `required`, it is not tried if the last attempt failed a moment ago. An attempt that began
        over `max_wait` seconds ago goes on in the background.
        """
        if self._attempt is None and self._is_open and (required or time.monotonic() >= self._retry_at):
            self._attempt = _Attempt()
            # An empty context, or the task would keep the context variables of whichever run started it.
            self._await_at_close(asyncio.create_task(self._run_attempt(self._attempt), context=contextvars.Context()))
        # If an optional server timed out last time, turns do not wait for it again.
        if self._attempt and (required or not self._timed_out):
            with anyio.CancelScope(deadline=self._attempt.started_at + max_wait):
                await self._attempt.connected_or_failed.wait()

    def _await_at_close(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def call(
        self, tool: str, arguments: dict[str, Any], seconds: float, answered: InputRound | None = None
    ) -> Any:
        """Call a tool, and repeat the call only if it certainly did not reach the server.

        Raises:
            ToolFailed: The tool failed, or its outcome is unknown. The message is for the model.
            SignInNeeded: The tool did not run.
            InputNeeded: The call goes on when it is made again with `answered`.
        """
        self._open_calls += 1
        try:
            return await self._call(tool, arguments, seconds, answered)
        except HeldCallLost:
            raise ToolFailed(_unknown_outcome("asked a question, and its call ended before the answer came")) from None
        except AuthorizationRequiredError as error:
            raise SignInNeeded(_challenge_of(error)) from None
        except OAuthError as error:
            logger.warning("OAuth with the MCP server %r failed: %s", self.label, error)
            raise ToolFailed("The user's sign-in cannot be used just now, so the tool was not called.") from error
        finally:
            self._open_calls -= 1

    async def _call(self, tool: str, arguments: dict[str, Any], seconds: float, answered: InputRound | None) -> Any:
        is_held = bool(answered and answered.held)
        for _ in range(2):
            await self.connect()
            if not (attempt := self._attempt) or not (client := attempt.client):
                break
            try:
                result = await attempt.calls.call(client, tool, arguments, seconds, answered)
                attempt.timeouts = 0
                return tool_output(result)
            except SessionNotFoundError:
                self._disconnect(attempt)
            except ConnectionClosedError as error:
                if not isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
                    raise ToolFailed(_unknown_outcome("was lost during the call")) from error
                self._disconnect(attempt)
            except (RequestTimeoutError, TimeoutError) as error:
                await self._count_timeout(attempt, client, seconds)
                raise ToolFailed(_unknown_outcome(f"gave no answer in {seconds:g} s")) from error
            except MCPError as error:
                if not isinstance(self._config, StdioMcpServerConfig):
                    await self._check_alive(attempt, client, seconds)
                if error.message != _HTTP_ERROR:
                    raise ToolFailed(error.message) from error
                raise ToolFailed(_unknown_outcome("answered with an HTTP error")) from error
            except (RuntimeError, ValueError) as error:  # how the SDK refuses a malformed result
                raise ToolFailed(_unknown_outcome("sent an answer that cannot be read")) from error
        if is_held:
            raise HeldCallLost
        if self.challenge is not None:
            raise SignInNeeded(self.challenge)
        raise ToolFailed("The tool's server cannot be reached, so the tool was not called.")

    async def _count_timeout(self, attempt: _Attempt, client: Client, seconds: float) -> None:
        attempt.timeouts += 1
        if attempt.timeouts >= MAX_TIMEOUTS:
            await self._check_alive(attempt, client, min(seconds, _PROBE_TIMEOUT), "has stopped answering")

    async def _check_alive(self, attempt: _Attempt, client: Client, seconds: float, how: str = "went away") -> None:
        """Disconnect if every request fails: the server hangs, is dead behind a proxy, or has forgotten the session."""
        try:
            async with asyncio.timeout(seconds):
                await client.list_tools()
        except (MCPError, OAuthError, TimeoutError, RuntimeError, ValueError):
            self._on_disconnect(attempt, how)

    async def list_resources(self) -> Sequence[Resource]:
        async def list_all(client: Client) -> Sequence[Resource]:
            if client.server_capabilities.resources is None:
                return []
            found = [item async for page in _pages(client.list_resources) for item in page.resources]
            return [Resource(item.uri, item.name, item.description, item.mime_type) for item in found]

        return await self._request(list_all)

    async def read_resource(self, uri: str) -> Sequence[str | File]:
        async def read(client: Client) -> Sequence[str | File]:
            try:
                if client.server_capabilities.resources is not None:
                    return [resource_part(contents) for contents in (await client.read_resource(uri)).contents]
            except MCPError as error:
                if error.code not in _NO_SUCH_RESOURCE:
                    raise
            raise NotFound(f"The MCP server {self.label!r} has no resource {uri!r}.")

        return await self._request(read)

    async def _request(self, request: Callable[[Client], Awaitable[_Result]], *, may_retry: bool = True) -> _Result:
        await self.connect()
        if not (attempt := self._attempt) or not attempt.client:
            problem = "cannot be reached" if self.challenge is None else "needs a sign-in"
            raise Unavailable(f"The MCP server {self.label!r} {problem}.")
        try:
            async with asyncio.timeout(self._config.timeout):
                return await request(attempt.client)
        except (MCPError, OAuthError, TimeoutError, RuntimeError, ValueError) as error:
            if isinstance(error, SessionNotFoundError | ConnectionClosedError):
                self._disconnect(attempt)
                if may_retry:
                    return await self._request(request, may_retry=False)
            raise Unavailable(f"The MCP server {self.label!r} failed: {_error_text(error)}") from error

    async def _run_attempt(self, attempt: _Attempt) -> None:
        async def on_message(message: object) -> None:
            if isinstance(message, types.ToolListChangedNotification):
                attempt.tools_changed.set()

        async def on_response(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                status = response.status_code
                status_error = f"it answered HTTP {status}" if response.is_error else None
                attempt.http_problem = status_problem(status, response.headers.get("location")) or status_error

        try:
            with attempt.scope:
                attempt.scope.deadline = anyio.current_time() + self._config.timeout
                transport = open_transport(
                    self._config,
                    self._folder,
                    on_end=lambda: self._on_disconnect(attempt),
                    on_response=on_response,
                    auth=self._auth,
                )
                async with (
                    Client(
                        transport,
                        message_handler=on_message,
                        elicitation_callback=attempt.calls.on_elicitation,
                        cache=None,
                        middleware=[repair_result],
                        validate_tool_results=False,
                    ) as client,
                    anyio.create_task_group() as tasks,
                ):
                    tasks.start_soon(_subscribe, client, attempt.tools_changed)
                    await self._watch_tools(attempt, client)
            if not attempt.connected_or_failed.is_set():
                self._record_failure(attempt, f"it did not answer in {self._config.timeout:g} s", timed_out=True)
        except Exception as error:  # whatever a server does wrong, the pool goes on
            if isinstance(refusal := first_error(error), AuthorizationRequiredError):
                self.challenge, self.tools, self._timed_out = _challenge_of(refusal), (), False
                self._retry_at = time.monotonic() + COOL_DOWN
            else:
                cause = connection_problem(error) or attempt.http_problem
                self._record_failure(attempt, _error_text(error), timed_out=False, cause=cause)
        finally:
            self._disconnect(attempt)

    async def _watch_tools(self, attempt: _Attempt, client: Client) -> None:
        self.tools = await _list_tools(client)
        self.instructions, self.network_problem, self.challenge = client.instructions, None, None
        attempt.scope.deadline = math.inf
        attempt.client = client
        attempt.connected_or_failed.set()
        if self._last_problem:
            logger.info("MCP server %r is up", self.label)
        self._last_problem, self._timed_out = None, False
        while True:
            await attempt.tools_changed.wait()
            attempt.tools_changed.clear()
            self.tools = await _list_tools(client)

    def _on_disconnect(self, attempt: _Attempt, how: str = "went away") -> None:
        if attempt.client:
            logger.warning("MCP server %r %s; it will be reconnected when it is next needed", self.label, how)
            self._disconnect(attempt)

    def _record_failure(self, attempt: _Attempt, problem: str, *, timed_out: bool, cause: str | None = None) -> None:
        if attempt is not self._attempt:
            return
        if problem != self._last_problem:
            logger.warning("MCP server %r is down: %s", self.label, cause or problem)
        self.network_problem, self.challenge = cause, None
        self._last_problem, self._timed_out = problem, timed_out
        self._retry_at = time.monotonic() + COOL_DOWN

    def _disconnect(self, attempt: _Attempt) -> None:
        attempt.client = None
        attempt.calls.close()
        attempt.scope.cancel()
        attempt.connected_or_failed.set()
        if attempt is self._attempt:
            self._attempt = None


class _Attempt:
    """One attempt to connect, and the connection if it succeeds. `client` is set while it is up."""

    def __init__(self) -> None:
        self.client: Client | None = None
        self.started_at = anyio.current_time()
        self.calls = McpCalls()
        self.timeouts = 0
        """How many calls in a row have timed out."""
        self.http_problem: str | None = None
        self.scope = anyio.CancelScope()
        self.connected_or_failed = asyncio.Event()
        self.tools_changed = asyncio.Event()


async def _subscribe(client: Client, changed: asyncio.Event) -> None:
    """Since protocol 2026-07-28, a server announces changed tools only to subscribers."""
    capability = client.server_capabilities.tools
    while capability and capability.list_changed:
        try:
            async with client.listen(tools_list_changed=True) as subscription:
                changed.set()  # what changed before the subscription began is not announced
                async for _ in subscription:
                    changed.set()
        except ListenNotSupportedError:
            return
        except (SubscriptionLost, MCPError, TimeoutError) as error:
            if isinstance(error, MCPError) and error.code == types.METHOD_NOT_FOUND:
                return
        await asyncio.sleep(COOL_DOWN)


async def _list_tools(client: Client) -> list[types.Tool]:
    if client.server_capabilities.tools is None:
        return []
    tools: dict[str, types.Tool] = {}
    async for page in _pages(client.list_tools):
        for tool in page.tools:
            # If a name is listed twice, the entry that is marked as destructive wins.
            if tool.name not in tools or (tool.annotations and tool.annotations.destructive_hint):
                tools[tool.name] = tool
    return list(tools.values())


async def _pages(fetch: Callable[..., Awaitable[_Page]]) -> AsyncIterator[_Page]:
    yield (page := await fetch())
    while page.next_cursor:
        yield (page := await fetch(cursor=page.next_cursor))


def _default_label(config: McpServerConfig) -> str:
    """A name for a server, without the parts that often hold secrets: options, credentials and the URL's path."""
    if isinstance(config, StdioMcpServerConfig):
        first = next((arg for arg in config.args if arg not in ("-y", "-m")), "")
        command = Path(config.command).name
        return f"{command} {first}" if re.fullmatch(r"[\w@./][\w@./-]*", first) else command
    return urlsplit(config.url).netloc.rpartition("@")[2]


def _challenge_of(error: AuthorizationRequiredError) -> dict[str, str]:
    return dict(error.challenge.params) if error.challenge else {}


def _error_text(error: BaseException) -> str:
    if isinstance(error := first_error(error), httpx2.HTTPStatusError):
        return f"HTTP {error.response.status_code}"
    return " ".join(str(error).split()) or type(error).__name__


def _unknown_outcome(what_happened: str) -> str:
    return f"The tool's server {what_happened}. The tool may or may not have run; check before you call it again."
