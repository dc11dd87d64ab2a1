"""The protocols that can be served. A protocol's package, and so its SDK, is imported only when it is."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

from agentpool.errors import InvalidRequest

PACKAGES = {
    "openai": "protocols.openai",
    "agui": "protocols.agui",
    "acp": "protocols.acp",
    "opencode": "protocols.opencode",
    "a2a": "protocols.a2a",
    "mcp": "protocols.mcp",
    "rest": "rest_api",
    "studio": "protocols.studio",
}
"""Each has `create_routes(service) -> ProtocolRoutes`."""

NEEDS = {"studio": ("rest",)}
"""What is served with a protocol, and before it."""

ON_STDIO = ("acp", "mcp")
"""These also have `async serve_stdio(service, reader, writer)`, over the process's original binary streams."""


def chosen(protocols: Iterable[str] | None) -> list[str]:
    """Each of these once, or all if none is named. Raises `InvalidRequest` for an unknown one."""
    names = list(dict.fromkeys(protocols or PACKAGES))
    for name in names:
        if name not in PACKAGES:
            raise InvalidRequest(f"There is no protocol {name!r}. Choose from: {', '.join(PACKAGES)}.")
    return list(dict.fromkeys(part for name in names for part in (*NEEDS.get(name, ()), name)))


def package_of(protocol: str) -> ModuleType:
    return import_module(f"agentpool_server.{PACKAGES[protocol]}")
