"""Checkpoints and breakpoints: each visit to a step is recorded in the journal, and may pause before it begins."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Generator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from agentpool.errors import Failure, RunError
from agentpool.events import Progress, StepFinished, StepStarted
from agentpool.messages import ChatMessage, Reply, as_json, now
from agentpool.nodes.node import Member, Turn, as_node
from agentpool.nodes.turn import ActiveRun, Suspended
from agentpool.store.journal import StoredCheckpoint

EVERY_STEP = "*"
ONE_STEP = "step"
"""The value of a breakpoint's answer that makes the run pause again before its next step."""


@contextmanager
def reporting_status(report: Callable[[Progress, Failure | None], None]) -> Generator[None]:
    """Call `report` with the status that the block ends in, and with its failure if it has one."""
    status: Progress = "cancelled"
    failure = None
    try:
        yield
        status = "completed"
    except Suspended:
        status = "waiting"
        raise
    except RunError as error:
        status, failure = "failed", error.failure
        raise
    finally:
        report(status, failure)


def breakpoints_of(run: ActiveRun[Any]) -> tuple[str, ...]:
    """The run's breakpoints. If the latest pause was answered with `ONE_STEP`, every step has one."""
    answers = (answer for key, answer in reversed(run.answers.items()) if "#breakpoint:" in key)
    is_stepping = (latest := next(answers, None)) and latest.value == ONE_STEP
    return (EVERY_STEP,) if is_stepping else run.breakpoints


def has_breakpoint(breakpoints: Collection[str], graph: str, step: str) -> bool:
    """Whether one of the breakpoints names this step."""
    return any(name in breakpoints for name in (EVERY_STEP, step, f"{graph}/{step}"))


class StepVisit:
    """One visit to a step of a turn, recorded as a checkpoint. Without a `key`, the step is the run itself."""

    def __init__(
        self, turn: Turn, key: str | None, step: str, round: int, *, inline: bool = False, stateful: bool = False
    ) -> None:
        self._turn = turn
        self._journal = turn.journal if key is None else turn.journal.child(key)
        self.path = self._journal.path
        if (stored := self._journal.checkpoint) and not stored.reused:
            self.checkpoint = stored
            return
        self.checkpoint = StoredCheckpoint(
            path=self.path,
            step=step,
            graph=turn.node.name,
            owner=turn.path,
            session_id=turn.session_id,
            round=round,
            inline=inline,
            stateful=stateful,
            withheld=turn.transcript.muted,
        )

    @property
    def must_pause(self) -> bool:
        """Whether the step must pause. A breakpoint that was set after the step began does not count."""
        checkpoint = self.checkpoint
        is_set = has_breakpoint(breakpoints_of(self._turn.run), checkpoint.graph, checkpoint.step)
        return checkpoint.status == "paused" or (is_set and not checkpoint.started_at)

    def pause(self, step_input: Any = None) -> None:
        """Pause at a breakpoint. Raises `Suspended` until it is answered, and `RunError` if it is rejected."""
        step, graph = self.checkpoint.step, self.checkpoint.graph
        message = f"{graph} has paused before {step if self.path else 'it begins'}."
        position = {"path": self.path, "step": step}
        answer = self._turn.ask(f"breakpoint:{self.path}", message, kind="breakpoint", arguments=position)
        if answer is None:
            self._store(status="paused", input=as_json(step_input))
            raise Suspended
        if not answer.approved:
            self.end("cancelled")
            raise RunError(f"{graph} was stopped before {step}.", "cancelled")

    def begin(self, step_input: Any = None) -> None:
        self._store(status="running", input=as_json(step_input), started_at=self.checkpoint.started_at or now())

    def end(self, status: Progress, *, output: Any = None, error: Failure | None = None) -> None:
        self._store(status=status, output=output, error=error, ended_at=None if status == "waiting" else now())

    async def run(self, message: Reply, call: Callable[[Reply], Awaitable[Reply]]) -> Reply:
        """Run the step, with its breakpoint, its events and any edited input. Raises as `Turn.call` does."""
        turn, checkpoint = self._turn, self.checkpoint
        if "input" in (edit := self._journal.edit or {}):
            message = ChatMessage(edit["input"], files=message.files)
        step_input = None if checkpoint.stateful else message.content
        if not checkpoint.inline:  # the sender of a connection is the turn itself
            if self.must_pause:
                self.pause(step_input)
            turn.emit(StepStarted(turn.session_id, self.path, checkpoint.step))
        self.begin(step_input)
        with reporting_status(self._finish):
            return await call(message)

    def _finish(self, status: Progress, failure: Failure | None) -> None:
        self.end(status, error=failure)
        if not self.checkpoint.inline:
            self._turn.emit(StepFinished(self._turn.session_id, self.path, self.checkpoint.step, status))

    def _store(self, **changes: Any) -> None:
        self.checkpoint = self._journal.checkpoint = replace(self.checkpoint, **changes)


async def take_step(turn: Turn, step: str, member: Member, value: Any) -> Any:
    """Implements `Turn.step`. Each such step is a round of its own."""
    turn.steps.append(step)
    key = f"{quote(step, safe='')}:{turn.steps.count(step)}"

    async def call(message: Reply) -> Reply:
        return await turn.call(as_node(member), message, key)

    if turn.journal.child(key).is_finished:
        return (await call(ChatMessage(value))).content
    return (await StepVisit(turn, key, step, len(turn.steps)).run(ChatMessage(value), call)).content


def pause_before_run(turn: Turn) -> None:
    """Apply the breakpoint and edited input of a run whose node is its own first step. Raises as `StepVisit` does."""
    visit = StepVisit(turn, None, turn.node.name, 0)
    if turn.node.view and not turn.node.connections:
        return
    edit = turn.journal.edit or {}
    if "input" in edit:
        turn.input = replace(turn.input, content=edit["input"])
    if not visit.must_pause:
        return
    visit.pause(turn.input.content)
    visit.begin(turn.input.content)
    inputs = [m for m in turn.transcript.messages if m.role == "user" and m.run_id == turn.run_id]
    if inputs and "input" in edit:
        turn.transcript.revise(inputs[-1].rewritten_as(replace(turn.input, files=inputs[-1].files)))
