"""How a request reaches its handler: the route table's entries, validation of the input, and encoding of the result."""

from __future__ import annotations

import base64
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from datetime import UTC, datetime
from functools import cache, cached_property
from http import HTTPStatus
from types import NoneType
from typing import Annotated, Any, ClassVar, Literal, cast, get_type_hints
from urllib.parse import quote, unquote

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Match, Route
from starlette.types import Scope

from agentpool.errors import InvalidRequest
from agentpool.messages import ProviderPart, as_json
from agentpool.records import Page
from agentpool.requests import Caller
from agentpool.service import AnyNode, PoolService, VisibleNodes
from agentpool_server.shared.csv_export import csv_heading, csv_rows
from agentpool_server.shared.web import caller_of, encode_json, read_body, read_query, validated

PREFIX = "/api/v1"
PROBLEM = "application/problem+json"
MAX_DEPTH = 64

_PRIVATE = {"agentpool.messages": "native", "agentpool.interrupts": "key"}
"""The field that clients must not see, by its dataclass's module. A user's own data keeps fields of these names."""


def _check_json(value: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"JSON may be nested at most {MAX_DEPTH} levels deep")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("Numbers must be finite")
    if isinstance(value, dict | list):
        for item in cast(list[Any], value.values() if isinstance(value, dict) else value):
            _check_json(item, depth + 1)
    return cast(Any, value)


Json = Annotated[Any, AfterValidator(lambda value: _check_json(value))]
JsonObject = Annotated[dict[str, Any], AfterValidator(lambda value: _check_json(value))]
Alias = Annotated[str, Field(min_length=1, max_length=256)]
Breakpoints = Annotated[
    list[Alias], Field(max_length=256, description="Pause before these: a step's id, `graph/step`, or `*` for all.")
]
Moment = Annotated[datetime, AfterValidator(lambda time: time if time.tzinfo else time.replace(tzinfo=UTC))]
"""A date or a time in a query, in UTC unless it has an offset."""
Wait = Annotated[bool, Field(description="Answer once the run has ended or waits. With false, answer at once.")]


class RestBody(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, use_attribute_docstrings=True, val_json_bytes="base64", defer_build=True
    )


class RestQuery(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, defer_build=True)


class Paging(RestQuery):
    limit: int = Field(default=50, ge=1, le=500)
    after: str | None = None
    """The `next` of the previous page."""

    def of(self, names: list[str]) -> Page[str]:
        """This page of a list that is in memory."""
        if self.after is not None and self.after not in names:
            raise InvalidRequest("`after` must be the `next` value of the previous page.")
        rest = names if self.after is None else names[names.index(self.after) + 1 :]
        return Page(rest[: self.limit], rest[self.limit - 1] if len(rest) > self.limit else None)


class CsvOption(RestQuery):
    """The query of an operation that can also answer with `csv_response`."""

    format: Literal["json", "csv"] | None = None
    """`csv` gives all items at once, as does `Accept: text/csv`."""

    def wants_csv(self, request: Request) -> bool:
        return self.format == "csv" if self.format else request.headers.get("accept", "").startswith("text/csv")


@dataclass(frozen=True, slots=True)
class Problem:
    """An error, as RFC 9457 describes it."""

    title: str
    status: int
    detail: str
    type: str = "about:blank"
    code: str | None = None
    """`budget_exceeded` for a spent budget, and otherwise null."""


@dataclass(frozen=True, slots=True)
class RestCall:
    """The first argument of every handler."""

    service: PoolService
    caller: Caller
    request: Request

    @property
    def nodes(self) -> VisibleNodes[AnyNode]:
        return self.service.nodes_for(self.caller)


