"""Runs a plan in rounds: all steps that are due run at once, and then their edges are followed.

Edges are followed only between rounds, in declared order. Every decision that depends on user code, the clock or the
usage is journaled. So a replay takes the same route and gives each step the same key, whatever the timing.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast
from urllib.parse import quote

from agentpool.errors import RunError
from agentpool.graphs.conditions import ConditionInputs, evaluate_condition
from agentpool.manifest import END, START
from agentpool.messages import ChatMessage, File, Reply, StopReason, as_json, as_text, parse_if_json
from agentpool.nodes.node import AnyNode, Turn, restore_output
from agentpool.nodes.plan import Edge, EdgeCondition, EdgeRouter, Plan, Step
from agentpool.store.journal import StepPrompt, in_round

Sources = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class StepJob:
    """One call of a step's node. `key` is the step's id, the visit's number and, in a map, the item's number."""

    step: Step
    key: str
    input: Reply


@dataclass(frozen=True, slots=True)
class _DueStep:
    step: Step
    jobs: tuple[StepJob, ...]
    mapped: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class _JoinedReply(ChatMessage[Any]):
    """The output of a join. It keeps its parts, so that an edit of one can be applied to it."""

    parts: Mapping[str, Reply]


class PlanRun:
    """The progress of one turn through a plan. It decides which jobs are due; `CompiledPlan` runs them."""

    stateful = False
    """Whether steps get the whole state as their input."""

    def __init__(self, plan: Plan, nodes: Mapping[str, AnyNode], turn: Turn) -> None:
        self.plan = plan
        self.nodes = nodes
        """By step id."""
        self.turn = turn
        self.replies: dict[str, Reply] = {}
        """By job key."""
        self.outputs: dict[str, Reply] = {}
        """Each step's latest output, by step id."""
        self.ended: dict[str, Reply] = {}
        """The outputs that have reached `end`, by the steps that they came from."""
        self.round = 1
        """The number of the round that is due or running."""
        self._steps = {step.id: step for step in plan.steps}
        self._due: list[_DueStep] = []
        self._joins: dict[Sources, dict[str, Reply]] = {e.sources: {} for e in plan.edges if len(e.sources) > 1}
        self._visits: Counter[str] = Counter()
        self._message_counts: Counter[str] = Counter()
        self._edge_counts: Counter[int] = Counter()
        self._stopped_edges: set[int] = set()
        self._edits: list[tuple[Reply, Reply]] = []
        self._steps_used = 0
        self._began: float = turn.recall("began") or time.time()
        turn.remember("began", self._began)

    async def advance(self) -> list[StepJob]:
        """Follow the edges of the steps that have just run, and return the next round's jobs, or none at the end.

        Raises:
            RunError: At a dead end, after `max_steps`, or if a condition or transform fails.
        """
        self.round += bool(self._due)
        await self._follow_outputs(self._record_round() if self._due else [(START, self.turn.input)])
        while self._due and not any(visit.jobs for visit in self._due):  # maps over empty lists
            await self._follow_outputs(self._record_round())
        for visit in self._due:
            for job in visit.jobs:
                self._apply_changes((self.turn.journal.child(job.key).edit or {}).get("state", {}))
        if self._due:
            self.turn.journal.record_state_before(self.round, as_json(self.state))
        return [job for visit in self._due for job in visit.jobs]

    @property
    def state(self) -> dict[str, Any]:
        return {step_id: reply.content for step_id, reply in self.outputs.items() if not reply.error}

    def variables(self, output: Reply) -> dict[str, Any]:
        """The variables of conditions."""
        return as_json({"input": self.turn.input.content, "output": output.content, "steps": self.state})

    def input_of(self, job: StepJob) -> Reply:
        """A job's input, with the debugger's edits applied."""
        return self._edited(job.input)

    def prompt_of(self, job: StepJob) -> StepPrompt:
        incoming = self.input_of(job)
        parts: Mapping[str, Reply] = incoming.parts if isinstance(incoming, _JoinedReply) else {}
        return StepPrompt(
            output=incoming.content,
            source=next((step_id for step_id, reply in self.outputs.items() if reply is incoming), None),
            joined=tuple(step_id for step_id, reply in parts.items() if reply is self.outputs.get(step_id)),
            graph_input=self.turn.input.content,
            template=job.step.prompt_template,
            shared_prompt=self.plan.shared_prompt,
            contexts=tuple(self.turn.run.journal.context_for(job.step.node).values()),
        )

    def _apply_changes(self, changes: Mapping[str, Any]) -> None:
        """Replace steps' outputs with the values from a debugger's edit."""
        for step_id, content in changes.items():
            old = self.outputs[step_id]
            new = ChatMessage(content, name=old.name, files=old.files, session_id=old.session_id, usage=old.usage)
            self.outputs[step_id] = restore_output(self.plan, self.nodes[step_id], step_id, new)
            self._edits.append((old, self.outputs[step_id]))
            for replies in (self.ended, *self._joins.values()):
                replies.update({source: self._edited(reply) for source, reply in replies.items()})

    def _edited(self, reply: Reply) -> Reply:
        for old, new in self._edits:
            if isinstance(reply, _JoinedReply) and any(part is old for part in reply.parts.values()):
                reply = join_replies({source: new if part is old else part for source, part in reply.parts.items()})
            elif reply is old:
                reply = new
        return reply

    def _record_round(self) -> list[tuple[str, Reply]]:
        visits, self._due = self._due, []
        return [(visit.step.id, self._record_output(visit)) for visit in visits]

    def _record_output(self, visit: _DueStep) -> Reply:
        """Record a step's output, and return what its edges carry. A failed step passes on its input."""
        replies = [self.replies[job.key] for job in visit.jobs]
        contents = [reply.content for reply in replies]
        joined = ChatMessage(contents, files=_files_of(replies), stop_reason=stop_reason_of(replies))
        output = joined if visit.mapped else replies[0]
        self.outputs[visit.step.id] = output
        if visit.step.action == "run":
            self._message_counts[visit.step.id] += len(replies)
        return self.input_of(visit.jobs[0]) if output.error else output

    async def _follow_outputs(self, outputs: Sequence[tuple[str, Reply]]) -> None:
        for source, output in outputs:
            if output.client_calls:  # not an answer yet: the client must run its tools first
                continue
            for sources, arrived in self._joins.items():
                if source in sources:
                    arrived[source] = output
            await self._follow_edges((source,), output)
        while sources := self._next_ready_join():
            arrived, self._joins[sources] = self._joins[sources], {}
            joined = join_replies({source: arrived[source] for source in sources if source in arrived})
            await self._follow_edges(sources, joined)

    def _next_ready_join(self) -> Sources | None:
        """A join is ready once something has arrived and none of its sources can still run."""
        begun = [sources for sources, arrived in self._joins.items() if arrived]
        for join in begun:
            others = [edge for edge in self.plan.edges if edge.sources in begun and edge.sources != join]
            upcoming = [visit.step.id for visit in self._due] + [to for edge in others for to in edge.targets]
            if self._reachable(upcoming, avoiding=join).isdisjoint(join):
                return join
        return begun[0] if begun and not self._due else None  # joins in a loop may each wait for the other

    def _reachable(self, origins: Iterable[str], avoiding: Sources) -> set[str]:
        edges = [edge for edge in self.plan.edges if edge.sources != avoiding]
        found = set(origins)
        while more := {to for edge in edges if not found.isdisjoint(edge.sources) for to in edge.targets} - found:
            found |= more
        return found

    async def _follow_edges(self, sources: Sources, output: Reply) -> None:
        edges = self.plan.edges
        taken = [await self._take_edge(index, output) for index, edge in enumerate(edges) if edge.sources == sources]
        has_other_edge = any(edge.sources != sources and set(edge.sources) & set(sources) for edge in edges)
        if not (any(taken) or has_other_edge or self.plan.relay):
            where = f"{self.turn.node.name} came to a dead end after {_join_ids(sources)}"
            raise RunError(f"{where}: the condition of no edge holds. Add an edge for this case.", "misconfigured")

    async def _take_edge(self, index: int, output: Reply) -> bool:
        """Schedule the edge's targets if its conditions hold, and return whether they did."""
        edge = self.plan.edges[index]
        self._edge_counts[index] += 1
        key = in_round(self.round, f"edge:{index}:{self._edge_counts[index]}")
        try:
            if index in self._stopped_edges or (
                edge.stop_condition and await self._check_condition(f"{key}:stop", edge.stop_condition, edge, output)
            ):
                self._stopped_edges.add(index)
                return False
            if edge.condition and not await self._check_condition(f"{key}:if", edge.condition, edge, output):
                return False
            if edge.route and not await self._is_chosen(*edge.route, index, output):
                return False
            if transform := edge.transform:
                content = await self._journaled(f"{key}:transform", lambda: transform(output.content))
                output = ChatMessage(content, files=output.files, stop_reason=output.stop_reason)
            inputs = [ChatMessage(item, files=output.files) for item in _list_to_map(output)] if edge.map else [output]
        except RunError as error:
            way = f"the way from {_join_ids(edge.sources)} to {_join_ids(edge.targets)}"
            raise RunError(f"In {self.turn.node.name}, {way} failed: {error}", error.failure.code) from error
        for target in edge.targets:
            if target == END:
                self.ended[_join_ids(edge.sources)] = output
            else:
                self._schedule(self._steps[target], inputs, mapped=edge.map)
        return True

    async def _is_chosen(self, router: EdgeRouter, choice: int, index: int, output: Reply) -> bool:
        key = in_round(self.round, f"edge:{index - choice}:{self._edge_counts[index]}:route")
        return choice in await self._journaled(key, lambda: router.choose(output.content))

    async def _check_condition(self, key: str, condition: EdgeCondition, edge: Edge, output: Reply) -> bool:
        inputs = ConditionInputs(
            output=output.content,
            variables=self.variables(output),
            messages=self._message_counts.total(),
            own_messages=sum(self._message_counts[source] for source in edge.sources),
            usage=self.turn.known_usage,
            seconds=time.time() - self._began,
        )
        return await self._journaled(key, lambda: evaluate_condition(condition, inputs))

    async def _journaled(self, key: str, compute: Callable[[], Awaitable[Any]]) -> Any:
        """Compute a value once. A replay gets it from the journal."""
        if self.turn.recall(key) is None:
            self.turn.remember(key, {"value": await compute()})
        return as_json(self.turn.recall(key)["value"])

    def _schedule(self, step: Step, inputs: Sequence[Reply], *, mapped: bool) -> None:
        self._steps_used += max(len(inputs), 1)
        if self._steps_used > (limit := self.plan.max_steps):
            name = self.turn.node.name
            if self.plan.relay:
                message = f"The connections of {name} went on for over {limit} steps. Give them a stop_condition."
            else:
                message = f"{name} would exceed its max_steps of {limit} at the step {step.id}."
            raise RunError(message, "limit_exceeded")
        self._visits[step.id] += 1
        key = f"{quote(step.id, safe='')}:{self._visits[step.id]}"
        jobs = (StepJob(step, f"{key}:{number}" if mapped else key, item) for number, item in enumerate(inputs, 1))
        self._due.append(_DueStep(step, tuple(jobs), mapped))


