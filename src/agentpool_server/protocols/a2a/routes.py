"""The SDK's JSON-RPC and HTTP+JSON routes, once for all nodes, and kept from falling silent.

Our errors in A2A's shapes and codes.

The agent card: what a node is, and where and how it is reached.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from email.utils import format_datetime
from functools import partial
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import RequestHandler
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.server.routes import ServerCallContextBuilder, create_jsonrpc_routes, create_rest_routes
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from a2a.utils.errors import A2AError, InternalError, InvalidParamsError, TaskNotFoundError, UnsupportedOperationError
from google.protobuf.json_format import MessageToDict
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from agentpool.errors import AgentPoolError, Conflict, Forbidden, InvalidRequest, NotFound, TooManyRequests
from agentpool.messages import now
from agentpool.requests import Caller
from agentpool.service import AnyNode, PoolService
from agentpool_server.protocols.a2a.streams import KEEP_ALIVE, A2aFrameWriter
from agentpool_server.shared import web
from agentpool_server.shared.streams import HEADERS
from agentpool_server.shared.web import UNEXPECTED, caller_of, public_url, visitor_of

logger = logging.getLogger(__name__)

PREFIX = "/a2a"

_VERSION = version("agentpool")
_OFFICE = "application/vnd.openxmlformats-officedocument"
_MODEL_INPUT_MODES = (
    "text/plain",
    "application/json",
    "text/*",
    "image/*",
    "audio/*",
    "application/pdf",
    "application/xml",
    "application/yaml",
    "application/x-yaml",
    "application/msword",
    "application/vnd.ms-excel",
    f"{_OFFICE}.wordprocessingml.document",
    f"{_OFFICE}.spreadsheetml.sheet",
)
_EXTERNAL_KINDS = ("python", "acp", "a2a", "agui")
_CARDS_REMEMBERED = 4096


def input_modes_of(node: AnyNode) -> tuple[str, ...]:
    """An external agent decides for itself which files it takes."""
    return ("text/plain", "application/json", "*/*") if node.kind in _EXTERNAL_KINDS else _MODEL_INPUT_MODES


class AgentCardEndpoint:
    def __init__(self, service: PoolService) -> None:
        self._service = service
        self._first_served: dict[str, datetime] = {}
        """By ETag."""

    async def serve(self, request: Request) -> Response:
        service, name = self._service, request.path_params.get("name")
        if name is None or service.is_registered(name):
            nodes = service.nodes_for(service.local_caller)
            node, caching = nodes.default if name is None else nodes[name], "max-age=60"
        elif caller := await visitor_of(request):  # a stored agent is known only in its workspace
            node, caching = service.nodes_for(caller)[name], "no-store"
        else:  # a stranger is not told what else there is
            raise NotFound(f"There is no agent or team {name!r}.")
        card = _card_of(node, f"{public_url(service, request)}{PREFIX}/{quote(node.name, safe='')}")
        if service.manifest.server.auth:
            _demand_credential(card)
        # A client that names no version counts as 0.3, and gets the fields of both.
        asked = request.headers.get("a2a-version") or request.query_params.get("A2A-Version") or "0.3"
        fields = agent_card_to_dict(card) if asked.startswith("0.") else MessageToDict(card)
        etag = f'"{hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:32]}"'
        modified = format_datetime(self._modified(etag), usegmt=True)
        headers = {"cache-control": caching, "vary": "A2A-Version", "etag": etag, "last-modified": modified}
        if tags := request.headers.get("if-none-match"):
            unchanged = not {etag, "*"}.isdisjoint(tag.strip().removeprefix("W/") for tag in tags.split(","))
        else:  # only the very date, since a card may go back to an earlier text
            unchanged = request.headers.get("if-modified-since") == modified
        return Response(status_code=304, headers=headers) if unchanged else JSONResponse(fields, headers=headers)

    def _modified(self, etag: str) -> datetime:
        if etag not in self._first_served and len(self._first_served) >= _CARDS_REMEMBERED:
            self._first_served.clear()
        return self._first_served.setdefault(etag, now())


def _demand_credential(card: AgentCard) -> None:
    """Either way of sending it will do."""
    card.security_schemes["bearer"].http_auth_security_scheme.scheme = "Bearer"
    key = card.security_schemes["apiKey"].api_key_security_scheme
    key.location, key.name = "header", "X-API-Key"
    for name in ("bearer", "apiKey"):
        card.security_requirements.add().schemes[name].SetInParent()


def _card_of(node: AnyNode, url: str) -> AgentCard:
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
        default_input_modes=input_modes_of(node),
        default_output_modes=["application/json" if node.output_schema else "text/plain"],
        skills=[AgentSkill(id=node.name, name=node.display_name, description=description, tags=[node.kind])],
    )


throttled: ContextVar[list[TooManyRequests]] = ContextVar("throttled")
"""A2A has no error of this kind, so it goes round the SDK, to be answered with HTTP's 429."""

