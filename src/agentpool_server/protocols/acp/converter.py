"""Converts between ACP and the pool's types: prompts to messages, and events to session updates. It does no I/O."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, Self

from acp import schema

from agentpool import events
from agentpool.decoding import decode_text
from agentpool.errors import Failure, InvalidRequest
from agentpool.events import Event, ToolCallStarted
from agentpool.interrupts import Interrupt
from agentpool.messages import File, FileChange, Message, Text, ToolKind, ToolResult, as_text
from agentpool.service import SessionHistory
from agentpool_server.shared.files import file_url
from agentpool_server.shared.inputs import decode_base64
from agentpool_server.shared.jsonrpc import INTERNAL_ERROR
from agentpool_server.shared.text_approvals import describe_speaker

SessionUpdate = (
    schema.UserMessageChunk
    | schema.AgentMessageChunk
    | schema.AgentThoughtChunk
    | schema.ToolCallStart
    | schema.ToolCallProgress
    | schema.AgentPlanUpdate
    | schema.AvailableCommandsUpdate
    | schema.CurrentModeUpdate
    | schema.ConfigOptionUpdate
    | schema.SessionInfoUpdate
    | schema.UsageUpdate
    | schema.SessionUpdateSubagentUpdate
    | dict[str, Any]  # already in wire format
)
ContentBlock = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)
EmbeddedContent = schema.TerminalToolCallContent | schema.ToolCallContentSession
ToolCallContent = schema.ContentToolCallContent | schema.FileEditToolCallContent | EmbeddedContent
SessionUpdates = tuple[str, Iterable[SessionUpdate]]
"""Updates, with the editor's id of the session that they belong to."""
_MessageEvent = (
    events.TextDelta
    | events.ReasoningDelta
    | events.MessageRetracted
    | events.ToolCallStarted
    | events.ToolCallFinished
)

_TOOL_KINDS: dict[ToolKind, Literal["read", "edit", "search", "execute", "fetch", "think"]] = {
    "read": "read",
    "edit": "edit",
    "search": "search",
    "execute": "execute",
    "fetch": "fetch",
    "plan": "think",
    "delegate": "think",
}
_TITLE_ARGUMENTS: dict[ToolKind, str] = {
    "execute": "command",
    "search": "pattern",
    "fetch": "url",
    "question": "question",
}
"""For each kind of tool, the argument that best describes a call."""


# An update replaces a call's whole content. Sending a member's text only once it has grown by this factor keeps the
# traffic in proportion to its length.
_RESEND_GROWTH = 1.05


def prompt_message(prompt: Iterable[ContentBlock]) -> Message:
    """Convert a prompt's blocks to a user message. Raises `InvalidRequest` for content that no model can read."""
    return Message.user(*filter(None, map(_message_part, prompt)))


@dataclass(frozen=True, slots=True)
class EditorToolCall:
    """A tool call as an editor displays it: title, kind, locations and result."""

    id: str
    title: str
    kind: ToolKind = "other"
    arguments: dict[str, Any] | None = None
    paths: tuple[str, ...] = ()
    embedded: list[EmbeddedContent] = field(default_factory=list[EmbeddedContent])

    @classmethod
    def from_event(cls, event: ToolCallStarted, folder: Path, member: str | None) -> Self:
        title = _call_title(event, folder)
        return cls(event.call_id, f"{member}: {title}" if member else title, event.kind, event.arguments, event.paths)

    def start(self) -> schema.ToolCallStart:
        return schema.ToolCallStart(status="in_progress", raw_input=self.arguments, **self._common_fields())

    def permission_view(self, interrupt: Interrupt) -> schema.ToolCallUpdate:
        """Repeat the whole call, since some editors show a permission request outside the conversation."""
        reasons = [text_content(interrupt.reason)] if interrupt.reason else []
        content = [*reasons, *diff_contents(interrupt.preview)] or None
        return schema.ToolCallUpdate(
            status="pending", raw_input=interrupt.arguments, content=content, **self._common_fields()
        )

    def finish(self, result: ToolResult) -> schema.ToolCallProgress:
        succeeded, text = result.outcome == "success", as_text(result.content)
        content = [*self.embedded, *diff_contents(result.changes)]
        if not content or (not succeeded and result.exit_code is None):  # otherwise the terminal or diff is enough
            content.append(text_content(text if self.kind == "delegate" else code_block(text)))
        content += (schema.ContentToolCallContent(content=content_block(file)) for file in result.files)
        status = "completed" if succeeded else "failed"
        return schema.ToolCallProgress(tool_call_id=self.id, status=status, content=content, raw_output=result.content)

    def _common_fields(self) -> dict[str, Any]:
        locations = [schema.ToolCallLocation(path=path) for path in self.paths] or None
        kind = _TOOL_KINDS.get(self.kind, "other")
        return {"tool_call_id": self.id, "title": self.title, "kind": kind, "locations": locations}


