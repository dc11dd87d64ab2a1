"""Remote agents that speak A2A, as nodes."""

from __future__ import annotations

from agentpool.manifest import A2aAgentConfig, Manifest
from agentpool.nodes.external.remote import RemoteAgent
from agentpool.nodes.node import AnyNode
from agentpool.tools import McpServers


def build(manifest: Manifest, name: str, mcp_servers: McpServers) -> AnyNode:
    return RemoteAgent(name, manifest.agent(name, A2aAgentConfig))