def render_input(prompt: StepPrompt, state: Mapping[str, Any]) -> Any:
    """Apply the step's template, the team's shared prompt and any context. Raises `RunError` for a failed template."""
    content, preamble = prompt.output, prompt.contexts
    if prompt.template is not None:
        from agentpool.graphs import templates  # Jinja2 is slow to import

        variables = as_json({"input": prompt.graph_input, "output": content, "steps": state})
        variables |= {"prompt": variables["output"], "shared_prompt": prompt.shared_prompt or ""}
        content = templates.render(prompt.template, variables)
    elif prompt.shared_prompt:
        preamble = (prompt.shared_prompt, *preamble)
    return "\n\n".join([*preamble, as_text(content)]) if preamble else content


def with_changes(prompt: StepPrompt, changes: Mapping[str, Any]) -> StepPrompt:
    """The prompt once the outputs of these steps have been replaced."""
    if prompt.source and prompt.source in changes:
        return replace(prompt, output=changes[prompt.source])
    joined = {step_id: changes[step_id] for step_id in prompt.joined if step_id in changes}
    return replace(prompt, output=prompt.output | joined) if joined else prompt


def join_replies(replies: Mapping[str, Reply]) -> Reply:
    contents = {source: reply.content for source, reply in replies.items()}
    parts = replies.values()
    return _JoinedReply(contents, files=_files_of(parts), stop_reason=stop_reason_of(parts), parts=replies)


def _files_of(parts: Iterable[Reply]) -> tuple[File, ...]:
    return tuple({file.id or file: file for part in parts for file in part.files}.values())


def stop_reason_of(parts: Iterable[Reply]) -> StopReason:
    """A combined answer is finished only if all its parts are."""
    for part in parts:
        if part.stop_reason != "finished":
            return part.stop_reason
    return "finished"


def _list_to_map(output: Reply) -> list[Any]:
    value = parse_if_json(as_json(output.content))
    # A model's structured answer is always an object, so its list comes wrapped in one.
    fields = cast(dict[str, Any], value).values() if isinstance(value, dict) else [value]
    lists = [cast(list[Any], field) for field in fields if isinstance(field, list)]
    if len(lists) != 1:
        raise RunError("`map` needs a list, or an object with one list in it.", "invalid_input")
    return lists[0]


def _join_ids(ids: Sources) -> str:
    return " and ".join(ids)
