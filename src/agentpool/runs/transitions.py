"""The changes to a run's state, except those that its execution makes. Each is one transaction.

Every writer to a run's log first starts a new epoch. That also fences off an earlier owner that was wrongly taken
for dead.
"""

from __future__ import annotations

import hashlib
import json
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sqlalchemy import Connection

from agentpool.errors import Conflict, Failure, Forbidden, IdempotencyConflict, InvalidRequest, NotFound
from agentpool.events import (
    Event,
    InterruptClosed,
    MessageFinished,
    MessageRetracted,
    ReasoningDelta,
    RunCancelled,
    RunFailed,
    RunWaiting,
    TextDelta,
    ToolCallFinished,
)
from agentpool.ids import is_session_id, new_id
from agentpool.interrupts import Answer, Interrupt, InterruptStatus
from agentpool.messages import Message, ToolResult, as_json, now
from agentpool.nodes.settings import PromptVersions
from agentpool.records import AUTHOR, Run, Session, epoch_start
from agentpool.requests import Caller, RunRequest
from agentpool.runs import segments
from agentpool.runs.limits import RunCapacity
from agentpool.runs.segments import RunSegment
from agentpool.runs.sessions import commit_rewind
from agentpool.runs.waiting import OtherRuns
from agentpool.store import (
    balances,
    grants,
    interrupts,
    locks,
    logs,
    memories,
    processes,
    runs,
    sessions,
    steering,
    transcripts,
    user_data,
)
from agentpool.store.database import announce, record_run_end
from agentpool.store.journal import Journal, JournalKey
from agentpool.store.logs import RunChanges
from agentpool.store.transcripts import MessageTail

MAX_RECOVERIES = 5

CRASHED = Failure("interrupted", "The server stopped before the run was finished.")
KEPT_CRASHING = Failure("interrupted", f"The server stopped {MAX_RECOVERIES + 1} times during this run.")


@dataclass(frozen=True, slots=True)
class RunClaim:
    """A run that this process now owns, with all that is needed to execute it."""

    run: Run
    request: RunRequest
    session: Session
    history: MessageTail
    resumed: bool = False
    """An earlier owner has already written to the run's log."""
    journal: Journal = field(default_factory=Journal)
    answers: dict[str, Answer] = field(default_factory=dict[str, Answer])
    retractions: tuple[MessageRetracted, ...] = ()
    """A retraction for each message that an earlier owner began and did not finish."""
    others: OtherRuns = field(default_factory=OtherRuns)
    steering: Sequence[Message] = ()
    """The steering messages that the run has yet to take."""


def submit(
    connection: Connection, request: RunRequest, capacity: RunCapacity, versions: PromptVersions | None = None
) -> RunClaim | Run:
    """Store a new run, and claim it at once if its session is idle and the limits allow it."""
    locks.skip_fallback(connection)
    key, fingerprint = _idempotency(request)
    if key and (earlier := runs.by_key(connection, key)):
        run, earlier_fingerprint = earlier
        if earlier_fingerprint != fingerprint:
            raise IdempotencyConflict("This idempotency key was already used for a different request.")
        return run
    balances.check_unspent(connection, balances.accounts_of(capacity.limits.budgets, request.caller))
    session = sessions.find(connection, request.caller, request.session) if request.session else None
    prompt = request.prompt
    title = (session and session.title) or default_title(prompt)
    if session is None and request.session and is_session_id(request.session):  # deleted, and not a new alias
        raise NotFound(f"There is no session {request.session!r}. It may have been deleted.")
    if session is None:
        session = sessions.create(connection, request.caller, alias=request.session, node=request.node, title=title)
        ahead, is_busy, transcript = [], False, MessageTail([])
    else:
        ahead = _reject_waiting_runs(connection, session, request.caller)
        is_busy = any(run.status != "waiting" for run in ahead)
        commit_rewind(connection, session)
        sessions.update(
            connection, session.id, node=request.node, **({"title": title} if title != session.title else {})
        )
        transcript = MessageTail([]) if is_busy else transcripts.tail(connection, session.id, [run.id for run in ahead])
    if request.shared:
        memories.mark_shared(connection, session.id)
    if request.caller.participant_in == session.id and request.caller.user != session.user:
        user_data.record_participant(connection, session.id, request.caller.user)
    if queued := is_busy or not capacity.admits(connection, session):
        capacity.check_queue(connection, session, ahead)
    run = Run(
        id=new_id("run"),
        session_id=session.id,
        node=request.node,
        status="queued" if queued else "running",
        origin=request.origin,
        prompt=prompt,
        metadata=request.metadata | ({} if session.user == request.caller.user else {AUTHOR: request.caller.user}),
        detached=request.detached,
        prompt_version=request.options.prompt_version
        or (versions and versions.choose(connection, session.id, request.node)),
        created_at=now(),
        started_at=None if queued else now(),
        epoch=0 if queued else 1,
        process_id=capacity.process_id,
    )
    runs.insert(connection, run, request, key, fingerprint)
    if queued:
        return run
    return RunClaim(run, request, session, transcript, others=OtherRuns.load(connection, session, ahead, run.id))


