"""Describes a node's steps and edges, as data for clients and as a Mermaid flowchart."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal
from weakref import WeakKeyDictionary

from agentpool.graphs.compiler import connection_plan_of
from agentpool.manifest import END, START, CelCondition
from agentpool.messages import as_json
from agentpool.nodes.node import AnyNode
from agentpool.nodes.plan import Edge, EdgeCondition, Plan, Step, sequential_edges, unique_step_id


@dataclass(frozen=True, slots=True)
class OutlineNode:
    """A step, the start or the end. `agent` is the node that a step runs, and `graph` the steps inside it."""

    id: str
    label: str
    kind: Literal["start", "end", "step"]
    agent: str | None = None
    breakable: bool = False
    graph: Outline | None = None


@dataclass(frozen=True, slots=True)
class OutlineEdge:
    source: str
    target: str
    label: str | None
    conditional: bool


@dataclass(frozen=True, slots=True)
class Outline:
    nodes: list[OutlineNode]
    edges: list[OutlineEdge]


def outline_of(node: AnyNode) -> Outline:
    """A node's graph, with nested graphs. A step's id is the `name` in its events."""
    single_step = Plan((Step(node.name, node.name),), sequential_edges([node.name]))
    return _outline_with_connections(node, ()) or _outline_of_plan(single_step, {})


_STORED: WeakKeyDictionary[AnyNode, Any] = WeakKeyDictionary()


def stored_outline(node: AnyNode) -> Any:
    """The JSON of a node's graph, which each of its runs keeps. None if it has no steps."""
    if node not in _STORED:
        _STORED[node] = as_json(_outline_with_connections(node, ()))
    return _STORED[node]


def _outline_with_connections(node: AnyNode, ancestors: tuple[AnyNode, ...]) -> Outline | None:
    if node in ancestors or not (node.connections or node.agentpool_handoffs):
        return _outline_of_steps(node, ancestors)
    plan, targets = connection_plan_of(node)
    running = [step.id for step in plan.steps if step.action == "run"]
    inner = {step_id: _outline_of_steps(targets[step_id], (*ancestors, node)) for step_id in running}
    return _outline_of_plan(_with_registered_handoffs(plan, node), inner, breakable=bool(node.connections))


def with_handoffs(plan: Plan, handoffs_of: Callable[[str], Sequence[str]]) -> Plan:
    """A node's plan of connections, with an edge for each handoff that its steps can lead to. It is only drawn."""
    steps, edges = list(plan.steps), list(plan.edges)
    ids = {step.node: step.id for step in steps if step.action == "run"}
    pending = list(ids)
    for name in pending:
        for target in dict.fromkeys(handoffs_of(name)):
            if target not in ids:
                ids[target] = unique_step_id(target, [step.id for step in steps])
                steps.append(Step(ids[target], target, action="forward"))  # unlike `run`, it takes no breakpoint
                pending.append(target)
            edges.append(Edge((ids[name],), (ids[target],), label="handoff", conditional=True))
    return replace(plan, steps=tuple(steps), edges=tuple(edges))


def _with_registered_handoffs(plan: Plan, node: AnyNode) -> Plan:
    nodes = node.host_context.registry if node.is_registered else {node.name: node}
    return with_handoffs(plan, lambda name: nodes[name].agentpool_handoffs if name in nodes else ())


def _outline_of_steps(node: AnyNode, ancestors: tuple[AnyNode, ...]) -> Outline | None:
    if (plan := node.view) is None:
        return None
    members = zip(plan.steps, node.members, strict=True) if node.plan else ()
    return _outline_of_plan(plan, {step.id: _outline_with_connections(member, ancestors) for step, member in members})


def _outline_of_plan(plan: Plan, inner: dict[str, Outline | None], *, breakable: bool = True) -> Outline:
    inner = inner | {step.id: _outline_of_plan(step.inner, {}, breakable=False) for step in plan.steps if step.inner}
    steps = [
        OutlineNode(
            step.id, step.label or step.id, "step", step.node, breakable and step.action == "run", inner.get(step.id)
        )
        for step in plan.steps
    ]
    edges = [
        OutlineEdge(source, target, edge.label or _caption(edge) or None, edge.is_conditional)
        for edge in plan.edges
        for source in edge.sources
        for target in edge.targets
    ]
    return Outline([OutlineNode(START, START, "start"), *steps, OutlineNode(END, END, "end")], edges)


def diagram_of_node(node: AnyNode) -> str:
    """The Mermaid flowchart of a node that is already built."""
    return flowchart(node.topology, _with_registered_handoffs(connection_plan_of(node)[0], node))


def flowchart(steps: Plan | None, connections: Plan) -> str:
    """The Mermaid flowchart of a node's own steps and of its connections."""
    if steps and not any(START not in edge.sources and END not in edge.targets for edge in connections.edges):
        lines = _mermaid_lines(steps, "n")
    else:
        lines = _mermaid_lines(connections, "n", first=steps)
    return "\n".join(["flowchart TD", *(f"  {line}" for line in lines)])


def _mermaid_lines(plan: Plan, prefix: str, first: Plan | None = None) -> Iterator[str]:
    """`first` is drawn inside the first step. Ids are generated, so that no name is read as Mermaid syntax."""
    ids = {name: f"{prefix}{index}" for index, name in enumerate([START, *(step.id for step in plan.steps), END])}
    yield f'{ids[START]}(["{START}"])'
    for step in plan.steps:
        box = f"{ids[step.id]}[{_quoted(_title(step))}]"
        if first and step is plan.steps[0]:
            yield from (f"subgraph {box}", *(f"  {line}" for line in _mermaid_lines(first, "m")), "end")
        else:
            yield box
    yield f'{ids[END]}(["{END}"])'
    for index, edge in enumerate(plan.edges):
        source = ids[edge.sources[0]]
        if len(edge.sources) > 1:
            source = f"{prefix}j{index}"
            yield f'{source}(("join"))'
            yield from (f"{ids[name]} --> {source}" for name in edge.sources)
        arrow = "-.->" if edge.is_conditional else "-->"
        caption = f"|{_quoted(text)}|" if (text := edge.label or _caption(edge)) else ""
        yield from (f"{source} {arrow}{caption} {ids[name]}" for name in edge.targets)


def _title(step: Step) -> str:
    return step.label or (step.id if step.id == step.node else f"{step.id} ({step.node})")


def _caption(edge: Edge) -> str:
    parts = [
        edge.condition and _describe_condition(edge.condition),
        edge.stop_condition and f"until {_describe_condition(edge.stop_condition)}",
        edge.transform and edge.transform.name,
        "each item" if edge.map else None,
    ]
    return ", ".join(filter(None, parts))


def _describe_condition(condition: EdgeCondition) -> str:
    if isinstance(condition.condition, CelCondition):
        return condition.condition.expression
    return condition.condition.predicate if condition.condition.type == "callable" else condition.condition.type


def _quoted(text: str) -> str:
    plain = re.sub(r"[^\w .,()!?=+/'-]", lambda match: f"#{ord(match[0])};", " ".join(text.split()))
    return f'"{plain or " "}"'
