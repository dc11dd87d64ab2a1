"""Tells a stored session again, through the same `OpenCodeThread` as a live one."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import groupby

from agentpool.events import Ending, Event, MessageRetracted, ReasoningDelta, RunCompleted, RunFailed, TextDelta, replay
from agentpool.messages import Message, Text
from agentpool.pool import AgentPool
from agentpool.requests import Caller
from agentpool.runs.histories import read_history
from agentpool.store import Run, Session
from agentpool_server.opencode_server import views
from agentpool_server.opencode_server.thread import OpenCodeMessage, OpenCodeThread
from agentpool_server.opencode_server.views import Json, milliseconds

MAX_RUNS = 10_000

_FINISHES = {"max_tokens": "length", "refusal": "content-filter"}
_NO_ANSWER: Json = {"name": "UnknownError", "data": {"message": "The agent stopped before it had answered."}}


def model_of(run: Run) -> str | None:
    return run.metadata.get("opencode", {}).get("model")


def prompt_of(run: Run) -> Message:
    """Stands in for a prompt that is not in the transcript."""
    message = replace(Message.user(run.prompt), run_id=run.id)
    if not (sent := run.metadata.get("opencode")):
        return replace(message, id=views.renamed(run.id, "msg"), created_at=run.created_at)
    created = datetime.fromisoformat(sent["created_at"])
    return replace(message, id=sent["id"], parts=(Text(sent["text"]),), created_at=created)


async def transcript(pool: AgentPool, caller: Caller, session: Session) -> list[Message]:
    """With the turns that were undone, which the client hides, and the last prompts that failed to be stored."""
    history = await read_history(pool.get_context().storage, caller, session.id, with_undone=True)
    return [*history.messages, *map(prompt_of, history.unheard)]


def end_turn(thread: OpenCodeThread, ending: Ending, now: int) -> Json | None:
    """Return the error with which the turn ended, if it did."""
    if isinstance(ending, RunCompleted):
        content = ending.reply.content
        finish = _FINISHES.get(ending.reply.stop_reason, "stop")
        thread.end(now, finish=finish, structured=None if isinstance(content, str) else content)
        return None
    error = views.error_view(ending.error) if isinstance(ending, RunFailed) else views.ABORTED
    thread.end(now, error)
    return error


async def load(pool: AgentPool, caller: Caller, session: Session, directory: str) -> list[OpenCodeMessage]:
    """All of a session's messages, with what a run in progress has streamed so far."""
    if session.parent_id is None:
        runs = (await pool.runner.recent(caller, session_id=session.id, limit=MAX_RUNS)).items
    else:
        runs = [await pool.runner.get(caller, session.metadata["run_id"])]
    events = [event for run in runs if run.status == "running" for event in await pool.runner.bus.so_far(run.id)]
    messages = await transcript(pool, caller, session)
    children = [
        _Child(child, [] if child.metadata.get("call_id") else await pool.sessions.messages(caller, child.id))
        for child in (await pool.sessions.lineage(caller, session.id)).children
    ]
    telling = _Telling(session, session.cwd or directory, {run.id: run for run in runs}, children)
    return await asyncio.to_thread(telling.tell, messages, events)


@dataclass(frozen=True, slots=True)
class _Child:
    session: Session
    messages: list[Message]
    """A member's. A subagent's outcome is the result of the call to it."""


class _Telling:
    def __init__(self, session: Session, directory: str, runs: dict[str, Run], children: list[_Child]) -> None:
        self._session = session
        self._runs = runs
        self._thread = OpenCodeThread(session.id, directory, [])
        self._members: dict[str | None, list[_Child]] = {}
        self._subagents: dict[str, Session] = {}
        for child in children:
            if call_id := child.session.metadata.get("call_id"):
                self._subagents[call_id] = child.session
            elif child.messages:
                self._members.setdefault(child.messages[0].run_id, []).append(child)

    def tell(self, messages: list[Message], events: list[Event]) -> list[OpenCodeMessage]:
        for turn in _turns(messages):
            self._tell_turn(turn)
        over = {message.id for message in messages} | {e.message_id for e in events if isinstance(e, MessageRetracted)}
        for event in events:
            if (
                isinstance(event, TextDelta | ReasoningDelta)
                and event.session_id == self._session.id
                and event.message_id not in over
            ):
                self._thread.apply(
                    event, milliseconds(messages[-1].created_at if messages else self._session.updated_at)
                )
        self._thread.pause()
        return list(self._thread.entries.values())

    def _tell_turn(self, turn: list[Message]) -> None:
        run = self._runs.get(turn[0].run_id or "")
        own = run if self._session.parent_id is None else None
        writer = next((message.node for message in turn if message.node), self._session.node or "")
        self._thread.begin(own.node if own else writer, model_of(own) if own else None)
        members = self._members.pop(turn[0].run_id, [])
        for message in turn:
            while members and message.node and views.renamed(members[0].session.id, "msg") < message.id:
                self._tell_member(members.pop(0), run)
            self._tell_message(message)
        for member in members:
            self._tell_member(member, run)
        last = milliseconds(turn[-1].created_at)
        if turn[0].run_id is None:  # forked, or added without a run
            if turn[-1].role != "user":
                self._thread.end(last, {"failed": _NO_ANSWER, "cancelled": views.ABORTED}.get(turn[-1].status))
        elif own:
            if own.ending and own.ended_at:
                end_turn(self._thread, own.ending, milliseconds(own.ended_at))
        elif _is_over(turn, run):
            self._thread.end(last, _error_of(turn, run))

    def _tell_message(self, message: Message) -> None:
        stored = milliseconds(message.created_at)
        if message.role == "user":
            return self._thread.add_prompt(message)
        if message.role == "assistant" and message.node is None:  # a client brought it, under an id of its own
            self._thread.add_answer(message.id, stored)
        for event in replay(self._session.id, [message]):
            self._thread.apply(event, stored)
        for call in message.calls:
            if subagent := self._subagents.get(call.id):
                self._thread.add_child(subagent, "")
        return None

    def _tell_member(self, member: _Child, run: Run | None) -> None:
        self._thread.add_child(member.session, member.messages[0].text)
        if _is_over(member.messages, run):
            last = member.messages[-1]
            self._thread.end_member(
                member.session.id, last.text, _error_of(member.messages, run), milliseconds(last.created_at)
            )


def _turns(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """Each run's messages. Where there was no run, each prompt begins a turn."""
    for run_id, group in groupby(messages, lambda message: message.run_id):
        turn: list[Message] = []
        for message in group:
            if turn and run_id is None and message.role == "user":
                yield turn
                turn = []
            turn.append(message)
        yield turn


def _has_answered(turn: Sequence[Message]) -> bool:
    return turn[-1].role == "assistant" and turn[-1].status == "complete" and not turn[-1].calls


def _is_over(turn: Sequence[Message], run: Run | None) -> bool:
    return _has_answered(turn) or turn[-1].status != "complete" or bool(run and run.ended_at)


def _error_of(turn: Sequence[Message], run: Run | None) -> Json | None:
    """How a member's or subagent's turn ended. Only the run as a whole keeps the reason for a failure."""
    if _has_answered(turn):
        return None
    if run and run.error:
        return views.error_view(run.error)
    return views.ABORTED if run and run.status == "cancelled" else _NO_ANSWER
