"""The client for remote agents that speak AG-UI.

A turn is one remote run, and one more after each round of answers. Closing the connection cancels a run.
"""

from __future__ import annotations

import base64
import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast
from uuid import uuid4

import httpx2
import jsonpatch
from ag_ui import core as ag
from jsonpointer import JsonPointerException
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from pydantic_core import from_json

from agentpool.adapters.remote import (
    AnsweredInterrupts,
    RemoteInterrupt,
    RemoteServer,
    drain,
    new_call,
    record_answers,
    record_interrupts,
    require_answers,
)
from agentpool.adapters.turns import (
    NodeNote,
    UnseenMessages,
    at_most_once,
    omitted_file_notice,
    open_calls,
    record_call,
)
from agentpool.ids import new_id
from agentpool.interrupts import Answer
from agentpool.manifest import AguiAgentConfig
from agentpool.messages import (
    ChatMessage,
    File,
    Outcome,
    ToolCall,
    ToolResult,
    Usage,
    as_dict,
    as_json,
    as_text,
    parse_if_json,
)
from agentpool.models.message_conversion import NO_RESULT
from agentpool.nodes.node import Turn

logger = logging.getLogger(__name__)

_THREAD_NOTE = "agui.thread"
_CALL_IDS_KEY = "calls"

_EVENT: TypeAdapter[ag.BaseEvent] = TypeAdapter(ag.Event)
_MAX_EVENT_SIZE = 64 * 2**20  # a snapshot holds the whole thread, with its files
_MEDIA_PARTS = {"image": ag.ImagePart, "audio": ag.AudioPart, "video": ag.VideoPart}


class AguiClient:
    """Runs turns on one remote agent."""

    def __init__(self, name: str, config: AguiAgentConfig) -> None:
        self._name = name
        self._server = RemoteServer(name, config.endpoint, config.headers, config.timeout)

    async def respond(self, turn: Turn) -> ChatMessage[Any]:
        async with at_most_once(turn):
            note = NodeNote.of(turn, _THREAD_NOTE)
            thread = AguiRemoteThread.model_validate(await note.read())
            if not (answered := require_answers(turn)):
                thread.add_input(turn)
            try:
                while (finished := await self._run(turn, thread, answered)) is None:
                    answered = require_answers(turn)
            finally:  # also after a failure, so that the agent learns which of its calls ran
                await note.write(_dump(thread))
            return _reply(turn, thread.answer, finished.result)

    async def aclose(self) -> None:
        await self._server.http.aclose()

    async def _run(
        self, turn: Turn, thread: AguiRemoteThread, answered: AnsweredInterrupts
    ) -> ag.RunFinishedEvent | None:
        """Make one remote run and return its last event. If the run is interrupted, record that and return None."""
        answered = [(interrupt, _reject_unsupported_edit(interrupt, answer)) for interrupt, answer in answered]
        record_answers(turn, answered)
        rejected = {interrupt.call.id for interrupt, answer in answered if not answer.approved}
        reader = AguiEventReader(turn, thread, rejected)
        ending = await self._stream(_run_input(turn, thread, answered), reader)
        reader.record_pending_calls()
        turn.add_usage(sum(map(_read_usage, ending.usage or ()), Usage()))
        if isinstance(ending, ag.RunErrorEvent):
            raise self._server.error("failed", detail=ending.message)
        thread.waits, thread.untried = False, []
        match ending.outcome:
            case ag.RunFinishedInterruptOutcome(interrupts=interrupts):
                record_interrupts(
                    turn, [_read_interrupt(i, reader.open_call(i.tool_call_id), self._name) for i in interrupts]
                )
                thread.waits = True
                return None
            case ag.RunFinishedCancelledOutcome():
                raise self._server.error("cancelled the run by itself", "cancelled")
            case ag.RunFinishedSuccessOutcome(pending_tool_call_ids=[_, *_]):
                raise self._server.error("called a tool of its own front end, and none was offered")
            case _:
                return ending

    async def _stream(self, body: ag.RunAgentInput, reader: AguiEventReader) -> ag.RunFinishedEvent | ag.RunErrorEvent:
        server, headers = self._server, {"accept": "text/event-stream"}
        with server.translating_errors():
            async with server.http.stream("POST", server.url, json=_dump(body), headers=headers) as response:
                if not response.is_success:
                    await response.aread()
                    response.raise_for_status()
                frames = aiter(httpx2.EventSource(response, _MAX_EVENT_SIZE))
                async for frame in frames:
                    event = self._parse(frame.data)
                    if isinstance(event, ag.RunFinishedEvent | ag.RunErrorEvent):
                        await drain(frames)
                        return event
                    if event:
                        reader.read(event)
        raise server.truncation_error()

    def _parse(self, data: str) -> ag.BaseEvent | None:
        """The event in a frame, or None if the frame is empty or has a type that this version of AG-UI lacks."""
        try:
            return _EVENT.validate_json(data) if data else None
        except ValidationError as error:
            problem = error.errors()[0]
            if problem["type"] == "union_tag_invalid" and not problem["loc"]:
                return None
            detail = f"{'.'.join(map(str, problem['loc']))} {problem['msg']}"
            raise self._server.error("sent an event that is not AG-UI", detail=detail) from None


