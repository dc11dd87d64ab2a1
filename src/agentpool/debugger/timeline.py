"""A run's timeline of steps, model calls and tools. It is derived from stored data when it is read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal

from sqlalchemy import Connection

from agentpool.debugger.checkpoints import CheckpointHistory
from agentpool.debugger.model_requests import ItemReader
from agentpool.errors import Failure
from agentpool.messages import Message, Reasoning, ToolCall, Usage
from agentpool.records import Session
from agentpool.requests import Caller
from agentpool.store import interrupts, model_requests, sessions, transcripts
from agentpool.store.journal import CheckpointStatus, StoredCheckpoint
from agentpool.store.model_requests import StoredRequest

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
    """A step's `id` is its checkpoint's path. The `usage` of a step or agent includes all below it.

    `session_id` is the child session of a step or agent. `exception` is as for a checkpoint.

    A model's span is one `attempt` at a request, and its `input` is only the new messages. `request_id` gives the rest.
    """

    id: str
    parent_id: str | None
    kind: Literal["step", "agent", "model", "tool"]
    name: str
    agent: str
    status: SpanStatus
    input: Any = None
    output: Any = None
    error: Failure | None = None
    exception: str | None = None
    session_id: str | None = None
    usage: Usage | None = None
    started_at: datetime
    ended_at: datetime | None = None
    reused: bool = False
    request_id: str | None = None
    attempt: int | None = None


def spans_of(connection: Connection, caller: Caller, history: CheckpointHistory) -> list[Span]:
    timeline, run = _TimelineBuilder(connection, caller, history), history.run
    timeline.add_session(run.session_id, run.node, None, run.started_at or run.created_at, run.usage, None)
    return timeline.finish()


class _TimelineBuilder:
    def __init__(self, connection: Connection, caller: Caller, history: CheckpointHistory) -> None:
        self._connection = connection
        self._caller = caller
        self._history = history
        self._spans: dict[str, Span] = {}
        self._session_spans: dict[str, str | None] = {}
        """The id of the span that contains each session's work."""
        self._paths = {turn.session_id: turn.path for turn in history.journal.turns()}
        self._requests = model_requests.of_run(connection, history.run.id)
        self._proposed = {
            i.call_id: i.arguments
            for i in reversed(interrupts.of_run(connection, history.run.id))
            if i.kind == "approval" and i.answer and i.answer.arguments is not None
        }
        """The model's own arguments, by call. The transcript has those that ran, which an approver may have edited."""

    def add_session(
        self,
        session_id: str,
        node: str,
        span_id: str | None,
        began: datetime,
        total: Usage | None,
        step: StoredCheckpoint | None,
    ) -> Usage:
        """Add the spans of a session and its children, and return their usage. `step` is the nearest enclosing step."""
        run = self._history.run
        self._session_spans[session_id] = span_id
        messages = transcripts.load(self._connection, session_id, run.id)
        used = sum((message.usage for message in messages if message.usage), Usage())
        for child in sessions.children_and_forks(self._connection, self._caller, session_id):
            if child.parent_id and child.metadata.get("run_id") == run.id:
                used += self._add_child(child, span_id, step)
        requests = [request for request in self._requests if request.session_id == session_id]
        used = sum((r.usage for r in requests if r.status != "completed" and r.usage.total_tokens), used)
        # A response that holds nothing but a structured answer is stored as that answer, without its usage.
        if total and total.requests > used.requests and messages and messages[-1].role == "assistant":
            messages[-1] = replace(messages[-1], usage=total - used + (messages[-1].usage or Usage()))
        from_messages = self._model_and_tool_spans(messages, node, span_id, began, step)
        for span in self._with_requests(from_messages, requests, span_id, step):
            self._spans[span.id] = self._under_inline_step(span, session_id)
        return total or used

    def finish(self) -> list[Span]:
        """Add the steps' spans, and return all spans in order of time."""
        steps = self._history.stored
        for path in reversed(self._history.paths[1:]):
            step, checkpoint = steps[path], self._history.checkpoint(path)
            below = [span.usage for span in self._spans.values() if span.parent_id == path and span.usage]
            called = self._spans.get(path)
            is_nested = step.owner and step.owner in steps
            self._spans[path] = Span(
                id=path,
                parent_id=step.owner if is_nested else self._session_spans.get(step.session_id),
                kind="step",
                name=step.step,
                agent=called.agent if called else step.graph,
                status=checkpoint.status,
                input=checkpoint.input,
                output=checkpoint.output,
                error=checkpoint.error,
                exception=checkpoint.exception,
                session_id=called and called.session_id,
                usage=self._history.journal.at(path).usage or sum(below, Usage()),
                started_at=step.started_at or step.reached_at,
                ended_at=step.ended_at,
                reused=step.reused,
            )
        return sorted(self._spans.values(), key=lambda span: (span.started_at, span.kind != "step"))

    def _add_child(self, child: Session, parent_id: str | None, step: StoredCheckpoint | None) -> Usage:
        history, node = self._history, child.node or ""
        path = self._paths.get(child.id, child.id)
        step = history.stored.get(path, step)
        journal = history.journal.at(path)
        failure = journal.failure
        usage = self.add_session(child.id, node, path, child.created_at, journal.usage, step)
        messages = transcripts.load(self._connection, child.id)
        answer = messages[-1] if messages and messages[-1].is_answer else None
        answered = answer or journal.reply
        self._spans[path] = Span(
            id=path,
            parent_id=child.metadata.get("call_id") or parent_id,
            kind="agent",
            name=node,
            agent=node,
            status="failed" if failure else "completed" if answered else self._open_status(),
            input=history.visible(messages[0].text if messages else None, step),
            output=history.visible(answer and answer.text, step),
            error=failure,
            exception=history.exception(path),
            session_id=child.id,
            usage=usage,
            started_at=child.created_at,
            ended_at=messages[-1].created_at if messages and (failure or answered) else None,
        )
        return usage

    def _model_and_tool_spans(
        self, messages: Sequence[Message], node: str, parent: str | None, began: datetime, step: StoredCheckpoint | None
    ) -> Iterator[Span]:
        """A message is timestamped when it ends, so each model call began at the previous message's timestamp."""
        visible = self._history.visible
        results = {result.call_id: (result, m.created_at) for m in messages for result in m.results}
        new_messages: list[dict[str, Any]] = []
        for message in messages:
            if message.role != "assistant":
                new_messages += [{"role": "user", "content": message.text}] if message.text else []
                new_messages += [{"role": "tool", "name": r.name, "content": r.content} for r in message.results]
            elif message.model or message.usage:
                reasoning = "".join(part.text for part in message.parts if isinstance(part, Reasoning))
                output = {
                    "text": message.text,
                    "reasoning": reasoning,
                    "tool_calls": [*map(self._as_proposed, message.calls)],
                }
                yield Span(
                    id=message.id,
                    parent_id=parent,
                    kind="model",
                    name=message.model or "model",
                    agent=message.node or node,
                    status=_STATUSES[message.status],
                    input=visible(new_messages, step),
                    output=visible(output, step),
                    usage=message.usage,
                    started_at=began,
                    ended_at=message.created_at,
                )
                new_messages = []
            began = max(began, message.created_at)
            for call in message.calls:
                result, ended_at = results.get(call.id, (None, None))
                yield Span(
                    id=call.id,
                    parent_id=parent,
                    kind="tool",
                    name=call.name,
                    agent=message.node or node,
                    status=_STATUSES[result.outcome] if result else self._open_status(),
                    input=visible(call.arguments),
                    output=visible(result and result.content),
                    started_at=began,
                    ended_at=ended_at,
                )

    def _with_requests(
        self,
        spans: Iterable[Span],
        requests: Sequence[StoredRequest],
        parent: str | None,
        step: StoredCheckpoint | None,
    ) -> Iterable[Span]:
        """Join spans with their requests, and add a span for each request that left no message."""
        by_id, reader = {span.id: span for span in spans}, ItemReader(self._connection, self._history, ())
        span_ids = _span_ids(by_id, requests)
        for request in requests:
            span = by_id.get(span_ids.get(request.id, "")) or Span(
                id=request.id,
                parent_id=parent,
                kind="model",
                name=request.model,
                agent=request.node,
                status=request.status,
                # A finished response without a message, such as a summary or a refused output, was not for the caller.
                output=None if request.status == "completed" else self._history.visible(reader.text(request), step),
                error=request.error,
                started_at=request.started_at,
            )
            measured = {"usage": request.usage, "started_at": request.started_at, "ended_at": request.ended_at}
            by_id[span.id] = replace(span, **measured, request_id=request.id, attempt=request.attempt)
        return by_id.values()

    def _under_inline_step(self, span: Span, session_id: str) -> Span:
        """Move a span under a step that shares its owner's session, if only that step was running at its end."""
        moment = span.ended_at or span.started_at
        candidates = [
            (step.path, step.started_at)
            for step in self._history.stored.values()
            if step.inline and step.session_id == session_id and step.started_at
            if step.started_at <= moment <= (step.ended_at or moment)
        ]
        if len(candidates) != 1:
            return span
        return replace(span, parent_id=candidates[0][0], started_at=max(span.started_at, candidates[0][1]))

    def _open_status(self) -> CheckpointStatus:
        return self._history.status("waiting" if self._history.run.status == "waiting" else "running")

    def _as_proposed(self, call: ToolCall) -> dict[str, Any]:
        return {"id": call.id, "name": call.name, "arguments": self._proposed.get(call.id, call.arguments)}


def _span_ids(spans: Mapping[str, Span], requests: Sequence[StoredRequest]) -> dict[str, str]:
    """By request id, the span of the message that the response became.

    A structured answer, or one that middleware checked, is a new message. It belongs to the last response before it.
    """
    found = {request.id: request.message_id for request in requests if request.message_id in spans}
    taken = set(found.values())
    unmatched = [request for request in requests if request.status == "completed" and request.id not in found]
    for span in spans.values():
        if span.kind == "model" and span.ended_at and span.id not in taken:
            earlier = [request for request in unmatched if request.ended_at <= span.ended_at]
            if earlier:
                unmatched.remove(earlier[-1])
                found[earlier[-1].id] = span.id
    return {request_id: span_id for request_id, span_id in found.items() if span_id}
