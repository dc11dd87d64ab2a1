"""Every change to a run that is not made by its working owner. Each function is one transaction.

Whoever writes to a run's log first takes the run, by starting a new epoch. That also shuts out an old owner that
was only thought to be dead.

Who may answer an interrupt that they can see.
"""

from __future__ import annotations

import hashlib
import json
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from agentpool.errors import Conflict, Failure, Forbidden, IdempotencyConflict, InvalidRequest
from agentpool.events import Event, InterruptClosed, RunCancelled, RunFailed, RunWaiting, ToolCallFinished
from agentpool.ids import new_id
from agentpool.interrupts import Answer, Interrupt, InterruptStatus
from agentpool.messages import Message, ToolResult, as_json, now
from agentpool.nodes.prompt_versions import PromptVersions
from agentpool.records import Run, Session, epoch_start
from agentpool.requests import Caller, RunRequest
from agentpool.runs import history, segments
from agentpool.runs.claims import RunCapacity, RunClaim
from agentpool.runs.segments import RunSegment
from agentpool.store import interrupts, logs, processes, runs, sessions, transcripts
from agentpool.store.database import note_ending
from agentpool.store.journal import Journal, JournalKey
from agentpool.store.logs import RunChanges


def objection_to(caller: Caller, asked: Interrupt) -> str | None:
    """Why this is not the caller's to answer, or None if it is. A client that asks a person checks this first."""
    if asked.kind == "question":
        return None
    if asked.approver_role and asked.approver_role not in caller.roles:
        return f"The {asked.kind} {asked.id} waits for someone with the role {asked.approver_role!r}."
    if not caller.can_approve:
        return f"The {asked.kind} {asked.id} waits for someone who may approve; this credential may not."
    return None


MAX_RECOVERIES = 5

CRASHED = Failure("interrupted", "The server stopped before the run was finished.")
KEPT_CRASHING = Failure("interrupted", f"The server stopped {MAX_RECOVERIES + 1} times during this run.")


def submit(
    connection: Connection, request: RunRequest, room: RunCapacity, versions: PromptVersions | None = None
) -> RunClaim | Run:
    """Store a new run. In a session that is idle it is claimed at once, if there is room."""
    key, fingerprint = _identity(request)
    if key and (earlier := runs.by_key(connection, key)):
        if earlier[1] != fingerprint:
            raise IdempotencyConflict("This idempotency key was already used for a different request.")
        return earlier[0]
    session = sessions.find(connection, request.caller, request.session) if request.session else None
    title = textwrap.shorten(request.prompt[:200], 80, placeholder="…") or None
    if session is None:
        session = sessions.create(connection, request.caller, alias=request.session, node=request.node, title=title)
        line, transcript = [], []
    else:
        line = _make_way(connection, session, request.caller)
        history.go_on(connection, session)
        sessions.update(connection, session.id, node=request.node, title=session.title or title)
        transcript = [] if line else transcripts.load(connection, session.id)
    if queued := bool(line) or not room.admits(connection, session):
        room.check_queue(connection, session, line)
    run = Run(
        id=new_id("run"),
        session_id=session.id,
        node=request.node,
        status="queued" if queued else "running",
        origin=request.origin,
        prompt=request.prompt,
        metadata=request.metadata,
        detached=request.detached,
        prompt_version=request.options.prompt_version
        or (versions and versions.choose(connection, session.id, request.node)),
        created_at=now(),
        started_at=None if queued else now(),
        epoch=0 if queued else 1,
        process_id=room.process_id,
    )
    runs.insert(connection, run, request, key, fingerprint)
    return run if queued else RunClaim(run, request, session, transcript)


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
    """Consume the answers to interrupts of one run, all or none. Return the run as it was."""
    closed: list[Interrupt] = []
    for interrupt_id, given in answers.items():
        asked = interrupts.get(connection, caller, interrupt_id)
        if asked.status != "open" or asked.expires_at <= now():
            status = "expired" if asked.status == "open" else asked.status
            raise Conflict(f"The {asked.kind} {asked.id} is no longer open: it was {status}.")
        if objection := objection_to(caller, asked):
            raise Forbidden(objection)
        if asked.kind == "question" and given.approved and given.value in (None, "", []):
            raise InvalidRequest(f"The question {asked.id} needs a value as its answer, unless it is dismissed.")
        closed.append(_closed(asked, "approved" if given.approved else "rejected", given, caller.user))
    if len({interrupt.run_id for interrupt in closed}) != 1:
        raise InvalidRequest("Give at least one answer, and all for the same run.")
    run = runs.by_id(connection, closed[0].run_id)
    assert run is not None
    if grants := {
        i.grant for i in closed if i.kind == "approval" and i.status == "approved" and answers[i.id].for_session
    }:
        session = sessions.by_id(connection, run.session_id)
        assert session is not None
        sessions.update(connection, session.id, grants=tuple(sorted({*session.grants, *grants})))
        covered = [i for i in run.interrupts if i.id not in answers and i.kind == "approval" and i.grant in grants]
        closed += [_closed(interrupt, "approved", Answer(approved=True), caller.user) for interrupt in covered]
    _go_on(connection, run, closed, process_id)
    return run


