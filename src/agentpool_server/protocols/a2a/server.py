"""The agent cards, and the SDK's JSON-RPC and HTTP+JSON endpoints, shared by all nodes."""

from __future__ import annotations

import asyncio
import hashlib
import json
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import asynccontextmanager
from datetime import datetime
from email.utils import format_datetime
from functools import partial
from importlib.metadata import version
from typing import Any, Self
from urllib.parse import quote

from a2a.server.context import ServerCallContext
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.server.routes import ServerCallContextBuilder, create_jsonrpc_routes, create_rest_routes
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from google.protobuf.json_format import MessageToDict
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route, Router

from agentpool.errors import NotFound
from agentpool.json_limits import request_meter
from agentpool.messages import now
from agentpool.service import AnyNode, PoolService
from agentpool_server.protocols.a2a.converter import KEEP_ALIVE_INTERVAL
from agentpool_server.protocols.a2a.handler import A2aHandler
from agentpool_server.protocols.a2a.messages import A2aCall, input_modes
from agentpool_server.protocols.a2a.push import PushNotifications
from agentpool_server.shared.streams import STREAM_HEADERS
from agentpool_server.shared.web import (
    caller_of,
    optional_caller_of,
    public_url,
)

_VERSION = version("agentpool")
_MAX_TRACKED_CARDS = 4096
_PARSING_COST = 10
"""The SDK and protobuf take this many times longer for a value than other protocols do, all on the event loop."""
_SDK_LOGGERS = "a2a.server.routes", "a2a.compat", "a2a.utils.error_handlers", "a2a.utils.version_validator"

_Endpoint = Callable[[Request], Coroutine[Any, Any, Response]]


class A2aApp(Router):
    """Serves the routes that the package declares."""

    def __init__(self, service: PoolService, prefix: str) -> None:
        # The SDK logs each bad request with a traceback and its content, tokens included. The handler logs real faults.
        for name in _SDK_LOGGERS:
            logging.getLogger(name).setLevel(logging.CRITICAL)
        self.push, base = PushNotifications(service), f"{prefix}/{{name}}"
        handler, contexts = A2aHandler(service, self.push), _ContextBuilder()
        sdk_routes = [
            *create_jsonrpc_routes(handler, base, contexts, enable_v0_3_compat=True),
            *create_jsonrpc_routes(handler, f"{base}/", contexts, enable_v0_3_compat=True),
            # Without 0.3, in which the SDK can neither read nor delete a client's webhook.
            *create_rest_routes(handler, contexts, path_prefix=f"{base}/rest"),
        ]
        serve_card = AgentCardEndpoint(service, prefix).serve
        # The cards come first, as in the daemon's app: a request for one has no credential.
        routes = [Route(f"{path}{AGENT_CARD_WELL_KNOWN_PATH}", serve_card) for path in ("", base)]
        routes += [
            Route(route.path, partial(_respond, service, route.endpoint), methods=route.methods)
            for route in sdk_routes
            if isinstance(route, Route)  # the rest is a mount for tenants, which would match every path
        ]
        super().__init__(routes, redirect_slashes=False)

    @asynccontextmanager
    async def serve(self) -> AsyncGenerator[Self]:
        async with self.push.lifespan():
            yield self