def claim(connection: Connection, session_id: str, capacity: RunCapacity) -> RunClaim | None:
    """Claim the session's next run, if it is queued with this process and the limits allow it."""
    session = sessions.by_id(connection, session_id)
    if not session or not (run := runs.next_to_start(connection, session_id)):
        return None
    if run.process_id != capacity.process_id or not capacity.admits(connection, session):
        return None
    run = replace(run, status="running", epoch=run.epoch + 1, started_at=run.started_at or now())
    runs.update(connection, run.id, status=run.status, epoch=run.epoch, started_at=run.started_at)
    announce(connection, session_id)
    resumed, retractions = _inspect_log(connection, run.id)
    others = OtherRuns.load(connection, session, runs.unfinished_in_session(connection, session_id), run.id)
    return RunClaim(
        run,
        runs.request_of(connection, run.id),
        session,
        transcripts.tail(connection, session_id, [*others.paused, run.id] if resumed else [*others.paused]),
        resumed,
        Journal.load(connection, run.id),
        {asked.key: asked.answer for asked in interrupts.of_run(connection, run.id) if asked.answer},
        retractions,
        others,
        steering.pending(connection, run.id),
    )


def answer(connection: Connection, caller: Caller, answers: Mapping[str, Answer], process_id: str) -> RunSegment:
    """Like `decide`, for a caller who may see the run. Returns the segment that follows."""
    before = decide(connection, caller, answers, process_id)
    return segments.load_after(connection, caller, before.interrupts[0], before.position)


def answer_open(connection: Connection, caller: Caller, answers: Mapping[str, Answer], process_id: str) -> RunSegment:
    """Like `answer`, but skips the interrupts that have closed."""
    asked = [interrupts.get(connection, caller, interrupt_id) for interrupt_id in answers]
    timely = {interrupt.id: answers[interrupt.id] for interrupt in asked if interrupt.is_open}
    if timely:
        segment = answer(connection, caller, timely, process_id)
    else:
        closed = [interrupt for interrupt in interrupts.of_run(connection, asked[-1].run_id) if not interrupt.is_open]
        segment = segments.load_after(connection, caller, closed[-1])
    return replace(segment, late=[interrupt for interrupt in asked if interrupt.id not in timely])