class AguiRemoteThread(BaseModel):
    """A session as the remote agent knows it. An AG-UI client keeps the history and sends all of it with each run.

    Messages are kept as the agent wrote them, since servers match them by id and need their encrypted values back.
    The thread is stored as a session note, so keep the field names.
    """

    id: str = Field(default_factory=lambda: str(uuid4()))
    """A UUID, as the official client sends."""
    messages: list[ag.Message] = []
    seen: str | None = None
    """The id of the last input that the agent was sent."""
    summary: str | None = None
    """The id of the summary that the thread starts with."""
    waits: bool = False
    """The agent has open interrupts."""
    untried: list[str] = []
    """The ids of the messages whose files have not yet been part of a successful run."""

    @property
    def answer(self) -> str:
        """The last text since the input that the agent wrote itself, not through a subagent."""
        for message in reversed(self.messages):
            if message.role == "user":
                break
            if message.role == "assistant" and message.content and message.subagent_run_id is None:
                return message.content
        return ""

    def add_input(self, turn: Turn) -> None:
        """Add the session's messages that the agent has not seen, and then the turn's input."""
        summary = next((message.id for message in reversed(turn.transcript.messages) if message.summarizes), None)
        unseen = UnseenMessages.of(turn, self.seen if summary == self.summary else None)
        if unseen.needs_new_history:
            self.messages = []
        # A server refuses new input on a thread with open interrupts, and may have stored files under the thread's id.
        if self._drop_untried_files(keep=unseen.input_id) or unseen.needs_new_history or self.waits:
            self.id = str(uuid4())
        self.seen, self.summary, self.waits = unseen.input_id, summary, False
        self._add_missing_results()
        for message in unseen.messages:
            if message.role == "user":
                self._add_user_message(message.id, message.text, message.files)
            elif message.text:
                self.messages.append(ag.AssistantMessage(id=message.id, content=message.text))
        if all(message.id != unseen.input_id for message in self.messages):
            self._add_user_message(unseen.input_id, turn.input.text, turn.input.files)
        while self.messages[-1].role not in ("user", "tool"):  # the output of a failed attempt at this input
            self.messages.pop()

    def _add_user_message(self, message_id: str, text: str, files: tuple[File, ...]) -> None:
        content = [ag.TextPart(text=text), *map(_media_part, files)] if files else text
        self.messages.append(ag.UserMessage(id=message_id, content=content))
        if files:
            self.untried.append(message_id)

    def _drop_untried_files(self, keep: str) -> bool:
        """Return whether any were dropped. Each run gets every message, so a file that failed one would fail all."""
        dropped = set(self.untried) - {keep}
        self.untried = [keep] if keep in self.untried else []
        for message in self.messages:
            if message.id in dropped and isinstance(message, ag.UserMessage) and not isinstance(message.content, str):
                message.content = "\n\n".join(
                    part.text if isinstance(part, ag.TextPart) else omitted_file_notice(f"({part.type})")
                    for part in message.content
                )
        return bool(dropped)

    def _add_missing_results(self) -> None:
        """Models refuse a history in which a tool call has no result."""
        unanswered: list[str] = []
        for message in self.messages:
            if isinstance(message, ag.AssistantMessage) and message.subagent_run_id is None:
                unanswered += [call.id for call in message.tool_calls or ()]
            elif isinstance(message, ag.ToolMessage) and message.tool_call_id in unanswered:
                unanswered.remove(message.tool_call_id)
        self.messages += [ag.ToolMessage(id=new_id("msg"), tool_call_id=call, content=NO_RESULT) for call in unanswered]


