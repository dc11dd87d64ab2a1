"""A session as an AG-UI client sees it.

Interrupts as a client is shown them, and the answers in its `resume`.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ag_ui import core as ag
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from agentpool.errors import Failure, InvalidRequest, NotFound
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import File, Message, Part, as_json
from agentpool.records import Cursor, Run, Session
from agentpool.requests import Caller, RunRequest
from agentpool.service import PoolService, SessionHistory
from agentpool_server.protocols.agui.messages import write_message
from agentpool_server.shared.answers import current_run, settle
from agentpool_server.shared.web import invalid_body

_REASONS = {"approval": "tool_call", "question": "input_required", "breakpoint": "confirmation"}


class ApprovalPayload(BaseModel):
    """Whether to go on."""

    model_config = ConfigDict(strict=True)

    approved: bool
    edited_args: dict[str, Any] | None = Field(None, alias="editedArgs", description="Replaces all the arguments.")
    reason: str | None = Field(None, description="Shown to the model after a rejection.")
    for_session: bool = Field(False, alias="forSession", description="Do not ask about this tool again in this thread.")


class QuestionPayload(BaseModel):
    """The answer to a question."""

    model_config = ConfigDict(strict=True)

    value: str | list[str] = Field(description="An option's label or the user's own words, or a list of them.")


_DECISION_SCHEMA = ApprovalPayload.model_json_schema()
_REPLY_SCHEMA = QuestionPayload.model_json_schema()


def write_interrupt(interrupt: Interrupt) -> ag.Interrupt:
    details = {"agent": interrupt.node, "tool": interrupt.tool, "arguments": interrupt.arguments}
    return ag.Interrupt(
        id=interrupt.id,
        reason=_REASONS[interrupt.kind],
        message=interrupt.message,
        tool_call_id=interrupt.call_id,
        response_schema=_REPLY_SCHEMA if interrupt.kind == "question" else _DECISION_SCHEMA,
        expires_at=interrupt.expires_at.isoformat(timespec="milliseconds"),
        subagent_run_id=None if interrupt.asking_session_id == interrupt.session_id else interrupt.asking_session_id,
        metadata={name: value for name, value in details.items() if value is not None},
    )


def read_answer(entry: ag.ResumeEntry, asked: Interrupt) -> Answer:
    """Raises `InvalidRequest` for a payload that says nothing clearly."""
    if entry.status == "cancelled":
        return Answer(approved=False)
    if asked.kind == "question":
        return _read_reply(as_json(entry.payload), asked)
    try:
        decision = ApprovalPayload.model_validate(as_json(entry.payload))
    except ValidationError as error:
        wanted = f'resume: The {asked.kind} {asked.id} needs a payload like {{"approved": true}}, and is still open.'
        problem = invalid_body(error)
        raise InvalidRequest(f"{wanted} {problem}" if problem.field else wanted) from None
    return Answer(
        approved=decision.approved,
        arguments=decision.edited_args if decision.approved else None,
        note=decision.reason,
        for_session=decision.for_session,
    )


def _read_reply(payload: object, asked: Interrupt) -> Answer:
    match payload:
        case {"approved": False}:
            return Answer(approved=False)
        case _ if isinstance(as_json(payload), str | list):
            payload = {"value": payload}
        case _:
            pass
    try:
        return Answer(approved=True, value=QuestionPayload.model_validate(payload).value)
    except ValidationError:
        wanted = f'resume: The question {asked.id} needs a payload like {{"value": "the reply"}}, and is still open.'
        raise InvalidRequest(wanted) from None


_Said = list[tuple[Message, str | None]]
"""Messages, each with the session of the member or subagent that wrote it."""


@dataclass(frozen=True, slots=True)
class AguiThread:
    service: PoolService
    caller: Caller
    session: Session

    async def messages(self) -> list[ag.Message]:
        """The transcript, with what members and subagents said. A turn that failed has the error on its last one."""
        line = await self.service.runs.unfinished(self.caller, self.session.id)
        history = await self._history()
        run_ids = {*(message.run_id for message in history.messages), *(run.id for run in line)}
        said = await self._with_members(self.session.id, [(message, None) for message in history.messages], run_ids)
        written = [(shown, message.run_id) for message, subagent in said for shown in write_message(message, subagent)]
        last = {run_id: shown for shown, run_id in written if shown.subagent_run_id is None}
        for run_id, failure in history.failures.items():
            if shown := last.get(run_id):
                shown.metadata = {**(shown.metadata or {}), "error": as_json(failure)}
        return [shown for shown, _ in written]

    async def failure(self) -> Failure | None:
        """Why the last turn failed, if it did."""
        if self.session.rewound_to:
            history = await self._history()
            return history.failures.get(history.messages[-1].run_id or "") if history.messages else None
        run = await current_run(self.service.runs, self.caller, self.session.id)
        return run.error if run else None

    async def interrupts(self) -> list[ag.Interrupt]:
        line = await self.service.runs.unfinished(self.caller, self.session.id)
        return [write_interrupt(interrupt) for run in line for interrupt in run.interrupts]

    async def is_waiting(self) -> bool:
        return bool((await self.service.runs.open_interrupts(self.caller, session_id=self.session.id, limit=1)).items)

    async def lacks_message_of(self, request: RunRequest) -> bool:
        """Whether the user has said something since the session last heard from them."""
        stored = await self.service.sessions.messages(self.caller, self.session.id)
        known = {message.id: _as_sent(message) for message in stored}
        last = next((_as_sent(message) for message in reversed(stored) if message.role == "user"), None)
        return any(m.role == "user" and _as_sent(m) not in (known.get(m.id), last) for m in request.latest)

    async def resume(self, entries: Sequence[ag.ResumeEntry], request: RunRequest) -> tuple[Run, Cursor | None] | None:
        """Take the answers. Return their run and where to follow it from, or None if the client has moved on.

        Raises:
            NotFound, InvalidRequest: None of the answers was taken.
        """
        asked, answers = await self._read(entries)
        if await self.lacks_message_of(request):
            if any(answer.approved for answer in answers.values()):
                raise InvalidRequest("resume: Send the answers first, and the new message in the next run.")
            return None
        if not answers:  # someone else was quicker, so this client catches up with the whole run
            return (await self.service.runs.get(self.caller, asked[-1].run_id), None) if asked else None
        if request.options.state is not None:
            await self.service.sessions.update(self.caller, self.session.id, state=request.options.state)
        run, after, _ = await settle(self.service.runs, self.caller, answers)
        return run, after

    async def _read(self, entries: Sequence[ag.ResumeEntry]) -> tuple[list[Interrupt], dict[str, Answer]]:
        """The interrupts that the entries name, and the answers to those that are open."""
        asked: dict[str, Interrupt] = {}
        answers: dict[str, Answer] = {}
        for entry in entries:
            if entry.interrupt_id in asked:
                raise InvalidRequest(f"resume: {entry.interrupt_id} is answered twice.")
            if (interrupt := await self._interrupt(entry.interrupt_id)) is None:
                require_cancelled(entry)
                continue
            asked[interrupt.id] = interrupt
            if interrupt.is_open:
                answers[interrupt.id] = read_answer(entry, interrupt)
        return list(asked.values()), answers

    async def _interrupt(self, interrupt_id: str) -> Interrupt | None:
        try:
            interrupt = await self.service.runs.interrupt(self.caller, interrupt_id)
        except NotFound:
            return None
        return interrupt if interrupt.session_id == self.session.id else None

    async def _history(self) -> SessionHistory:
        return await self.service.sessions.history(self.caller, self.session.id)

    async def _with_members(self, session_id: str, own: _Said, run_ids: Collection[str | None]) -> _Said:
        """Only those of these runs, since the members of a turn that was undone keep their sessions."""
        below: list[_Said] = []
        for child in (await self.service.sessions.lineage(self.caller, session_id)).children:
            if child.metadata.get("run_id", "") in run_ids:
                stored = await self.service.sessions.messages(self.caller, child.id)
                said: _Said = [(message, child.id) for message in stored if message.role != "user"]
                below.append(await self._with_members(child.id, said, run_ids))
        return list(heapq.merge(own, *below, key=lambda entry: entry[0].created_at))


def _as_sent(message: Message) -> list[Part | str]:
    """A linked file goes by its URL, since the stored one may have been fetched."""
    return [part.url or part if isinstance(part, File) else part for part in message.parts]


def require_cancelled(unknown: ag.ResumeEntry) -> None:
    """A client starts no run until it has addressed its interrupts, so it may cancel one that is gone."""
    if unknown.status != "cancelled":
        raise NotFound(f"This thread has no interrupt {unknown.interrupt_id!r}. Cancel it to go on.")
