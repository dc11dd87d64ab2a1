"""Finds the catalogue's tools in a pool's agents."""

from __future__ import annotations

from agentpool.manifest import AgentConfig, ScriptedModelConfig
from agentpool.nodes.agent import Agent
from agentpool.nodes.agent_builder import AgentBuilder
from agentpool.nodes.contract import NodeContract
from agentpool.nodes.host import HostContext
from agentpool.nodes.node import AnyNode
from agentpool.requests import Caller
from agentpool.tools.catalogue import CatalogueSource, ToolCatalogue


def build_catalogue_node(host: HostContext) -> AnyNode | None:
    """An agent that never runs, and holds the tools under the manifest's `catalogue`. Raises `ManifestError`."""
    listed = host.manifest.catalogue
    if not (listed.tools or listed.mcp_servers):
        return None
    config = AgentConfig(model=ScriptedModelConfig(), tools=listed.tools, mcp_servers=listed.mcp_servers)
    manifest = host.manifest.model_copy(update={"agents": {"_catalogue": config}, "mcp_servers": ()})
    return AgentBuilder(manifest, "_catalogue", host.mcp_servers, host.models, NodeContract(), ("catalogue",)).build()


def catalogue_of(host: HostContext, caller: Caller | None = None) -> ToolCatalogue:
    """A caller that is limited to some agents sees only their tools."""
    nodes = [host.catalogue_node, *(host.registry.values() if host.manifest.catalogue.from_agents else ())]
    if caller is not None and caller.agents is not None:
        nodes = [node for node in nodes if node and node.name in caller.agents]
    return ToolCatalogue(
        [CatalogueSource(node.tools, node.toolsets, node.model) for node in nodes if isinstance(node, Agent)]
    )