class AguiEventReader:
    """Writes a remote run's events into the turn's transcript, and into the thread that the next run is sent."""

    def __init__(self, turn: Turn, thread: AguiRemoteThread, rejected: set[str]) -> None:
        """`rejected` holds the local ids of the tool calls that were rejected just before this run."""
        self._turn = turn
        self._thread = thread
        self._rejected = rejected
        self._call_ids: dict[str, str] = dict(turn.recall(_CALL_IDS_KEY) or {})
        """The local id of each tool call, by its remote id."""
        self._pending_calls: dict[str, ag.ToolCall] = {}
        """Calls whose arguments are still arriving, by remote id."""
        self._messages: dict[tuple[str, str], Any] = {}
        """This run's messages, by role and id."""
        self._last_ids: dict[str, str] = {}
        """By role, the id that a chunk without an id continues."""
        self._streaming: ag.AssistantMessage | None = None
        """The message whose text the transcript is streaming."""

    def read(self, event: ag.BaseEvent) -> None:
        match event:
            case ag.TextMessageContentEvent() | ag.TextMessageChunkEvent():
                self._add_text(self._message("assistant", event.message_id, event.subagent_run_id), event.delta or "")
            case ag.TextMessageEndEvent(subagent_run_id=str()):  # not streamed, since subagents may write concurrently
                if message := self._messages.get(("assistant", event.message_id)):
                    self._turn.transcript.add_reasoning(f"{message.content or ''}\n")
            case ag.ReasoningMessageContentEvent() | ag.ReasoningMessageChunkEvent():
                self._message("reasoning", event.message_id, event.subagent_run_id).content += event.delta or ""
                self._turn.transcript.add_reasoning(event.delta or "")
            case ag.ReasoningEncryptedValueEvent():
                self._set_encrypted_value(event)
            case ag.ToolCallStartEvent() | ag.ToolCallArgsEvent() | ag.ToolCallChunkEvent():
                self._extend_call(event)
            case ag.ToolCallEndEvent():
                self._record_call(event.tool_call_id)
            case ag.ToolCallResultEvent():
                self._record_result(event)
            case ag.MessagesSnapshotEvent():
                self._replace_messages(event.messages)
            case ag.StateSnapshotEvent():
                self._set_state(event.snapshot)
            case ag.StateDeltaEvent():
                self._patch_state(event.model_dump(mode="json", by_alias=True)["delta"])
            case _:
                pass

    def record_pending_calls(self) -> None:
        """Record the calls that arrived as chunks, which have no end event."""
        for remote_id in list(self._pending_calls):
            self._record_call(remote_id)

    def open_call(self, remote_id: str | None) -> ToolCall | None:
        """The transcript's call for a remote id, if that call has no result yet."""
        local_id = self._call_ids.get(remote_id or "")
        return next((call for call in open_calls(self._turn.transcript) if call.id == local_id), None)

    def _message(self, role: str, message_id: str | None, subagent: str | None) -> Any:
        """Find a message of this run, or add it to the thread."""
        self._last_ids[role] = message_id = message_id or self._last_ids.get(role) or new_id("msg")
        if (message := self._messages.get((role, message_id))) is None:
            if role == "reasoning":
                message = ag.ReasoningMessage(id=message_id, content="", subagent_run_id=subagent)
            else:
                message = ag.AssistantMessage(id=message_id, subagent_run_id=subagent)
            self._messages[role, message_id] = message
            self._thread.messages.append(message)
        return message

    def _add_text(self, message: ag.AssistantMessage, text: str) -> None:
        message.content = (message.content or "") + text
        if text and message.subagent_run_id is None:
            if self._streaming and self._streaming.id != message.id:
                self._turn.transcript.finish_message()
            self._streaming = message
            self._turn.transcript.add_text(text)

    def _extend_call(self, event: ag.ToolCallStartEvent | ag.ToolCallArgsEvent | ag.ToolCallChunkEvent) -> None:
        self._last_ids["tool"] = call_id = event.tool_call_id or self._last_ids.get("tool", "")
        if call_id not in self._pending_calls and not isinstance(event, ag.ToolCallArgsEvent) and event.tool_call_name:
            call = ag.ToolCall(id=call_id, function=ag.FunctionCall(name=event.tool_call_name, arguments=""))
            self._pending_calls[call_id] = call
            message = self._message("assistant", event.parent_message_id or call_id, event.subagent_run_id)
            message.tool_calls = [*(message.tool_calls or ()), call]
        if call_id in self._pending_calls and not isinstance(event, ag.ToolCallStartEvent):
            self._pending_calls[call_id].function.arguments += event.delta or ""

    def _record_call(self, remote_id: str) -> None:
        remote = self._pending_calls.pop(remote_id, None)
        if remote is None or self.open_call(remote_id):  # a resumed run may send its call again
            return
        call = new_call(remote.function.name, _read_arguments(remote.function.arguments))
        self._call_ids[remote_id], self._streaming = call.id, None
        self._turn.remember(_CALL_IDS_KEY, self._call_ids)
        record_call(self._turn.transcript, call)

    def _record_result(self, event: ag.ToolCallResultEvent) -> None:
        self._record_call(event.tool_call_id)
        fields = event.model_dump(include={"tool_call_id", "content", "subagent_run_id", "metadata"})
        self._thread.messages.append(ag.ToolMessage(id=event.message_id, **fields))
        if call := self.open_call(event.tool_call_id):
            content = event.content
            if not isinstance(content, str):
                content = "\n".join(p.text if isinstance(p, ag.TextPart) else f"[{p.type}]" for p in content)
            failed = (event.metadata or {}).get("outcome") == "failed"
            outcome: Outcome = "rejected" if call.id in self._rejected else "failed" if failed else "success"
            self._streaming = None
            self._turn.transcript.finish_message()
            self._turn.transcript.add_result(
                ToolResult(call.id, call.name, self._turn.run.host.redact(content), outcome)
            )

    def _set_encrypted_value(self, event: ag.ReasoningEncryptedValueEvent) -> None:
        if event.subtype == "message":
            known = self._messages.get(("assistant", event.entity_id))
            targets = [known or self._message("reasoning", event.entity_id, event.subagent_run_id)]
        else:
            calls = (call for m in self._thread.messages if m.role == "assistant" for call in m.tool_calls or ())
            targets = [call for call in calls if call.id == event.entity_id]
        for target in targets:
            target.encrypted_value = event.encrypted_value

    def _replace_messages(self, messages: list[ag.Message]) -> None:
        """Apply a snapshot, and retract the text being streamed if the snapshot lacks it."""
        self._thread.messages = [message for message in messages if message.role != "activity"]
        self._messages = {(message.role, message.id): message for message in self._thread.messages}
        draft, replies = self._streaming, (message for message in messages if message.role == "assistant")
        if draft and not any(reply.id == draft.id or reply.content == draft.content for reply in replies):
            self._turn.transcript.retract()
            self._streaming = None

    def _set_state(self, state: Any) -> None:
        if state != _current_state(self._turn):
            self._turn.set_state(state)

    def _patch_state(self, patch: list[Any]) -> None:
        try:
            self._set_state(cast(Any, jsonpatch).apply_patch(_current_state(self._turn), patch))
        except (jsonpatch.JsonPatchException, JsonPointerException, TypeError):
            logger.warning("%s sent a change that does not fit the state, and it was left out", self._turn.node.name)


