"""Agents that were built elsewhere, as nodes. Each `type` of the manifest has a package here, named after it.

Such a package is imported only when a manifest uses its type. It exports

    build(manifest: Manifest, name: str, mcp_servers: McpServers) -> AnyNode

which starts nothing, and raises `ManifestError` for what is wrong with `manifest.agents[name]`.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from importlib import import_module

from agentpool.errors import RunError
from agentpool.manifest import Manifest
from agentpool.nodes.node import AnyNode
from agentpool.nodes.turn import Suspended, Turn
from agentpool.tools import McpServers

_AT_WORK = "at_work"


def build_external(manifest: Manifest, name: str, mcp_servers: McpServers) -> AnyNode:
    """Raises `ManifestError`."""
    return import_module(f"{__name__}.{manifest.agents[name].type}").build(manifest, name, mcp_servers)


@asynccontextmanager
async def unrepeatable(turn: Turn) -> AsyncGenerator[None]:
    """Wrap an external agent's work. It may pause for answers and go on, but is not begun again after a crash.

    Raises:
        RunError: A crash cut this turn off.
    """
    if turn.recall(_AT_WORK):
        message = f"The server stopped while {turn.node.name} was at work. What it did is unknown, so it was not rerun."
        raise RunError(message, "interrupted")
    turn.remember(_AT_WORK, True)
    await turn.run.log.sync()
    try:
        yield
    except Suspended:
        turn.remember(_AT_WORK, False)
        raise
