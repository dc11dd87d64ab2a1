"""HTTP support for protocols: route registration, the caller, request validation, JSON and error statuses."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json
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
from agentpool.json_limits import request_meter
from agentpool.requests import Caller
from agentpool.service import PoolService
from agentpool_server.shared.addresses import ClientAddress

T = TypeVar("T")
Body = TypeVar("Body", bound=BaseModel)

UNEXPECTED_ERROR = "Something went wrong. The server's log has the details."
END_USER_HEADER = "x-end-user"
SESSION_HEADER = "x-session-id"
NO_STORE = {"cache-control": "no-store"}
NO_RETRY = {"x-should-retry": "false"}
"""OpenAI's and Anthropic's SDKs retry a failed POST without an idempotency key, which would run the agent again."""

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_LONE_SURROGATE = re.compile(
    rb"\\ud(?:[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]\w\w\\ud)[c-f][0-9a-f]{2})", re.IGNORECASE
)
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
    "budget_exceeded": 429,
    "model_rate_limited": 429,
    "model_unavailable": 502,
    "model_refused": 502,
    "model_misbehaved": 502,
    "interrupted": 503,
    "timed_out": 504,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class ProtocolRoutes:
    """The result of a protocol's `create_routes(service)`: everything the app needs to serve that protocol."""

    prefixes: tuple[str, ...]
    """The path prefixes under which errors use this protocol's format."""
    routes: Sequence[BaseRoute]
    open_routes: Sequence[BaseRoute] = ()
    """Additional routes that need no credential, and so may have no caller."""
    error: Callable[[int, str], Response]
    """Builds an error response from a status and a message, also for any `AgentPoolError` that a route raises."""
    coded_error: Callable[[int, str, str], Response] | None = None
    """Like `error`, with a code such as `budget_exceeded`. For a protocol whose errors have a place for one."""
    is_own: Callable[[Scope], bool] = lambda scope: True
    """Decides a request under a prefix or path that another protocol has too. Served alone, a protocol takes all."""
    addresses: Callable[[str], Sequence[ClientAddress]]
    """Takes the daemon's base URL."""
    lifespan: Callable[[], AbstractAsyncContextManager[object]] = nullcontext


class ClientDisconnected(Exception):
    """The client disconnected before the response was complete."""


class InvalidBody(InvalidRequest):
    """A request body or query that failed validation, with the field at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


def public_url(service: PoolService, request: HTTPConnection) -> str:
    """Return the daemon's base URL as seen by this request's client."""
    url = request.url.replace(path=request.scope.get("root_path", ""), query="")
    if url.hostname in ("0.0.0.0", "::"):  # only a local client can connect to a wildcard address
        url = url.replace(hostname="localhost")
    return (service.manifest.server.public_url or str(url)).rstrip("/")


def is_for_anthropic(scope: Scope) -> bool:
    """Tell a request to Anthropic's API from one to OpenAI's. Both are under `/v1`, and both have `/v1/models`."""
    return is_under(scope, ["/v1/messages"]) or (
        is_under(scope, ["/v1/models"]) and any(name == b"anthropic-version" for name, _ in scope["headers"])
    )


def is_under(scope: Scope, prefixes: Iterable[str]) -> bool:
    path = scope["path"].removeprefix(scope.get("root_path", "")) + "/"
    return any(path.startswith(f"{prefix}/") for prefix in prefixes)


def is_served(request: Request, prefix: str) -> bool:
    """Return whether the app has a route under this prefix."""
    return any(getattr(route, "path", "").startswith(prefix) for route in request.app.routes)


def caller_of(connection: HTTPConnection, *, end_user: object = None) -> Caller:
    """Return the caller. `X-End-User` and `X-Prompt-Version` are applied here, so that every protocol supports them.

    `end_user` is the body's own field for one, such as OpenAI's `user`. It counts only if the key may name end users.

    Raises:
        Forbidden, InvalidRequest: The request names an end user that it may not, or names one wrongly.
    """
    caller: Caller = connection.scope["agentpool.caller"]
    if (name := _end_user_in(connection, end_user if caller.can_name_end_users else None)) is not None:
        caller = caller.for_end_user(name)
    version = connection.headers.get("x-prompt-version")
    return replace(caller, prompt_version=version) if version else caller


def _end_user_in(connection: HTTPConnection, in_body: object) -> str | None:
    if not isinstance(in_body, str | None):
        raise InvalidRequest("An end user's name must be a string.")
    try:  # with a second encoding, two names could be read as one
        names = {name.encode("latin-1").decode() for name in connection.headers.getlist(END_USER_HEADER)}
    except UnicodeError:
        raise InvalidRequest("X-End-User must be ASCII or UTF-8.") from None
    if in_body is not None:
        names.add(in_body)
    if len(names) > 1:
        raise InvalidRequest("The request names two different end users.")
    return next(iter(names), None)


async def optional_caller_of(connection: HTTPConnection) -> Caller | None:
    """Authenticate a request to an open route on demand. Returns None if it has no valid credential."""
    with suppress(HTTPException):
        if identify := connection.scope.get("agentpool.identify"):
            connection.scope["agentpool.caller"] = await identify(connection)
        return caller_of(connection)
    return None


def status_of(error: AgentPoolError | Failure) -> int:
    if isinstance(error, Failure):
        return _FAILURE_STATUS.get(error.code, 500)
    return next((status for kind, status in _ERROR_STATUS.items() if isinstance(error, kind)), 500)


async def read_body(request: Request, model: type[Body]) -> Body:
    """Validate a JSON body, treating an empty body as `{}`. Raises `InvalidBody` for the first invalid field."""
    return _parse_body(await _json_of(request), model)


async def read_chat_body(request: Request, model: type[Body]) -> Body:
    """Like `read_body`, for a body with messages. Too many are refused before any is validated."""
    body = await _json_of(request)
    if meter := request_meter.get():
        meter.check_conversation(body)
    return _parse_body(body, model)


async def _json_of(request: Request) -> bytes:
    """JavaScript clients may truncate a string inside a surrogate pair, and pydantic's parser rejects the lone half."""
    body = (await request.body()).removeprefix(b"\xef\xbb\xbf") or b"{}"
    if not _SURROGATE.search(body):
        return body
    return _LONE_SURROGATE.sub(rb"\\ufffd", body.replace(b"\\\\", rb"\u005c"))  # now each backslash starts an escape