class _ContextBuilder(ServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        call: A2aCall = request.state.a2a_call
        # The SDK refuses a 1.0 method without this header, although the method's name implies the version.
        headers = {"a2a-version": request.headers.get("a2a-version") or ("0.3" if call.legacy else "1.0")}
        return ServerCallContext(state={"call": call, "headers": headers})


async def _respond(service: PoolService, endpoint: _Endpoint, request: Request) -> Response:
    """Call one of the SDK's endpoints, and keep the connection alive while it takes long."""
    node = service.nodes_for(caller_of(request))[request.path_params["name"]]
    await request.body()  # read here, since the SDK would turn a 413 into another error
    if meter := request_meter.get():
        meter.check_share(_PARSING_COST, "A2A")
    call = request.state.a2a_call = A2aCall(caller_of(request), node, await _is_legacy(request))
    responding = asyncio.create_task(endpoint(request))
    try:
        while not await _finishes_soon(responding):
            if call.accepted:
                return StreamingResponse(
                    _padded_body(responding), headers=STREAM_HEADERS, media_type="application/json"
                )
    except asyncio.CancelledError:
        responding.cancel()
        raise
    response = responding.result()
    if call.rate_limit_error:
        raise call.rate_limit_error
    return call.frames.wrap(response) if isinstance(response, EventSourceResponse) else response


async def _is_legacy(request: Request) -> bool:
    """Whether the request has a JSON-RPC method of 0.3, such as `message/send`."""
    try:
        return "/" in (await request.json())["method"]
    except (ValueError, LookupError, TypeError, RecursionError):  # HTTP+JSON, or a mistake that the SDK reports
        return False


async def _finishes_soon(responding: asyncio.Task[Response]) -> bool:
    await asyncio.wait([responding], timeout=KEEP_ALIVE_INTERVAL)
    return responding.done()


async def _padded_body(responding: asyncio.Task[Response]) -> AsyncGenerator[bytes]:
    """Send spaces as keep-alives until the body is ready. JSON may start with any amount of white space."""
    try:
        yield b" "
        while not await _finishes_soon(responding):
            yield b" "
        yield bytes(responding.result().body)
    finally:
        responding.cancel()


class AgentCardEndpoint:
    """Serves a node's agent card, which needs no credential, with HTTP caching."""

    def __init__(self, service: PoolService, prefix: str) -> None:
        self._service = service
        self._prefix = prefix
        self._first_served: dict[str, datetime] = {}
        """By ETag. Used as the card's `Last-Modified`."""

    async def serve(self, request: Request) -> Response:
        service, name = self._service, request.path_params.get("name")
        if name is None or service.is_registered(name):
            nodes = service.nodes_for(service.local_caller)
            node, caching = nodes.default if name is None else nodes[name], "max-age=60"
        elif caller := await optional_caller_of(request):  # a stored agent is visible only in its workspace
            node, caching = service.nodes_for(caller)[name], "no-store"
        else:  # an anonymous client gets no list of the other names
            raise NotFound(f"There is no agent or team {name!r}.")
        card = _agent_card(node, f"{public_url(service, request)}{self._prefix}/{quote(node.name, safe='')}")
        if service.manifest.server.auth:
            _add_security(card)
        # A client that names no version counts as 0.3, and gets the fields of both versions.
        requested = request.headers.get("a2a-version") or request.query_params.get("A2A-Version") or "0.3"
        fields = agent_card_to_dict(card) if requested.startswith("0.") else MessageToDict(card)
        etag = f'"{hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:32]}"'
        modified = format_datetime(self._last_modified(etag), usegmt=True)
        headers = {"cache-control": caching, "vary": "A2A-Version", "etag": etag, "last-modified": modified}
        if tags := request.headers.get("if-none-match"):
            unchanged = not {etag, "*"}.isdisjoint(tag.strip().removeprefix("W/") for tag in tags.split(","))
        else:  # an exact match, since a card may change back to an earlier version
            unchanged = request.headers.get("if-modified-since") == modified
        return Response(status_code=304, headers=headers) if unchanged else JSONResponse(fields, headers=headers)

    def _last_modified(self, etag: str) -> datetime:
        if etag not in self._first_served and len(self._first_served) >= _MAX_TRACKED_CARDS:
            self._first_served.clear()
        return self._first_served.setdefault(etag, now())


def _agent_card(node: AnyNode, url: str) -> AgentCard:
    description = node.description or f"The {node.kind} {node.display_name}."
    return AgentCard(
        name=node.display_name,
        description=description,
        version=_VERSION,
        supported_interfaces=[
            AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0"),
            AgentInterface(url=f"{url}/rest", protocol_binding="HTTP+JSON", protocol_version="1.0"),
            AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="0.3"),
        ],
        capabilities=AgentCapabilities(streaming=True, push_notifications=True),
        default_input_modes=input_modes(node),
        default_output_modes=["application/json" if node.output_schema else "text/plain"],
        skills=[AgentSkill(id=node.name, name=node.display_name, description=description, tags=[node.kind])],
    )


def _add_security(card: AgentCard) -> None:
    """Declare that requests need a credential, as either a bearer token or an `X-API-Key`."""
    card.security_schemes["bearer"].http_auth_security_scheme.scheme = "Bearer"
    key = card.security_schemes["apiKey"].api_key_security_scheme
    key.location, key.name = "header", "X-API-Key"
    for name in ("bearer", "apiKey"):
        card.security_requirements.add().schemes[name].SetInParent()
