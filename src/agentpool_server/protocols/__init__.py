"""The registry of protocols. A protocol's package is imported only when that protocol is served."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

from agentpool.errors import InvalidRequest

PACKAGES = {
    "openai": "protocols.openai",
    "anthropic": "protocols.anthropic",
    "vercel": "protocols.vercel",
    "agui": "protocols.agui",
    "acp": "protocols.acp",
    "opencode": "protocols.opencode",
    "a2a": "protocols.a2a",
    "mcp": "protocols.mcp",
    "slack": "protocols.slack",
    "rest": "rest_api",
    "studio": "protocols.studio",
}
"""The package of each protocol. Every package defines `create_routes(service) -> ProtocolRoutes`."""

REQUIRES = {"studio": ("rest",)}
"""The protocols that a protocol depends on. They are served too, and loaded first."""

STDIO_PROTOCOLS = ("acp", "mcp")
"""The protocols that also define `async serve_stdio(service, reader, writer)`, over binary streams."""


def select_protocols(protocols: Iterable[str] | None) -> list[str]:
    """Return the named protocols (by default, all) and their dependencies.

    Raises `InvalidRequest` for an unknown name.
    """
    names = list(dict.fromkeys(protocols or PACKAGES))
    for name in names:
        if name not in PACKAGES:
            raise InvalidRequest(f"There is no protocol {name!r}. Choose from: {', '.join(PACKAGES)}.")
    return list(dict.fromkeys(part for name in names for part in (*REQUIRES.get(name, ()), name)))


def import_protocol(protocol: str) -> ModuleType:
    return import_module(f"agentpool_server.{PACKAGES[protocol]}")
