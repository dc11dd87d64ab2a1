"""Errors in OpenAI's format."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from agentpool.errors import Failure, NotFound
from agentpool.requests import Caller
from agentpool.service import AnyNode, PoolService
from agentpool_server.shared.web import NO_RETRY, InvalidBody, status_of

Endpoint = Callable[[Request], Awaitable[Response]]

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {
    400: "invalid_request",
    401: "invalid_api_key",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    409: "conflict",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    503: "unavailable",
}


class UnknownModel(NotFound):
    """A request's `model` names no node that the caller may use."""


@dataclass(frozen=True, slots=True)
class OpenAiError:
    status: int
    message: str
    code: str
    param: str | None = None

    @classmethod
    def from_failure(cls, failure: Failure) -> Self:
        return cls(status_of(failure), failure.message, failure.code)

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "code": self.code, "param": self.param}}

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return JSONResponse(self.body, self.status, {**NO_RETRY, **(headers or {})})


def find_model(service: PoolService, caller: Caller, model: str) -> AnyNode:
    """The node that a request's `model` names. Raises `UnknownModel`."""
    try:
        return service.nodes_for(caller)[model]
    except NotFound as error:
        raise UnknownModel(str(error)) from None


def rejection(status: int, message: str, code: str | None = None) -> Response:
    """The response to a request that was not accepted. No run began, so a 429 or 503 may be retried."""
    error = OpenAiError(status, message, code or _CODES.get(status, "internal"))
    return JSONResponse(error.body, status) if status in (429, 503) else error.response()


def with_error_params(endpoint: Endpoint) -> Endpoint:
    """Wrap an endpoint so that errors about one field of the request name it in `param`."""

    async def handle(request: Request) -> Response:
        try:
            return await endpoint(request)
        except InvalidBody as error:
            return OpenAiError(400, str(error), _CODES[400], error.field).response()
        except UnknownModel as error:
            return OpenAiError(404, str(error), "model_not_found", "model").response()

    return handle