def decide(connection: Connection, caller: Caller, answers: Mapping[str, Answer], process_id: str) -> Run:
    """Store the answers to interrupts of one run, all or none. Returns the run as it was before."""
    closed: list[Interrupt] = []
    for interrupt_id, answer in answers.items():
        asked = interrupts.get(connection, caller, interrupt_id)
        if not asked.is_open:
            status = "expired" if asked.status == "open" else asked.status
            raise Conflict(f"The {asked.kind} {asked.id} is no longer open: it was {status}.")
        if reason := why_forbidden(_as_answerer(connection, caller, asked), asked):
            raise Forbidden(reason)
        if asked.kind == "question" and answer.approved and answer.value in (None, "", []):
            raise InvalidRequest(f"The question {asked.id} needs a value as its answer, unless it is dismissed.")
        closed.append(_closed(asked, "approved" if answer.approved else "rejected", answer, caller.user))
    if len({interrupt.run_id for interrupt in closed}) != 1:
        raise InvalidRequest("Give at least one answer, and all for the same run.")
    run = runs.by_id(connection, closed[0].run_id)
    assert run is not None
    approved = [interrupt for interrupt in closed if interrupt.kind == "approval" and interrupt.status == "approved"]
    if granting := [interrupt for interrupt in approved if interrupt.grant and answers[interrupt.id].for_session]:
        grants.add(connection, caller, run.session_id, granting)
        covered = [i for i in run.interrupts if i.id not in answers and any(i.grant == g.grant for g in granting)]
        closed += [_closed(interrupt, "approved", Answer(approved=True), caller.user) for interrupt in covered]
    _close_and_resume(connection, run, closed, process_id, caller)
    return run


def expire(connection: Connection, run_id: str, process_id: str) -> None:
    """Reject a run's overdue interrupts."""
    if (run := runs.by_id(connection, run_id)) and (overdue := [i for i in run.interrupts if i.expires_at <= now()]):
        unanswered = Answer(approved=False, note="No one answered in time.")
        expired = [_closed(interrupt, "expired", unanswered) for interrupt in overdue]
        _close_and_resume(connection, run, expired, process_id)


def cancel(connection: Connection, run_id: str, *, only_bound: bool = False) -> Run | None:
    """Cancel a run, or ask its owner to if it is running. `only_bound` spares detached and waiting runs."""
    run = runs.by_id(connection, run_id)
    if run is None or run.ended_at or (only_bound and (run.detached or run.status == "waiting")):
        return run
    if run.status == "running" and run.process_id in processes.live_ids(connection):
        runs.update(connection, run.id, cancel_requested=True)
    else:
        _end(connection, run, None, "cancelled", "The run was cancelled.")
    return runs.by_id(connection, run_id)


def cancel_if_requested(connection: Connection, run_id: str) -> None:
    """Cancel a waiting run whose cancellation was requested just as it began to wait."""
    if (run := runs.by_id(connection, run_id)) and run.cancel_requested and run.status == "waiting":
        cancel(connection, run_id)


def fail(connection: Connection, known: Run, failure: Failure) -> None:
    """Fail a run on behalf of its owner, unless it has been claimed again since."""
    if (run := runs.by_id(connection, known.id)) and run.epoch == known.epoch and not run.ended_at:
        _end(connection, run, failure)


def abandon(connection: Connection, run_id: str, failure: Failure) -> None:
    """Fail a waiting run whose answer could no longer be used. Its interrupts close with the failure's message."""
    if (run := runs.by_id(connection, run_id)) and run.status == "waiting":
        _end(connection, run, failure, reason=failure.message)


def recover(connection: Connection, run_id: str, process_id: str | None) -> None:
    """Queue a dead process's run with `process_id`, or with no process. A run that cannot resume is ended."""
    run = runs.by_id(connection, run_id)
    if not run or run.status not in ("queued", "running") or run.process_id in processes.live_ids(connection):
        return
    if run.cancel_requested:
        _end(connection, run, None)
    elif not run.detached:
        _end(connection, run, CRASHED)
    elif run.status == "queued":
        runs.update(connection, run.id, process_id=process_id)
    elif run.recoveries >= MAX_RECOVERIES:  # this run may be what crashes the process
        _end(connection, run, KEPT_CRASHING)
    else:
        epoch, recoveries = run.epoch + 1, run.recoveries + 1
        runs.update(connection, run.id, status="queued", process_id=process_id, epoch=epoch, recoveries=recoveries)


