"""Starts or resumes a thread's run, and reports a thread."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ag_ui import core as ag
from starlette.requests import Request
from starlette.responses import Response

from agentpool.errors import Failure, InvalidRequest, NotFound
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import File, Message, Part, as_json
from agentpool.records import Cursor, Run, Session
from agentpool.requests import Caller, RunRequest
from agentpool.service import PoolService
from agentpool_server.protocols.agui.converter import AguiConverter
from agentpool_server.protocols.agui.messages import (
    dump,
    frames,
    read_answer,
    read_request,
    run_started,
    write_interrupt,
    write_message,
    write_outcome,
    write_state,
)
from agentpool_server.shared.chat_approvals import conflict_notice
from agentpool_server.shared.files import MAX_INLINE_SIZE
from agentpool_server.shared.sessions import find_session, interrupt_in, interrupts_to_answer
from agentpool_server.shared.streams import EventStream, finished_stream
from agentpool_server.shared.web import NO_STORE, caller_of, json_response, read_chat_body

_AttributedMessages = list[tuple[Message, str | None]]
"""Messages, each with the session id of the member or subagent that wrote it, or None for the root session."""


@dataclass(frozen=True, slots=True)
class AguiThread:
    """Reads one caller's session in AG-UI's terms, and answers its interrupts."""

    service: PoolService
    caller: Caller
    session: Session

    async def messages(self) -> list[ag.Message]:
        """The transcript, with members' and subagents' messages. The last message of a failed turn has its error."""
        unfinished = await self.service.runs.unfinished(self.caller, self.session.id)
        history = await self.service.sessions.history(self.caller, self.session.id)
        run_ids = {*(message.run_id for message in history.messages), *(run.id for run in unfinished)}
        own = await self.service.files.messages_with_data(self.session.id, history.messages, MAX_INLINE_SIZE)
        stored = await self._merge_children(self.session.id, [(m, None) for m in own], run_ids)
        named = any(message.handoffs for message, _ in stored)
        written = [(shown, m.run_id) for m, subagent in stored for shown in write_message(m, subagent, named=named)]
        last_of_run = {run_id: shown for shown, run_id in written if shown.subagent_run_id is None}
        for run_id, failure in history.failures.items():
            if shown := last_of_run.get(run_id):
                shown.metadata = {**(shown.metadata or {}), "error": as_json(failure)}
        return [shown for shown, _ in written]

    async def last_failure(self) -> Failure | None:
        """Why the last turn failed, if it did."""
        if self.session.rewound_to:
            history = await self.service.sessions.history(self.caller, self.session.id)
            return history.failures.get(history.messages[-1].run_id or "") if history.messages else None
        run = await self.service.runs.current(self.caller, self.session.id)
        return run.error if run else None

    async def interrupts(self) -> list[Interrupt]:
        return await interrupts_to_answer(self.service.runs, self.caller, self.session.id)

    async def is_waiting(self) -> bool:
        return bool((await self.service.runs.open_interrupts(self.caller, session_id=self.session.id, limit=1)).items)

    async def is_new(self, request: RunRequest) -> bool:
        """Whether the request ends with a user message that the session does not have."""
        stored = await self.service.sessions.messages(self.caller, self.session.id)
        by_id = {message.id: _comparable(message) for message in stored}
        # A later run may have answered the last message while an earlier run waits. The same text is then new.
        answered = stored and stored[-1].role == "assistant" and not stored[-1].calls
        last = None if answered else next((_comparable(m) for m in reversed(stored) if m.role == "user"), None)
        return any(m.role == "user" and _comparable(m) not in (by_id.get(m.id), last) for m in request.latest)

    async def resume(
        self, entries: Sequence[ag.ResumeEntry], request: RunRequest
    ) -> tuple[Run, Cursor | None, str] | None:
        """Submit the answers, and return their run, the cursor to follow it from, and a notice of those too late.

        Returns None if there is no run to follow: a new message supersedes it, or the interrupts are unknown.

        Raises:
            NotFound, InvalidRequest: None of the answers was submitted.
        """
        interrupts, answers, late_answers = await self._read_entries(entries)
        late = [interrupt for interrupt in interrupts if interrupt.id in late_answers]
        if await self.is_new(request):
            if any(answer.approved for answer in answers.values()):
                raise InvalidRequest("resume: Send the answers first, and the new message in the next run.")
            return None
        if not interrupts:
            return None
        if not answers:  # someone else answered first, so this client follows the run from its start
            run = await self.service.runs.get(self.caller, interrupts[-1].run_id)
            return run, None, conflict_notice(late, late_answers)
        if request.options.state is not None:
            await self.service.sessions.update(self.caller, self.session.id, state=request.options.state)
        segment = await self.service.runs.answer_open(self.caller, answers)
        notice = conflict_notice([*late, *segment.late], late_answers | answers)
        return segment.run, segment.after if len(segment.late) < len(answers) else None, notice

    async def _read_entries(
        self, entries: Sequence[ag.ResumeEntry]
    ) -> tuple[list[Interrupt], dict[str, Answer], dict[str, Answer]]:
        """The interrupts that the entries name, the answers to those that are open, and the other answers."""
        interrupts: dict[str, Interrupt] = {}
        answers: dict[str, Answer] = {}
        late_answers: dict[str, Answer] = {}
        for entry in entries:
            if entry.interrupt_id in interrupts:
                raise InvalidRequest(f"resume: {entry.interrupt_id} is answered twice.")
            try:
                interrupt = await interrupt_in(self.service.runs, self.caller, self.session.id, entry.interrupt_id)
            except NotFound:
                require_cancelled(entry)
                continue
            interrupts[interrupt.id] = interrupt
            if interrupt.is_open:
                answers[interrupt.id] = read_answer(entry, interrupt)
            else:
                with suppress(InvalidRequest):  # any payload lets a client catch up
                    late_answers[interrupt.id] = read_answer(entry, interrupt)
        return list(interrupts.values()), answers, late_answers

    async def _merge_children(
        self, session_id: str, messages: _AttributedMessages, run_ids: Collection[str | None]
    ) -> _AttributedMessages:
        """Add the messages of child sessions by time. Only those of `run_ids`, since an undone turn keeps its own."""
        children: list[_AttributedMessages] = []
        for child in (await self.service.sessions.lineage(self.caller, session_id)).children:
            if child.metadata.get("run_id", "") in run_ids:
                stored = await self.service.sessions.messages(self.caller, child.id)
                replies: _AttributedMessages = [(message, child.id) for message in stored if message.role != "user"]
                children.append(await self._merge_children(child.id, replies, run_ids))
        return list(heapq.merge(messages, *children, key=lambda entry: entry[0].created_at))


def require_cancelled(entry: ag.ResumeEntry) -> None:
    """Check an entry for an unknown interrupt. Cancelling is allowed, since a client must address it to run again."""
    if entry.status != "cancelled":
        raise NotFound(f"This thread has no interrupt {entry.interrupt_id!r}. Cancel it to go on.")


def _comparable(message: Message) -> list[Part | str]:
    """A message's parts, with a linked file as its URL, since the stored copy may have been fetched."""
    return [part.url or part if isinstance(part, File) else part for part in message.parts]


