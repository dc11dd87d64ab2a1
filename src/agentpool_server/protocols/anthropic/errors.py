"""Errors in Anthropic's format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse, Response

from agentpool.errors import Failure
from agentpool_server.shared.web import NO_RETRY, status_of

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


def rejection(status: int, message: str, code: str | None = None) -> Response:
    """The response to a request that was not accepted. No run began, so a 429 or 503 may be retried."""
    return JSONResponse(_body(status, message, code), status, None if status in (429, 503) else NO_RETRY)


def failure_body(failure: Failure) -> dict[str, Any]:
    return _body(status_of(failure), failure.message, failure.code)


def failure_response(failure: Failure, headers: Mapping[str, str]) -> Response:
    return JSONResponse(failure_body(failure), status_of(failure), {**NO_RETRY, **headers})


def _body(status: int, message: str, code: str | None) -> dict[str, Any]:
    kind = _TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message, **({"code": code} if code else {})}}
