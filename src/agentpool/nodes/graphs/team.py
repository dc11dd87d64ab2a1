"""A graph in one of two fixed shapes, whose answer keeps what each member said."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from agentpool.errors import RunError
from agentpool.messages import ChatMessage, Reply, TeamRun
from agentpool.nodes.graphs.functions import as_node
from agentpool.nodes.graphs.graph import Graph
from agentpool.nodes.graphs.plan import Plan, Step, TeamMode, team_plan
from agentpool.nodes.graphs.walk import PlanRun, stop_reason_of
from agentpool.nodes.node import AnyNode, Member


class Team(Graph):
    kind = "team"

    def __init__(
        self,
        name: str,
        mode: TeamMode,
        plan: Plan,
        members: Sequence[AnyNode],
        *,
        description: str | None = None,
        display_name: str | None = None,
    ) -> None:
        nodes = {step.id: member for step, member in zip(plan.steps, members, strict=True)}
        super().__init__(name, plan, nodes, description=description, display_name=display_name)
        self.mode: TeamMode = mode

    @property
    def output_schema(self) -> dict[str, Any] | None:
        return super().output_schema if self.mode == "sequential" and self.plan.on_error == "stop" else None

    def restore(self, reply: Reply) -> ChatMessage[Any]:
        if not isinstance(reply, TeamRun) or len(reply.messages) != len(self.members):  # from before an edit
            return reply
        pairs = zip(self.members, reply.messages, strict=True)
        return self._team_run(reply, [said if said.error else member.restore(said) for member, said in pairs])

    def _conclude(self, walk: PlanRun) -> Reply:
        messages = [walk.outputs[step.id] for step in self.plan.steps]
        failures = [message.error for message in messages if message.error]
        if len(failures) == len(messages):
            raise RunError(
                f"Every member of {self.name} failed. {' '.join(self._failures(messages))}", failures[0].code
            )
        answers = [message for message in messages if not message.error]
        stop_reason = stop_reason_of(answers[-1:] if self.mode == "sequential" else answers)
        return self._team_run(TeamRun("", stop_reason=stop_reason, messages=()), messages)

    def _team_run(self, reply: TeamRun, messages: Sequence[Reply]) -> TeamRun:
        return replace(reply, content=self._content(messages), messages=tuple(messages))

    def _content(self, messages: Sequence[Reply]) -> Any:
        if self.mode == "parallel":
            texts = [f"Failed: {message.error.message}" if message.error else message.text for message in messages]
            return "\n\n".join(f"## {step.id}\n\n{text}" for step, text in zip(self.plan.steps, texts, strict=True))
        last = next(message for message in reversed(messages) if not message.error)
        failures = self._failures(messages)
        return "\n\n".join([last.text, *failures]) if failures else last.content

    def _failures(self, messages: Sequence[Reply]) -> list[str]:
        pairs = zip(self.plan.steps, messages, strict=True)
        return [f"{step.id} failed: {message.error.message}" for step, message in pairs if message.error]


class _Combination(Team):
    """What `|` and `&` make."""

    def __init__(self, mode: TeamMode, members: Sequence[AnyNode]) -> None:
        name = ("-then-" if mode == "sequential" else "-and-").join(member.name for member in members)[:64]
        super().__init__(name, mode, team_plan(mode, [Step(member.name, member.name) for member in members]), members)


def combine(mode: TeamMode, *operands: Member) -> Team:
    """A team of the operands. A chain of one operator is one flat team, but a registered team stays a member."""
    members: list[AnyNode] = []
    for node in map(as_node, operands):
        distinct = node.is_registered or node.connections or node.middleware
        flat = isinstance(node, _Combination) and node.mode == mode and not distinct
        members += node.members if flat else [node]
    return _Combination(mode, members)
