"""The stdio, SSE and streamable HTTP transports for MCP servers. Each reports when its server goes away."""

from __future__ import annotations

import logging
import sys
import uuid
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

import anyio
import httpx2
from anyio.abc import ByteReceiveStream, ByteSendStream, Process
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.streams.memory import MemoryObjectSendStream
from mcp import StdioServerParameters
from mcp.client._transport import TransportStreams
from mcp.client.sse import sse_client
from mcp.client.stdio import get_default_environment, stdio_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client
from mcp.os.posix.utilities import terminate_posix_process_tree
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from agentpool.manifest import HttpMcpServerConfig, McpServerConfig, StdioMcpServerConfig
from agentpool.observability.logs import redacted_stderr
from agentpool.open_files import restore_limit
from agentpool.response_limits import is_event_stream, limit_response
from agentpool.tools.policy import tool_caller

logger = logging.getLogger(__name__)

_EXIT_GRACE = 2.0  # seconds for a process to exit after its stdin is closed, and again after SIGTERM
_MAX_EVENT_SIZE = 64 * 2**20  # the SDK's 1 MiB is less than a screenshot
_PROBE_EXTENSION = "agentpool.session_probe"
_CLOSED_ERRORS = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.IncompleteRead, ConnectionError)

_Incoming = SessionMessage | Exception
_StdioStreams = tuple[AsyncGenerator[SessionMessage], MemoryObjectSendStream[SessionMessage]]
_ResponseHook = Callable[[httpx2.Response], Awaitable[None]]


def _is_not_disconnect(record: logging.LogRecord) -> bool:
    """The SDK logs a traceback when an SSE server goes away. `McpConnection` logs that in one line."""
    return not (record.exc_info and isinstance(record.exc_info[1], httpx2.TransportError))


logging.getLogger(sse_client.__module__).addFilter(_is_not_disconnect)


