"""Converts between AG-UI's models and the pool's: requests, messages, interrupts and answers.

A message has the same id whether it is streamed or reloaded.
"""

from __future__ import annotations

import base64
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ag_ui import core as ag
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from agentpool.errors import InvalidRequest
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import File, Message, Reasoning, Text, ToolCall, ToolResult, as_dict, as_json, as_text
from agentpool.requests import Caller, RunOptions, RunRequest
from agentpool_server.shared.files import with_links
from agentpool_server.shared.inputs import (
    UNREADABLE_NOTE,
    ClientFunction,
    ResentConversation,
    as_auxiliary,
    check_references,
    decode_base64,
    file_from_url,
    history_length,
    image_from_url,
    is_auxiliary,
    parse_tool_arguments,
    select_tools,
)
from agentpool_server.shared.streams import sse_frame
from agentpool_server.shared.web import invalid_body

_MediaPart = ag.ImagePart | ag.AudioPart | ag.VideoPart | ag.DocumentPart

_MEDIA_PARTS = {"image": ag.ImagePart, "audio": ag.AudioPart, "video": ag.VideoPart}
_INTERRUPT_REASONS = {
    "approval": "tool_call",
    "question": "input_required",
    "sign_in": "input_required",
    "breakpoint": "confirmation",
}


# Clients are sent the JSON Schemas of these two models, with their docstrings.
class ApprovalPayload(BaseModel):
    """Whether to go on."""

    model_config = ConfigDict(strict=True)

    approved: bool
    edited_args: dict[str, Any] | None = Field(None, alias="editedArgs", description="Replaces all the arguments.")
    reason: str | None = Field(None, description="Shown to the model after a rejection.")
    for_session: bool = Field(False, alias="forSession", description="Do not ask about this tool again in this thread.")


class QuestionPayload(BaseModel):
    """The answer to a question."""

    model_config = ConfigDict(strict=True)

    value: str | list[str] = Field(description="An option's label or the user's own words, or a list of them.")


_APPROVAL_SCHEMA = ApprovalPayload.model_json_schema()
_QUESTION_SCHEMA = QuestionPayload.model_json_schema()


def read_request(body: ag.RunAgentInput, node: str, caller: Caller) -> RunRequest:
    messages = [message for message in body.messages if message.subagent_run_id is None]
    instructions = [m.content for m in messages if isinstance(m, ag.SystemMessage | ag.DeveloperMessage) and m.content]
    context = [f"{entry.description}:\n{entry.value}" for entry in body.context or ()]
    options = RunOptions(
        instructions="\n\n".join(instructions) or None,
        context="\n\n".join(["Context from the user's application:", *context]) if context else None,
        client_tools=select_tools(map(_read_tool, body.tools or ()), None)[0],
        state=None if body.state == {} else as_json(body.state),  # a client without state sends an empty object
    )
    request = RunRequest(
        node=node,
        messages=tuple(_read_messages(messages)),
        caller=caller,
        session=body.thread_id,
        resent=True,
        catches_up=True,
        options=options,
        origin="agui",
    )
    # An auxiliary request, such as one for suggestions, stays in the thread that the client made for it.
    return replace(as_auxiliary(request), session=body.thread_id) if is_auxiliary(request) else request


def read_answer(entry: ag.ResumeEntry, interrupt: Interrupt) -> Answer:
    """Raises `InvalidRequest` for a payload that is not a clear answer."""
    if entry.status == "cancelled":
        return Answer(approved=False)
    if interrupt.takes_reply:
        return _read_reply(as_json(entry.payload), interrupt)
    try:
        payload = ApprovalPayload.model_validate(as_json(entry.payload))
    except ValidationError as error:
        subject, problem = f"{interrupt.kind} {interrupt.id}", invalid_body(error)
        usage = f'resume: The {subject} needs a payload like {{"approved": true}}, and is still open.'
        raise InvalidRequest(f"{usage} {problem}" if problem.field else usage) from None
    arguments = payload.edited_args if payload.approved else None
    return Answer(approved=payload.approved, arguments=arguments, note=payload.reason, for_session=payload.for_session)


