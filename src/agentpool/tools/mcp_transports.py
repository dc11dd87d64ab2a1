"""The ways to reach an MCP server, each of which tells when the server has gone."""

from __future__ import annotations

import logging
import sys
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import anyio
import httpx2
from anyio.abc import ByteReceiveStream, ByteSendStream, Process
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.streams.memory import MemoryObjectReceiveStream
from mcp import StdioServerParameters
from mcp.client._transport import TransportStreams
from mcp.client.sse import sse_client
from mcp.client.stdio import get_default_environment, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.os.posix.utilities import terminate_posix_process_tree
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from agentpool.manifest import HttpMcpServerConfig, McpServerConfig, StdioMcpServerConfig
from agentpool.tools.callers import name_caller

logger = logging.getLogger(__name__)

_GRACE = 2.0  # seconds for a process to leave after its stdin is closed, and again after SIGTERM
_MAX_EVENT_SIZE = 64 * 2**20  # the SDK's 1 MiB is less than a screenshot
_CLOSED = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.IncompleteRead, ConnectionError)

_Incoming = SessionMessage | Exception


def _is_news(record: logging.LogRecord) -> bool:
    """The SDK logs a traceback when an SSE server goes away. The connection says so itself, in one line."""
    return not (record.exc_info and isinstance(record.exc_info[1], httpx2.TransportError))


logging.getLogger(sse_client.__module__).addFilter(_is_news)


@asynccontextmanager
async def open_transport(
    config: McpServerConfig, folder: Path, *, on_end: Callable[[], None]
) -> AsyncGenerator[TransportStreams]:
    """The streams for the SDK's client. `on_end` is called when the server's side of them ends."""
    async with _transport(config, folder) as (incoming, outgoing), incoming, _relay(incoming, on_end) as relayed:
        yield relayed, outgoing


def _transport(config: McpServerConfig, folder: Path) -> AbstractAsyncContextManager[TransportStreams]:
    if isinstance(config, HttpMcpServerConfig):
        if config.type == "sse":
            client = partial(_http_client, config)
            return sse_client(
                config.url,
                headers=config.headers,
                timeout=config.timeout,
                httpx_client_factory=client,
                max_sse_event_size=_MAX_EVENT_SIZE,
            )
        return _streamable_http(config)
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
    hooks = [name_caller] if config.forward_caller else []
    return httpx2.AsyncClient(headers=headers, timeout=timeout, auth=auth, event_hooks={"request": hooks})


@asynccontextmanager
async def _streamable_http(config: HttpMcpServerConfig) -> AsyncGenerator[TransportStreams]:
    # Each call has a deadline of its own.
    async with (
        _http_client(config, headers=config.headers, timeout=httpx2.Timeout(config.timeout, read=None)) as http,
        streamable_http_client(
            config.url, http_client=http, keep_open_on_network_error=True, max_sse_event_size=_MAX_EVENT_SIZE
        ) as streams,
    ):
        yield streams


@asynccontextmanager
async def _stdio(config: StdioMcpServerConfig, folder: Path) -> AsyncGenerator[TransportStreams]:
    """The SDK's own version leaves a server's children running if the server itself exits in good time."""
    process = await anyio.open_process(
        [config.command, *config.args],
        cwd=folder,
        env=get_default_environment() | config.env,
        stderr=None,
        start_new_session=True,
    )
    try:
        assert process.stdin and process.stdout
        outgoing, to_write = anyio.create_memory_object_stream[SessionMessage]()
        with outgoing, to_write:
            async with anyio.create_task_group() as tasks, _relay(_read(process.stdout), lambda: None) as incoming:
                tasks.start_soon(_write, to_write, process.stdin)
                tasks.start_soon(_end_children_after, process)
                try:
                    yield incoming, outgoing
                finally:
                    tasks.cancel_scope.cancel()
    finally:
        with anyio.CancelScope(shield=True):
            await _stop(process)


@asynccontextmanager
async def _relay(
    source: AsyncIterable[_Incoming], on_end: Callable[[], None]
) -> AsyncGenerator[MemoryObjectReceiveStream[_Incoming]]:
    sender, receiver = anyio.create_memory_object_stream[_Incoming]()

    async def pump() -> None:
        with sender, suppress(*_CLOSED):
            async for message in source:
                await sender.send(message)
        on_end()

    with sender, receiver:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pump)
            try:
                yield receiver
            finally:
                tasks.cancel_scope.cancel()


async def _read(stdout: ByteReceiveStream) -> AsyncIterator[SessionMessage]:
    lines = BufferedByteReceiveStream(stdout)
    while True:
        line = await lines.receive_until(b"\n", sys.maxsize)
        try:
            message = jsonrpc_message_adapter.validate_json(line, by_name=False)
        except ValueError:
            logger.warning("An MCP server wrote something other than MCP to its stdout: %.200r", line)
        else:
            yield SessionMessage(message)


async def _write(messages: AsyncIterable[SessionMessage], stdin: ByteSendStream) -> None:
    async for item in messages:
        with suppress(*_CLOSED):
            await stdin.send(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")


async def _end_children_after(process: Process) -> None:
    """A dead server's children would keep its stdout open, and so hide its death."""
    await process.wait()
    await terminate_posix_process_tree(process, _GRACE)


async def _stop(process: Process) -> None:
    assert process.stdin
    with anyio.move_on_after(_GRACE), suppress(*_CLOSED):
        await process.stdin.aclose()
        await process.wait()
    await terminate_posix_process_tree(process, _GRACE)
    with anyio.move_on_after(_GRACE):
        await process.aclose()
