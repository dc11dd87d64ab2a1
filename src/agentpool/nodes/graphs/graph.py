"""The node that runs a plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from agentpool.errors import RunError
from agentpool.manifest import END
from agentpool.messages import ChatMessage, Reply
from agentpool.nodes.graphs.compiler import CompiledPlan
from agentpool.nodes.graphs.plan import Plan
from agentpool.nodes.graphs.walk import PlanRun, joined, restored
from agentpool.nodes.node import AnyNode, MessageNode
from agentpool.nodes.turn import Turn


class Graph(MessageNode[Any, Any]):
    kind = "graph"

    def __init__(
        self,
        name: str,
        plan: Plan,
        nodes: Mapping[str, AnyNode],
        *,
        description: str | None = None,
        display_name: str | None = None,
    ) -> None:
        """`nodes` holds the node of each step, by the step's id."""
        super().__init__(name, description=description, display_name=display_name)
        self._plan = plan
        self._nodes = nodes

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def members(self) -> Sequence[AnyNode]:
        return tuple(self._nodes.values())

    @property
    def output_schema(self) -> dict[str, Any] | None:
        """That of the step whose answer, unchanged, is always the graph's."""
        plan = self._plan
        endings = {(edge.sources, edge.transform is None) for edge in plan.edges if END in edge.targets}
        for step_id, node in self._nodes.items():
            answers = step_id == plan.output if plan.output else endings == {((step_id,), True)}
            if answers and not any(edge.map and step_id in edge.targets for edge in plan.edges):
                return node.output_schema
        return None

    def check_state(self, before: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
        for step_id in changes.keys() & self._nodes.keys():
            restored(self._plan, self._nodes[step_id], step_id, ChatMessage(changes[step_id]))

    async def process(self, turn: Turn) -> Reply:
        if turn.options.output_schema is not None and self.output_schema is None:
            advice = "Give the agent that answers last an output_type."
            raise RunError(f"The {self.kind} {self.name} cannot answer in a requested shape. {advice}", "invalid_input")
        return self._conclude(await self._program.run(turn))

    @cached_property
    def _program(self) -> CompiledPlan:
        return CompiledPlan(self._plan, self._nodes)

    def _conclude(self, walk: PlanRun) -> Reply:
        if not walk.ended:
            raise RunError(f"{self.name} came to a dead end: no edge to `end` was taken.", "misconfigured")
        if (chosen := self._plan.output) is not None:
            if chosen not in walk.outputs:
                raise RunError(f"{self.name} ended without running {chosen}, its `output` step.", "misconfigured")
            answer = walk.outputs[chosen]
        elif len(walk.ended) == 1:
            (answer,) = walk.ended.values()
        else:
            answer = joined(walk.ended)
        return ChatMessage(answer.content, stop_reason=answer.stop_reason)
