"""Builds every node that a manifest defines.

Finds the catalogue's tools in a pool's agents.
"""

from __future__ import annotations

from agentpool.adapters import acp, python
from agentpool.adapters.remote import RemoteAgent
from agentpool.agents.agent import Agent
from agentpool.build.agents import AgentBuilder
from agentpool.build.extensions import ExtensionLoader
from agentpool.build.model_checks import model_problems
from agentpool.errors import ManifestError, NotFound
from agentpool.graphs.configs import ManifestPlans
from agentpool.graphs.outline import flowchart
from agentpool.manifest import (
    A2aAgentConfig,
    AcpAgentConfig,
    AgentConfig,
    AguiAgentConfig,
    Manifest,
    PythonAgentConfig,
    ScriptedModelConfig,
)
from agentpool.manifest.validation import metric_mistakes
from agentpool.models.variants import ModelVariants
from agentpool.nodes.agent_folders import load_agent_folder
from agentpool.nodes.contract import NodeContract
from agentpool.nodes.node import AnyNode, AutomationSettings, FunctionNode, Graph, HostContext, Team
from agentpool.nodes.plan import Connection, connection_plan
from agentpool.requests import Caller
from agentpool.tools.catalogue import CatalogueSource, ToolCatalogue
from agentpool.tools.mcp import McpServers


def automation_of(manifest: Manifest, name: str) -> AutomationSettings:
    config = manifest.agents.get(name) or manifest.teams.get(name) or manifest.graphs[name]
    return AutomationSettings(config.triggers, config.alerts)


def build_nodes(
    manifest: Manifest, mcp_servers: McpServers, models: ModelVariants, extensions: ExtensionLoader
) -> dict[str, AnyNode]:
    """Raises `ManifestError`, with all that could not be built, and all that `extensions` has found wrong."""
    names = [*manifest.agents, *manifest.teams, *manifest.graphs]
    plans = ManifestPlans(manifest)
    nodes: dict[str, AnyNode] = {}
    problems = model_problems(manifest)
    for name, agent in manifest.agents.items():
        try:
            contract = load_agent_folder(manifest, name).contract
            if agent.type == "native":
                nodes[name] = AgentBuilder(manifest, name, mcp_servers, models, contract).build()
            else:
                nodes[name] = build_external(manifest, name, mcp_servers)
            nodes[name].contract = contract
            if agent.alerts:
                problems += [manifest.problem(*m) for m in metric_mistakes(manifest, name, nodes[name].output_schema)]
        except ManifestError as error:
            problems += error.problems
    middleware = {name: extensions.middleware_of(name) for name in names}
    if problems := problems + plans.import_functions() + extensions.problems:
        raise ManifestError(list(dict.fromkeys(problems)))

    def node(name: str) -> AnyNode:
        if name in nodes:
            return nodes[name]
        plan, config = plans.plans[name], manifest.teams.get(name) or manifest.graphs[name]
        about = {"description": config.description, "display_name": config.display_name}
        if name in manifest.teams:
            nodes[name] = Team(name, manifest.teams[name].mode, plan, [node(step.node) for step in plan.steps], **about)
        else:
            members = {s.id: FunctionNode(s.function) if s.function else node(s.node) for s in plan.steps}
            nodes[name] = Graph(name, plan, members, **about)
        return nodes[name]

    for name, links in plans.connections.items():
        node(name).connections += tuple(
            Connection(node(link.target), link.type, link.transform, link.filter_condition, link.stop_condition)
            for link in links
        )
    for name, layers in middleware.items():
        node(name).middleware = layers + node(name).middleware
        node(name).automation = automation_of(manifest, name)
    return {name: node(name) for name in names}


def build_external(manifest: Manifest, name: str, mcp_servers: McpServers) -> AnyNode:
    """An agent that is not native. This starts nothing. Raises `ManifestError`."""
    match config := manifest.agents[name]:
        case A2aAgentConfig() | AguiAgentConfig():
            return RemoteAgent(name, config)
        case AcpAgentConfig():
            return acp.build(manifest, name, mcp_servers)
        case _:
            return python.build(manifest, name, mcp_servers)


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


def diagram_of(manifest: Manifest, name: str) -> str:
    """Draw a manifest's node. This needs no key, and imports the user's code only to draw a Python agent.

    Raises:
        NotFound: The manifest has no such node.
        ManifestError: A Python agent cannot be imported.
    """
    names = [*manifest.agents, *manifest.teams, *manifest.graphs]
    if name not in names:
        raise NotFound(f"No agent, team or graph is named {name!r}. Choose from {', '.join(names)}.")
    plans = ManifestPlans(manifest)
    relay, _ = connection_plan(name, lambda sender: plans.connections.get(sender, ()), str)
    if isinstance(manifest.agents.get(name), PythonAgentConfig):
        return flowchart(build_external(manifest, name, McpServers(manifest.folder)).topology, relay)
    return flowchart(plans.plans.get(name), relay)