@dataclass(slots=True)
class _MemberCall:
    """A member or subagent displayed as a tool call: the call that delegated to it, or else a synthetic call."""

    node: str
    call_id: str
    texts: dict[str, str] = field(default_factory=dict[str, str])
    sent_length: int = 0


class AcpConverter:
    """Converts one session's events to updates, and tracks which tool calls the editor shows as open."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        """The id or alias by which the editor knows the session."""
        self.folder = folder
        self._replayed: set[str] = set()
        self._echoed_runs: set[str | None] = set()
        self._open_calls: dict[str, EditorToolCall] = {}
        self._members: dict[str, _MemberCall] = {}
        self.run_id: str | None = None
        """The run that the open calls and the members belong to."""
        self._paused: dict[str | None, tuple[dict[str, EditorToolCall], dict[str, _MemberCall]]] = {}
        """By run id, the open calls and the members of the runs that wait while a later run is shown."""

    def switch_to(self, run_id: str | None) -> None:
        """Convert this run's events from now on. Another run's calls stay open until that run resumes."""
        if run_id != self.run_id:
            if self._open_calls or self._members:
                self._paused[self.run_id] = self._open_calls, self._members
            self._open_calls, self._members = self._paused.pop(run_id, None) or ({}, {})
            self.run_id = run_id

    def replay(self, history: SessionHistory, unfinished: Collection[str]) -> Iterator[SessionUpdate]:
        """Convert a stored transcript. Messages of `unfinished` runs are remembered, to skip their events later."""
        last_of_run = {message.run_id: message for message in history.messages}
        for run_id, group in groupby(history.messages, lambda message: message.run_id):
            messages = list(group)
            self._echoed_runs.add(run_id)
            self.switch_to(run_id)
            has_ended = run_id is None or (run_id not in unfinished and messages[-1] is last_of_run[run_id])
            failure = history.failures.get(run_id or "") if has_ended else None
            for message in messages:
                if message.role == "user":
                    parts = (part for part in message.parts if isinstance(part, Text | File))
                    yield from (schema.UserMessageChunk(content=content_block(p), message_id=message.id) for p in parts)
                for event in events.replay(self.name, [message]):
                    yield from self.convert(event)
                if message.role == "assistant":
                    yield from _file_updates(message.files)
                if message.status != "complete" and not failure:
                    yield server_notice("This answer was not finished.")
                if run_id in unfinished:
                    self._replayed.add(message.id)
            if has_ended:
                yield from self.close_calls()
            if failure:
                yield failure_notice(failure)
        for run in history.unrecorded_runs:
            if run.id not in unfinished:
                yield from self.prompt_echo(run.id, run.prompt)
                yield failure_notice(history.failures[run.id])
        if plan := history.plan:
            yield _plan_update(plan)

    def prompt_echo(self, run_id: str, prompt: str) -> Iterator[SessionUpdate]:
        """Show another client's prompt, unless the replay has shown it."""
        if prompt and run_id not in self._echoed_runs:
            yield schema.UserMessageChunk(content=schema.TextContentBlock(text=prompt))

    def convert(self, event: Event) -> Iterator[SessionUpdate]:
        member = self._members.get(event.session_id)
        match event:
            case _ if isinstance(event, _MessageEvent) and event.message_id in self._replayed:
                pass
            case events.ToolCallStarted():
                yield self._open(EditorToolCall.from_event(event, self.folder, member.node if member else None))
            case events.ToolCallFinished():
                yield from self._finish(event.result)
            case events.SpawnSessionStart():
                yield from self._start_member(event)
            case events.SpawnSessionEnd():
                yield from self._end_member(event)
            case _ if member:
                yield from self._show_member_text(member, event)
            case events.TextDelta():
                yield _delta_update("agent_message_chunk", event)
            case events.ReasoningDelta():
                yield _delta_update("agent_thought_chunk", event)
            case events.SpeakerChanged():
                text = f"[{event.node}] {describe_speaker(event)}\n\n"
                yield schema.AgentThoughtChunk(content=schema.TextContentBlock(text=text))
            case events.MessageRetracted():
                yield server_notice("The answer above was withdrawn.")
            case events.PlanUpdated():
                yield _plan_update(event.entries)
            case events.InterruptClosed():
                yield from self._close_interrupt(event.interrupt)
            case events.RunCompleted():
                yield from (*self.close_calls(), *_file_updates(event.reply.files))
            case events.RunFailed() | events.RunCancelled():
                yield from self.close_calls()
            case _:
                pass

    def mark_pending(self, interrupt: Interrupt) -> Iterator[SessionUpdate]:
        """Show the call that an interrupt blocks as pending, with a preview of its changes."""
        call_id = interrupt.call_id or interrupt.id
        if not self.is_open(call_id):
            yield self._open(EditorToolCall(call_id, interrupt.message, arguments=interrupt.arguments))
        yield schema.ToolCallProgress(
            tool_call_id=call_id, status="pending", content=diff_contents(interrupt.preview) or None
        )

    def permission_view(self, interrupt: Interrupt) -> schema.ToolCallUpdate:
        """Return the call for a permission request. Call `mark_pending` first."""
        return self._open_calls[interrupt.call_id or interrupt.id].permission_view(interrupt)

    def is_open(self, call_id: str) -> bool:
        return call_id in self._open_calls

    def embed(self, call_id: str | None, content: EmbeddedContent) -> Iterator[SessionUpdate]:
        """Attach a terminal or a subagent to a call. Later updates of the call repeat it."""
        if call_id and (call := self._open_calls.get(call_id)) and content not in call.embedded:
            call.embedded.append(content)
            yield schema.ToolCallProgress(tool_call_id=call_id, content=[*call.embedded])

    def close_calls(self) -> Iterator[SessionUpdate]:
        """Fail every call that is still open."""
        while self._open_calls:
            call_id, call = self._open_calls.popitem()
            notice = text_content("The turn ended before this gave a result.")
            content = [*call.embedded, *self._member_texts(call_id), notice]
            yield schema.ToolCallProgress(tool_call_id=call_id, status="failed", content=[*content])
        self._members.clear()

    def _open(self, call: EditorToolCall) -> SessionUpdate:
        self._open_calls[call.id] = call
        return call.start()

    def _finish(self, result: ToolResult) -> Iterator[SessionUpdate]:
        if call := self._open_calls.pop(result.call_id, None):
            yield call.finish(result)

    def _close_interrupt(self, interrupt: Interrupt) -> Iterator[SessionUpdate]:
        answer = interrupt.answer
        approved = answer is not None and answer.approved
        if self._open_calls.pop(interrupt.id, None):  # it blocked no tool, so no result will follow
            yield schema.ToolCallProgress(tool_call_id=interrupt.id, status="completed" if approved else "failed")
        elif (call_id := interrupt.call_id) in self._open_calls and answer and approved:
            yield schema.ToolCallProgress(tool_call_id=call_id, status="in_progress", raw_input=answer.arguments)

    def _start_member(self, event: events.SpawnSessionStart) -> Iterator[SessionUpdate]:
        child_id = event.child_session_id
        self._members.setdefault(child_id, _MemberCall(event.node, event.call_id or child_id))
        if event.call_id is None and child_id not in self._open_calls:
            yield self._open(EditorToolCall(child_id, event.node, "delegate"))

    def _end_member(self, event: events.SpawnSessionEnd) -> Iterator[SessionUpdate]:
        call_id = event.child_session_id
        if event.status == "waiting" or self._open_calls.pop(call_id, None) is None:
            return
        yield schema.ToolCallProgress(
            tool_call_id=call_id,
            status="completed" if event.status == "completed" else "failed",
            content=[*self._member_texts(call_id), *([text_content(event.error.message)] if event.error else [])],
        )

    def _show_member_text(self, member: _MemberCall, event: Event) -> Iterator[SessionUpdate]:
        match event:
            case events.TextDelta():
                text = member.texts[event.message_id] = member.texts.get(event.message_id, "") + event.text
                if len(text) < member.sent_length * _RESEND_GROWTH:
                    return
                member.sent_length = len(text)
            case events.MessageFinished() if event.message_id in member.texts:
                member.sent_length = 0
            case events.MessageRetracted() if member.texts.pop(event.message_id, None):
                member.sent_length = 0
            case _:
                return
        if member.call_id in self._open_calls:
            yield schema.ToolCallProgress(tool_call_id=member.call_id, content=[*self._member_texts(member.call_id)])

    def _member_texts(self, call_id: str) -> Iterator[schema.ContentToolCallContent]:
        for member in self._members.values():
            if member.call_id == call_id:
                yield from map(text_content, member.texts.values())


