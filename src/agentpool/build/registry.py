"""Builds all the nodes and plans of a manifest, and the two views of them: the tool catalogue and diagrams."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial

from agentpool.adapters import AcpAgent, RemoteAgent
from agentpool.adapters.python import import_agent
from agentpool.agents.agent import Agent
from agentpool.build.agents import AgentBuilder
from agentpool.build.extensions import ExtensionLoader
from agentpool.errors import ManifestError, ManifestProblem, NotFound
from agentpool.graphs.outline import flowchart, with_handoffs
from agentpool.manifest import (
    A2aAgentConfig,
    AcpAgentConfig,
    AgentConfig,
    AguiAgentConfig,
    CallableCondition,
    CompoundCondition,
    Condition,
    ImportFailed,
    Loc,
    Manifest,
    PythonAgentConfig,
    ScriptedModelConfig,
    import_object,
)
from agentpool.manifest.checks import metric_errors
from agentpool.nodes.agent_folders import load_agent_folder
from agentpool.nodes.node import AnyNode, FunctionNode, Graph, HostContext, Team
from agentpool.nodes.plan import (
    Connection,
    Edge,
    EdgeCondition,
    Plan,
    Step,
    UserFunction,
    accepts_arguments,
    connection_plan,
    team_plan,
)
from agentpool.nodes.settings import AutomationSettings, NodeContract
from agentpool.requests import Caller
from agentpool.tools.catalogue import ToolCatalogue


class ManifestPlans:
    """A manifest's plans and connections, by node name. No user code is imported before `import_functions`."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._functions: dict[Loc, UserFunction] = {}
        self.plans = {name: self._team(name) for name in manifest.teams}
        self.plans |= {name: self._graph(name) for name in manifest.graphs}
        self.connections = {name: self._connections(name) for name in (*manifest.agents, *manifest.teams)}

    def import_functions(self) -> list[ManifestProblem]:
        """Import every function that the plans name, and return the problems found."""
        problems: list[ManifestProblem] = []
        for loc, function in self._functions.items():
            try:
                if not accepts_arguments(function.load(), 1):
                    problems.append(self._manifest.problem(loc, f"'{function.name}' must be a function of one value"))
            except ImportFailed as error:
                problems.append(self._manifest.problem(loc, str(error).splitlines()[0]))
        return problems

    def _team(self, name: str) -> Plan:
        team = self._manifest.teams[name]
        members = [Step(m.name, m.name, m.prompt_template, team.member_timeout) for m in team.members]
        return team_plan(team.mode, members, team.shared_prompt, team.on_error)

    def _graph(self, name: str) -> Plan:
        graph = self._manifest.graphs[name]
        steps: list[Step] = []
        for index, step in enumerate(graph.steps):
            loc = ("graphs", name, "steps", index, "function")
            function = self._function(step.function, loc) if step.function else None
            node = step.agent or step.function or ""
            steps.append(Step(step.id, node, step.prompt_template, step.member_timeout, function, label=step.label))
        edges: list[Edge] = []
        for index, edge in enumerate(graph.edges):
            loc = ("graphs", name, "edges", index)
            condition = self._condition(edge.condition, (*loc, "condition"))
            transform = self._function(edge.transform, (*loc, "transform")) if edge.transform else None
            edges.append(Edge(edge.from_, edge.to, condition, transform=transform, map=edge.map, label=edge.label))
        return Plan(tuple(steps), tuple(edges), graph.max_steps, graph.output)

    def _condition(self, condition: Condition | None, loc: Loc) -> EdgeCondition | None:
        return EdgeCondition(condition, self._predicates(condition, loc)) if condition else None

    def _predicates(self, condition: Condition, loc: Loc) -> dict[str, UserFunction]:
        if isinstance(condition, CallableCondition):
            return {condition.predicate: self._function(condition.predicate, (*loc, "predicate"))}
        found: dict[str, UserFunction] = {}
        for index, part in enumerate(condition.conditions if isinstance(condition, CompoundCondition) else ()):
            found |= self._predicates(part, (*loc, "conditions", index))
        return found

    def _connections(self, name: str) -> list[Connection[str]]:
        section = "teams" if name in self._manifest.teams else "agents"
        config = self._manifest.teams.get(name) or self._manifest.agents[name]
        connections: list[Connection[str]] = []
        for index, connection in enumerate(config.connections):
            loc = (section, name, "connections", index)
            transform = self._function(connection.transform, (*loc, "transform")) if connection.transform else None
            filter_condition = self._condition(connection.filter_condition, (*loc, "filter_condition"))
            stop_condition = self._condition(connection.stop_condition, (*loc, "stop_condition"))
            connections.append(
                Connection(connection.name, connection.connection_type, transform, filter_condition, stop_condition)
            )
        return connections

    def _function(self, import_path: str, loc: Loc) -> UserFunction:
        folder = self._manifest.folder_of(str(loc[1]))
        load = cache(partial(import_object, import_path, folder))
        self._functions[loc] = UserFunction(import_path, load)
        return self._functions[loc]


