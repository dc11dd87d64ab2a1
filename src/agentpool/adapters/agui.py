"""Remote agents that speak AG-UI, as nodes.

A turn as runs of the remote agent: one, and another after each round of answers. Hanging up cancels a run.

A remote run's interrupts as our questions, and their answers in the form that each interrupt asks for.

Writes a remote run's events into our transcript, and into the thread that is sent back next time.

A session as the remote agent knows it. In AG-UI the client keeps the history, and sends all of it with each run.

It is kept as the remote wrote it, since servers recognise their messages by id and need their encrypted values back.
"""

from __future__ import annotations

import base64
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self, cast
from uuid import uuid4

import httpx2
import jsonpatch
from ag_ui import core as ag
from jsonpointer import JsonPointerException
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from pydantic_core import from_json

from agentpool.adapters.remote import (
    RemoteQuestion,
    RemoteServer,
    answers_in,
    drain,
    is_edit,
    new_call,
    pose,
    settle,
)
from agentpool.adapters.turns import NodeNote, UnseenMessages, omission_note, open_calls, record_call, unrepeatable
from agentpool.ids import new_id
from agentpool.interrupts import Answer
from agentpool.manifest import AguiAgentConfig
from agentpool.messages import ChatMessage, File, Outcome, ToolCall, ToolResult, Usage, as_json, as_text, parsed
from agentpool.models.message_conversion import NO_RESULT
from agentpool.nodes.node import Turn

logger = logging.getLogger(__name__)


def question_of(interrupt: ag.Interrupt, call: ToolCall | None, agent: str) -> RemoteQuestion:
    """`call` is the open one that the interrupt names."""
    schema: dict[str, Any] = as_json(interrupt.response_schema or {})
    fields = _fields(schema)
    yes_or_no = schema.get("type") == "boolean" or "approved" in fields
    if yes_or_no or interrupt.reason == "tool_call" or (interrupt.reason == "confirmation" and not schema):
        message = interrupt.message or f"{agent} wants to {f'run {call.name}' if call else 'go on'}."
        question = RemoteQuestion.approval(interrupt.id, message, None, None)
        return replace(question, call=call or question.call, made_up=call is None, schema=schema)
    message = interrupt.message or f"{agent} needs more input."
    if len(fields) > 1:
        message += f" Answer with a JSON object of {', '.join(fields)}."
    labels = _as_dict(next(iter(fields.values())) if len(fields) == 1 else schema).get("enum")
    choice = {"options": [{"label": as_text(label)} for label in labels]} if labels else None
    question = RemoteQuestion.question(interrupt.id, message, choice or (interrupt.metadata or {}).get("arguments"))
    if call:
        question = replace(question, call=replace(call, arguments=question.call.arguments), made_up=False)
    return replace(question, schema=schema)


def sendable(question: RemoteQuestion, answer: Answer) -> Answer:
    """An agent that takes no edits would run the call as it stands, which no one has approved."""
    if is_edit(question, answer) and "editedArgs" not in _fields(question.schema or {}):
        return Answer(approved=False, note=f"The user wants these arguments instead: {as_text(answer.arguments)}")
    return answer


def resume_entry(question: RemoteQuestion, answer: Answer) -> ag.ResumeEntry:
    schema, interrupt_id = question.schema or {}, question.id or ""
    payload: Any
    if question.kind == "question":
        if not answer.approved:
            return ag.ResumeEntry(interrupt_id=interrupt_id, status="cancelled")
        if len(fields := _fields(schema)) == 1:
            payload = {name: _typed(answer.value, _as_dict(field)) for name, field in fields.items()}
        else:
            payload = _typed(answer.value, schema)
    elif schema.get("type") == "boolean":
        payload = answer.approved
    else:
        edited = answer.arguments if is_edit(question, answer) else None
        given = {
            "approved": answer.approved,
            "editedArgs": edited,
            "reason": None if answer.approved else answer.refusal,
        }
        payload = {name: value for name, value in given.items() if value is not None}
    return ag.ResumeEntry(interrupt_id=interrupt_id, status="resolved", payload=payload)


