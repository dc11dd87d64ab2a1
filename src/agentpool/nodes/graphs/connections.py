"""Connections as a plan: the sender is its first step, and every node that they lead to is another."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from agentpool.manifest import END, START
from agentpool.messages import ChatMessage, Reply
from agentpool.nodes.graphs.compiler import CompiledPlan
from agentpool.nodes.graphs.functions import UserFunction
from agentpool.nodes.graphs.plan import Edge, EdgeCondition, Plan, Step, free_id
from agentpool.nodes.node import AnyNode, ConnectionType, MessageNode
from agentpool.nodes.turn import Turn

Target = TypeVar("Target", bound=Hashable)


@dataclass(frozen=True, slots=True)
class Connection(Generic[Target]):
    """`target` is a node, or in a manifest its name."""

    target: Target
    type: ConnectionType = "run"
    transform: UserFunction | None = None
    filter_condition: EdgeCondition | None = None
    stop_condition: EdgeCondition | None = None


def connection_plan(
    sender: Target, connections_of: Callable[[Target], Sequence[Connection[Target]]], name_of: Callable[[Target], str]
) -> tuple[Plan, dict[str, Target]]:
    """The plan, and whom each of its steps stands for."""
    steps: dict[tuple[Target, ConnectionType], Step] = {}
    edges: list[Edge] = []

    def reach(target: Target, action: ConnectionType) -> str:
        if (target, action) in steps:
            return steps[target, action].id
        name = name_of(target)
        step_id = free_id(name if action == "run" else f"{name}_{action}", [step.id for step in steps.values()])
        steps[target, action] = Step(step_id, name, action=action, label=None if action == "run" else name)
        for link in connections_of(target) if action != "context" else ():
            to, label = reach(link.target, link.type), None if link.type == "run" else link.type
            edges.append(
                Edge((step_id,), (to,), link.filter_condition, link.stop_condition, link.transform, label=label)
            )
        return step_id

    first = reach(sender, "run")
    plan = Plan(tuple(steps.values()), (Edge((START,), (first,)), Edge((first,), (END,)), *edges), relay=True)
    return plan, {step.id: target for (target, _), step in steps.items()}


def connection_plan_of(sender: AnyNode) -> tuple[Plan, dict[str, AnyNode]]:
    return connection_plan(sender, lambda node: node.connections, lambda node: node.name)


async def relay(turn: Turn) -> Reply:
    """Have the turn's node answer, and pass that answer along its connections."""
    if _is_relaying(turn):
        return await turn.call_inline(_Alone(turn.node), "alone")
    plan, nodes = connection_plan_of(turn.node)
    walk = await CompiledPlan(plan, {step_id: _Alone(node) for step_id, node in nodes.items()}).run(turn)
    return next(iter(walk.replies.values()))


def _is_relaying(turn: Turn) -> bool:
    """Whether the node's own connections led to a team that holds it. Following them again would never end."""
    above = turn.parent
    while above and above.depth == turn.depth:
        if above.node is turn.node:
            return True
        above = above.parent
    return False


class _Alone(MessageNode[Any, Any]):
    """A node without its connections, which the relay follows in its place."""

    def __init__(self, node: AnyNode) -> None:
        super().__init__(node.name)
        self._node = node

    async def process(self, turn: Turn) -> Any:
        return await self._node.process_checked(turn)

    def restore(self, reply: Reply) -> ChatMessage[Any]:
        return self._node.restore(reply)
