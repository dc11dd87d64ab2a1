"""The steps and subagents that are open on a client. A subagent's id is that of its session."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, count

from ag_ui import core as ag

from agentpool.events import SpawnSessionEnd, SpawnSessionStart, StepFinished, StepStarted
from agentpool.interrupts import Interrupt
from agentpool_server.agui_server.wire import frames


class AguiStepTracker:
    def __init__(self) -> None:
        self._steps: dict[str, tuple[str, str | None]] = {}
        """The name and the subagent of each open step, by its path."""
        self._started: set[str] = set()
        self._open: list[str] = []

    def start_step(self, step: StepStarted, subagent: str | None) -> bytes:
        if step.path in self._steps:  # the run was taken over after a crash
            return b""
        # One agent cannot have two open steps of one name, as the items of a map would be.
        names = chain([step.name], (f"{step.name} ({number})" for number in count(2)))
        name = next(name for name in names if (name, subagent) not in self._steps.values())
        self._steps[step.path] = name, subagent
        return frames(ag.StepStartedEvent(step_name=name, subagent_run_id=subagent))

    def finish_step(self, step: StepFinished) -> bytes:
        return self._finish_step(step.path) if step.path in self._steps else b""

    def start_subagent(self, spawn: SpawnSessionStart, parent: str | None) -> bytes:
        if spawn.child_session_id in self._started:
            return b""
        self._started.add(spawn.child_session_id)
        self._open.append(spawn.child_session_id)
        started = ag.SubagentStartedEvent(
            subagent_run_id=spawn.child_session_id,
            name=spawn.node,
            parent_subagent_run_id=parent,
            parent_tool_call_id=spawn.call_id,
        )
        return frames(started)

    def finish_subagent(self, end: SpawnSessionEnd) -> bytes:
        """One that pauses stays open until `close`: its interrupts are not yet known, and an id cannot start twice."""
        child = end.child_session_id
        if end.status == "waiting" or child not in self._open:
            return b""
        self._open.remove(child)
        if end.status == "completed":
            return frames(ag.SubagentFinishedEvent(subagent_run_id=child, outcome=ag.SubagentFinishedSuccessOutcome()))
        if end.error:
            return frames(ag.SubagentErrorEvent(subagent_run_id=child, message=end.error.message, code=end.error.code))
        return frames(_cancelled(child))

    def close(self, interrupts: Sequence[Interrupt] = ()) -> bytes:
        """Finish everything, the innermost first. Subagents are suspended if the run waits, and else cancelled."""
        steps = b"".join([self._finish_step(path) for path in reversed(list(self._steps))])
        asking: dict[str, list[str]] = {}
        for interrupt in interrupts:
            asking.setdefault(interrupt.asking_session_id, []).append(interrupt.id)
        events: list[ag.BaseEvent] = []
        while self._open:
            child = self._open.pop()
            outcome = ag.SubagentFinishedSuspendedOutcome(interrupt_ids=asking.get(child))
            suspended = ag.SubagentFinishedEvent(subagent_run_id=child, outcome=outcome)
            events.append(suspended if interrupts else _cancelled(child))
        return steps + frames(*events)

    def _finish_step(self, path: str) -> bytes:
        name, subagent = self._steps.pop(path)
        return frames(ag.StepFinishedEvent(step_name=name, subagent_run_id=subagent))


def _cancelled(subagent: str) -> ag.SubagentErrorEvent:
    return ag.SubagentErrorEvent(subagent_run_id=subagent, message="It was cancelled.", code="cancelled")