def _read_reply(payload: object, question: Interrupt) -> Answer:
    if as_dict(payload).get("approved") is False:
        return Answer(approved=False)
    fields = {"value": payload} if type(payload) in (str, list) else payload
    try:
        return Answer(approved=True, value=QuestionPayload.model_validate(fields).value)
    except ValidationError:
        usage = f'resume: The question {question.id} needs a payload like {{"value": "the reply"}}, and is still open.'
        raise InvalidRequest(usage) from None


def _read_tool(tool: ag.Tool) -> ClientFunction:
    """AG-UI has no rule for a tool's name, so any name is taken."""
    schema: object = tool.parameters or {}
    if not (tool.name and isinstance(schema, dict)):
        raise InvalidRequest(f"tools: {tool.name!r} needs a name, and a JSON Schema object as its parameters.")
    try:
        parameters = check_references(as_json(schema))
    except ValueError as error:
        raise InvalidRequest(f"tools: The parameters of {tool.name!r} cannot be used. {error}.") from None
    return ClientFunction.model_construct(name=tool.name, description=tool.description or None, parameters=parameters)


def _read_messages(messages: Sequence[ag.Message]) -> list[Message]:
    conversation, history = ResentConversation(), history_length([message.role for message in messages])
    for index, message in enumerate(messages):
        if isinstance(message, ag.UserMessage):
            conversation.add_user(_read_content(message, is_history=index < history), message.id)
        elif isinstance(message, ag.AssistantMessage) and (message.content or message.tool_calls):
            sent = message.tool_calls or ()
            calls = [ToolCall(c.id, c.function.name, parse_tool_arguments(c.function.arguments)) for c in sent]
            conversation.add_response(message.content, calls, message.id)
        elif isinstance(message, ag.ToolMessage):
            parts = [*_read_content(message, is_history=index < history), Text(message.error or "")]
            parts = [part for part in parts if part != Text("")]
            conversation.add_result(message.tool_call_id, parts, message.id, failed=bool(message.error))
    return conversation.messages


def _read_content(message: ag.UserMessage | ag.ToolMessage, *, is_history: bool) -> list[Text | File]:
    if isinstance(message.content, str):
        return [Text(message.content)]
    parts: list[Text | File] = []
    for part in message.content:
        try:
            parts.append(Text(part.text) if isinstance(part, ag.TextPart) else _read_file(part))
        except ValueError as error:
            if not is_history:
                raise InvalidRequest(f"A file in the message {message.id!r} cannot be used. {error}.") from None
            parts.append(Text(UNREADABLE_NOTE))
    return parts


def _read_file(part: _MediaPart) -> File:
    match part.metadata:
        case {"filename": str(name)}:
            pass
        case _:
            name = None
    source = part.source
    if isinstance(source, ag.FileSource):
        raise ValueError("This server stores no uploads, so send it as data or by its URL")
    if isinstance(source, ag.DataSource):
        return File(source.mime_type, decode_base64(source.value), name=name)
    return (image_from_url if part.type == "image" else file_from_url)(
        source.value, media_type=source.mime_type, name=name
    )


def write_message(message: Message, subagent: str | None, *, named: bool) -> Iterator[ag.Message]:
    """With `named`, an assistant's message has its node's name."""
    if message.role == "user":
        content = _write_content([part for part in message.parts if isinstance(part, Text | File)])
        yield ag.UserMessage(id=message.id, content=content)
    elif message.role == "assistant":
        if reasoning := "".join(part.text for part in message.parts if isinstance(part, Reasoning)):
            yield ag.ReasoningMessage(id=reasoning_id(message.id), content=reasoning, subagent_run_id=subagent)
        if (text := with_links(message.text, () if subagent else message.files)) or message.calls:
            yield ag.AssistantMessage(
                id=message.id,
                name=message.node if named else None,
                content=text or None,
                tool_calls=[write_call(call.id, call.name, call.arguments) for call in message.calls] or None,
                subagent_run_id=subagent,
                metadata=None if message.status == "complete" else {"status": message.status},
            )
    for index, result in enumerate(message.results):
        yield write_result(f"{message.id}-{index}" if index else message.id, result, subagent)