def _typed(value: Any, schema: dict[str, Any]) -> Any:
    """People answer in text. What is not JSON is sent as it is, for the agent to judge."""
    return value if schema.get("type", "string") == "string" else as_json(parsed(value))


def _fields(schema: dict[str, Any]) -> dict[str, Any]:
    return _as_dict(schema.get("properties"))


def _as_dict(value: object) -> dict[str, Any]:
    return cast(dict[str, Any], value) if isinstance(value, dict) else {}


_NOTE = "agui.thread"
_MEDIA = {"image": ag.ImagePart, "audio": ag.AudioPart, "video": ag.VideoPart}


class AguiRemoteThread(BaseModel):
    id: str = Field(default_factory=lambda: str(uuid4()))
    """A UUID, as the official client sends."""
    messages: list[ag.Message] = []
    seen: str | None = None
    """The mark of the last turn that it was given."""
    summary: str | None = None
    """The id of the summary that it begins with."""
    waits: bool = False
    untried: list[str] = []
    """The ids of the messages with files that the agent has not yet got through a run with."""

    @classmethod
    async def of(cls, turn: Turn) -> Self:
        return cls.model_validate(await NodeNote.of(turn, _NOTE).read())

    async def save(self, turn: Turn) -> None:
        await NodeNote.of(turn, _NOTE).write(as_json(self.model_dump(by_alias=True, exclude_none=True)))

    def add_input(self, turn: Turn) -> None:
        """Add what the agent has missed of the session, and then this turn's input."""
        summary = next((message.id for message in reversed(turn.transcript.messages) if message.summarizes), None)
        missed = UnseenMessages.of(turn, self.seen if summary == self.summary else None)
        if missed.afresh:
            self.messages = []
        # A server takes nothing new on a thread whose interrupts are open, and may have kept the files by its id.
        if self._drop_untried_files(keep=missed.mark) or missed.afresh or self.waits:
            self.id = str(uuid4())
        self.seen, self.summary, self.waits = missed.mark, summary, False
        self._close_calls()
        for message in missed.messages:
            if message.role == "user":
                self._add_user_message(message.id, message.text, message.files)
            elif message.text:
                self.messages.append(ag.AssistantMessage(id=message.id, content=message.text))
        if all(message.id != missed.mark for message in self.messages):
            self._add_user_message(missed.mark, turn.input.text, turn.input.files)
        while self.messages[-1].role not in ("user", "tool"):  # what it had said when its last try at this input failed
            self.messages.pop()

    @property
    def last_word(self) -> str:
        """The agent's own last text since the input."""
        for message in reversed(self.messages):
            if message.role == "user":
                break
            if message.role == "assistant" and message.content and message.subagent_run_id is None:
                return message.content
        return ""

    def _add_user_message(self, message_id: str, text: str, files: tuple[File, ...]) -> None:
        self.messages.append(_user_message(message_id, text, files))
        if files:
            self.untried.append(message_id)

    def _drop_untried_files(self, keep: str) -> bool:
        """Whether there were any. A file that failed one run would fail them all, since each is sent every message."""
        dropped = set(self.untried) - {keep}
        self.untried = [keep] if keep in self.untried else []
        for message in self.messages:
            if message.id in dropped and isinstance(message, ag.UserMessage) and not isinstance(message.content, str):
                message.content = "\n\n".join(
                    part.text if isinstance(part, ag.TextPart) else omission_note(f"({part.type})")
                    for part in message.content
                )
        return bool(dropped)

    def _close_calls(self) -> None:
        """Models refuse a history in which a call has no result."""
        unanswered: list[str] = []
        for message in self.messages:
            if isinstance(message, ag.AssistantMessage) and message.subagent_run_id is None:
                unanswered += [call.id for call in message.tool_calls or ()]
            elif isinstance(message, ag.ToolMessage) and message.tool_call_id in unanswered:
                unanswered.remove(message.tool_call_id)
        self.messages += [ag.ToolMessage(id=new_id("msg"), tool_call_id=call, content=NO_RESULT) for call in unanswered]


def _user_message(message_id: str, text: str, files: tuple[File, ...]) -> ag.UserMessage:
    return ag.UserMessage(id=message_id, content=[ag.TextPart(text=text), *map(_media, files)] if files else text)