class AcpSessionTree:
    """Routes events to a converter per session. Children become separate sessions if the editor supports subagents."""

    def __init__(self, root: AcpConverter, *, subagents: bool) -> None:
        self.root = root
        self._subagents = subagents
        self._children: dict[str, AcpConverter] = {}
        self._parents: dict[str, AcpConverter] = {}
        self._runs_of_children: dict[str, str | None] = {}

    def converter_for(self, session_id: str) -> AcpConverter:
        return self._children.get(session_id, self.root)

    def convert(self, event: events.Event) -> Iterator[SessionUpdates]:
        session_id = (
            event.interrupt.asking_session_id if isinstance(event, events.InterruptClosed) else event.session_id
        )
        converter = self.converter_for(session_id)
        if isinstance(event, events.InterruptClosed):
            self.root.switch_to(event.interrupt.run_id)
        elif isinstance(event, events.RunStarted | events.RunResumed | events.Ending):
            self.root.switch_to(event.run_id)
        match event:
            case events.SpawnSessionStart() if self._subagents:
                yield from self._start_child(converter, event)
            case events.SpawnSessionEnd() if event.child_session_id in self._children:
                if event.status == "waiting":
                    yield converter.name, [_subagent_update(event.child_session_id, {"state": "requires_action"})]
                else:
                    yield from self._end_child(event.child_session_id, event.status, event.error)
            case _:
                if isinstance(event, events.Ending):
                    children = [child for child, run_id in self._runs_of_children.items() if run_id == event.run_id]
                    for child_id in reversed(children):
                        yield from self._end_child(child_id, "cancelled", None)
                yield converter.name, converter.convert(event)

    def _start_child(self, parent: AcpConverter, event: events.SpawnSessionStart) -> Iterator[SessionUpdates]:
        child_id = event.child_session_id
        self._children.setdefault(child_id, AcpConverter(child_id, parent.folder))
        self._parents[child_id], self._runs_of_children[child_id] = parent, self.root.run_id
        yield parent.name, [_subagent_update(child_id, {"state": "running"}, title=event.node)]
        yield parent.name, parent.embed(event.call_id, schema.ToolCallContentSession(session_id=child_id))

    def _end_child(self, child_id: str, status: events.Progress, error: Failure | None) -> Iterator[SessionUpdates]:
        reason = {"completed": "end_turn", "failed": "error"}.get(status, "cancelled")
        state: dict[str, Any] = {"state": "idle", "stopReason": reason}
        if error and status == "failed":
            state["error"] = {"code": INTERNAL_ERROR, "message": error.message}
        del self._runs_of_children[child_id]
        yield child_id, self._children.pop(child_id).close_calls()
        yield self._parents.pop(child_id).name, [_subagent_update(child_id, state)]


