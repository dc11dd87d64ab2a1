"""One entry of the route table, and how a request reaches its handler."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from typing import Any, ClassVar, get_type_hints
from urllib.parse import quote, unquote

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Scope

from agentpool.requests import Caller
from agentpool.service import AnyNode, PoolService, VisibleNodes
from agentpool_server.rest_api.views import Problem, public
from agentpool_server.shared.streams import encode
from agentpool_server.shared.web import caller_of, read_body, read_query, validated

PREFIX = "/api/v1"
PROBLEM = "application/problem+json"


@dataclass(frozen=True, slots=True)
class RestCall:
    """What every handler gets first."""

    service: PoolService
    caller: Caller
    request: Request

    @property
    def nodes(self) -> VisibleNodes[AnyNode]:
        return self.service.nodes_for(self.caller)


@dataclass(frozen=True, eq=False)
class RestOperation:
    """The handler's signature and docstring declare the rest.

    After the `RestCall` it takes the path's parameters in their order, and then any of `body`, `query` and `headers`,
    each annotated with its model. It returns a `Response`, or the value for the first of `replies`.
    """

    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    replies: Mapping[int, Any]
    """What each status carries: a dataclass, `EventStream`, `JsonLines` or None."""
    conflict: str | None = None
    """When it answers 409."""
    asks_model: bool = False
    """A model's failure is its own, rather than part of a run that it gives."""
    is_open: ClassVar[bool] = False
    """It needs no credential, and so may have no caller."""

    @cached_property
    def models(self) -> dict[str, type[BaseModel]]:
        hints = get_type_hints(self.handler)
        return {part: hints[part] for part in ("body", "query", "headers") if part in hints}

    async def answer(self, service: PoolService, request: Request) -> Response:
        parts = {part: await _read(request, part, model) for part, model in self.models.items()}
        call = RestCall(service, caller_of(request), request)
        result = await self.handler(call, *map(unquote, request.path_params.values()), **parts)
        return result if isinstance(result, Response) else respond(next(iter(self.replies)), result)


class JsonLines(Response):
    media_type = "application/x-ndjson"


def respond(status: int, value: object = None, media_type: str = "application/json") -> Response:
    if value is None:
        return Response(status_code=status)
    return Response(encode(public(value)), status, media_type=media_type)


def problem(status: int, detail: str) -> Response:
    return respond(status, Problem(HTTPStatus(status).phrase, status, detail), PROBLEM)


def by_path(operations: Iterable[RestOperation]) -> dict[str, list[RestOperation]]:
    paths: dict[str, list[RestOperation]] = {}
    for operation in operations:
        paths.setdefault(PREFIX + operation.path, []).append(operation)
    return paths


def routes_of(operations: Iterable[RestOperation], service: PoolService) -> list[Route]:
    return [_Resource(path, group, service) for path, group in by_path(operations).items()]


class _Resource(Route):
    """All the methods of one path."""

    def __init__(self, path: str, operations: Sequence[RestOperation], service: PoolService) -> None:
        self._operations = {operation.method: operation for operation in operations}
        self._service = service
        super().__init__(path, self._answer, methods=list(self._operations))

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        # Match the path as it was sent, so that an alias may hold an escaped slash.
        raw = scope.get("raw_path")
        return super().matches({**scope, "path": raw.decode(errors="replace") if raw else quote(scope["path"])})

    async def _answer(self, request: Request) -> Response:
        return await self._operations["GET" if request.method == "HEAD" else request.method].answer(
            self._service, request
        )


async def _read(request: Request, part: str, model: type[BaseModel]) -> BaseModel:
    if part == "body":
        return await read_body(request, model)
    if part == "query":
        return read_query(request, model)
    names = (field.alias or name for name, field in model.model_fields.items())
    return validated(model, {name: request.headers[name] for name in names if name in request.headers})