def _run_input(turn: Turn, thread: AguiRemoteThread, answered: AnsweredInterrupts) -> ag.RunAgentInput:
    context = {"Instructions": turn.options.instructions, "Context": turn.options.context}
    return ag.RunAgentInput(
        thread_id=thread.id,
        run_id=str(uuid4()),
        protocol_version="1.0",
        state=_current_state(turn),
        messages=thread.messages,
        tools=[],
        context=[ag.Context(description=name, value=text) for name, text in context.items() if text],
        forwarded_props={},
        resume=[_resume_entry(interrupt, answer) for interrupt, answer in answered] or None,
    )


def _reply(turn: Turn, text: str, result: Any) -> ChatMessage[Any]:
    """The turn's answer. Some servers put remarks in `result`, so beside a text it counts only as that text parsed."""
    if not text:
        return ChatMessage("" if result is None else result)
    with suppress(ValueError):
        if result is not None and from_json(text) == result:
            return ChatMessage(result)
    turn.transcript.finish_message()
    # An agent may end on a tool call. A user has then seen all its text, but a team still needs an answer.
    was_streamed = any(message.text == text for message in turn.transcript.own_messages)
    return ChatMessage("" if was_streamed and not (turn.transcript.has_answered or turn.parent) else text)


def _read_interrupt(interrupt: ag.Interrupt, call: ToolCall | None, agent: str) -> RemoteInterrupt:
    """Classify an interrupt as an approval or a question. `call` is the open tool call that it names, if any."""
    schema: dict[str, Any] = as_json(interrupt.response_schema or {})
    fields = _properties(schema)
    yes_or_no = schema.get("type") == "boolean" or "approved" in fields
    if yes_or_no or interrupt.reason == "tool_call" or (interrupt.reason == "confirmation" and not schema):
        message = interrupt.message or f"{agent} wants to {f'run {call.name}' if call else 'go on'}."
        approval = RemoteInterrupt.approval(interrupt.id, message)
        return replace(approval, call=call or approval.call, made_up=call is None, schema=schema)
    message = interrupt.message or f"{agent} needs more input."
    if len(fields) > 1:
        message += f" Answer with a JSON object of {', '.join(fields)}."
    labels = as_dict(next(iter(fields.values())) if len(fields) == 1 else schema).get("enum")
    choices = {"options": [{"label": as_text(label)} for label in labels]} if labels else None
    question = RemoteInterrupt.question(interrupt.id, message, choices or (interrupt.metadata or {}).get("arguments"))
    if call:
        question = replace(question, call=replace(call, arguments=question.call.arguments), made_up=False)
    return replace(question, schema=schema)


