"""Errors in OpenAI's shape."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from agentpool.errors import Failure, NotFound
from agentpool_server.shared.web import InvalidBody, status_of

Endpoint = Callable[[Request], Awaitable[Response]]

# The SDKs repeat a POST that failed, and send nothing by which the repeat could be recognised.
_NO_RETRY = {"x-should-retry": "false"}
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
    pass


@dataclass(frozen=True, slots=True)
class OpenAiError:
    status: int
    message: str
    code: str
    param: str | None = None

    @classmethod
    def of(cls, failure: Failure) -> Self:
        return cls(status_of(failure), failure.message, failure.code)

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "code": self.code, "param": self.param}}

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return JSONResponse(self.body, self.status, {**_NO_RETRY, **(headers or {})})


def refusal(status: int, message: str) -> Response:
    """The answer to a request that was not accepted. So after a 429 or 503 it is safe to send again."""
    error = OpenAiError(status, message, _CODES.get(status, "internal"))
    return JSONResponse(error.body, status) if status in (429, 503) else error.response()


def naming_fields(endpoint: Endpoint) -> Endpoint:
    """Fill in `param` for the errors that are about one field of the request."""

    async def handle(request: Request) -> Response:
        try:
            return await endpoint(request)
        except InvalidBody as error:
            return OpenAiError(400, str(error), _CODES[400], error.field).response()
        except UnknownModel as error:
            return OpenAiError(404, str(error), "model_not_found", "model").response()

    return handle