def reasoning_id(message_id: str) -> str:
    """The id for a message's reasoning, which in AG-UI is a message of its own."""
    return f"{message_id}-reasoning"


def write_call(call_id: str, name: str, arguments: dict[str, Any]) -> ag.ToolCall:
    return ag.ToolCall(id=call_id, function=ag.FunctionCall(name=name, arguments=as_text(arguments)))


def write_result(message_id: str, result: ToolResult, subagent: str | None) -> ag.ToolMessage:
    """A stored file that is too large to embed is left out: the answer links to it."""
    files = (file for file in result.files if file.data is not None or file.url)
    return ag.ToolMessage(
        id=message_id,
        tool_call_id=result.call_id,
        content=_write_content([Text(as_text(result.content)), *files]),
        subagent_run_id=subagent,
        metadata=None if result.outcome == "success" else {"outcome": result.outcome},
    )


def write_interrupt(interrupt: Interrupt) -> ag.Interrupt:
    details = {"agent": interrupt.node, "tool": interrupt.tool, "arguments": interrupt.arguments}
    return ag.Interrupt(
        id=interrupt.id,
        reason=_INTERRUPT_REASONS[interrupt.kind],
        message=interrupt.message,
        tool_call_id=interrupt.call_id,
        response_schema=_QUESTION_SCHEMA if interrupt.takes_reply else _APPROVAL_SCHEMA,
        expires_at=interrupt.expires_at.isoformat(timespec="milliseconds"),
        subagent_run_id=None if interrupt.asking_session_id == interrupt.session_id else interrupt.asking_session_id,
        metadata={name: value for name, value in details.items() if value is not None},
    )


def write_outcome(interrupts: Sequence[Interrupt]) -> ag.RunFinishedOutcome:
    """The outcome of an AG-UI run that leaves its client these interrupts to answer, which may be none."""
    if not interrupts:
        return ag.RunFinishedSuccessOutcome()
    return ag.RunFinishedInterruptOutcome(interrupts=list(map(write_interrupt, interrupts)))


def write_state(state: Any) -> Any:
    """Clients expect an empty object where there is no state."""
    return {} if state is None else state


def _write_content(parts: Sequence[Text | File]) -> str | list[ag.ContentPart]:
    if len(parts) == 1 and isinstance(parts[0], Text):
        return parts[0].text
    return [ag.TextPart(text=part.text) if isinstance(part, Text) else _write_file(part) for part in parts]


def _write_file(file: File) -> _MediaPart:
    if file.url:
        source = ag.UrlSource(value=file.url, mime_type=file.media_type)
    else:
        source = ag.DataSource(value=base64.b64encode(file.data or b"").decode(), mime_type=file.media_type)
    metadata: Any = {"filename": file.name} if file.name else None
    return _MEDIA_PARTS.get(file.media_type.partition("/")[0], ag.DocumentPart)(source=source, metadata=metadata)


def run_started(body: ag.RunAgentInput) -> ag.RunStartedEvent:
    return ag.RunStartedEvent(
        thread_id=body.thread_id,
        run_id=body.run_id,
        parent_run_id=body.parent_run_id,
        protocol_version=ag.PROTOCOL_VERSION,
    )


def dump(model: BaseModel) -> dict[str, Any]:
    """A model as JSON. AG-UI's models themselves omit empty optional fields, which clients would refuse as nulls."""
    return model.model_dump(mode="json", by_alias=True)


def frames(*events: ag.BaseEvent) -> bytes:
    """Events as server-sent event frames."""
    return b"".join(sse_frame(dump(event)) for event in events)
