"""Any node's graph as data. A step's id is the name in its events."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from agentpool.manifest import END, START
from agentpool.nodes.diagram import caption_of
from agentpool.nodes.graphs.connections import connection_plan_of
from agentpool.nodes.graphs.plan import Plan, Step, chain
from agentpool.nodes.node import AnyNode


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