@asynccontextmanager
async def open_transport(
    config: McpServerConfig,
    folder: Path,
    *,
    on_end: Callable[[], None],
    on_response: _ResponseHook,
    auth: httpx2.Auth | None = None,
) -> AsyncGenerator[TransportStreams]:
    """Open the streams for the SDK's client. `on_end` is called when the server closes its side.

    `on_response` sees each response on streamable HTTP, where the SDK's errors hide the status.
    """
    sender, receiver = anyio.create_memory_object_stream[_Incoming]()

    async def relay(source: AsyncIterable[_Incoming]) -> None:
        with sender, suppress(*_CLOSED_ERRORS):
            async for message in source:
                await sender.send(message)
        on_end()

    with sender, receiver:
        async with (
            _transport(config, folder, on_response, auth) as (incoming, outgoing),
            aclosing(incoming),
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(relay, incoming)
            try:
                yield receiver, outgoing
            finally:
                tasks.cancel_scope.cancel()


def _transport(
    config: McpServerConfig, folder: Path, on_response: _ResponseHook, auth: httpx2.Auth | None
) -> AbstractAsyncContextManager[TransportStreams | _StdioStreams]:
    if isinstance(config, HttpMcpServerConfig):
        if config.type == "sse":
            client = partial(_http_client, config)
            return sse_client(
                config.url,
                headers=config.headers,
                timeout=config.timeout,
                auth=auth,
                httpx_client_factory=client,
                max_sse_event_size=_MAX_EVENT_SIZE,
            )
        return _streamable_http(config, on_response, auth)
    folder = folder / config.cwd
    if sys.platform == "win32":  # where the SDK's job object ends a server's children
        return stdio_client(
            StdioServerParameters(command=config.command, args=[*config.args], env=config.env, cwd=folder)
        )
    return _stdio(config, folder)


def _http_client(
    config: HttpMcpServerConfig,
    headers: dict[str, str] | None = None,
    timeout: httpx2.Timeout | None = None,
    auth: httpx2.Auth | None = None,
) -> httpx2.AsyncClient:
    hooks = [_add_caller_headers] if config.forward_caller else []
    return httpx2.AsyncClient(
        headers=headers, timeout=timeout, auth=auth, event_hooks={"request": hooks, "response": [_limit_body]}
    )


async def _limit_body(response: httpx2.Response) -> None:
    """A stream may last as long as the connection, so only its events are limited."""
    if not is_event_stream(response):
        await limit_response(response)


async def _add_caller_headers(request: httpx2.Request) -> None:
    """Name the user on whose behalf a tool is called.

    The SDK sends each message in its sender's context, so callers can share a connection. Names are percent-encoded,
    so that a name cannot end a header or pass for two roles.
    """
    if caller := tool_caller.get():
        encode = partial(quote, safe="@", errors="surrogatepass")
        request.headers["X-Agentpool-User"] = encode(caller.user)
        request.headers["X-Agentpool-Workspace"] = encode(caller.workspace)
        request.headers["X-Agentpool-Roles"] = ",".join(map(encode, caller.roles))


@asynccontextmanager
async def _streamable_http(
    config: HttpMcpServerConfig, on_response: _ResponseHook, auth: httpx2.Auth | None
) -> AsyncGenerator[TransportStreams]:
    # No read timeout, since each call has its own deadline.
    http = _http_client(config, headers=config.headers, timeout=httpx2.Timeout(config.timeout, read=None), auth=auth)
    http.event_hooks["response"] += [on_response, partial(_detect_lost_session, http)]
    async with (
        http,
        streamable_http_client(
            config.url, http_client=http, keep_open_on_network_error=True, max_sse_event_size=_MAX_EVENT_SIZE
        ) as streams,
    ):
        yield streams


async def _detect_lost_session(http: httpx2.AsyncClient, response: httpx2.Response) -> None:
    """Change the status to 404, as the protocol demands, if the server has forgotten the session.

    Many servers answer 400, 401 or 422 instead. Those may also be about the request itself, so the session counts as
    lost only if a harmless request gets the same status.
    """
    request, status = response.request, response.status_code
    if request.method != "POST" or MCP_SESSION_ID not in request.headers or _PROBE_EXTENSION in request.extensions:
        return
    if not response.is_client_error or status in (404, 408, 429) or (http.auth and status in (401, 403)):
        return
    headers = {name: value for name, value in request.headers.items() if name != "content-length"}
    probe = {"jsonrpc": "2.0", "id": uuid.uuid4().hex, "method": "tools/list"}
    with suppress(httpx2.HTTPError):
        async with http.stream(
            "POST", request.url, headers=headers, json=probe, extensions={_PROBE_EXTENSION: True}
        ) as answer:
            if answer.status_code == status:
                response.status_code = 404


@asynccontextmanager
async def _stdio(config: StdioMcpServerConfig, folder: Path) -> AsyncGenerator[_StdioStreams]:
    """Replaces the SDK's transport, which leaves a server's child processes running if the server exits in time."""
    with redacted_stderr() as stderr:
        process = await anyio.open_process(
            [config.command, *config.args],
            cwd=folder,
            env=get_default_environment() | config.env,
            stderr=stderr,
            start_new_session=True,
        )
    restore_limit(process.pid)
    try:
        assert process.stdin and process.stdout
        outgoing, to_write = anyio.create_memory_object_stream[SessionMessage]()
        with outgoing, to_write:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_write_messages, to_write, process.stdin)
                tasks.start_soon(_kill_children_on_exit, process)
                try:
                    yield _read_messages(process.stdout), outgoing
                finally:
                    tasks.cancel_scope.cancel()
    finally:
        with anyio.CancelScope(shield=True):
            await _stop_process(process)


async def _read_messages(stdout: ByteReceiveStream) -> AsyncGenerator[SessionMessage]:
    lines = BufferedByteReceiveStream(stdout)
    while True:
        try:
            line = await lines.receive_until(b"\n", _MAX_EVENT_SIZE)
        except anyio.DelimiterNotFound:
            logger.warning("An MCP server sent a message of over %d MiB, and is stopped", _MAX_EVENT_SIZE >> 20)
            return
        try:
            message = jsonrpc_message_adapter.validate_json(line, by_name=False)
        except ValueError:
            logger.warning("An MCP server wrote something other than MCP to its stdout: %.200r", line)
        else:
            yield SessionMessage(message)


async def _write_messages(messages: AsyncIterable[SessionMessage], stdin: ByteSendStream) -> None:
    async for item in messages:
        with suppress(*_CLOSED_ERRORS):
            await stdin.send(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")


async def _kill_children_on_exit(process: Process) -> None:
    """A server's child processes would keep its stdout open, and so hide that it has exited."""
    await process.wait()
    await terminate_posix_process_tree(process, _EXIT_GRACE)


async def _stop_process(process: Process) -> None:
    assert process.stdin
    with anyio.move_on_after(_EXIT_GRACE), suppress(*_CLOSED_ERRORS):
        await process.stdin.aclose()
        await process.wait()
    await terminate_posix_process_tree(process, _EXIT_GRACE)
    with anyio.move_on_after(_EXIT_GRACE):
        await process.aclose()