def agent_text(text: str) -> SessionUpdate:
    return schema.AgentMessageChunk(content=schema.TextContentBlock(text=text))


def server_notice(text: str) -> SessionUpdate:
    """Show a message from the server, as opposed to the agent, in the conversation."""
    return agent_text(f"\n\n[{text}]\n\n")


def failure_notice(failure: Failure) -> SessionUpdate:
    """Show the failure of a turn that has no open prompt request to return the error."""
    return server_notice(f"The turn failed. {failure.message}")


def _delta_update(kind: str, delta: events.TextDelta | events.ReasoningDelta) -> SessionUpdate:
    """Build a plain dict, since the SDK's models would double the CPU cost of a token."""
    return {"sessionUpdate": kind, "content": {"type": "text", "text": delta.text}, "messageId": delta.message_id}


def _file_updates(files: Iterable[File]) -> Iterator[SessionUpdate]:
    return (schema.AgentMessageChunk(content=content_block(file)) for file in files)


def _plan_update(entries: Iterable[events.PlanEntry]) -> SessionUpdate:
    steps = [schema.PlanEntry(content=entry.text, priority="medium", status=entry.status) for entry in entries]
    return schema.AgentPlanUpdate(entries=steps)


def _subagent_update(child_id: str, state: dict[str, Any], title: str | None = None) -> SessionUpdate:
    return schema.SessionUpdateSubagentUpdate.model_validate({"sessionId": child_id, "state": state, "title": title})


