"""From a session's events to ACP's updates. It does no I/O."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from acp import schema

from agentpool import events
from agentpool.errors import Failure
from agentpool.events import Event
from agentpool.interrupts import Interrupt
from agentpool.messages import File, Text, ToolResult
from agentpool.nodes.builtins.plan import plan_in
from agentpool.runs.histories import SessionHistory
from agentpool_server.acp_server.calls import AcpToolCall, Embedded, diffs_of, text_content
from agentpool_server.acp_server.content import block_of
from agentpool_server.acp_server.editor import Update

# An update replaces a call's whole content. Sending a member's text only once it has grown by this factor keeps the
# traffic in proportion to its length.
_GROWTH = 1.05

_Said = (
    events.TextDelta
    | events.ReasoningDelta
    | events.MessageRetracted
    | events.ToolCallStarted
    | events.ToolCallFinished
)


@dataclass(slots=True)
class _Member:
    """A member or subagent, shown as a tool call: the one that delegated to it, or else one of its own."""

    node: str
    call_id: str
    texts: dict[str, str] = field(default_factory=dict[str, str])
    shown: int = 0


class AcpConverter:
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        """The id or alias by which the editor knows the session."""
        self.folder = folder
        self._replayed: set[str] = set()
        self._prompted: set[str | None] = set()
        self._open_calls: dict[str, AcpToolCall] = {}
        self._members: dict[str, _Member] = {}

    def replay(self, history: SessionHistory, unfinished: Collection[str]) -> Iterator[Update]:
        """Tell a transcript. The logs of its `unfinished` runs may follow: what was told here is not told again."""
        for run_id, said in groupby(history.messages, lambda message: message.run_id):
            self._prompted.add(run_id)
            failure = None if run_id in unfinished else history.failures.get(run_id or "")
            for message in said:
                if message.role == "user":
                    parts = (part for part in message.parts if isinstance(part, Text | File))
                    yield from (schema.UserMessageChunk(content=block_of(p), message_id=message.id) for p in parts)
                for event in events.replay(self.name, [message]):
                    yield from self.convert(event)
                if message.status != "complete" and not failure:
                    yield remark("This answer was not finished.")
                if run_id in unfinished:
                    self._replayed.add(message.id)
            if run_id not in unfinished:
                yield from self.close_calls()
            if failure:
                yield failure_remark(failure)
        for run in history.unheard:
            if run.id not in unfinished:
                yield from self.prompt_of(run.id, run.prompt)
                yield failure_remark(history.failures[run.id])
        if plan := plan_in(history.messages):
            yield _plan(plan)

    def prompt_of(self, run_id: str, prompt: str) -> Iterator[Update]:
        """What another client asked, unless the replay has shown it."""
        if prompt and run_id not in self._prompted:
            yield schema.UserMessageChunk(content=_text(prompt))

    def convert(self, event: Event) -> Iterator[Update]:
        member = self._members.get(event.session_id)
        match event:
            case _ if isinstance(event, _Said) and event.message_id in self._replayed:
                pass
            case events.ToolCallStarted():
                yield self._open(AcpToolCall.of(event, self.folder, member.node if member else None))
            case events.ToolCallFinished():
                yield from self._finish(event.result)
            case events.SpawnSessionStart():
                yield from self._spawn(event)
            case events.SpawnSessionEnd():
                yield from self._dismiss(event)
            case _ if member:
                yield from self._fill(member, event)
            case events.TextDelta():
                yield _chunk("agent_message_chunk", event)
            case events.ReasoningDelta():
                yield _chunk("agent_thought_chunk", event)
            case events.MessageRetracted():
                yield remark("The answer above was withdrawn.")
            case events.PlanUpdated():
                yield _plan(event.entries)
            case events.InterruptClosed():
                yield from self._release(event.interrupt)
            case events.RunCompleted() | events.RunFailed() | events.RunCancelled():
                yield from self.close_calls()
            case _:
                pass

    def announce(self, interrupt: Interrupt) -> Iterator[Update]:
        """Show the call that an interrupt holds up as waiting, with what it would change."""
        call_id = interrupt.call_id or interrupt.id
        if not self.is_open(call_id):
            yield self._open(AcpToolCall(call_id, interrupt.message, arguments=interrupt.arguments))
        yield schema.ToolCallProgress(
            tool_call_id=call_id, status="pending", content=diffs_of(interrupt.preview) or None
        )

    def call_for(self, interrupt: Interrupt) -> schema.ToolCallUpdate:
        """For an interrupt that has just been announced."""
        return self._open_calls[interrupt.call_id or interrupt.id].proposal(interrupt)

    def is_open(self, call_id: str) -> bool:
        return call_id in self._open_calls

    def embed(self, call_id: str | None, content: Embedded) -> Iterator[Update]:
        """Show a terminal or a subagent inside a call, from now on."""
        if call_id and (call := self._open_calls.get(call_id)) and content not in call.embedded:
            call.embedded.append(content)
            yield schema.ToolCallProgress(tool_call_id=call_id, content=[*call.embedded])

    def close_calls(self) -> Iterator[Update]:
        while self._open_calls:
            call_id, call = self._open_calls.popitem()
            content = [
                *call.embedded,
                *self._output_of(call_id),
                text_content("The turn ended before this gave a result."),
            ]
            yield schema.ToolCallProgress(tool_call_id=call_id, status="failed", content=[*content])
        self._members.clear()

    def _open(self, call: AcpToolCall) -> Update:
        self._open_calls[call.id] = call
        return call.start()

    def _finish(self, result: ToolResult) -> Iterator[Update]:
        if call := self._open_calls.pop(result.call_id, None):
            yield call.finish(result)

    def _release(self, interrupt: Interrupt) -> Iterator[Update]:
        answer = interrupt.answer
        approved = answer is not None and answer.approved
        if self._open_calls.pop(interrupt.id, None):  # it held up no tool, so no result will follow
            yield schema.ToolCallProgress(tool_call_id=interrupt.id, status="completed" if approved else "failed")
        elif (call_id := interrupt.call_id) in self._open_calls and answer and approved:
            yield schema.ToolCallProgress(tool_call_id=call_id, status="in_progress", raw_input=answer.arguments)

    def _spawn(self, event: events.SpawnSessionStart) -> Iterator[Update]:
        self._members.setdefault(event.child_session_id, _Member(event.node, event.call_id or event.child_session_id))
        if event.call_id is None and event.child_session_id not in self._open_calls:
            yield self._open(AcpToolCall(event.child_session_id, event.node, "delegate"))

    def _dismiss(self, event: events.SpawnSessionEnd) -> Iterator[Update]:
        call_id = event.child_session_id
        if event.status == "waiting" or self._open_calls.pop(call_id, None) is None:
            return
        yield schema.ToolCallProgress(
            tool_call_id=call_id,
            status="completed" if event.status == "completed" else "failed",
            content=[*self._output_of(call_id), *([text_content(event.error.message)] if event.error else [])],
        )

    def _fill(self, member: _Member, event: Event) -> Iterator[Update]:
        match event:
            case events.TextDelta():
                text = member.texts[event.message_id] = member.texts.get(event.message_id, "") + event.text
                if len(text) < member.shown * _GROWTH:
                    return
                member.shown = len(text)
            case events.MessageFinished() if event.message_id in member.texts:
                member.shown = 0
            case events.MessageRetracted() if member.texts.pop(event.message_id, None):
                member.shown = 0
            case _:
                return
        if member.call_id in self._open_calls:
            yield schema.ToolCallProgress(tool_call_id=member.call_id, content=[*self._output_of(member.call_id)])

    def _output_of(self, call_id: str) -> Iterator[schema.ContentToolCallContent]:
        for member in self._members.values():
            if member.call_id == call_id:
                yield from map(text_content, member.texts.values())


def remark(text: str) -> Update:
    """Something that the server, and not the agent, has to say in the conversation."""
    return schema.AgentMessageChunk(content=_text(f"\n\n[{text}]\n\n"))


def failure_remark(failure: Failure) -> Update:
    """For a turn that has no open prompt to end with the error."""
    return remark(f"The turn failed. {failure.message}")


def _chunk(kind: str, delta: events.TextDelta | events.ReasoningDelta) -> Update:
    """Without the SDK's models, which would double the cost of a token."""
    return {"sessionUpdate": kind, "content": {"type": "text", "text": delta.text}, "messageId": delta.message_id}


def _text(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(text=text)


def _plan(entries: Iterable[events.PlanEntry]) -> Update:
    steps = [schema.PlanEntry(content=entry.text, priority="medium", status=entry.status) for entry in entries]
    return schema.AgentPlanUpdate(entries=steps)