_ERRORS: dict[type[AgentPoolError], type[A2AError]] = {
    InvalidRequest: InvalidParamsError,
    NotFound: TaskNotFoundError,
    Conflict: UnsupportedOperationError,
    Forbidden: UnsupportedOperationError,
}
_STATUS_NAMES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    405: "UNIMPLEMENTED",
    413: "RESOURCE_EXHAUSTED",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    503: "UNAVAILABLE",
}


def quieten_sdk() -> None:
    """The SDK logs each bad request with a traceback and its content, tokens too. `translated` logs real faults."""
    for name in ("a2a.server.routes", "a2a.compat", "a2a.utils.error_handlers", "a2a.utils.version_validator"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


@contextmanager
def translated() -> Generator[None]:
    """Let only A2A's own errors out: the SDK would send the text of any other to the client."""
    try:
        yield
    except A2AError:
        raise
    except AgentPoolError as error:
        if isinstance(error, TooManyRequests):
            throttled.get([]).append(error)
        kind = next((theirs for ours, theirs in _ERRORS.items() if isinstance(error, ours)), InternalError)
        raise kind(str(error)) from None
    except Exception:
        logger.exception("An A2A request failed.")
        raise InternalError(UNEXPECTED) from None


class A2aRefusal(JSONResponse):
    """The answer to a request that reached no method, in the shape of the binding that it was sent to."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(web.refusal(status, message), status)
        self._message = message

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        after_name = scope["path"].partition(f"{PREFIX}/")[2].partition("/")[2]
        if after_name:
            name = _STATUS_NAMES.get(self.status_code, "INVALID_ARGUMENT")
            self.body = self.render({"error": {"code": self.status_code, "status": name, "message": self._message}})
            self.headers["content-length"] = str(len(self.body))
        await super().__call__(scope, receive, send)


Endpoint = Callable[[Request], Coroutine[Any, Any, Response]]


@dataclass(slots=True)
class A2aCall:
    """Who asks which node."""

    caller: Caller
    node: AnyNode
    legacy: bool
    """The client speaks 0.3."""
    accepted: bool = False
    """The answer will be a task, so its HTTP status can be sent ahead of it."""
    frames: A2aFrameWriter = field(default_factory=A2aFrameWriter)

    @staticmethod
    def of(context: ServerCallContext) -> A2aCall:
        return context.state["call"]


class _Contexts(ServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        call: A2aCall = request.state.a2a_call
        # The SDK refuses a 1.0 method that comes without this header, though the method's name tells the version.
        headers = {"a2a-version": request.headers.get("a2a-version") or ("0.3" if call.legacy else "1.0")}
        return ServerCallContext(state={"call": call, "headers": headers})


def routes_of(service: PoolService, handler: RequestHandler) -> list[Route]:
    contexts, base = _Contexts(), f"{PREFIX}/{{name}}"
    routes = [
        *create_jsonrpc_routes(handler, base, contexts, enable_v0_3_compat=True),
        *create_jsonrpc_routes(handler, f"{base}/", contexts, enable_v0_3_compat=True),
        # Without 0.3, for which the SDK cannot read a client's webhook, nor delete one.
        *create_rest_routes(handler, contexts, path_prefix=f"{base}/rest"),
    ]
    return [
        Route(route.path, partial(_respond, service, route.endpoint), methods=route.methods)
        for route in routes
        if isinstance(route, Route)  # the rest is a mount for tenants, which would catch every path
    ]


async def _respond(service: PoolService, endpoint: Endpoint, request: Request) -> Response:
    node = service.nodes_for(caller_of(request))[request.path_params["name"]]
    await request.body()  # here, since the SDK would turn a 413 into something else
    call = request.state.a2a_call = A2aCall(caller_of(request), node, await _is_legacy(request))
    throttled.set(refusals := list[TooManyRequests]())
    answering = asyncio.create_task(endpoint(request))
    try:
        while not await _finishes_soon(answering):
            if call.accepted:
                return StreamingResponse(_padded(answering), headers=HEADERS, media_type="application/json")
    except asyncio.CancelledError:
        answering.cancel()
        raise
    response = answering.result()
    if refusals:
        raise refusals[0]
    return call.frames.taking_over(response) if isinstance(response, EventSourceResponse) else response


async def _is_legacy(request: Request) -> bool:
    try:
        return "/" in (await request.json())["method"]
    except (ValueError, LookupError, TypeError, RecursionError):  # HTTP+JSON, or a mistake that the SDK reports
        return False


async def _finishes_soon(answering: asyncio.Task[Response]) -> bool:
    await asyncio.wait([answering], timeout=KEEP_ALIVE)
    return answering.done()


async def _padded(answering: asyncio.Task[Response]) -> AsyncGenerator[bytes]:
    """JSON may begin with any amount of white space."""
    try:
        yield b" "
        while not await _finishes_soon(answering):
            yield b" "
        yield bytes(answering.result().body)
    finally:
        answering.cancel()
