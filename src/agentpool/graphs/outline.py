"""Any node's graph as data. A step's id is the name in its events.

Any node as a Mermaid flowchart.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from agentpool.graphs.connections import connection_plan_of
from agentpool.manifest import END, START, CelCondition
from agentpool.nodes.node import AnyNode
from agentpool.nodes.plan import Edge, EdgeCondition, Plan, Step, chain


def diagram_of_node(node: AnyNode) -> str:
    """Draw a node that is already built, from a manifest or in Python."""
    return flowchart(node.topology, connection_plan_of(node)[0])


def flowchart(own: Plan | None, relay: Plan) -> str:
    if own and not any(START not in edge.sources and END not in edge.targets for edge in relay.edges):
        lines = _lines(own, "n")
    else:
        lines = _lines(relay, "n", first=own)
    return "\n".join(["flowchart TD", *(f"  {line}" for line in lines)])


def _lines(plan: Plan, prefix: str, first: Plan | None = None) -> Iterator[str]:
    """`first` is drawn inside the first step. Ids are our own, so that no name is read as Mermaid's syntax."""
    ids = {name: f"{prefix}{index}" for index, name in enumerate([START, *(step.id for step in plan.steps), END])}
    yield f'{ids[START]}(["{START}"])'
    for step in plan.steps:
        box = f"{ids[step.id]}[{_quoted(_title(step))}]"
        if first and step is plan.steps[0]:
            yield from (f"subgraph {box}", *(f"  {line}" for line in _lines(first, "m")), "end")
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
        caption = f"|{_quoted(text)}|" if (text := edge.label or caption_of(edge)) else ""
        yield from (f"{source} {arrow}{caption} {ids[name]}" for name in edge.targets)


def _title(step: Step) -> str:
    return step.label or (step.id if step.id == step.node else f"{step.id} ({step.node})")


def caption_of(edge: Edge) -> str:
    parts = [
        edge.condition and _summary(edge.condition),
        edge.stop_condition and f"until {_summary(edge.stop_condition)}",
        edge.transform and edge.transform.name,
        "each item" if edge.map else None,
    ]
    return ", ".join(filter(None, parts))


def _summary(test: EdgeCondition) -> str:
    if isinstance(test.condition, CelCondition):
        return test.condition.expression
    return test.condition.predicate if test.condition.type == "callable" else test.condition.type


def _quoted(text: str) -> str:
    plain = re.sub(r"[^\w .,()!?=+/'-]", lambda found: f"#{ord(found[0])};", " ".join(text.split()))
    return f'"{plain or " "}"'


@dataclass(frozen=True, slots=True)
class OutlineNode:
    """`agent` is what the step runs, and `graph` what there is inside it."""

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
    alone = Plan((Step(node.name, node.name),), chain([node.name]))
    return _inside(node, ()) or _drawn(alone, {})


def _inside(node: AnyNode, above: tuple[AnyNode, ...]) -> Outline | None:
    if node in above or not node.connections:
        return _own(node, above)
    plan, targets = connection_plan_of(node)
    running = [step.id for step in plan.steps if step.action == "run"]
    return _drawn(plan, {step_id: _own(targets[step_id], (*above, node)) for step_id in running})


def _own(node: AnyNode, above: tuple[AnyNode, ...]) -> Outline | None:
    if (plan := node.view) is None:
        return None
    members = zip(plan.steps, node.members, strict=True) if node.plan else ()
    return _drawn(plan, {step.id: _inside(member, above) for step, member in members})


def _drawn(plan: Plan, inner: dict[str, Outline | None], *, breakable: bool = True) -> Outline:
    inner = inner | {step.id: _drawn(step.inner, {}, breakable=False) for step in plan.steps if step.inner}
    steps = [
        OutlineNode(
            step.id, step.label or step.id, "step", step.node, breakable and step.action == "run", inner.get(step.id)
        )
        for step in plan.steps
    ]
    edges = [
        OutlineEdge(source, target, edge.label or caption_of(edge) or None, edge.is_conditional)
        for edge in plan.edges
        for source in edge.sources
        for target in edge.targets
    ]
    return Outline([OutlineNode(START, START, "start"), *steps, OutlineNode(END, END, "end")], edges)
