"""A browser's sign-in: its credential, split in two halves of which neither says anything alone.

One half is a cookie that no script can read. The page keeps the other, and sends it as a header. Another site cannot
send that header, and a server on another port of this host, which does get the cookie, learns nothing from it. Nothing
is stored here, so a sign-in holds on every replica and across restarts.
"""

from __future__ import annotations

import base64
import secrets

from starlette.requests import HTTPConnection

HEADER = "x-agentpool-sign-in"


def cookie_name(connection: HTTPConnection) -> str:
    """Daemons on one host share a cookie jar."""
    port = connection.headers.get("host", "").rpartition(":")[2]
    return f"agentpool_{port}" if port.isascii() and port.isdigit() else "agentpool"


def split(credential: str) -> tuple[str, str]:
    """The cookie's half, and the page's."""
    data = credential.encode()
    pad = secrets.token_bytes(len(data))
    return _encoded(_xor(data, pad)), _encoded(pad)


def joined(connection: HTTPConnection) -> str:
    """The credential of a request that has both halves, or else nothing."""
    if not (pad := connection.headers.get(HEADER)):
        return ""
    try:
        return _xor(_decoded(connection.cookies.get(cookie_name(connection), "")), _decoded(pad)).decode()
    except ValueError:
        return ""


def _xor(left: bytes, right: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(left, right, strict=True))


def _encoded(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def _decoded(text: str) -> bytes:
    return base64.urlsafe_b64decode(f"{text}==")
