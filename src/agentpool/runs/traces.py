"""What a run did on the way to its answer: its steps and tool calls, with those of its members and subagents.

Feedback as the cases of a dataset.
"""

from __future__ import annotations

import json
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from agentpool import events
from agentpool.errors import Conflict
from agentpool.messages import Outcome
from agentpool.records import Run
from agentpool.requests import Caller
from agentpool.runs.runner import Runner
from agentpool.store import feedback
from agentpool.store.database import Database
from agentpool.store.feedback import Feedback, FeedbackQuery


@dataclass(frozen=True, slots=True)
class TracedStep:
    """A step of a team or graph. `status` is null if the run stopped in the middle of it."""

    path: str
    name: str
    status: events.Progress | None = None


@dataclass(frozen=True, slots=True)
class TracedCall:
    """`outcome` is null for a call that has no result, such as one that waits for its approval."""

    id: str
    agent: str
    name: str
    arguments: dict[str, Any]
    result: Any = None
    outcome: Outcome | None = None


@dataclass(frozen=True, slots=True)
class TracedMessage:
    agent: str
    text: str


@dataclass(frozen=True, slots=True)
class Trace:
    """Each list is in the order in which its entries began."""

    steps: tuple[TracedStep, ...] = ()
    tool_calls: tuple[TracedCall, ...] = ()
    messages: tuple[TracedMessage, ...] = ()


class TraceBuilder:
    """Makes a trace of a run's events."""

    def __init__(self, run: Run) -> None:
        self._nodes = {run.session_id: run.node}
        self._steps: dict[str, TracedStep] = {}
        self._calls: dict[str, TracedCall] = {}
        self._texts: dict[str, tuple[str, list[str]]] = {}

    def add(self, event: events.Event) -> None:
        node = self._nodes.get(event.session_id, "")
        match event:
            case events.SpawnSessionStart():
                self._nodes[event.child_session_id] = event.node
            case events.StepStarted():
                self._steps[event.path] = TracedStep(event.path, event.name)
            case events.StepFinished():
                self._steps[event.path] = TracedStep(event.path, event.name, event.status)
            case events.ToolCallStarted():
                self._calls[event.call_id] = TracedCall(event.call_id, node, event.name, event.arguments)
            case events.ToolCallFinished(result=result) if call := self._calls.get(result.call_id):
                self._calls[call.id] = replace(call, result=result.content, outcome=result.outcome)
            case events.TextDelta():
                self._texts.setdefault(event.message_id, (node, []))[1].append(event.text)
            case events.MessageRetracted():
                self._texts.pop(event.message_id, None)
            case _:
                pass

    @property
    def trace(self) -> Trace:
        messages = tuple(TracedMessage(node, "".join(parts)) for node, parts in self._texts.values())
        return Trace(tuple(self._steps.values()), tuple(self._calls.values()), messages)


async def trace_of(runner: Runner, run: Run) -> Trace:
    """Raises `Conflict` unless the run has ended or waits."""
    if run.status in ("queued", "running"):
        raise Conflict(f"The run is {run.status}. Its context is ready once it has ended or waits.")
    tracer = TraceBuilder(run)
    async with aclosing(runner.follow(run)) as batches:
        async for batch in batches:
            for record in batch:
                tracer.add(record.event)
                if isinstance(record.event, events.RunWaiting) and record.position >= run.position:
                    return tracer.trace
    return tracer.trace


GOOD = 4
"""From this rating on, an answer that no one corrected counts as the right one."""


async def export(database: Database, caller: Caller, only: FeedbackQuery) -> str:
    """JSONL with a case for each run whose right answer is known, the oldest first. The latest correction wins."""
    chosen: dict[str, Feedback] = {}
    after = None
    while True:
        page = await database.read(feedback.recent, caller, only, after=after, limit=500)
        for item in filter(_knows_the_answer, page.items):
            if chosen.setdefault(item.run_id, item).correction is None and item.correction is not None:
                chosen[item.run_id] = item
        if (after := page.next) is None:
            return "".join(json.dumps(_case(item)) + "\n" for item in reversed(chosen.values()))


def _knows_the_answer(item: Feedback) -> bool:
    confirmed = item.output is not None and (item.rating or 0) >= GOOD
    return bool(item.input.strip()) and (item.correction is not None or confirmed)


def _case(item: Feedback) -> dict[str, Any]:
    about = {"agent": item.agent, "prompt_version": item.prompt_version, "rating": item.rating, "comment": item.comment}
    return {
        "name": item.run_id,
        "input": item.input,
        "expected_output": item.output if item.correction is None else item.correction,
        "metadata": {key: value for key, value in about.items() if value is not None},
    }
