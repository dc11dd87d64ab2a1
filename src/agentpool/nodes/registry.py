"""Builds every node that a manifest defines."""

from __future__ import annotations

from agentpool.errors import ManifestError, Problem
from agentpool.manifest import Manifest
from agentpool.nodes.agent_builder import AgentBuilder
from agentpool.nodes.node import AnyNode
from agentpool.tools import McpServers


def build_nodes(manifest: Manifest, mcp_servers: McpServers) -> dict[str, AnyNode]:
    """Raises `ManifestError`, with all that could not be built."""
    nodes: dict[str, AnyNode] = {}
    problems: list[Problem] = []
    for name in manifest.agents:
        try:
            nodes[name] = AgentBuilder(manifest, name, mcp_servers).build()
        except ManifestError as error:
            problems += error.problems
    if problems:
        raise ManifestError(list(dict.fromkeys(problems)))
    return nodes