def _media(file: File) -> ag.ContentPart:
    if file.url:
        source = ag.UrlSource(value=file.url, mime_type=file.media_type)
    else:
        source = ag.DataSource(value=base64.b64encode(file.data or b"").decode(), mime_type=file.media_type)
    kind = _MEDIA.get(file.media_type.partition("/")[0], ag.DocumentPart)
    return kind(source=source, metadata={"filename": file.name} if file.name else None)


_CALLS = "calls"


class AguiEventReader:
    def __init__(self, turn: Turn, thread: AguiRemoteThread, rejected: set[str]) -> None:
        """`rejected` holds our ids of the calls that were refused just before this run."""
        self._turn = turn
        self._thread = thread
        self._rejected = rejected
        self._call_ids: dict[str, str] = dict(turn.recall(_CALLS) or {})
        """Ours, by the remote's."""
        self._unrecorded: dict[str, ag.ToolCall] = {}
        self._writing: dict[tuple[str, str], Any] = {}
        """This run's messages, by role and id."""
        self._latest: dict[str, str] = {}
        """By role, the id that a chunk without one belongs to."""
        self._speaking: ag.AssistantMessage | None = None
        """The message whose text is in the transcript's draft."""

    def read(self, event: ag.BaseEvent) -> None:
        match event:
            case ag.TextMessageContentEvent() | ag.TextMessageChunkEvent():
                self._say(self._message("assistant", event.message_id, event.subagent_run_id), event.delta or "")
            case ag.TextMessageEndEvent(subagent_run_id=str()):  # whole, since subagents may speak at once
                if said := self._writing.get(("assistant", event.message_id)):
                    self._turn.transcript.add_reasoning(f"{said.content or ''}\n")
            case ag.ReasoningMessageContentEvent() | ag.ReasoningMessageChunkEvent():
                self._message("reasoning", event.message_id, event.subagent_run_id).content += event.delta or ""
                self._turn.transcript.add_reasoning(event.delta or "")
            case ag.ReasoningEncryptedValueEvent():
                self._keep_encrypted(event)
            case ag.ToolCallStartEvent() | ag.ToolCallArgsEvent() | ag.ToolCallChunkEvent():
                self._extend_call(event)
            case ag.ToolCallEndEvent():
                self._record(event.tool_call_id)
            case ag.ToolCallResultEvent():
                self._finish_call(event)
            case ag.MessagesSnapshotEvent():
                self._replace_messages(event.messages)
            case ag.StateSnapshotEvent():
                self._set_state(event.snapshot)
            case ag.StateDeltaEvent():
                self._patch_state(event.model_dump(mode="json", by_alias=True)["delta"])
            case _:
                pass

    def record_calls(self) -> None:
        """Those that came in chunks have no end of their own."""
        for call_id in list(self._unrecorded):
            self._record(call_id)

    def open_call(self, remote_id: str | None) -> ToolCall | None:
        ours = self._call_ids.get(remote_id or "")
        return next((call for call in open_calls(self._turn.transcript) if call.id == ours), None)

    def _message(self, role: str, message_id: str | None, subagent: str | None) -> Any:
        self._latest[role] = message_id = message_id or self._latest.get(role) or new_id("msg")
        if (message := self._writing.get((role, message_id))) is None:
            if role == "reasoning":
                message = ag.ReasoningMessage(id=message_id, content="", subagent_run_id=subagent)
            else:
                message = ag.AssistantMessage(id=message_id, subagent_run_id=subagent)
            self._writing[role, message_id] = message
            self._thread.messages.append(message)
        return message

    def _say(self, message: ag.AssistantMessage, text: str) -> None:
        message.content = (message.content or "") + text
        if text and message.subagent_run_id is None:
            if self._speaking and self._speaking.id != message.id:
                self._turn.transcript.finish_message()
            self._speaking = message
            self._turn.transcript.add_text(text)

    def _extend_call(self, event: ag.ToolCallStartEvent | ag.ToolCallArgsEvent | ag.ToolCallChunkEvent) -> None:
        self._latest["tool"] = call_id = event.tool_call_id or self._latest.get("tool", "")
        if call_id not in self._unrecorded and not isinstance(event, ag.ToolCallArgsEvent) and event.tool_call_name:
            call = ag.ToolCall(id=call_id, function=ag.FunctionCall(name=event.tool_call_name, arguments=""))
            self._unrecorded[call_id] = call
            message = self._message("assistant", event.parent_message_id or call_id, event.subagent_run_id)
            message.tool_calls = [*(message.tool_calls or ()), call]
        if call_id in self._unrecorded and not isinstance(event, ag.ToolCallStartEvent):
            self._unrecorded[call_id].function.arguments += event.delta or ""

    def _record(self, remote_id: str) -> None:
        remote = self._unrecorded.pop(remote_id, None)
        if remote is None or self.open_call(remote_id):  # a resumed run may tell of its call again
            return
        call = new_call(remote.function.name, _arguments_in(remote.function.arguments))
        self._call_ids[remote_id], self._speaking = call.id, None
        self._turn.remember(_CALLS, self._call_ids)
        record_call(self._turn.transcript, call)

    def _finish_call(self, event: ag.ToolCallResultEvent) -> None:
        self._record(event.tool_call_id)
        fields = event.model_dump(include={"tool_call_id", "content", "subagent_run_id", "metadata"})
        self._thread.messages.append(ag.ToolMessage(id=event.message_id, **fields))
        if call := self.open_call(event.tool_call_id):
            content = event.content
            if not isinstance(content, str):
                content = "\n".join(p.text if isinstance(p, ag.TextPart) else f"[{p.type}]" for p in content)
            failed = (event.metadata or {}).get("outcome") == "failed"
            outcome: Outcome = "rejected" if call.id in self._rejected else "failed" if failed else "success"
            self._turn.transcript.finish_message()
            self._speaking = None
            content = self._turn.run.host.redact(as_json(content))
            self._turn.transcript.add_result(ToolResult(call.id, call.name, content, outcome))

    def _keep_encrypted(self, event: ag.ReasoningEncryptedValueEvent) -> None:
        if event.subtype == "message":
            known = self._writing.get(("assistant", event.entity_id))
            holders = [known or self._message("reasoning", event.entity_id, event.subagent_run_id)]
        else:
            calls = (call for m in self._thread.messages if m.role == "assistant" for call in m.tool_calls or ())
            holders = [call for call in calls if call.id == event.entity_id]
        for holder in holders:
            holder.encrypted_value = event.encrypted_value

    def _replace_messages(self, messages: list[ag.Message]) -> None:
        self._thread.messages = [message for message in messages if message.role != "activity"]
        self._writing = {(message.role, message.id): message for message in self._thread.messages}
        draft = self._speaking
        if draft and not any(
            m.role == "assistant" and (m.id == draft.id or m.content == draft.content) for m in messages
        ):
            self._turn.transcript.retract()
            self._speaking = None

    def _set_state(self, state: Any) -> None:
        if state != state_of(self._turn):
            self._turn.set_state(state)

    def _patch_state(self, patch: list[Any]) -> None:
        try:
            self._set_state(cast(Any, jsonpatch).apply_patch(state_of(self._turn), patch))
        except (jsonpatch.JsonPatchException, JsonPointerException, TypeError):
            logger.warning("%s sent a change that does not fit the state, and it was left out", self._turn.node.name)


