"""A client's messages: read as a new run's input or as answers to a waiting run, and kept for the task's history."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from a2a import types as wire
from a2a.utils.errors import ContentTypeNotSupportedError
from google.protobuf.json_format import MessageToDict, MessageToJson, ParseDict, SerializeToJsonError
from pydantic import BaseModel, ConfigDict, ValidationError

from agentpool.a2a_parts import data_part, file_part
from agentpool.errors import InvalidRequest, TooManyRequests
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import File, Message, Text, as_text, matches_media_type, parse_if_json
from agentpool.records import Run
from agentpool.requests import Caller, RunRequest
from agentpool.service import AnyNode, PoolService, SessionNote
from agentpool_server.protocols.a2a.converter import A2aFrameWriter, prompt_history, user_message, waiting_status
from agentpool_server.shared.inputs import data_url, file_from_url, guess_media_type, is_data_url
from agentpool_server.shared.text_approvals import (
    UNCLEAR_REPLY,
    TextDecision,
    may_hold_decision,
    next_to_ask,
    read_decision_in_parts,
    read_reply,
    reply_instructions,
)
from agentpool_server.shared.web import invalid_body

ORIGIN = "a2a"

ANSWER_NOTE = "a2a.answer"
"""By message id: an answer and the interrupts that it closed, so that a repeat cannot answer the run's next ones."""
STEERING_NOTE = "a2a.steering"
"""By task and message id: the message steered the task, so that a repeat cannot answer a later interrupt."""
_LAYOUT_KEY = "a2a_parts"
"""In a run's metadata: the first message's parts without their content, unless it was one plain text.

The content is read from the transcript, so what middleware refuses or rewrites is not kept here.
"""

_ADAPTER_KINDS = ("python", "acp", "a2a", "agui")
_MODEL_INPUT_MODES = (
    "text/plain",
    "application/json",
    "text/*",
    "image/*",
    "audio/*",
    "application/pdf",
    "application/xml",
    "application/yaml",
    "application/x-yaml",
    "application/msword",
    "application/vnd.ms-excel",
    "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
    "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
)


@dataclass(slots=True)
class A2aCall:
    """The state of one request, which the route and the handler share past the SDK."""

    caller: Caller
    node: AnyNode
    legacy: bool
    """The client speaks A2A 0.3."""
    accepted: bool = False
    """The response will be a task, so its HTTP status can be sent before it is ready."""
    rate_limit_error: TooManyRequests | None = None
    """A2A has no such error, so the route raises it as HTTP 429."""
    first_message: wire.Message | None = None
    """The request's message, if it started a task."""
    frames: A2aFrameWriter = field(default_factory=A2aFrameWriter)

    @property
    def is_structured(self) -> bool:
        return self.node.output_schema is not None


class _AnswerPart(BaseModel):
    """A data part that answers one interrupt or, without an `id`, all open interrupts of its kind."""

    model_config = ConfigDict(strict=True)

    approved: bool | None = None
    id: str | None = None
    reason: str | None = None
    arguments: dict[str, Any] | None = None
    always: bool = False
    value: Any = None


def input_modes(node: AnyNode) -> tuple[str, ...]:
    """The media types that a node's card lists. An agent that is not native decides for itself which files it takes."""
    return ("text/plain", "application/json", "*/*") if node.kind in _ADAPTER_KINDS else _MODEL_INPUT_MODES


def check_media_types(message: wire.Message, node: AnyNode) -> None:
    """Raises `ContentTypeNotSupportedError` for a part that states a type which the node's card does not list."""
    modes = input_modes(node)
    for part in message.parts:
        stated = part.media_type or (part.url[5:].partition(",")[0].partition(";")[0] if is_data_url(part.url) else "")
        if stated and not matches_media_type(stated, modes):
            raise ContentTypeNotSupportedError(f"{node.name} does not take {stated}. It takes {', '.join(modes)}.")


def read_message(message: wire.Message) -> Message:
    return Message.user(*map(_read_part, message.parts))


def read_request(message: wire.Message, call: A2aCall) -> RunRequest:
    only_data = len(message.parts) == 1 and message.parts[0].HasField("data")
    metadata: dict[str, Any] = {"a2a_context_id": message.context_id, "a2a_message_id": message.message_id}
    if (layout := [_without_content(part) for part in message.parts]) != [{"text": ""}]:
        metadata[_LAYOUT_KEY] = layout
    return RunRequest(
        node=call.node.name,
        messages=(read_message(message),),
        data=_read_data(message.parts[0]) if only_data else None,
        caller=call.caller,
        session=message.context_id or None,
        detached=True,
        origin=ORIGIN,
        metadata=metadata,
        idempotency_key=f"{ORIGIN} {call.node.name} {message.context_id!r} {message.message_id}",
    )