def expire(connection: Connection, run_id: str, process_id: str) -> None:
    """Reject the interrupts that no one answered in time."""
    if (run := runs.by_id(connection, run_id)) and (overdue := [i for i in run.interrupts if i.expires_at <= now()]):
        unanswered = Answer(approved=False, note="No one answered in time.")
        _go_on(connection, run, [_closed(interrupt, "expired", unanswered) for interrupt in overdue], process_id)


def cancel(connection: Connection, run_id: str, *, only_bound: bool = False) -> Run | None:
    """End a run that stands still, or ask the owner of a running one to. `only_bound` is for a caller that left."""
    run = runs.by_id(connection, run_id)
    if run is None or run.ended_at or (only_bound and (run.detached or run.status == "waiting")):
        return run
    if run.status == "running" and run.process_id in processes.living(connection):
        runs.update(connection, run.id, cancel_requested=True)
    else:
        _end(connection, run, None, "cancelled", "The run was cancelled.")
    return runs.by_id(connection, run_id)


def honour_cancel(connection: Connection, run_id: str) -> None:
    """End a run that was asked to stop just as it began to wait."""
    if (run := runs.by_id(connection, run_id)) and run.cancel_requested and run.status == "waiting":
        cancel(connection, run_id)


def fail(connection: Connection, known: Run, failure: Failure) -> None:
    """End a run that its owner cannot, unless someone has taken it since."""
    if (run := runs.by_id(connection, known.id)) and run.epoch == known.epoch and not run.ended_at:
        _end(connection, run, failure)


def abandon(connection: Connection, run_id: str, failure: Failure) -> None:
    """Fail a run that waits for an answer which no one could use. Its interrupts close with the reason."""
    if (run := runs.by_id(connection, run_id)) and run.status == "waiting":
        _end(connection, run, failure, reason=failure.message)


def recover(connection: Connection, run_id: str, process_id: str | None) -> None:
    """Queue a run whose process died with another, or with none yet. End it if it cannot go on without its caller."""
    run = runs.by_id(connection, run_id)
    if not run or run.status not in ("queued", "running") or run.process_id in processes.living(connection):
        return
    if run.cancel_requested:
        _end(connection, run, None)
    elif not run.detached:
        _end(connection, run, CRASHED)
    elif run.status == "queued":
        runs.update(connection, run.id, process_id=process_id)
    elif run.recoveries >= MAX_RECOVERIES:  # it may be this run that kills the process
        _end(connection, run, KEPT_CRASHING)
    else:
        taken = {"epoch": run.epoch + 1, "recoveries": run.recoveries + 1}
        runs.update(connection, run.id, status="queued", process_id=process_id, **taken)


def ended(status: str) -> dict[str, Any]:
    """The values that every ending gives a run's row."""
    return {"status": status, "ended_at": now(), "request": None}


def _make_way(connection: Connection, session: Session, caller: Caller) -> list[Run]:
    """Reject what the session waits for, since its user has moved on. Return the runs that are still ahead."""
    if session.parent_id:
        raise InvalidRequest(f"{session.id} belongs to a member or subagent. Fork it, or write to {session.parent_id}.")
    line = runs.line_of(connection, session.id)
    if line and line[0].status == "waiting":
        _end(connection, line.pop(0), None, "rejected", "The user sent another message instead.", caller.user)
    return line


