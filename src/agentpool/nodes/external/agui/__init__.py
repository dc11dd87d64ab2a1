"""Remote agents that speak AG-UI, as nodes."""

from __future__ import annotations

from agentpool.manifest import AguiAgentConfig, Manifest
from agentpool.nodes.external.remote import RemoteAgent
from agentpool.nodes.node import AnyNode
from agentpool.tools import McpServers


def build(manifest: Manifest, name: str, mcp_servers: McpServers) -> AnyNode:
    return RemoteAgent(name, manifest.agent(name, AguiAgentConfig))
