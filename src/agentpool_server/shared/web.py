"""What every protocol on HTTP needs: its place in the app, its caller, its body, and a status for each error.

Refusing a JSON-RPC message before a protocol's SDK has seen it.

Serves a path with or without its trailing slash. A redirect would lose the scheme and prefix of a proxy.
"""

from __future__ import annotations

import asyncio
import json
import re
import shlex
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from agentpool.errors import (
    AgentPoolError,
    Conflict,
    Failure,
    Forbidden,
    InvalidRequest,
    NotFound,
    TooManyRequests,
    Unavailable,
)
from agentpool.requests import Caller

if TYPE_CHECKING:
    from agentpool.service import PoolService

T = TypeVar("T")

UNEXPECTED = "Something went wrong. The server's log has the details."
Body = TypeVar("Body", bound=BaseModel)

_ESCAPE = re.compile(rb"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(?P<half>ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)
_ERROR_STATUS = {
    InvalidRequest: 400,
    Forbidden: 403,
    NotFound: 404,
    Conflict: 409,
    TooManyRequests: 429,
    Unavailable: 503,
}
_FAILURE_STATUS = {
    "invalid_input": 400,
    "refused": 400,
    "cancelled": 409,
    "limit_exceeded": 422,
    "model_rate_limited": 429,
    "model_unavailable": 502,
    "model_refused": 502,
    "model_misbehaved": 502,
    "interrupted": 503,
    "timed_out": 504,
}


class ClientAddress(NamedTuple):
    """What `serve` prints for one kind of client."""

    client: str
    where: str
    example: str
    """One line to paste into that client."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ProtocolRoutes:
    """What a protocol's package gives the app, from its `create_routes(service)`."""

    prefixes: tuple[str, ...]
    """The paths at and under which errors take this protocol's shape."""
    routes: Sequence[BaseRoute]
    open_routes: Sequence[BaseRoute] = ()
    """Further routes, which need no credential and so may have no caller."""
    error: Callable[[int, str], Response]
    """Words a status and a message. The app uses it for any `AgentPoolError` that a route raises, too."""
    addresses: Callable[[str], Sequence[ClientAddress]]
    """Given the daemon's base URL."""
    lifespan: Callable[[], AbstractAsyncContextManager[object]] = nullcontext


class ClientLeft(Exception):
    """The client closed the connection before it had its answer."""


class InvalidBody(InvalidRequest):
    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


def example_node(service: PoolService) -> str:
    return service.manifest.default_agent or next(iter(service.nodes_for(service.local_caller)), "NAME")


def curl(url: str, body: object) -> str:
    return f"curl {shlex.quote(url)} -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"


def public_url(service: PoolService, request: Request) -> str:
    """Where the client of this request finds the daemon."""
    url = request.url.replace(path=request.scope.get("root_path", ""), query="")
    if url.hostname in ("0.0.0.0", "::"):  # only a client on this machine gets through with a wildcard
        url = url.replace(hostname="localhost")
    return (service.manifest.server.public_url or str(url)).rstrip("/")


def is_served(request: Request, prefix: str) -> bool:
    """Whether the app has the routes of the protocol at this path."""
    return any(getattr(route, "path", "").startswith(prefix) for route in request.app.routes)


def caller_of(connection: HTTPConnection) -> Caller:
    """Who is asking, with the prompt version that they ask for. So every protocol takes that header."""
    caller: Caller = connection.scope["agentpool.caller"]
    version = connection.headers.get("x-prompt-version")
    return replace(caller, prompt_version=version) if version else caller


async def visitor_of(connection: HTTPConnection) -> Caller | None:
    """The caller of an open route, or None for a stranger. Its credential is checked only now."""
    if (identify := connection.scope.get("agentpool.identify")) is None:
        return caller_of(connection)
    with suppress(HTTPException):
        return await identify(connection)
    return None


def status_of(error: AgentPoolError | Failure) -> int:
    if isinstance(error, Failure):
        return _FAILURE_STATUS.get(error.code, 500)
    return next((status for kind, status in _ERROR_STATUS.items() if isinstance(error, kind)), 500)


async def read_body(request: Request, model: type[Body]) -> Body:
    """Validate a JSON body. An empty one counts as `{}`. Raises `InvalidBody`, naming the first wrong field."""
    body = (await request.body()).removeprefix(b"\xef\xbb\xbf") or b"{}"
    # JavaScript cuts strings between the halves of a surrogate pair, which pydantic's parser refuses.
    body = _ESCAPE.sub(lambda escape: rb"\ufffd" if escape["half"] else escape[0], body)
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        raise invalid_body(error) from None


def read_query(request: Request, model: type[Body]) -> Body:
    return validated(model, dict(request.query_params))


def validated(model: type[Body], data: object) -> Body:
    """Raises `InvalidBody`, naming the first wrong field."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise invalid_body(error) from None


def invalid_body(error: ValidationError) -> InvalidBody:
    first = error.errors(include_url=False, include_input=False)[0]
    field = ".".join(map(str, first["loc"]))
    message = first["msg"].removeprefix("Value error, ").rstrip(".")
    return InvalidBody(f"{field}: {message}." if field else f"{message}.", field or None)


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Await `work`, once the body has been read. If the client leaves first, cancel it and raise `ClientLeft`."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working = asyncio.create_task(work)
    watching = asyncio.create_task(disconnect())
    watching.add_done_callback(lambda _: working.cancel())
    try:
        return await working
    except asyncio.CancelledError:
        if watching.done():
            raise ClientLeft from None
        raise
    finally:
        watching.cancel()


RequestId = int | str | None

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603

_LEADING_ID = re.compile(rb'\s*\{[^{]*?"id"\s*:\s*(?:(0|-?[1-9]\d{0,18})|"([\w.:-]*)")\s*,')


def error_response(code: int, message: str, request_id: RequestId = None) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}}


def refusal(status: int, message: str) -> dict[str, Any]:
    """The body that goes with an HTTP error status."""
    return error_response(INTERNAL_ERROR if status >= 500 else INVALID_REQUEST, message)


def excess(data: bytes, limit: int) -> str | None:
    """The reason to refuse a message, if it is too long."""
    return f"The message is over {limit} bytes, which server.max_body_size allows." if len(data) > limit else None


def leading_id(data: bytes) -> RequestId:
    """The id of a refused request, where it stands before the parameters. Without it, its sender would wait on."""
    if not (found := _LEADING_ID.match(data[:200])):
        return None
    return int(found[1]) if found[1] else found[2].decode()


class TrailingSlashMiddleware:
    def __init__(self, app: ASGIApp, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._routes = routes
        # Few routes end in a slash, so the usual request is compared with few.
        self._slashed = [route for route in routes if getattr(route, "path", "/").endswith("/")]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and (other := self._other_form(scope)):
            scope.update(other)
        await self._app(scope, receive, send)

    def _other_form(self, scope: Scope) -> Scope | None:
        path, raw = scope["path"], scope.get("raw_path")
        if not path.endswith("/"):
            other = {**scope, "path": f"{path}/", "raw_path": raw and raw + b"/"}
            is_meant = _first_match(self._slashed, other) and not _first_match(self._routes, scope)
            return other if is_meant else None
        if _first_match(self._slashed, scope) or (raw and not raw.endswith(b"/")):  # or it is escaped, in a name
            return None
        other = {**scope, "path": path.rstrip("/"), "raw_path": raw and raw.rstrip(b"/")}
        route = _first_match(self._routes, other, scope)
        return other if route and not _first_match([route], scope) else None


def _first_match(routes: Sequence[BaseRoute], *scopes: Scope) -> BaseRoute | None:
    return next((route for route in routes if any(route.matches(scope)[0] is not Match.NONE for scope in scopes)), None)
