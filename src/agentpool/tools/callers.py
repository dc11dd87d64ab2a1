"""Tells a server over HTTP on whose behalf a tool is called."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING
from urllib.parse import quote

from agentpool.requests import Caller

if TYPE_CHECKING:
    import httpx2

acting_for: ContextVar[Caller | None] = ContextVar("acting_for", default=None)
"""Set while a tool runs. The MCP SDK sends each message in its sender's context, so callers can share a connection."""


async def name_caller(request: httpx2.Request) -> None:
    """A request hook. Names are percent-encoded, so that none can end a header or pass for two roles."""
    if caller := acting_for.get():
        request.headers["X-Agentpool-User"] = _encoded(caller.user)
        request.headers["X-Agentpool-Workspace"] = _encoded(caller.workspace)
        request.headers["X-Agentpool-Roles"] = ",".join(map(_encoded, caller.roles))


def _encoded(name: str) -> str:
    return quote(name, safe="@", errors="surrogatepass")
