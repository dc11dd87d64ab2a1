"""Where clients put their credentials."""

from __future__ import annotations

import base64

from starlette.requests import HTTPConnection
from starlette.types import Message, Scope, Send

from agentpool_server.security import cookies

KEY_HEADERS = ("x-api-key", "api-key")
SUBPROTOCOL = "bearer"
"""A browser cannot give a WebSocket headers. It offers this subprotocol, and its credential as the next."""


def credentials_in(connection: HTTPConnection) -> list[str]:
    """All that the request holds, since some clients fill one place with a stand-in."""
    headers = connection.headers
    found = [
        _authorization(headers.get("authorization", "")),
        *(headers.get(name, "").strip() for name in KEY_HEADERS),
        *_offered_pair(connection.scope)[1:],
        cookies.joined(connection),
    ]
    return list(dict.fromkeys(filter(None, found)))


def settle_subprotocol(scope: Scope, send: Send) -> Send:
    """Hide the pair from the route, and agree to its first half: a browser hangs up unless one is chosen."""
    if not (pair := _offered_pair(scope)):
        return send
    scope["subprotocols"] = [name for name in scope["subprotocols"] if name not in pair]

    async def agreeing(message: Message) -> None:
        if message["type"] == "websocket.accept" and not message.get("subprotocol"):
            message = {**message, "subprotocol": SUBPROTOCOL}
        await send(message)

    return agreeing


def _offered_pair(scope: Scope) -> list[str]:
    offered: list[str] = scope.get("subprotocols") or []
    return offered[offered.index(SUBPROTOCOL) :][:2] if SUBPROTOCOL in offered else []


def _authorization(header: str) -> str:
    scheme, _, value = header.strip().partition(" ")
    if scheme.lower() != "basic":
        return value.strip() if scheme.lower() == "bearer" else ""
    try:
        return base64.b64decode(value).decode().partition(":")[2]
    except ValueError:
        return ""