def _parse_body(body: bytes, model: type[Body]) -> Body:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        raise invalid_body(error) from None


def read_query(request: Request, model: type[Body]) -> Body:
    return validated(model, dict(request.query_params))


def validated(model: type[Body], data: object) -> Body:
    """Validate parsed data. Raises `InvalidBody` for the first invalid field."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise invalid_body(error) from None


def invalid_body(error: ValidationError) -> InvalidBody:
    first = error.errors(include_url=False, include_input=False)[0]
    field = ".".join(map(str, first["loc"]))
    message = first["msg"].removeprefix("Value error, ").rstrip(".")
    return InvalidBody(f"{field}: {message}." if field else f"{message}.", field or None)


def encode_json(data: Any) -> bytes:
    """Encode JSON on one line. Unicode line separators are escaped, since some clients split lines on them."""
    encoded = to_json(data)
    if encoded.isascii():
        return encoded
    for separator in "\x85\u2028\u2029":
        encoded = encoded.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return encoded


def json_response(body: object, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode_json(body), headers=headers, media_type="application/json")


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Await `work`, but cancel it and raise `ClientDisconnected` if the client disconnects. Read the body first."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    task = asyncio.create_task(work)
    watcher = asyncio.create_task(disconnect())
    watcher.add_done_callback(lambda _: task.cancel())
    try:
        return await task
    except asyncio.CancelledError:
        if watcher.done():
            raise ClientDisconnected from None
        raise
    finally:
        watcher.cancel()


class TrailingSlashMiddleware:
    """Serves a path with or without its trailing slash. A redirect would lose a proxy's scheme and prefix."""

    def __init__(self, app: ASGIApp, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._routes = routes
        # Few routes end in a slash, so checking these first keeps the usual request cheap.
        self._slashed = [route for route in routes if getattr(route, "path", "/").endswith("/")]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and (other := self._other_form(scope)):
            scope.update(other)
        await self._app(scope, receive, send)

    def _other_form(self, scope: Scope) -> Scope | None:
        path, raw = scope["path"], scope.get("raw_path")
        if not path.endswith("/"):
            other = {**scope, "path": f"{path}/", "raw_path": raw and raw + b"/"}
            is_better_match = _first_match(self._slashed, other) and not _first_match(self._routes, scope)
            return other if is_better_match else None
        if _first_match(self._slashed, scope) or (raw and not raw.endswith(b"/")):  # an escaped slash is data
            return None
        other = {**scope, "path": path.rstrip("/"), "raw_path": raw and raw.rstrip(b"/")}
        route = _first_match(self._routes, other, scope)
        return other if route and not _first_match([route], scope) else None


def _first_match(routes: Sequence[BaseRoute], *scopes: Scope) -> BaseRoute | None:
    return next((route for route in routes if any(route.matches(scope)[0] is not Match.NONE for scope in scopes)), None)
