"""What every transport checks before a message reaches the SDK, and how it refuses one."""

from __future__ import annotations

import json
import re
from collections.abc import Awaitable, Callable
from typing import Any

from acp import RequestError
from pydantic import BaseModel, ConfigDict, ValidationError

from agentpool_server.jsonrpc import INVALID_REQUEST, PARSE_ERROR, RequestId, error_response, excess, leading_id

_RESULT = re.compile(rb'\s*\{[^{]*?"result"\s*:')


class _Envelope(BaseModel):
    """What the SDK relies on without checking."""

    model_config = ConfigDict(strict=True)

    id: RequestId = None
    method: str | None = None
    result: Any = None
    error: dict[str, Any] | None = None


def decode(data: bytes, limit: int) -> dict[str, Any]:
    """Raises `RequestError` unless this is one JSON-RPC message of at most `limit` bytes."""
    if reason := excess(data, limit):
        raise RequestError(INVALID_REQUEST, reason)
    try:
        message = json.loads(data)
        envelope = _Envelope.model_validate(message)
    except ValidationError:
        raise RequestError.invalid_request() from None
    except (ValueError, RecursionError):
        raise RequestError.parse_error() from None
    if envelope.method is None and not envelope.model_fields_set & {"result", "error"}:
        raise RequestError.invalid_request()
    return message


async def admit(data: bytes, limit: int, send: Callable[[dict[str, Any]], Awaitable[None]]) -> dict[str, Any] | None:
    """The message for the SDK, or None once it has been refused through `send`."""
    try:
        return decode(data, limit)
    except RequestError as error:
        refusal = error_response(error.code, str(error), None if error.code == PARSE_ERROR else leading_id(data))
    if _RESULT.match(data[:200]):  # such as a huge file's text: it is our own request that must fail
        return refusal
    await send(refusal)
    return None
