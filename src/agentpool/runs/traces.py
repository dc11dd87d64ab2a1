"""Traces: the steps, tool calls and messages of a run, including those of its members and subagents."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from agentpool import events
from agentpool.messages import Outcome
from agentpool.records import Run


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
    """Builds a trace from a run's events."""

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
            case events.SpeakerChanged():
                self._nodes[event.session_id] = event.node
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