def content_block(part: Text | File) -> ContentBlock:
    if isinstance(part, Text):
        return schema.TextContentBlock(text=part.text)
    if part.data is None:
        return schema.ResourceContentBlock(name=part.name or "file", uri=file_url(part), mime_type=part.media_type)
    data = base64.b64encode(part.data).decode()
    if part.media_type.startswith("image/"):
        return schema.ImageContentBlock(data=data, mime_type=part.media_type)
    if part.media_type.startswith("audio/"):
        return schema.AudioContentBlock(data=data, mime_type=part.media_type)
    resource = schema.BlobResourceContents(blob=data, mime_type=part.media_type, uri=part.name or "file")
    return schema.EmbeddedResourceContentBlock(resource=resource)


def diff_contents(changes: Iterable[FileChange]) -> list[ToolCallContent]:
    return [schema.FileEditToolCallContent(path=c.path, old_text=c.old, new_text=c.new) for c in changes]


def text_content(text: str) -> schema.ContentToolCallContent:
    return schema.ContentToolCallContent(content=schema.TextContentBlock(text=text))


def code_block(text: str) -> str:
    """Wrap text in a Markdown fence that is longer than any fence inside it."""
    fence = "`" * (1 + max(map(len, re.findall("`{3,}", text)), default=2))
    return f"{fence}\n{text}\n{fence}"


def _call_title(call: ToolCallStarted, folder: Path) -> str:
    subject = call.arguments.get(_TITLE_ARGUMENTS[call.kind]) if call.kind in _TITLE_ARGUMENTS else None
    if not isinstance(subject, str):
        paths = map(Path, call.paths)
        subject = ", ".join(str(path.relative_to(folder) if path.is_relative_to(folder) else path) for path in paths)
    if not subject.isprintable():  # control characters could hide text from the approver
        subject = json.dumps(subject)
    return subject if subject and call.kind in ("execute", "question") else f"{call.name} {subject}".strip()


def _message_part(block: ContentBlock) -> str | File:
    match block:
        case schema.TextContentBlock():
            return block.text
        case schema.ImageContentBlock():
            return File(block.mime_type, _decode_attachment(block.data, "An image"))
        case schema.AudioContentBlock():
            return File(block.mime_type, _decode_attachment(block.data, "A recording"))
        case schema.ResourceContentBlock():
            return f"[{block.name}]({block.uri})"
        case schema.EmbeddedResourceContentBlock():
            return _resource_part(block.resource)


def _resource_part(resource: schema.TextResourceContents | schema.BlobResourceContents) -> str | File:
    if isinstance(resource, schema.TextResourceContents):
        return f"{resource.uri}:\n{code_block(resource.text)}"
    data = _decode_attachment(resource.blob, resource.uri)
    if resource.mime_type and resource.mime_type.startswith(("image/", "audio/", "application/pdf")):
        return File(resource.mime_type, data, name=resource.uri)
    if (decoded := decode_text(data)) is None:
        raise InvalidRequest(f"{resource.uri} cannot be attached: it is not text, an image, audio or a PDF.")
    guess = f" (read as {decoded.guessed_encoding}, which is a guess)" if decoded.guessed_encoding else ""
    return f"{resource.uri}{guess}:\n{code_block(decoded.text)}"


def _decode_attachment(data: str, what: str) -> bytes:
    try:
        return decode_base64(data)
    except ValueError as error:
        raise InvalidRequest(f"{what} in the prompt cannot be used. {error}.") from None