def is_text(message: wire.Message) -> bool:
    return all(part.HasField("text") for part in message.parts)


def is_answer(message: wire.Message, interrupts: Sequence[Interrupt]) -> bool:
    """Whether a text that names no task answers these interrupts: it approves or rejects, or all are questions."""
    only_questions = all(interrupt.takes_reply for interrupt in interrupts)
    return bool(interrupts) and (only_questions or _decision(message) is not None or may_hold_decision(_text(message)))


def is_decision(message: wire.Message) -> bool:
    """Whether a message can only be meant as an answer: `approve` or `reject`, or data with an answer's fields."""
    data = (part.data.struct_value.fields for part in message.parts if part.HasField("data"))
    return any("approved" in fields or "value" in fields for fields in data) or _decision(message) is not None


def read_answers(message: wire.Message, interrupts: Sequence[Interrupt]) -> dict[str, Answer]:
    """The message's answers, by interrupt id. Raises `InvalidRequest`."""
    if not all(part.HasField("text") or part.HasField("data") for part in message.parts):
        raise InvalidRequest("Answer with text or data. To send a file, leave out `taskId`: that starts a new task.")
    if is_text(message):
        return _text_answers(message, interrupts)
    data_parts = (part for part in message.parts if part.HasField("data"))
    answers = [pair for part in data_parts for pair in _data_answers(_read_data(part), interrupts).items()]
    if len(dict(answers)) < len(answers):
        raise InvalidRequest("The message answers the same question twice. Give each data part its own `id`.")
    return dict(answers)


def _text_answers(message: wire.Message, interrupts: Sequence[Interrupt]) -> dict[str, Answer]:
    """A text answers the open approvals. If there are none, it answers the first question, whatever it says."""
    if not (text := _text(message)).strip():
        raise InvalidRequest("The answer is empty.")
    if (asked := next_to_ask(interrupts))[0].takes_reply:
        return {asked[0].id: read_reply(asked[0], text)}
    if (decision := _decision(message)) is None and may_hold_decision(text):
        raise InvalidRequest(f"{UNCLEAR_REPLY} {reply_instructions(len(asked))}")
    decision = decision or TextDecision(Answer(approved=False, note=text))
    return {interrupt.id: decision.answer for interrupt in decision.among(asked)}


def _data_answers(data: Any, interrupts: Sequence[Interrupt]) -> dict[str, Answer]:
    usage = 'Answer an approval with data such as {"approved": true}, and a question with {"value": "the reply"}.'
    try:
        part = _AnswerPart.model_validate(data)
    except ValidationError as error:
        raise InvalidRequest(f"{usage} {invalid_body(error)}") from None
    has_value = part.value is not None
    approved = has_value if part.approved is None else part.approved
    answer = Answer(
        approved=approved, arguments=part.arguments, note=part.reason, for_session=part.always, value=part.value
    )
    chosen = TextDecision(answer, () if part.id is None else (part.id,)).among(interrupts)
    if part.approved is not False:  # a value must not approve a call, and an approval does not answer a question
        chosen = [interrupt for interrupt in chosen if interrupt.takes_reply == has_value]
    if not chosen or (part.approved is None and not has_value):
        raise InvalidRequest(usage)
    if len(chosen) > 1 and (has_value or part.arguments is not None):
        raise InvalidRequest(f"Several are open, so `{'value' if has_value else 'arguments'}` needs the `id` of one.")
    return {interrupt.id: answer for interrupt in chosen}


def _read_part(part: wire.Part) -> str | File:
    name = part.filename or None
    match part.WhichOneof("content"):
        case "text":
            return part.text
        case "data":
            return as_text(_read_data(part))
        case "raw" if part.raw:
            return File(part.media_type or guess_media_type(name), part.raw, name=name)
        case "url":
            try:
                return file_from_url(part.url, media_type=part.media_type, name=name)
            except ValueError as error:
                raise InvalidRequest(f"A file in the message cannot be used. {error}.") from None
        case _:
            raise InvalidRequest("A part must hold `text`, `data`, `url`, or base64 in `raw`.")


def _decision(message: wire.Message) -> TextDecision | None:
    return read_decision_in_parts([part.text for part in message.parts])


