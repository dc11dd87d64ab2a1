"""The SDK's server, with its handlers and its two transports."""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Any, BinaryIO

import anyio
from mcp import MCPError
from mcp.server import Server
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from mcp_types import (
    INVALID_PARAMS,
    CallToolRequestParams,
    GetPromptRequestParams,
    GetPromptResult,
    ListPromptsResult,
    ListResourcesResult,
    ListResourceTemplatesResult,
    ListToolsResult,
    PaginatedRequestParams,
    ReadResourceRequestParams,
    ReadResourceResult,
)
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agentpool.errors import NotFound
from agentpool.manifest import ServerConfig
from agentpool.service import AnyNode, PoolService
from agentpool_server.protocols.mcp.call import McpClient, McpToolCall, RequestContext, ToolOutcome
from agentpool_server.protocols.mcp.primitives import (
    FILE_TEMPLATE,
    INPUT_SCHEMA,
    prompt_for,
    read_file,
    render_prompt,
    tool_for,
)
from agentpool_server.shared.jsonrpc import INVALID_REQUEST, StdioLines, error_response, limit_error, peek_request_id
from agentpool_server.shared.web import caller_of, is_served, public_url

IDLE_TIMEOUT = 12 * 3600
"""Seconds after which an idle handshake session expires. Long enough for the pauses of a working day."""

_REST_PREFIX = "/api/v1"
_REQUEST_ENDED = "agentpool.mcp.ended"


@asynccontextmanager
async def serve_http(service: PoolService) -> AsyncGenerator[ASGIApp]:
    manager = StreamableHTTPSessionManager(
        create_server(service, partial(_http_client, service)),
        # `AccessGuard` has already checked Host and Origin against the manifest.
        security_settings=TransportSecuritySettings(enable_dns_rebinding_protection=False),
        max_request_body_size=int(service.manifest.server.max_body_size),
        session_idle_timeout=IDLE_TIMEOUT,
    )
    async with manager.run():
        yield _StreamableHttpApp(manager)


async def serve_streams(service: PoolService, reader: BinaryIO, writer: BinaryIO) -> None:
    caller, config = service.local_caller, service.manifest.server
    server = create_server(service, lambda context: McpClient(context, caller))
    with anyio.CancelScope() as serving:
        streams = _StdioFile(StdioLines(reader, writer, config.max_body_size), config, serving)
        async with stdio_server(streams, streams) as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())


def create_server(service: PoolService, client_of: Callable[[RequestContext], McpClient]) -> Server[Any]:
    """Create the SDK's server, for any transport. `client_of` identifies the client behind a request."""

    async def list_tools(context: RequestContext, params: PaginatedRequestParams | None) -> ListToolsResult:
        return ListToolsResult(tools=[tool_for(node) for node in service.nodes_for(client_of(context).caller).values()])

    def node_named(context: RequestContext, name: str) -> AnyNode:
        try:
            return service.nodes_for(client_of(context).caller)[name]
        except NotFound as error:
            raise MCPError(INVALID_PARAMS, str(error)) from None

    async def call_tool(context: RequestContext, params: CallToolRequestParams) -> ToolOutcome:
        node_named(context, params.name)
        return await McpToolCall(service, client_of(context), params).serve()

    async def list_prompts(context: RequestContext, params: PaginatedRequestParams | None) -> ListPromptsResult:
        return ListPromptsResult(prompts=[*map(prompt_for, service.nodes_for(client_of(context).caller).values())])

    async def get_prompt(context: RequestContext, params: GetPromptRequestParams) -> GetPromptResult:
        return render_prompt(node_named(context, params.name), params.arguments or {})

    async def list_resources(context: RequestContext, params: PaginatedRequestParams | None) -> ListResourcesResult:
        return ListResourcesResult(resources=[])  # a file is found through the result that links to it

    async def list_templates(
        context: RequestContext, params: PaginatedRequestParams | None
    ) -> ListResourceTemplatesResult:
        return ListResourceTemplatesResult(resource_templates=[FILE_TEMPLATE])

    async def read_resource(context: RequestContext, params: ReadResourceRequestParams) -> ReadResourceResult:
        return await read_file(service, client_of(context).caller, params.uri)

    return Server(
        "agentpool",
        version=version("agentpool"),
        title=service.manifest.name,
        get_tool_input_schema=lambda _: INPUT_SCHEMA,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_prompts=list_prompts,
        on_get_prompt=get_prompt,
        on_list_resources=list_resources,
        on_list_resource_templates=list_templates,
        on_read_resource=read_resource,
    )


class _StdioFile(anyio.AsyncFile[str]):
    """Both streams as the file that the SDK expects. The SDK's reader has no size limit, and ignores signals."""

    def __init__(self, lines: StdioLines, config: ServerConfig, serving: anyio.CancelScope) -> None:
        self._lines = lines
        self._config = config
        self._serving = serving
        self._writing = anyio.Lock()

    async def readline(self) -> str:
        """Return the next line. An oversized line gets an error, and is skipped."""
        while reason := limit_error((line := await self._lines.read()).removesuffix(b"\n"), self._config):
            await self.write(json.dumps(error_response(INVALID_REQUEST, reason, peek_request_id(line))) + "\n")
        return line.decode(errors="replace")

    async def write(self, b: object) -> int:
        text = str(b)
        try:
            async with self._writing:
                await self._lines.write(text.encode())
        except OSError:  # the client closed its end
            self._serving.cancel()
        return len(text)

    async def flush(self) -> None:
        """Nothing is buffered."""


class _StreamableHttpApp:
    """Signals the handler when its HTTP request ends. In a handshake session, the SDK does not cancel the handler."""

    def __init__(self, manager: StreamableHTTPSessionManager) -> None:
        self._manager = manager

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        # Read the body here, since the SDK would report a request limit's exception as an internal error.
        unread: list[Message] = [{"type": "http.request", "body": await request.body()}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        # The SDK uses this to restrict a handshake session to the caller who opened it.
        scope["user"] = AuthenticatedUser(AccessToken(token="", client_id=repr(caller_of(request)), scopes=[]))
        ended = scope[_REQUEST_ENDED] = anyio.Event()
        try:
            await self._manager.handle_request(scope, replay, send)
        finally:
            ended.set()


def _http_client(service: PoolService, context: RequestContext) -> McpClient:
    request: Request | None = context.request
    assert request is not None
    base_url = public_url(service, request)
    rest_url = base_url + _REST_PREFIX if is_served(request, _REST_PREFIX) else None
    return McpClient(context, caller_of(request), rest_url, request.scope[_REQUEST_ENDED], base_url)