def build_nodes(
    host: HostContext, extensions: ExtensionLoader, known_problems: Iterable[ManifestProblem]
) -> dict[str, AnyNode]:
    """Raises `ManifestError`, with `known_problems`, those of `extensions`, and those of every node."""
    manifest, configs = host.manifest, host.manifest.node_configs
    plans = ManifestPlans(manifest)
    nodes: dict[str, AnyNode] = {}
    problems = list(known_problems)
    for name, agent in manifest.agents.items():
        try:
            contract = load_agent_folder(manifest, name).contract
            if agent.type == "native":
                nodes[name] = AgentBuilder(manifest, name, host.mcp_servers, host.models, contract).build()
                nodes[name].agentpool_handoffs = agent.handoffs
            else:
                nodes[name] = build_adapter(manifest, name)
            nodes[name].contract = contract
            if agent.alerts:
                problems += [manifest.problem(*m) for m in metric_errors(manifest, name, nodes[name].output_schema)]
        except ManifestError as error:
            problems += error.problems
    middleware = {name: extensions.middleware_of(name) for name in configs}
    if problems := problems + plans.import_functions() + extensions.problems.found:
        raise ManifestError(list(dict.fromkeys(problems)))

    def node(name: str) -> AnyNode:
        """Builds a team or graph on first use, after its members."""
        if name in nodes:
            return nodes[name]
        plan, config = plans.plans[name], configs[name]
        labels = {"description": config.description, "display_name": config.display_name}
        if name in manifest.teams:
            in_order = [node(step.node) for step in plan.steps]
            nodes[name] = Team(name, manifest.teams[name].mode, plan, in_order, **labels)
        else:
            members = {s.id: FunctionNode(s.function) if s.function else node(s.node) for s in plan.steps}
            nodes[name] = Graph(name, plan, members, **labels)
        return nodes[name]

    for name, links in plans.connections.items():
        node(name).connections += tuple(
            Connection(node(link.target), link.type, link.transform, link.filter_condition, link.stop_condition)
            for link in links
        )
    for name, layers in middleware.items():
        node(name).middleware = layers + node(name).middleware
        node(name).agentpool_automation = AutomationSettings(configs[name].triggers, configs[name].alerts)
    built = {name: node(name) for name in configs}
    if problems := list(_mismatched_handoffs(manifest, built)):
        raise ManifestError(problems)
    return built


def _mismatched_handoffs(manifest: Manifest, nodes: Mapping[str, AnyNode]) -> Iterator[ManifestProblem]:
    """The callers of an agent with structured answers must get that structure from whoever answers in its place."""
    for name, node in nodes.items():
        for index, target in enumerate(node.agentpool_handoffs):
            if node.output_schema not in (None, nodes[target].output_schema):
                message = f"'{target}' answers in another shape than '{name}'; give both the same output_type"
                yield manifest.problem(("agents", name, "handoffs", index), message)


def build_adapter(manifest: Manifest, name: str) -> AnyNode:
    """Build an agent that is not native, without starting it. Raises `ManifestError`."""
    config = manifest.agents[name]
    assert not isinstance(config, AgentConfig)
    match config:
        case A2aAgentConfig() | AguiAgentConfig():
            return RemoteAgent(name, config)
        case AcpAgentConfig():
            return AcpAgent(name, config, manifest)
        case PythonAgentConfig():
            return import_agent(name, config, manifest)


def build_catalogue_node(host: HostContext) -> AnyNode | None:
    """An agent that never runs, and holds the tools under the manifest's `catalogue`. Raises `ManifestError`."""
    catalogue = host.manifest.catalogue
    if not (catalogue.tools or catalogue.mcp_servers):
        return None
    config = AgentConfig(model=ScriptedModelConfig(), tools=catalogue.tools, mcp_servers=catalogue.mcp_servers)
    manifest = host.manifest.model_copy(update={"agents": {"_catalogue": config}, "mcp_servers": ()})
    return AgentBuilder(manifest, "_catalogue", host.mcp_servers, host.models, NodeContract(), ("catalogue",)).build()


def build_catalogue(host: HostContext, caller: Caller | None = None) -> ToolCatalogue:
    """The pool's tool catalogue. A caller that is limited to some agents gets only their tools."""
    nodes = [host.catalogue_node, *(host.registry.values() if host.manifest.catalogue.from_agents else ())]
    if caller is not None and caller.agents is not None:
        nodes = [node for node in nodes if node and node.name in caller.agents]
    return ToolCatalogue([node for node in nodes if isinstance(node, Agent)])


def draw_diagram(manifest: Manifest, name: str) -> str:
    """Draw a manifest's node. This needs no key, and imports the user's code only to draw a Python agent.

    Raises:
        NotFound: The manifest has no such node.
        ManifestError: A Python agent cannot be imported.
    """
    if name not in (names := manifest.node_configs):
        raise NotFound(f"No agent, team or graph is named {name!r}. Choose from {', '.join(names)}.")
    plans = ManifestPlans(manifest)
    connections_plan, _ = connection_plan(name, lambda sender: plans.connections.get(sender, ()), str)
    connections_plan = with_handoffs(
        connections_plan, lambda agent: getattr(manifest.agents.get(agent), "handoffs", ())
    )
    if isinstance(manifest.agents.get(name), PythonAgentConfig):
        return flowchart(build_adapter(manifest, name).topology, connections_plan)
    return flowchart(plans.plans.get(name), connections_plan)
