"""One connection to an MCP server, which comes back after the server does."""

from __future__ import annotations

import asyncio
import base64
import contextvars
import logging
import math
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit

import anyio
import httpx2
import mcp_types as types
from mcp import Client
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError
from pydantic_ai import BinaryContent
from pydantic_ai.exceptions import ToolFailed

from agentpool.errors import NotFound, Unavailable
from agentpool.manifest import McpServerConfig, StdioMcpServerConfig
from agentpool.messages import File
from agentpool.network import connection_problem, status_problem
from agentpool.tools.mcp_results import normalize_result
from agentpool.tools.mcp_transports import open_transport
from agentpool.tools.policy import is_destructive
from agentpool.tools.resources import Resource

logger = logging.getLogger(__name__)

Page = TypeVar("Page", types.ListToolsResult, types.ListResourcesResult)
Answer = TypeVar("Answer")

COOL_DOWN = 3.0
"""Seconds between a failed attempt to connect and the next."""

_HTTP_ERROR = "Server returned an error response"  # the SDK's words for a status with no JSON-RPC error
_NO_SUCH_RESOURCE = (-32002, types.INVALID_PARAMS)  # before and since protocol 2026-07-28


class McpConnection:
    """Each attempt to connect lives in a task of its own, since the SDK's client must be left where it was entered."""

    def __init__(self, config: McpServerConfig, folder: Path) -> None:
        self.label = config.name or _describe(config)
        self.tools: Sequence[types.Tool] = ()
        """The last listing, which is kept while the server is down."""
        self.instructions: str | None = None
        self.network_problem: str | None = None
        """Why the last attempt failed, if the network or an HTTP status tells. It holds no secret."""
        self._config = config
        self._folder = folder
        self._is_open = False
        self._attempt: _Attempt | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._retry_at = 0.0
        self._last_problem: str | None = None
        self._hangs = False

    @property
    def is_up(self) -> bool:
        return self._attempt is not None and self._attempt.client is not None

    def open(self) -> None:
        self._is_open = True

    async def close(self) -> None:
        self._is_open = False
        if self._attempt:
            self._end(self._attempt)
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def connect(self, *, required: bool = False) -> None:
        """Try to connect. A failure is logged, not raised.

        Unless the server is `required`, it is not tried if the last attempt failed a moment ago.
        """
        if self._attempt is None and self._is_open and (required or time.monotonic() >= self._retry_at):
            self._attempt = _Attempt()
            # An empty context, or the connection would hold on to that of the run which happened to start it.
            task = asyncio.create_task(self._hold(self._attempt), context=contextvars.Context())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        # A server that hung last time may not cost every turn its whole timeout.
        if self._attempt and (required or not self._hangs):
            await self._attempt.settled.wait()

    async def call(self, tool: str, arguments: dict[str, Any], patience: float) -> Any:
        """Call a tool, and repeat the call only if it certainly did not reach the server.

        Raises:
            ToolFailed: The tool failed, or its outcome is unknown. The message is for the model.
        """
        for _ in range(2):
            await self.connect()
            if not (attempt := self._attempt) or not (client := attempt.client):
                break
            try:
                return _value_of(await client.call_tool(tool, arguments, read_timeout_seconds=patience))
            except SessionNotFoundError:
                self._end(attempt)
            except ConnectionClosedError as error:
                if not isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
                    raise ToolFailed(_unknown_outcome("was lost during the call")) from error
                self._end(attempt)
            except RequestTimeoutError as error:
                raise ToolFailed(_unknown_outcome(f"gave no answer in {patience:g} s")) from error
            except MCPError as error:
                if error.message != _HTTP_ERROR:
                    raise ToolFailed(error.message) from error
                await self._check(attempt, client, patience)
                raise ToolFailed(_unknown_outcome("answered with an HTTP error")) from error
            except (RuntimeError, ValueError) as error:  # how the SDK refuses a malformed result
                raise ToolFailed(_unknown_outcome("sent an answer that cannot be read")) from error
        raise ToolFailed("The tool's server cannot be reached, so the tool was not called.")

    async def _check(self, attempt: _Attempt, client: Client, patience: float) -> None:
        """A server behind a proxy goes down without the connection being refused."""
        try:
            async with asyncio.timeout(patience):
                await client.list_tools()
        except (MCPError, TimeoutError, RuntimeError, ValueError):
            self._lose(attempt)

    async def list_resources(self) -> Sequence[Resource]:
        async def listing(client: Client) -> Sequence[Resource]:
            if client.server_capabilities.resources is None:
                return []
            found = [item async for page in _pages(client.list_resources) for item in page.resources]
            return [Resource(item.uri, item.name, item.description, item.mime_type) for item in found]

        return await self._ask(listing)

    async def read_resource(self, uri: str) -> Sequence[str | File]:
        async def reading(client: Client) -> Sequence[str | File]:
            try:
                if client.server_capabilities.resources is not None:
                    return [_part_of(contents) for contents in (await client.read_resource(uri)).contents]
            except MCPError as error:
                if error.code not in _NO_SUCH_RESOURCE:
                    raise
            raise NotFound(f"The MCP server {self.label!r} has no resource {uri!r}.")

        return await self._ask(reading)

    async def _ask(self, request: Callable[[Client], Awaitable[Answer]], *, may_retry: bool = True) -> Answer:
        await self.connect()
        if not (attempt := self._attempt) or not attempt.client:
            raise Unavailable(f"The MCP server {self.label!r} cannot be reached.")
        try:
            async with asyncio.timeout(self._config.timeout):
                return await request(attempt.client)
        except (MCPError, TimeoutError, RuntimeError, ValueError) as error:
            if isinstance(error, SessionNotFoundError | ConnectionClosedError):
                self._end(attempt)
                if may_retry:
                    return await self._ask(request, may_retry=False)
            raise Unavailable(f"The MCP server {self.label!r} failed: {_reason(error)}") from error

    async def _hold(self, attempt: _Attempt) -> None:
        async def on_message(message: object) -> None:
            if isinstance(message, types.ToolListChangedNotification):
                attempt.tools_changed.set()

        async def on_response(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                status = response.status_code
                refusal = f"it answered HTTP {status}" if response.is_error else None
                attempt.http_problem = status_problem(status, response.headers.get("location")) or refusal

        try:
            with attempt.scope:
                attempt.scope.deadline = anyio.current_time() + self._config.timeout
                transport = open_transport(
                    self._config, self._folder, on_end=lambda: self._lose(attempt), on_response=on_response
                )
                async with (
                    Client(
                        transport,
                        message_handler=on_message,
                        cache=None,
                        middleware=[normalize_result],
                        validate_tool_results=False,
                    ) as client,
                    anyio.create_task_group() as tasks,
                ):
                    tasks.start_soon(_subscribe, client, attempt.tools_changed)
                    await self._serve(attempt, client)
            if not attempt.settled.is_set():
                self._fail(attempt, f"it did not answer in {self._config.timeout:g} s", hangs=True)
        except Exception as error:  # whatever a server does wrong, the pool goes on
            self._fail(attempt, _reason(error), hangs=False, cause=connection_problem(error) or attempt.http_problem)
        finally:
            self._end(attempt)

    async def _serve(self, attempt: _Attempt, client: Client) -> None:
        self.tools = await _list_tools(client)
        self.instructions, self.network_problem = client.instructions, None
        attempt.scope.deadline = math.inf
        attempt.client = client
        attempt.settled.set()
        if self._last_problem:
            logger.info("MCP server %r is up", self.label)
        self._last_problem, self._hangs = None, False
        while True:
            await attempt.tools_changed.wait()
            attempt.tools_changed.clear()
            self.tools = await _list_tools(client)

    def _lose(self, attempt: _Attempt) -> None:
        if attempt.client:
            logger.warning("MCP server %r went away; it will be reconnected when it is next needed", self.label)
            self._end(attempt)

    def _fail(self, attempt: _Attempt, problem: str, *, hangs: bool, cause: str | None = None) -> None:
        if attempt is not self._attempt:
            return
        if problem != self._last_problem:
            logger.warning("MCP server %r is down: %s", self.label, cause or problem)
        self.network_problem = cause
        self._last_problem, self._hangs = problem, hangs
        self._retry_at = time.monotonic() + COOL_DOWN

    def _end(self, attempt: _Attempt) -> None:
        attempt.client = None
        attempt.scope.cancel()
        attempt.settled.set()
        if attempt is self._attempt:
            self._attempt = None


class _Attempt:
    def __init__(self) -> None:
        self.client: Client | None = None
        self.http_problem: str | None = None
        self.scope = anyio.CancelScope()
        self.settled = asyncio.Event()
        self.tools_changed = asyncio.Event()


async def _subscribe(client: Client, changed: asyncio.Event) -> None:
    """Since protocol 2026-07-28, a server announces changes only to those who ask."""
    offer = client.server_capabilities.tools
    while offer and offer.list_changed:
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
            if tool.name not in tools or is_destructive(tool):  # a name may be listed twice
                tools[tool.name] = tool
    return list(tools.values())


async def _pages(fetch: Callable[..., Awaitable[Page]]) -> AsyncIterator[Page]:
    yield (page := await fetch())
    while page.next_cursor:
        yield (page := await fetch(cursor=page.next_cursor))


def _describe(config: McpServerConfig) -> str:
    """Names a server without the parts where secrets are usually put: options, credentials and the URL's path."""
    if isinstance(config, StdioMcpServerConfig):
        first = next((arg for arg in config.args if arg not in ("-y", "-m")), "")
        command = Path(config.command).name
        return f"{command} {first}" if re.fullmatch(r"[\w@./][\w@./-]*", first) else command
    return urlsplit(config.url).netloc.rpartition("@")[2]


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = cast("BaseExceptionGroup[BaseException]", error).exceptions[0]
    if isinstance(error, httpx2.HTTPStatusError):
        return f"HTTP {error.response.status_code}"
    return " ".join(str(error).split()) or type(error).__name__


def _unknown_outcome(what_happened: str) -> str:
    return f"The tool's server {what_happened}. The tool may or may not have run; check before you call it again."


def _value_of(result: types.CallToolResult) -> Any:
    items = [_content_of(block) for block in result.content]
    if result.is_error:
        raise ToolFailed("\n".join(item for item in items if isinstance(item, str)) or "The tool failed.")
    if not items:
        return result.structured_content
    return items[0] if len(items) == 1 else items


def _part_of(contents: types.TextResourceContents | types.BlobResourceContents) -> str | File:
    if isinstance(contents, types.TextResourceContents):
        return contents.text
    return File(contents.mime_type or "application/octet-stream", base64.b64decode(contents.blob))


def _content_of(block: types.ContentBlock) -> str | BinaryContent:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return BinaryContent(base64.b64decode(block.data), media_type=block.mime_type)
        case types.ResourceLink():
            return block.uri
        case types.EmbeddedResource(resource=resource):
            part = _part_of(resource)
            return part if isinstance(part, str) else BinaryContent(part.data or b"", media_type=part.media_type)
