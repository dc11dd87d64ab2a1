"""Converts a manifest's teams, graphs and connections to plans."""

from __future__ import annotations

from functools import cache, partial

from agentpool.errors import ManifestProblem
from agentpool.manifest import (
    CallableCondition,
    CompoundCondition,
    Condition,
    ImportFailed,
    Loc,
    Manifest,
    import_object,
)
from agentpool.nodes.plan import Connection, Edge, EdgeCondition, Plan, Step, UserFunction, accepts_arguments, team_plan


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
