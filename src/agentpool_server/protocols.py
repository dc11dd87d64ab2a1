"""The protocols that can be served. A protocol's package, and so its SDK, is imported only when it is."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType

from agentpool.errors import InvalidRequest

PACKAGES = {
    "openai": "openai_api_server",
    "agui": "agui_server",
    "acp": "acp_server",
    "opencode": "opencode_server",
    "a2a": "a2a_server",
    "mcp": "mcp_server",
    "rest": "rest_api",
}
"""Each has `create_front(pool) -> Front`."""

ON_STDIO = ("acp", "mcp")
"""These also have `async serve_stdio(pool, reader, writer)`, over the process's original binary streams."""


def package_of(protocol: str) -> ModuleType:
    if protocol not in PACKAGES:
        raise InvalidRequest(f"There is no protocol {protocol!r}. Choose from: {', '.join(PACKAGES)}.")
    return import_module(f"agentpool_server.{PACKAGES[protocol]}")