async def serve_run(service: PoolService, request: Request) -> Response:
    """Resume the thread's waiting run, start a new run, or send a snapshot if the request has nothing new."""
    runner, caller = service.runs, caller_of(request)
    node = service.nodes_for(caller)[request.path_params["name"]]
    body = await read_chat_body(request, ag.RunAgentInput)
    run_request = read_request(body, node.name, caller)
    session = await find_session(service, caller, body.thread_id)
    thread, stored_state = (AguiThread(service, caller, session), session.state) if session else (None, None)
    state = stored_state if run_request.options.state is None else run_request.options.state
    if thread is None:
        for entry in body.resume or ():
            require_cancelled(entry)
    elif body.resume and (resumed := await thread.resume(body.resume, run_request)):
        run, after, notice = resumed
        converter = AguiConverter(body, run, caller, state if after else stored_state, notice)
        return EventStream(runner, run, converter, after=after, owns=False)
    # Repeating the message that started a waiting run must not reject that run's interrupts.
    if not run_request.latest or (thread and await thread.is_waiting() and not await thread.is_new(run_request)):
        return finished_stream(await _snapshot_run(body, thread))
    run = await runner.submit(run_request)
    return EventStream(runner, run, AguiConverter(body, run, caller, state))


async def serve_thread(service: PoolService, request: Request) -> Response:
    caller, thread_id = caller_of(request), request.path_params["thread_id"]
    _ = service.nodes_for(caller)[request.path_params["name"]]  # raises for a node that the caller cannot see
    thread = AguiThread(service, caller, await service.sessions.get(caller, thread_id))
    body = {
        "threadId": thread_id,
        # Read before the messages, so that those contain the tool call of every interrupt.
        "interrupts": [dump(write_interrupt(interrupt)) for interrupt in await thread.interrupts()],
        "messages": [dump(message) for message in await thread.messages()],
        "state": write_state(thread.session.state),
        "error": await thread.last_failure(),
    }
    return json_response(body, NO_STORE)


async def _snapshot_run(body: ag.RunAgentInput, thread: AguiThread | None) -> bytes:
    """A whole AG-UI run that only reports the thread's messages, state and outcome."""
    interrupts = await thread.interrupts() if thread else []
    stored = await thread.messages() if thread else []
    # A snapshot replaces all of the client's messages, and its instructions are not in the transcript.
    kept = [message for message in body.messages if not stored or message.role in ("system", "developer")]
    events: list[ag.BaseEvent] = [run_started(body), ag.MessagesSnapshotEvent(messages=[*kept, *stored])]
    if thread and thread.session.state is not None:
        events.append(ag.StateSnapshotEvent(snapshot=thread.session.state))
    if thread and (failure := await thread.last_failure()):
        return frames(*events, ag.RunErrorEvent(message=failure.message, code=failure.code))
    outcome = write_outcome(interrupts)
    return frames(*events, ag.RunFinishedEvent(thread_id=body.thread_id, run_id=body.run_id, outcome=outcome))