def state_of(turn: Turn) -> Any:
    return {} if turn.run.state is None else turn.run.state


def _arguments_in(text: str) -> dict[str, Any]:
    arguments = parsed(text or "{}")
    return cast(dict[str, Any], arguments) if isinstance(arguments, dict) else {"input": text}


_EVENT: TypeAdapter[ag.BaseEvent] = TypeAdapter(ag.Event)
_MAX_EVENT_SIZE = 64 * 2**20  # a snapshot holds the whole thread, with its files


class AguiClient:
    def __init__(self, name: str, config: AguiAgentConfig) -> None:
        self._name = name
        self._server = RemoteServer(name, config.endpoint, config.headers, config.timeout)

    async def answer(self, turn: Turn) -> ChatMessage[Any]:
        async with unrepeatable(turn):
            thread = await AguiRemoteThread.of(turn)
            if not (answered := answers_in(turn)):
                thread.add_input(turn)
            try:
                while (finished := await self._run(turn, thread, answered)) is None:
                    answered = answers_in(turn)
            finally:  # also after a failure, so that the agent learns which of its calls ran
                await thread.save(turn)
            return _reply(turn, thread, finished.result)

    async def aclose(self) -> None:
        await self._server.http.aclose()

    async def _run(
        self, turn: Turn, thread: AguiRemoteThread, answered: Sequence[tuple[RemoteQuestion, Answer]]
    ) -> ag.RunFinishedEvent | None:
        """Give the run's last event, or pose its questions and give None."""
        answered = [(question, sendable(question, answer)) for question, answer in answered]
        for question, answer in answered:
            settle(turn, question, answer)
        reader = AguiEventReader(
            turn, thread, {question.call.id for question, answer in answered if not answer.approved}
        )
        ending = await self._stream(_input_of(turn, thread, [resume_entry(*pair) for pair in answered]), reader)
        reader.record_calls()
        turn.add_usage(sum(map(_usage_of, ending.usage or ()), Usage()))
        if isinstance(ending, ag.RunErrorEvent):
            raise self._server.error("failed", words=ending.message)
        thread.waits, thread.untried = False, []
        match ending.outcome:
            case ag.RunFinishedInterruptOutcome(interrupts=interrupts):
                pose(turn, [question_of(one, reader.open_call(one.tool_call_id), self._name) for one in interrupts])
                thread.waits = True
                return None
            case ag.RunFinishedCancelledOutcome():
                raise self._server.error("cancelled the run by itself", "cancelled")
            case ag.RunFinishedSuccessOutcome(pending_tool_call_ids=[_, *_]):
                raise self._server.error("called a tool of its own front end, and none was offered")
            case _:
                return ending

    async def _stream(self, asked: ag.RunAgentInput, reader: AguiEventReader) -> ag.RunFinishedEvent | ag.RunErrorEvent:
        body = as_json(asked.model_dump(by_alias=True, exclude_none=True))
        server, headers = self._server, {"accept": "text/event-stream"}
        with server.explained():
            async with server.http.stream("POST", server.url, json=body, headers=headers) as response:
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
        raise server.cut()

    def _parse(self, data: str) -> ag.BaseEvent | None:
        """None for an event of a kind that this version of AG-UI lacks."""
        try:
            return _EVENT.validate_json(data) if data else None
        except ValidationError as error:
            problem = error.errors()[0]
            if problem["type"] == "union_tag_invalid" and not problem["loc"]:
                return None
            words = f"{'.'.join(map(str, problem['loc']))} {problem['msg']}"
            raise self._server.error("sent an event that is not AG-UI", words=words) from None