def _go_on(connection: Connection, run: Run, closed: Sequence[Interrupt], process_id: str) -> None:
    changes = _take(connection, run, closed)
    if still_open := interrupts.open_in(connection, run.id):
        _append(connection, changes, RunWaiting(run.session_id, run.id, still_open, run.usage))
        return
    # The process that began the run may hold its caller's connection, so it goes on there if it can.
    home = run.process_id if run.process_id in processes.living(connection) else process_id
    changes.run.update(status="queued", detached=True, process_id=home)
    _append(connection, changes)


def _end(
    connection: Connection,
    run: Run,
    failure: Failure | None,
    status: InterruptStatus = "cancelled",
    reason: str = "The run ended.",
    user: str | None = None,
) -> None:
    """Fail or cancel a run from outside. Its open interrupts get `status`, for `reason`."""
    refusal = Answer(approved=False, note=reason)
    closed = [_closed(interrupt, status, refusal, user) for interrupt in interrupts.open_in(connection, run.id)]
    changes = _take(connection, run, closed)
    for asked in _held_back(connection, run) if run.status == "waiting" else ():
        if asked.call_id and asked.tool:  # later turns are told that these calls did not run
            given = asked.answer if asked.answer and not asked.answer.approved else refusal
            result = ToolResult(asked.call_id, asked.tool, given.refusal, "rejected")
            message = Message("tool", (result,), run_id=run.id, node=asked.node)
            changes.messages.append((asked.asking_session_id, message))
            if asked.asking_session_id == run.session_id:  # a paused child says nothing more
                changes.events.append(ToolCallFinished(run.session_id, message.id, result))
    changes.run.update(ended("failed" if failure else "cancelled"), error=failure)
    ending = RunFailed(run.session_id, run.id, failure) if failure else RunCancelled(run.session_id, run.id)
    _append(connection, changes, ending)
    note_ending(connection, run.node, "failed" if failure else "cancelled")


def _held_back(connection: Connection, run: Run) -> list[Interrupt]:
    """What a waiting run has asked about calls that it has not got past, whether answered or not."""
    asked = interrupts.of_run(connection, run.id)
    journal = Journal.load(connection, run.id)
    written = (transcripts.load(connection, session_id, run.id) for session_id in {i.asking_session_id for i in asked})
    finished = {result.call_id for messages in written for message in messages for result in message.results}
    # An approved call may have begun, and be waiting for a delegate or a question of its own.
    approved = {i.id: JournalKey.parse(i.key) for i in asked if i.status == "approved"}
    begun = {id for id, key in approved.items() if journal.at(key.path).has_started(key.name)}
    return list({i.call_id: i for i in asked if i.call_id not in finished and i.id not in begun}.values())


def _take(connection: Connection, run: Run, closed: Sequence[Interrupt]) -> RunChanges:
    for interrupt in closed:
        interrupts.close(connection, interrupt)
    events: list[Event] = [InterruptClosed(run.session_id, interrupt) for interrupt in closed]
    return RunChanges(run.id, run.session_id, run.epoch + 1, events=events)


def _append(connection: Connection, changes: RunChanges, *last: Event) -> None:
    changes.events.extend(last)
    changes.position = epoch_start(changes.epoch) + len(changes.events)
    changes.run.update(epoch=changes.epoch, position=changes.position)
    logs.write(connection, changes)


def _closed(asked: Interrupt, status: InterruptStatus, given: Answer, user: str | None = None) -> Interrupt:
    return replace(asked, status=status, answer=given, answered_by=user)


def _identity(request: RunRequest) -> tuple[str, str] | tuple[None, None]:
    """A key that is the caller's own, and what a repeat of the request must match."""
    if request.idempotency_key is None:
        return None, None
    caller = request.caller
    said = [message.parts for message in request.messages]
    content = [request.node, request.session, said, request.data, request.options]
    return _digest([caller.workspace, caller.user, request.idempotency_key]), _digest(content)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(as_json(value), sort_keys=True).encode()).hexdigest()
