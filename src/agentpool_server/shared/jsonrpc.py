"""JSON-RPC errors for messages that are rejected before they reach a protocol's SDK."""

from __future__ import annotations

import re
from typing import Any

RequestId = int | str | None

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603

_LEADING_ID = re.compile(rb'\s*\{[^{]*?"id"\s*:\s*(?:(0|-?[1-9]\d{0,18})|"([\w.:-]*)")\s*,')


def error_response(code: int, message: str, request_id: RequestId = None) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}}


def http_error_body(status: int, message: str) -> dict[str, Any]:
    """Return the JSON-RPC error to send with an HTTP error status."""
    return error_response(INTERNAL_ERROR if status >= 500 else INVALID_REQUEST, message)


def size_error(data: bytes, limit: int) -> str | None:
    """Return an error message if the data is over the limit."""
    return f"The message is over {limit} bytes, which server.max_body_size allows." if len(data) > limit else None


def peek_request_id(data: bytes) -> RequestId:
    """Find the id of an unparsed request, if it precedes the params. A client ignores an error without its id."""
    if not (found := _LEADING_ID.match(data[:200])):
        return None
    return int(found[1]) if found[1] else found[2].decode()