def _text(message: wire.Message) -> str:
    return "\n\n".join(part.text for part in message.parts if part.HasField("text"))


def _read_data(part: wire.Part) -> Any:
    try:
        return json.loads(MessageToJson(part.data), parse_float=_parse_number)
    except (ValueError, SerializeToJsonError):
        raise InvalidRequest("The numbers in a data part must be finite.") from None


def _parse_number(text: str) -> float:
    """Restore integers. Protobuf makes a float of every number, which would turn order 7 into order 7.0."""
    if 2**53 <= abs(number := float(text)) <= 2**64:  # probably an id, whose last digits are already lost
        raise InvalidRequest("A data part cannot hold an integer of 2^53 or more exactly. Send it as a string.")
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def dump_parts(message: wire.Message) -> list[dict[str, Any]]:
    return [MessageToDict(part) for part in message.parts]


def _without_content(part: wire.Part) -> dict[str, Any]:
    fields = {"mediaType": part.media_type, "metadata": part.HasField("metadata") and MessageToDict(part.metadata)}
    return {part.WhichOneof("content") or "": "", **{name: value for name, value in fields.items() if value}}


def _write_part(part: Text | File, sent: dict[str, Any]) -> wire.Part:
    """A stored part in the form that it was `sent` in, as far as that still fits."""
    if isinstance(part, File):
        written = file_part(replace(part, url=part.url or data_url(part)) if "url" in sent else part)
    elif "data" in sent and (data := parse_if_json(part.text)) != part.text:
        written = data_part(data)
    else:
        written = wire.Part(text=part.text)
    if written.WhichOneof("content") in sent:
        written.media_type = sent.get("mediaType", "")
        ParseDict({"metadata": sent.get("metadata")}, written)
    return written


async def _load_input(service: PoolService, call: A2aCall, run: Run) -> list[wire.Message]:
    """The first message. The transcript has it only once the run has started, and not if it was refused or undone."""
    if layout := run.metadata.get(_LAYOUT_KEY):
        stored = await service.sessions.messages(call.caller, run.session_id, run_id=run.id)
        if message := next((message for message in stored if message.role == "user"), None):
            parts = [part for part in message.parts if isinstance(part, Text | File)]
            forms: list[dict[str, Any]] = layout if len(layout) == len(parts) else [{}] * len(parts)
            return [user_message(run, run.metadata["a2a_message_id"], list(map(_write_part, parts, forms)))]
        if call.first_message and not run.ended_at:
            return [user_message(run, call.first_message.message_id, call.first_message.parts)]
    return prompt_history(run)


async def load_history(service: PoolService, call: A2aCall, run: Run) -> list[wire.Message]:
    """The client's first message, then each question and its answer. The result is an artifact, so it is not here."""
    caller, history = call.caller, await _load_input(service, call, run)
    if run.position and (interrupts := await service.runs.interrupts_of(caller, run.id)):
        notes = await service.notes.find(caller, ANSWER_NOTE, session_id=run.session_id)
        answers = [note for note in notes if note.value["task"] == run.id and "parts" in note.value]
        history += _questions_and_answers(run, caller, interrupts, answers)
    return history


def _questions_and_answers(
    run: Run, caller: Caller, interrupts: Sequence[Interrupt], answers: list[SessionNote]
) -> Iterator[wire.Message]:
    covered: set[str] = set()
    for interrupt in interrupts:
        if interrupt.status == "open":
            continue
        while any(interrupt.id in note.value["interrupts"] for note in answers):
            note = answers.pop(0)
            covered.update(note.value["interrupts"])
            yield waiting_status(
                run, caller, [asked for asked in interrupts if asked.id in note.value["asked"]]
            ).message
            yield _stored_message(run, note.key, note.value["parts"])
        if interrupt.id not in covered:  # it was answered through another protocol, or never
            yield waiting_status(run, caller, [interrupt]).message
            if interrupt.answer and interrupt.status in ("approved", "rejected"):
                fields = {"id": interrupt.id, "approved": interrupt.answer.approved, "value": interrupt.answer.value}
                part = data_part({name: value for name, value in fields.items() if value is not None})
                yield user_message(run, f"{interrupt.id}-answer", [part])
    if run.interrupts:
        yield waiting_status(run, caller, run.interrupts).message


def _stored_message(run: Run, message_id: str, parts: Sequence[dict[str, Any]]) -> wire.Message:
    return user_message(run, message_id, [ParseDict(part, wire.Part()) for part in parts])
