"""Steering: messages for a run that is under way.

A message is stored, and the first native agent that is about to ask its model takes it. A message that no agent took
keeps the run from completing: `store.logs` queues the run again, and the run's node answers it in a follow-up turn.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import Connection

from agentpool.errors import Conflict, Forbidden, TooManyRequests
from agentpool.events import RunSteered
from agentpool.messages import ChatMessage, Message, now
from agentpool.nodes.node import Turn
from agentpool.records import Run
from agentpool.requests import Caller
from agentpool.runs.limits import RETRY_AFTER
from agentpool.runs.middleware import apply_before_hooks
from agentpool.store import connected_accounts, runs, steering


def accept(
    connection: Connection,
    caller: Caller,
    run_id: str,
    message: Message,
    *,
    key: str | None,
    limit: int,
    needs_hooks: bool,
) -> Run:
    """Store a message for a run, unless one with this `key` was stored before. Raises as `Runner.steer` does."""
    run = runs.get(connection, caller, run_id)
    if key is not None and steering.has_key(connection, run.id, key):
        return run
    if run.ended_at or run.cancel_requested:
        state = f"has already ended as {run.status}" if run.ended_at else "is being cancelled"
        raise Conflict(f"The run {state}. Send the message to its session instead.")
    request = runs.request_of(connection, run.id)
    if request.auxiliary or not request.steerable:
        raise Conflict("This run carries out a command, and takes no messages. Send the message to its session.")
    if not (caller.is_admin or caller.has_rights_of(request.caller)):
        raise Forbidden("The run has roles or agents that this credential lacks, so it may not steer the run.")
    if caller.user != request.caller.user and _may_use_accounts(connection, run, request.caller):
        raise Forbidden("The run can work in its user's connected accounts, so only that user may steer it.")
    if len(steering.pending(connection, run.id)) >= limit:
        raise TooManyRequests("The run has too many messages that it has not read yet.", RETRY_AFTER)
    steering.add(connection, run.id, message, key, needs_hooks=needs_hooks)
    return run


async def take(turn: Turn) -> list[Message]:
    """Move the run's pending messages into the turn's transcript, through the `before` hooks around the turn."""
    run = turn.run
    if not (turn.parent or run.had_steering or turn.transcript.own_messages):  # the run has only just been claimed
        return []
    stored = await run.host.storage.read(steering.pending, turn.run_id)
    messages = [message for message in stored if message.id not in run.steering_ids]
    run.steering_ids.update(message.id for message in messages)  # before any await, as parallel members look too
    checked = [await apply_before_hooks(turn, message) for message in messages]
    return [_deliver(turn, message) for message in checked]


def latest_turn(first: Turn, pending: Sequence[Message]) -> Turn:
    """The root turn to run now: the first, a follow-up that was under way, or a new follow-up for a pending message."""
    journal, messages = first.journal, first.transcript.messages
    if journal.needs_follow_up:
        journal.needs_follow_up = False
        journal.follow_ups = (*(journal.follow_ups or ()), _deliver(first, pending[0]).id)
    if not (input_ids := journal.follow_ups):
        return first
    start = next(index for index, message in enumerate(messages) if message.id == input_ids[-1])
    # A turn recognizes its own messages by the run's id, so the messages of finished turns get another id.
    messages[:start] = [
        replace(message, run_id=f"{first.run_id}.finished") if message.run_id == first.run_id else message
        for message in messages[:start]
    ]
    return replace(
        first,
        input=ChatMessage(messages[start].text, files=messages[start].files),
        options=replace(first.options, required_tools=()),
        path=f"/follow-up.{len(input_ids)}",
    )


def _deliver(turn: Turn, message: Message) -> Message:
    """Store a message in the turn's session. A message for a member is stored in the team's session too."""
    message = replace(message, run_id=turn.run_id, created_at=now())
    turn.run.steering_ids.add(message.id)
    turn.run.log.changes.steering_ids.append(message.id)
    # A delegate's caller is in the middle of a tool call, and has no place for a message there.
    receivers = [turn] if turn.depth else [turn, turn.lineage[-1]]
    for transcript in dict.fromkeys(receiver.transcript for receiver in receivers):
        transcript.append(message)
        turn.emit(RunSteered(transcript.session_id, turn.run_id, message.id))
    return message


def _may_use_accounts(connection: Connection, run: Run, owner: Caller) -> bool:
    return any(asked.kind == "sign_in" for asked in run.interrupts) or bool(
        connected_accounts.of_user(connection, owner)
    )