def why_forbidden(caller: Caller, asked: Interrupt) -> str | None:
    """Why this caller may not answer an interrupt that they can see, or None if they may."""
    if asked.is_for(caller):
        return None
    if asked.approver_role and asked.approver_role not in caller.roles:
        return f"The {asked.kind} {asked.id} waits for {asked.approver}."
    if caller.participant_in and caller.can_approve:
        return f"The {asked.kind} {asked.id} waits for {asked.requested_by}."
    return f"The {asked.kind} {asked.id} waits for someone who may approve; this credential may not."


def default_title(prompt: str) -> str | None:
    """The title that a session without one gets from a run's prompt."""
    title = " ".join(prompt[:200].split())
    if len(title) <= 80:
        return title or None
    words = textwrap.shorten(title, 80, placeholder="…")
    return words if len(words) > 40 else f"{title[:79]}…"  # an address, or a script without spaces


def ending_values(status: str) -> dict[str, Any]:
    """The values that a run's row gets when the run ends."""
    return {"status": status, "ended_at": now(), "request": None}


def _as_answerer(connection: Connection, caller: Caller, asked: Interrupt) -> Caller:
    """The caller as they count for this interrupt. In a participant's run, the session's owner is a participant."""
    if caller.is_admin or caller.user == asked.requested_by:
        return caller
    return replace(
        caller, participant_in=caller.participant_in or runs.request_of(connection, asked.run_id).caller.participant_in
    )


def _reject_waiting_runs(connection: Connection, session: Session, caller: Caller) -> list[Run]:
    """Reject what the sender of a new message could have answered. Returns the session's runs that are unfinished.

    A run that waited only for such answers ends. One that also waits for someone else goes on waiting.
    """
    if session.parent_id:
        raise InvalidRequest(f"{session.id} belongs to a member or subagent. Fork it, or write to {session.parent_id}.")
    reason, unfinished = "The user sent another message instead.", list[Run]()
    for run in runs.unfinished_in_session(connection, session.id):
        asked = interrupts.open_in_run(connection, run.id) if run.status == "waiting" else ()
        own = [interrupt for interrupt in asked if interrupt.is_for(_as_answerer(connection, caller, interrupt))]
        if own and len(own) == len(asked):
            _end(connection, run, None, "rejected", reason, caller)
            continue
        if own:
            rejected = [_closed(i, "rejected", Answer(approved=False, note=reason), caller.user) for i in own]
            _close_and_resume(connection, run, rejected, run.process_id or "", caller)
        unfinished.append(run)
    return unfinished


def _inspect_log(connection: Connection, run_id: str) -> tuple[bool, tuple[MessageRetracted, ...]]:
    """Whether the run's log has events, and a retraction for each message in it that is unfinished."""
    position = 0
    unfinished: dict[str, str] = {}
    while batch := logs.read(connection, run_id, position):
        position = batch[-1][0]
        for _, event in batch:
            if isinstance(event, TextDelta | ReasoningDelta):
                unfinished[event.message_id] = event.session_id
            elif isinstance(event, MessageFinished | MessageRetracted):
                unfinished.pop(event.message_id, None)
    return position > 0, tuple(MessageRetracted(session, message) for message, session in unfinished.items())


def _close_and_resume(
    connection: Connection, run: Run, closed: Sequence[Interrupt], process_id: str, by: Caller | None = None
) -> None:
    """Close these interrupts, and queue the run again if none is left open."""
    changes = _open_epoch(connection, run, closed, by)
    if still_open := interrupts.open_in_run(connection, run.id):
        _write(connection, changes, RunWaiting(run.session_id, run.id, still_open, run.usage))
        return
    # The process that began the run may hold its caller's connection, so the run resumes there if possible.
    owner = run.process_id if run.process_id in processes.live_ids(connection) else process_id
    changes.run.update(status="queued", detached=True, process_id=owner)
    _write(connection, changes)