def _reject_unsupported_edit(interrupt: RemoteInterrupt, answer: Answer) -> Answer:
    """An agent that takes no edits would run the call with its original arguments, which nobody approved."""
    if interrupt.edited_arguments(answer) is not None and "editedArgs" not in _properties(interrupt.schema or {}):
        return Answer(approved=False, note=f"The user wants these arguments instead: {as_text(answer.arguments)}")
    return answer


def _resume_entry(interrupt: RemoteInterrupt, answer: Answer) -> ag.ResumeEntry:
    """An answer in the shape that the interrupt's schema asks for."""
    schema, interrupt_id = interrupt.schema or {}, interrupt.id or ""
    payload: Any
    if interrupt.kind == "question":
        if not answer.approved:
            return ag.ResumeEntry(interrupt_id=interrupt_id, status="cancelled")
        if len(fields := _properties(schema)) == 1:
            payload = {name: _coerce(answer.value, as_dict(field)) for name, field in fields.items()}
        else:
            payload = _coerce(answer.value, schema)
    elif schema.get("type") == "boolean":
        payload = answer.approved
    else:
        reason = None if answer.approved else answer.refusal
        decision = {"approved": answer.approved, "editedArgs": interrupt.edited_arguments(answer), "reason": reason}
        payload = {name: value for name, value in decision.items() if value is not None}
    return ag.ResumeEntry(interrupt_id=interrupt_id, status="resolved", payload=payload)


def _coerce(value: Any, schema: dict[str, Any]) -> Any:
    """Parse a text answer as JSON unless the schema wants a string. Invalid JSON is left for the agent to judge."""
    return value if schema.get("type", "string") == "string" else as_json(parse_if_json(value))


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    return as_dict(schema.get("properties"))


def _read_arguments(text: str) -> dict[str, Any]:
    arguments = parse_if_json(text or "{}")
    return cast(dict[str, Any], arguments) if isinstance(arguments, dict) else {"input": text}


def _read_usage(usage: ag.TokenUsage) -> Usage:
    counts = usage.input_tokens, usage.output_tokens, usage.cached_input_tokens, usage.reasoning_tokens
    return Usage(1, *(count or 0 for count in counts))


def _current_state(turn: Turn) -> Any:
    return {} if turn.run.state is None else turn.run.state


def _media_part(file: File) -> ag.ContentPart:
    if file.url:
        source = ag.UrlSource(value=file.url, mime_type=file.media_type)
    else:
        source = ag.DataSource(value=base64.b64encode(file.data or b"").decode(), mime_type=file.media_type)
    part_type = _MEDIA_PARTS.get(file.media_type.partition("/")[0], ag.DocumentPart)
    return part_type(source=source, metadata={"filename": file.name} if file.name else None)


def _dump(model: BaseModel) -> dict[str, Any]:
    return as_json(model.model_dump(by_alias=True, exclude_none=True))
