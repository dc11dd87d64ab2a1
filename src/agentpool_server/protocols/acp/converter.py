"""From a session's events to ACP's updates. It does no I/O.

What an editor is shown of one session. Turns and terminals both write to it, one at a time.

A session with its members and subagents. An editor that can show those as sessions gets them that way.
"""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from acp import schema

from agentpool import events
from agentpool.errors import Failure
from agentpool.events import Event
from agentpool.interrupts import Interrupt
from agentpool.messages import File, Text, ToolResult
from agentpool.service import SessionHistory, ShellCommand, plan_in
from agentpool_server.protocols.acp.content import AcpToolCall, Embedded, block_of, diffs_of, text_content
from agentpool_server.protocols.acp.editor import EditorConnection, Update
from agentpool_server.shared.jsonrpc import INTERNAL_ERROR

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


Addressed = tuple[str, Iterable[Update]]
"""Updates, with the name of the session that they are for."""


class AcpSessionTree:
    def __init__(self, root: AcpConverter, *, subagents: bool) -> None:
        self.root = root
        self._subagents = subagents
        self._children: dict[str, AcpConverter] = {}
        self._parents: dict[str, AcpConverter] = {}

    def converter_for(self, session_id: str) -> AcpConverter:
        return self._children.get(session_id, self.root)

    def convert(self, event: events.Event) -> Iterator[Addressed]:
        about = event.interrupt.asking_session_id if isinstance(event, events.InterruptClosed) else event.session_id
        converter = self.converter_for(about)
        match event:
            case events.SpawnSessionStart() if self._subagents:
                yield from self._begin(converter, event)
            case events.SpawnSessionEnd() if event.child_session_id in self._children:
                if event.status == "waiting":
                    yield converter.name, [_update(event.child_session_id, {"state": "requires_action"})]
                else:
                    yield from self._end(event.child_session_id, event.status, event.error)
            case _:
                if isinstance(event, events.Ending):
                    for child_id in reversed(list(self._children)):
                        yield from self._end(child_id, "cancelled", None)
                yield converter.name, converter.convert(event)

    def _begin(self, parent: AcpConverter, event: events.SpawnSessionStart) -> Iterator[Addressed]:
        child_id = event.child_session_id
        self._children.setdefault(child_id, AcpConverter(child_id, parent.folder))
        self._parents[child_id] = parent
        yield parent.name, [_update(child_id, {"state": "running"}, title=event.node)]
        yield parent.name, parent.embed(event.call_id, schema.ToolCallContentSession(session_id=child_id))

    def _end(self, child_id: str, status: events.Progress, error: Failure | None) -> Iterator[Addressed]:
        reason = {"completed": "end_turn", "failed": "error"}.get(status, "cancelled")
        state: dict[str, Any] = {"state": "idle", "stopReason": reason}
        if error and status == "failed":
            state["error"] = {"code": INTERNAL_ERROR, "message": error.message}
        yield child_id, self._children.pop(child_id).close_calls()
        yield self._parents.pop(child_id).name, [_update(child_id, state)]


def _update(child_id: str, state: dict[str, Any], title: str | None = None) -> Update:
    return schema.SessionUpdateSubagentUpdate.model_validate({"sessionId": child_id, "state": state, "title": title})


CATCH_UP = 5
"""Seconds that a command waits for the editor to hear of its tool call."""


class SessionUpdateWriter:
    def __init__(self, editor: EditorConnection, name: str, folder: Path) -> None:
        self.editor = editor
        self.converter = AcpConverter(name, folder)
        self._family = AcpSessionTree(self.converter, subagents=editor.offers.subagents is not None)
        self._changed = asyncio.Condition()

    def name_of(self, session_id: str) -> str:
        """The session in which the editor sees what happens in this one."""
        return self._family.converter_for(session_id).name

    async def show(self, updates: Iterable[Update]) -> None:
        async with self._changed:
            await self.editor.show(self.converter.name, updates)

    async def tell(self, event: Event) -> None:
        async with self._changed:
            for name, updates in self._family.convert(event):
                await self.editor.show(name, updates)
            self._changed.notify_all()

    async def announce(self, interrupt: Interrupt) -> schema.ToolCallUpdate:
        """Show the call that an interrupt holds up as waiting, and return it."""
        async with self._changed:
            converter = self._family.converter_for(interrupt.asking_session_id)
            await self.editor.show(converter.name, converter.announce(interrupt))
            return converter.call_for(interrupt)

    async def catch_up(self, command: ShellCommand) -> None:
        """A tool starts at once, while the news of it comes by way of the run's log."""
        with suppress(TimeoutError):
            async with asyncio.timeout(CATCH_UP), self._changed:
                await self._changed.wait_for(
                    lambda: self._family.converter_for(command.session_id).is_open(command.call_id)
                )

    async def show_terminal(self, command: ShellCommand, terminal_id: str) -> None:
        async with self._changed:
            converter = self._family.converter_for(command.session_id)
            terminal = schema.TerminalToolCallContent(terminal_id=terminal_id)
            await self.editor.show(converter.name, converter.embed(command.call_id, terminal))