def _input_of(turn: Turn, thread: AguiRemoteThread, resume: list[ag.ResumeEntry]) -> ag.RunAgentInput:
    given = {"Instructions": turn.options.instructions, "Context": turn.options.context}
    return ag.RunAgentInput(
        thread_id=thread.id,
        run_id=str(uuid4()),
        protocol_version="1.0",
        state=state_of(turn),
        messages=thread.messages,
        tools=[],
        context=[ag.Context(description=name, value=text) for name, text in given.items() if text],
        forwarded_props={},
        resume=resume or None,
    )


def _reply(turn: Turn, thread: AguiRemoteThread, result: Any) -> ChatMessage[Any]:
    """A `result` beside a text is the answer only if it is that text as data. Others use it for remarks."""
    if not (text := thread.last_word):
        return ChatMessage("" if result is None else result)
    with suppress(ValueError):
        if result is not None and from_json(text) == result:
            return ChatMessage(result)
    turn.transcript.finish_message()
    # An agent may end on a tool call. Its user has then seen all that it said, but a team still needs an answer.
    said = any(message.text == text for message in turn.transcript.own)
    return ChatMessage("" if said and not (turn.transcript.answered or turn.parent) else text)


def _usage_of(used: ag.TokenUsage) -> Usage:
    counts = used.input_tokens, used.output_tokens, used.cached_input_tokens, used.reasoning_tokens
    return Usage(1, *(count or 0 for count in counts))
