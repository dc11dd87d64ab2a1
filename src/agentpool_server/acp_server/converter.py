"""From a session's events to ACP's updates. It does no I/O."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from acp import schema

from agentpool import events
from agentpool.events import Event
from agentpool.interrupts import Interrupt
from agentpool.messages import File, Message, Text, ToolResult, as_text
from agentpool_server.acp_server.content import block_of, fenced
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


class Converter:
    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._replayed: set[str] = set()
        self._prompted: set[str | None] = set()
        self._open_calls: dict[str, str] = {}
        """The title of each, by its id."""
        self._members: dict[str, _Member] = {}

    def replay(self, messages: Iterable[Message], unfinished: Collection[str]) -> Iterator[Update]:
        """Tell a transcript. The logs of its `unfinished` runs may follow: what was told here is not told again."""
        for run_id, said in groupby(messages, lambda message: message.run_id):
            self._prompted.add(run_id)
            for message in said:
                if message.role == "user":
                    parts = (part for part in message.parts if isinstance(part, Text | File))
                    yield from (schema.UserMessageChunk(content=block_of(p), message_id=message.id) for p in parts)
                for event in events.replay(self._session_id, [message]):
                    yield from self.convert(event)
                if message.status != "complete":
                    yield remark("This answer was not finished.")
                if run_id in unfinished:
                    self._replayed.add(message.id)
            if run_id not in unfinished:
                yield from self._close_calls()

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
                title = f"{member.node}: {event.name}" if member else event.name
                yield self._open(event.call_id, title, raw_input=event.arguments)
            case events.ToolCallFinished():
                yield from self._finish(event.result)
            case events.SpawnSessionStart():
                yield from self._spawn(event)
            case events.SpawnSessionEnd():
                yield from self._dismiss(event)
            case _ if member:
                yield from self._fill(member, event)
            case events.TextDelta():
                yield schema.AgentMessageChunk(content=_text(event.text), message_id=event.message_id)
            case events.ReasoningDelta():
                yield schema.AgentThoughtChunk(content=_text(event.text), message_id=event.message_id)
            case events.MessageRetracted():
                yield remark("The answer above was withdrawn.")
            case events.PlanUpdated():
                entries = [schema.PlanEntry(content=e.text, priority="medium", status=e.status) for e in event.entries]
                yield schema.AgentPlanUpdate(entries=entries)
            case events.InterruptClosed():
                yield from self._release(event.interrupt)
            case events.RunCompleted() | events.RunFailed() | events.RunCancelled():
                yield from self._close_calls()
            case _:
                pass

    def announce(self, interrupt: Interrupt) -> Iterator[Update]:
        """Show the call that an approval is for as waiting."""
        call = self.call_for(interrupt)
        if call.tool_call_id not in self._open_calls:
            yield self._open(call.tool_call_id, call.title or "", raw_input=call.raw_input)
        yield schema.ToolCallProgress(tool_call_id=call.tool_call_id, status="pending")

    def call_for(self, interrupt: Interrupt) -> schema.ToolCallUpdate:
        call_id = interrupt.call_id or interrupt.id
        title = self._open_calls.get(call_id, interrupt.message)
        return schema.ToolCallUpdate(tool_call_id=call_id, title=title, status="pending", raw_input=interrupt.arguments)

    def _open(self, call_id: str, title: str, **details: Any) -> Update:
        self._open_calls[call_id] = title
        return schema.ToolCallStart(tool_call_id=call_id, title=title, status="in_progress", **details)

    def _finish(self, result: ToolResult) -> Iterator[Update]:
        if self._open_calls.pop(result.call_id, None) is None:
            return
        delegated = any(member.call_id == result.call_id for member in self._members.values())
        text = as_text(result.content)
        parts = (Text(text if delegated else fenced(text)), *result.files)
        yield schema.ToolCallProgress(
            tool_call_id=result.call_id,
            status="completed" if result.outcome == "success" else "failed",
            content=[schema.ContentToolCallContent(content=block_of(part)) for part in parts],
            raw_output=result.content,
        )

    def _release(self, interrupt: Interrupt) -> Iterator[Update]:
        if (call_id := interrupt.call_id) in self._open_calls and (answer := interrupt.answer) and answer.approved:
            yield schema.ToolCallProgress(tool_call_id=call_id, status="in_progress", raw_input=answer.arguments)

    def _spawn(self, event: events.SpawnSessionStart) -> Iterator[Update]:
        self._members.setdefault(event.child_session_id, _Member(event.node, event.call_id or event.child_session_id))
        if event.call_id is None and event.child_session_id not in self._open_calls:
            yield self._open(event.child_session_id, event.node, kind="think")

    def _dismiss(self, event: events.SpawnSessionEnd) -> Iterator[Update]:
        call_id = event.child_session_id
        if event.status == "waiting" or self._open_calls.pop(call_id, None) is None:
            return
        yield schema.ToolCallProgress(
            tool_call_id=call_id,
            status="completed" if event.status == "completed" else "failed",
            content=[*self._output_of(call_id), *([_content(event.error.message)] if event.error else [])],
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
                yield from map(_content, member.texts.values())

    def _close_calls(self) -> Iterator[Update]:
        while self._open_calls:
            call_id, _ = self._open_calls.popitem()
            content = [*self._output_of(call_id), _content("The turn ended before this gave a result.")]
            yield schema.ToolCallProgress(tool_call_id=call_id, status="failed", content=[*content])
        self._members.clear()


def remark(text: str) -> Update:
    """Something that the server, and not the agent, has to say in the conversation."""
    return schema.AgentMessageChunk(content=_text(f"\n\n[{text}]\n\n"))


def _text(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(text=text)


def _content(text: str) -> schema.ContentToolCallContent:
    return schema.ContentToolCallContent(content=_text(text))