@dataclass(frozen=True, eq=False)
class RestOperation:
    """An entry of the route table. The handler's signature and docstring declare its input and documentation.

    After the `RestCall`, the handler takes the path's parameters in order, and then any of `body`, `query` and
    `headers`, each annotated with its model. It returns the body to send with `status`, or None for 204. A handler that
    may return a `Response` has its replies declared in `responses`.
    """

    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    conflict: str | None = None
    """The meaning of a 409, if the operation can give one."""
    status: int = 200
    responses: Mapping[int, Any] | None = None
    asks_model: bool = False
    """Whether a model's failure becomes an HTTP error, instead of being reported in a run."""
    is_open: ClassVar[bool] = False
    """Whether the operation needs no credential, and so may have no caller."""

    @cached_property
    def models(self) -> dict[str, type[BaseModel]]:
        hints = get_type_hints(self.handler)
        return {part: hints[part] for part in ("body", "query", "headers") if part in hints}

    @cached_property
    def replies(self) -> Mapping[int, Any]:
        """The type of the body for each status: a dataclass, `EventStream`, `JsonLines` or None."""
        returned = get_type_hints(self.handler)["return"]
        return self.responses or ({204: None} if returned is NoneType else {self.status: returned})

    async def handle(self, service: PoolService, request: Request) -> Response:
        parts = {part: await _read_part(request, part, model) for part, model in self.models.items()}
        call = RestCall(service, caller_of(request), request)
        result = await self.handler(call, *map(unquote, request.path_params.values()), **parts)
        return result if isinstance(result, Response) else respond(next(iter(self.replies)), result)


class JsonLines(Response):
    media_type = "application/x-ndjson"


def respond(status: int, value: object = None, media_type: str = "application/json") -> Response:
    if value is None:
        return Response(status_code=status)
    return Response(encode_json(public(value)), status, media_type=media_type)


def csv_response(
    name: str,
    columns: Sequence[str],
    records: Iterable[Mapping[str, Any]],
    more: AsyncIterator[Iterable[Mapping[str, Any]]] | None = None,
) -> Response:
    """A download of these columns of the records, followed by those of each batch in `more`."""

    async def chunks() -> AsyncIterator[str]:
        yield csv_heading(columns) + csv_rows(columns, records)
        if more is not None:
            async for batch in more:
                yield csv_rows(columns, batch)

    headers = {"content-disposition": f'attachment; filename="{name}.csv"'}
    return StreamingResponse(chunks(), headers=headers, media_type="text/csv")


def public(value: Any) -> Any:
    """Convert a value to plain JSON data, without private fields and provider-specific parts."""
    match value:
        case str() | int() | None:
            return value
        case bytes():
            return base64.b64encode(value).decode()
        case tuple() | list():
            return [public(item) for item in cast(list[Any], value) if not isinstance(item, ProviderPart)]
        case _ if is_dataclass(value):
            return {name: public(getattr(value, name)) for name in public_fields(type(value))}
        case _:
            return as_json(value)


@cache
def public_fields(kind: Any) -> list[str]:
    private = {_PRIVATE.get(base.__module__) for base in getattr(kind, "__mro__", [kind])}
    return [field.name for field in fields(kind) if field.name not in private]


def problem(status: int, detail: str, code: str | None = None) -> Response:
    return respond(status, Problem(HTTPStatus(status).phrase, status, detail, code=code), PROBLEM)


def by_path(operations: Iterable[RestOperation]) -> dict[str, list[RestOperation]]:
    paths: dict[str, list[RestOperation]] = {}
    for operation in operations:
        paths.setdefault(PREFIX + operation.path, []).append(operation)
    return paths


def routes_of(operations: Iterable[RestOperation], service: PoolService) -> list[Route]:
    return [_PathRoute(path, group, service) for path, group in by_path(operations).items()]


class _PathRoute(Route):
    """One route for all the methods of a path."""

    def __init__(self, path: str, operations: Sequence[RestOperation], service: PoolService) -> None:
        self._operations = {operation.method: operation for operation in operations}
        self._service = service
        self._head, self._tail = path.partition("{")[0], path.rpartition("}")[2]
        super().__init__(path, self._handle, methods=list(self._operations))

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        # Other protocols' requests pass all of these routes too, so a miss must be cheap.
        if not (self._head in scope["path"] and scope["path"].endswith(self._tail)):
            return Match.NONE, {}
        # Match the path as it was sent, so that an alias may hold an escaped slash.
        raw = scope.get("raw_path")
        return super().matches({**scope, "path": raw.decode(errors="replace") if raw else quote(scope["path"])})

    async def _handle(self, request: Request) -> Response:
        operation = self._operations["GET" if request.method == "HEAD" else request.method]
        return await operation.handle(self._service, request)


async def _read_part(request: Request, part: str, model: type[BaseModel]) -> BaseModel:
    if part == "body":
        return await read_body(request, model)
    if part == "query":
        return read_query(request, model)
    names = (field.alias or name for name, field in model.model_fields.items())
    return validated(model, {name: request.headers[name] for name in names if name in request.headers})
