"""Connections as a plan: the sender is its first step, and every node that they lead to is another."""

from __future__ import annotations

from typing import Any

from agentpool.graphs.compiler import CompiledPlan
from agentpool.messages import ChatMessage, Reply
from agentpool.nodes.node import AnyNode, MessageNode, Turn
from agentpool.nodes.plan import Plan, connection_plan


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
