"""What the journal holds of each visit to a step, and the breakpoint before it.

A turn's steps come in numbered rounds. What it remembers under `in_round(n, ...)` was settled before round `n` ran, so
a re-run from that round takes it over.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal, TypedDict
from urllib.parse import quote

from pydantic import TypeAdapter

from agentpool.errors import Failure, RunError
from agentpool.events import Progress, StepFinished, StepStarted
from agentpool.messages import ChatMessage, Message, Reply, as_json, now
from agentpool.nodes.node import Member, Suspended, Turn, as_node, reporting_status
from agentpool.store.logs import CHECKPOINT

EVERY_STEP = "*"
EDIT = "#edit"

CheckpointStatus = Literal["paused", "running", Progress]


class StepEdit(TypedDict, total=False):
    input: Any
    state: dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredCheckpoint:
    """A checkpoint as it is stored. Its state is its round's, and its output is its call's."""

    path: str
    step: str
    graph: str
    owner: str
    """The path of the turn whose step it is."""
    session_id: str
    round: int
    inline: bool = False
    """It writes in its owner's session."""
    stateful: bool = False
    """It is given the state, unless it has an `input`."""
    withheld: bool = False
    """Middleware had yet to see the answer that it goes into."""
    status: CheckpointStatus = "running"
    input: Any = None
    output: Any = None
    error: Failure | None = None
    reused: bool = False
    reached_at: datetime = field(default_factory=now)
    started_at: datetime | None = None
    ended_at: datetime | None = None


STORED_CHECKPOINT = TypeAdapter(StoredCheckpoint)


def in_round(number: int, name: str) -> str:
    return f"round:{number}:{name}"


def breaks_at(breakpoints: Collection[str], graph: str, step: str) -> bool:
    return any(name in breakpoints for name in (EVERY_STEP, step, f"{graph}/{step}"))


def edit_of(turn: Turn, key: str) -> StepEdit:
    return turn.run.journal.get(f"{turn.path}/{key}{EDIT}") or {}


def note_state(turn: Turn, number: int, state: Any) -> None:
    if turn.recall(key := in_round(number, "state")) != (state := as_json(state)):
        turn.remember(key, state)


class StepVisit:
    """Keeps the checkpoint of a step of this turn or, without a `key`, of the run itself."""

    def __init__(
        self, turn: Turn, key: str | None, step: str, round: int, *, inline: bool = False, stateful: bool = False
    ) -> None:
        self._turn = turn
        self.path = turn.path if key is None else f"{turn.path}/{key}"
        stored = turn.run.journal.get(self.path + CHECKPOINT)
        if stored and not stored["reused"]:
            self.mark = STORED_CHECKPOINT.validate_python(stored)
            return
        self.mark = StoredCheckpoint(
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
    def is_held(self) -> bool:
        """Whether a breakpoint stands in the way. One that was set after the step had begun does not."""
        mark = self.mark
        is_set = breaks_at(self._turn.run.breakpoints, mark.graph, mark.step)
        return mark.status == "paused" or (is_set and not mark.started_at)

    def hold(self, given: Any = None) -> None:
        """Stand at a breakpoint until it is answered. Raises `Suspended`, or `RunError` if the answer is no."""
        step, graph = self.mark.step, self.mark.graph
        message = f"{graph} has paused before {step if self.path else 'it begins'}."
        place = {"path": self.path, "step": step}
        answer = self._turn.ask(f"breakpoint:{self.path}", message, kind="breakpoint", arguments=place)
        if answer is None:
            self._store(status="paused", input=as_json(given))
            raise Suspended
        if not answer.approved:
            self.end("cancelled")
            raise RunError(f"{graph} was stopped before {step}.", "cancelled")

    def begin(self, given: Any = None) -> None:
        self._store(status="running", input=as_json(given), started_at=self.mark.started_at or now())

    def end(self, status: Progress, *, output: Any = None, error: Failure | None = None) -> None:
        self._store(status=status, output=output, error=error, ended_at=None if status == "waiting" else now())

    async def make(self, message: Reply, call: Callable[[Reply], Awaitable[Reply]]) -> Reply:
        """Do the step, behind its breakpoint and between its events. Raises as `Turn.call` does."""
        turn, mark = self._turn, self.mark
        if "input" in (edit := turn.run.journal.get(self.path + EDIT, {})):
            message = ChatMessage(edit["input"], files=message.files)
        given = None if mark.stateful else message.content
        if not mark.inline:  # the sender of a connection is the turn itself
            if self.is_held:
                self.hold(given)
            turn.emit(StepStarted(turn.session_id, self.path, mark.step))
        self.begin(given)
        with reporting_status(self._finish):
            return await call(message)

    def _finish(self, status: Progress, failure: Failure | None) -> None:
        self.end(status, error=failure)
        if not self.mark.inline:
            self._turn.emit(StepFinished(self._turn.session_id, self.path, self.mark.step, status))

    def _store(self, **changes: Any) -> None:
        self.mark = replace(self.mark, **changes)
        self._turn.run.record(self.path + CHECKPOINT, STORED_CHECKPOINT.dump_python(self.mark, mode="json"))


async def own_step(turn: Turn, step: str, member: Member, value: Any) -> Any:
    """One of the steps that a node takes by itself. Each is a round."""
    turn.steps.append(step)
    key = f"{quote(step, safe='')}:{turn.steps.count(step)}"

    async def call(message: Reply) -> Reply:
        return await turn.call(as_node(member), message, key)

    if turn.has_finished(key):
        return (await call(ChatMessage(value))).content
    return (await StepVisit(turn, key, step, len(turn.steps)).make(ChatMessage(value), call)).content


def hold_run(turn: Turn) -> None:
    """The breakpoint before a node that is itself the first step of its graph. Raises as `StepVisit.hold` does."""
    visit = StepVisit(turn, None, turn.node.name, 0)
    if turn.node.view and not turn.node.connections:
        return
    edit: StepEdit = turn.run.journal.get(EDIT, {})
    if "input" in edit:
        turn.input = replace(turn.input, content=edit["input"])
    if not visit.is_held:
        return
    visit.hold(turn.input.content)
    visit.begin(turn.input.content)
    said = [m for m in turn.transcript.messages if m.role == "user" and m.run_id == turn.run_id]
    if said and "input" in edit:
        turn.transcript.revise(replace(said[-1], parts=Message.user(turn.input.text, *said[-1].files).parts))
