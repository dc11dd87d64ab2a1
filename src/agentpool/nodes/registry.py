"""Builds every node that a manifest defines."""

from __future__ import annotations

from agentpool.errors import ManifestError
from agentpool.manifest import Manifest
from agentpool.manifest.metrics import metric_mistakes
from agentpool.models.variants import ModelVariants
from agentpool.nodes.agent_builder import AgentBuilder
from agentpool.nodes.duties import automation_of
from agentpool.nodes.extensions import ExtensionLoader
from agentpool.nodes.external import build_external
from agentpool.nodes.graphs.configs import ManifestPlans
from agentpool.nodes.graphs.connections import Connection
from agentpool.nodes.graphs.functions import FunctionNode
from agentpool.nodes.graphs.graph import Graph
from agentpool.nodes.graphs.team import Team
from agentpool.nodes.homes import load_agent_folder
from agentpool.nodes.model_checks import model_problems
from agentpool.nodes.node import AnyNode
from agentpool.tools import McpServers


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
