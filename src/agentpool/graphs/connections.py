"""Connections as a plan: the sender is its first step, and every node that they lead to is another."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from agentpool.graphs.compiler import CompiledPlan
from agentpool.messages import ChatMessage, Reply
from agentpool.nodes.node import AnyNode, MessageNode, Turn
from agentpool.nodes.plan import Plan, connection_plan


def connection_plan_of(sender: AnyNode) -> tuple[Plan, dict[str, AnyNode]]:
    return connection_plan(sender, lambda node: node.connections, lambda node: node.name)


Handler = Callable[[AnyNode, Turn], Awaitable[Any]]


async def follow(turn: Turn, run_node: Handler) -> Reply:
    """Run the turn's node, and pass its answer along its connections. `run_node` runs a node without following them."""
    if _is_following(turn):
        return await turn.call_inline(_WithoutConnections(turn.node, run_node), "alone")
    plan, nodes = connection_plan_of(turn.node)
    steps = {step_id: _WithoutConnections(node, run_node) for step_id, node in nodes.items()}
    plan_run = await CompiledPlan(plan, steps).run(turn)
    return next(iter(plan_run.replies.values()))


def _is_following(turn: Turn) -> bool:
    """Whether the node's own connections led to a team that holds it. Following them again would never end."""
    ancestor = turn.parent
    while ancestor and ancestor.depth == turn.depth:
        if ancestor.node is turn.node:
            return True
        ancestor = ancestor.parent
    return False


class _WithoutConnections(MessageNode[Any, Any]):
    """A node as a step of a connection plan, whose edges replace the node's own connections."""

    def __init__(self, node: AnyNode, run_node: Handler) -> None:
        super().__init__(node.name)
        self._node = node
        self._run_node = run_node

    async def process(self, turn: Turn) -> Any:
        return await self._run_node(self._node, turn)

    def restore(self, reply: Reply) -> ChatMessage[Any]:
        return self._node.restore(reply)
