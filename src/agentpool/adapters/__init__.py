"""Agents that were built elsewhere, as nodes. Each `type` of the manifest has a package here, named after it.

Such a package is imported only when a manifest uses its type. It exports

    build(manifest: Manifest, name: str, mcp_servers: McpServers) -> AnyNode

which starts nothing, and raises `ManifestError` for what is wrong with `manifest.agents[name]`.
"""

from __future__ import annotations

from importlib import import_module

from agentpool.manifest import Manifest
from agentpool.nodes.node import AnyNode
from agentpool.tools.mcp import McpServers


def build_external(manifest: Manifest, name: str, mcp_servers: McpServers) -> AnyNode:
    """Raises `ManifestError`."""
    return import_module(f"{__name__}.{manifest.agents[name].type}").build(manifest, name, mcp_servers)