def _end(
    connection: Connection,
    run: Run,
    failure: Failure | None,
    status: InterruptStatus = "cancelled",
    reason: str = "The run ended.",
    by: Caller | None = None,
) -> None:
    """Fail a run or, without a `failure`, cancel it. Its open interrupts close with `status` and `reason`."""
    refusal, user = Answer(approved=False, note=reason), by.user if by else None
    closed = [_closed(interrupt, status, refusal, user) for interrupt in interrupts.open_in_run(connection, run.id)]
    changes = _open_epoch(connection, run, closed, by)
    for asked in _unstarted_calls(connection, run) if run.status == "waiting" else ():
        if asked.call_id and asked.tool:  # later turns must see that these calls did not run
            answer = asked.answer if asked.answer and not asked.answer.approved else refusal
            result = ToolResult(asked.call_id, asked.tool, answer.refusal, "rejected")
            message = Message("tool", (result,), run_id=run.id, node=asked.node)
            changes.messages.append((asked.asking_session_id, message))
            if asked.asking_session_id == run.session_id:  # a paused child session emits no more events
                changes.events.append(ToolCallFinished(run.session_id, message.id, result))
    changes.run.update(ending_values("failed" if failure else "cancelled"), error=failure)
    ending = RunFailed(run.session_id, run.id, failure) if failure else RunCancelled(run.session_id, run.id)
    _write(connection, changes, ending)
    steering.move_to_transcript(connection, run.id, run.session_id)
    record_run_end(connection, run.node, "failed" if failure else "cancelled")


def _unstarted_calls(connection: Connection, run: Run) -> list[Interrupt]:
    """A waiting run's interrupts, answered or not, whose tool calls have not started."""
    asked = interrupts.of_run(connection, run.id)
    journal = Journal.load(connection, run.id)
    written = (transcripts.load(connection, session_id, run.id) for session_id in {i.asking_session_id for i in asked})
    finished = {result.call_id for messages in written for message in messages for result in message.results}

    def has_started(interrupt: Interrupt) -> bool:
        """An approved call may have started, and then be waiting for a subagent or for its own question."""
        if interrupt.kind != "approval" or interrupt.status != "approved" or not interrupt.call_id:
            return False
        return journal.at(JournalKey.parse(interrupt.key).path).has_started(interrupt.call_id)

    return list({i.call_id: i for i in asked if i.call_id not in finished and not has_started(i)}.values())


def _open_epoch(connection: Connection, run: Run, closed: Sequence[Interrupt], by: Caller | None) -> RunChanges:
    """Close these interrupts, and begin the changes of a new epoch with their events."""
    for interrupt in closed:
        interrupts.close(connection, interrupt, by)
    events: list[Event] = [InterruptClosed(run.session_id, interrupt) for interrupt in closed]
    return RunChanges(run.id, run.session_id, run.epoch + 1, events=events)


def _write(connection: Connection, changes: RunChanges, *last: Event) -> None:
    changes.events.extend(last)
    changes.position = epoch_start(changes.epoch) + len(changes.events)
    changes.run.update(epoch=changes.epoch, position=changes.position)
    logs.write(connection, changes)


def _closed(asked: Interrupt, status: InterruptStatus, answer: Answer, user: str | None = None) -> Interrupt:
    return replace(asked, status=status, answer=answer, answered_by=user, answered_at=now())


def _idempotency(request: RunRequest) -> tuple[str, str] | tuple[None, None]:
    """The idempotency key, scoped to the caller, and the fingerprint that a repeated request must match."""
    if request.idempotency_key is None:
        return None, None
    caller = request.caller
    parts = [message.parts for message in request.messages]
    content = [request.node, request.session, parts, request.data, request.options]
    content += filter(None, [request.replace_from])
    return _digest([caller.workspace, caller.user, request.idempotency_key]), _digest(content)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(as_json(value), sort_keys=True).encode()).hexdigest()
