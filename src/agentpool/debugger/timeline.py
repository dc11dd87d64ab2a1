"""A run's steps, model calls and tools in time. It is read from what is stored anyway, so it costs a run nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal

from sqlalchemy import Connection

from agentpool.debugger.checkpoints import CheckpointHistory
from agentpool.errors import Failure
from agentpool.messages import Message, Reasoning, ToolCall, Usage
from agentpool.records import Session
from agentpool.requests import Caller
from agentpool.store import sessions, transcripts
from agentpool.store.journal import CheckpointStatus, StoredCheckpoint

SpanStatus = Literal[CheckpointStatus, "rejected"]

_STATUSES: dict[str, SpanStatus] = {
    "complete": "completed",
    "success": "completed",
    "failed": "failed",
    "cancelled": "cancelled",
    "rejected": "rejected",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Span:
    """A step's `id` is its checkpoint's path. The `usage` of a step or agent includes all below it."""

    id: str
    parent_id: str | None
    kind: Literal["step", "agent", "model", "tool"]
    name: str
    agent: str
    status: SpanStatus
    input: Any = None
    output: Any = None
    error: Failure | None = None
    usage: Usage | None = None
    started_at: datetime
    ended_at: datetime | None = None
    reused: bool = False


def spans_of(connection: Connection, caller: Caller, history: CheckpointHistory) -> list[Span]:
    timeline, run = _Timeline(connection, caller, history), history.run
    timeline.add_session(run.session_id, run.node, None, run.started_at or run.created_at, run.usage, None)
    return timeline.finish()


class _Timeline:
    def __init__(self, connection: Connection, caller: Caller, history: CheckpointHistory) -> None:
        self._connection = connection
        self._caller = caller
        self._history = history
        self._spans: dict[str, Span] = {}
        self._homes: dict[str, str | None] = {}
        """The span that each session's work lies under."""
        self._paths = {turn.session_id: turn.path for turn in history.journal.turns()}

    def add_session(
        self,
        session_id: str,
        node: str,
        span_id: str | None,
        began: datetime,
        total: Usage | None,
        mark: StoredCheckpoint | None,
    ) -> Usage:
        """Add what happened in a session and below it, and give its usage. `mark` is the nearest step around it."""
        run = self._history.run
        self._homes[session_id] = span_id
        messages = transcripts.load(self._connection, session_id, run.id)
        used = sum((message.usage for message in messages if message.usage), Usage())
        for child in sessions.offspring(self._connection, self._caller, session_id):
            if child.parent_id and child.metadata.get("run_id") == run.id:
                used += self._add_child(child, span_id, mark)
        # A response that holds nothing but a structured answer is stored as that answer, without its usage.
        if total and total.requests > used.requests and messages and messages[-1].role == "assistant":
            messages[-1] = replace(messages[-1], usage=total - used + (messages[-1].usage or Usage()))
        for span in self._work(messages, node, span_id, began, mark):
            self._spans[span.id] = self._placed(span, session_id)
        return total or used

    def finish(self) -> list[Span]:
        marks = self._history.marks
        for path in reversed(self._history.paths[1:]):
            mark, seen = marks[path], self._history.checkpoint(path)
            below = [span.usage for span in self._spans.values() if span.parent_id == path and span.usage]
            stored = self._history.journal.at(path).usage
            called = self._spans.get(path)
            self._spans[path] = Span(
                id=path,
                parent_id=mark.owner if mark.owner and mark.owner in marks else self._homes.get(mark.session_id),
                kind="step",
                name=mark.step,
                agent=called.agent if called else mark.graph,
                status=seen.status,
                input=seen.input,
                output=seen.output,
                error=seen.error,
                usage=stored or sum(below, Usage()),
                started_at=mark.started_at or mark.reached_at,
                ended_at=mark.ended_at,
                reused=mark.reused,
            )
        return sorted(self._spans.values(), key=lambda span: (span.started_at, span.kind != "step"))

    def _add_child(self, child: Session, above: str | None, mark: StoredCheckpoint | None) -> Usage:
        history, node = self._history, child.node or ""
        path = self._paths.get(child.id, child.id)
        mark = history.marks.get(path, mark)
        journal = history.journal.at(path)
        failure = journal.failure
        usage = self.add_session(child.id, node, path, child.created_at, journal.usage, mark)
        messages = transcripts.load(self._connection, child.id)
        last = messages[-1] if messages and messages[-1].role == "assistant" else None
        answer = last if last and last.status == "complete" and not last.calls else None
        answered = answer or journal.reply
        self._spans[path] = Span(
            id=path,
            parent_id=child.metadata.get("call_id") or above,
            kind="agent",
            name=node,
            agent=node,
            status="failed" if failure else "completed" if answered else self._open(),
            input=history.shown(messages[0].text if messages else None, mark),
            output=history.shown(answer and answer.text, mark),
            error=failure,
            usage=usage,
            started_at=child.created_at,
            ended_at=messages[-1].created_at if messages and (failure or answered) else None,
        )
        return usage

    def _work(
        self, messages: Sequence[Message], node: str, parent: str | None, began: datetime, mark: StoredCheckpoint | None
    ) -> Iterator[Span]:
        """A message is stamped as it ends, so each model call began when the message before it was stored."""
        shown = self._history.shown
        results = {result.call_id: (result, m.created_at) for m in messages for result in m.results}
        news: list[dict[str, Any]] = []
        for message in messages:
            if message.role != "assistant":
                news += [{"role": "user", "content": message.text}] if message.text else []
                news += [{"role": "tool", "name": r.name, "content": r.content} for r in message.results]
            elif message.model or message.usage:
                thought = "".join(part.text for part in message.parts if isinstance(part, Reasoning))
                said = {"text": message.text, "reasoning": thought, "tool_calls": [*map(_asked, message.calls)]}
                yield Span(
                    id=message.id,
                    parent_id=parent,
                    kind="model",
                    name=message.model or "model",
                    agent=node,
                    status=_STATUSES[message.status],
                    input=shown(news, mark),
                    output=shown(said, mark),
                    usage=message.usage,
                    started_at=began,
                    ended_at=message.created_at,
                )
                news = []
            began = max(began, message.created_at)
            for call in message.calls:
                result, ended_at = results.get(call.id, (None, None))
                yield Span(
                    id=call.id,
                    parent_id=parent,
                    kind="tool",
                    name=call.name,
                    agent=node,
                    status=_STATUSES[result.outcome] if result else self._open(),
                    input=shown(call.arguments),
                    output=shown(result and result.content),
                    started_at=began,
                    ended_at=ended_at,
                )

    def _placed(self, span: Span, session_id: str) -> Span:
        """Steps that share their owner's session get what ended while they alone were at work."""
        moment = span.ended_at or span.started_at
        around = [
            (mark.path, mark.started_at)
            for mark in self._history.marks.values()
            if mark.inline and mark.session_id == session_id and mark.started_at
            if mark.started_at <= moment <= (mark.ended_at or moment)
        ]
        if len(around) != 1:
            return span
        return replace(span, parent_id=around[0][0], started_at=max(span.started_at, around[0][1]))

    def _open(self) -> CheckpointStatus:
        return self._history.status("waiting" if self._history.run.status == "waiting" else "running")


def _asked(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "name": call.name, "arguments": call.arguments}
