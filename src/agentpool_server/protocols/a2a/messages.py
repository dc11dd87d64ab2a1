"""Reads a client's message: as the input of a new run, or as the answer to a waiting one.

A task's `history`: the client's first message, then each question and its answer. The result is an artifact.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from a2a import types as wire
from a2a.utils.errors import ContentTypeNotSupportedError
from google.protobuf.json_format import MessageToDict, MessageToJson, ParseDict, SerializeToJsonError
from pydantic import BaseModel, ConfigDict, ValidationError

from agentpool.a2a_parts import data_part
from agentpool.errors import InvalidRequest
from agentpool.events import RunWaiting
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import File, Message, as_text, is_among
from agentpool.records import Run
from agentpool.requests import Caller, RunRequest
from agentpool.service import PoolService, SessionNote
from agentpool_server.protocols.a2a import converter
from agentpool_server.protocols.a2a.routes import A2aCall, input_modes_of
from agentpool_server.shared.inputs import is_data_url, read_url, type_of
from agentpool_server.shared.text_approvals import (
    UNCLEAR_REPLY,
    TextDecision,
    decision_among,
    holds_decision,
    how_to_reply,
    read_reply,
)
from agentpool_server.shared.web import invalid_body

ORIGIN = "a2a"


class _Verdict(BaseModel):
    """A data part that answers one interrupt or, without an `id`, all that are open and of its kind."""

    model_config = ConfigDict(strict=True)

    approved: bool | None = None
    id: str | None = None
    reason: str | None = None
    arguments: dict[str, Any] | None = None
    always: bool = False
    value: Any = None


def read_request(message: wire.Message, call: A2aCall) -> RunRequest:
    only_data = len(message.parts) == 1 and message.parts[0].HasField("data")
    return RunRequest(
        node=call.node.name,
        messages=(Message.user(*map(_content, message.parts)),),
        data=_data(message.parts[0]) if only_data else None,
        caller=call.caller,
        session=message.context_id or None,
        detached=True,
        origin=ORIGIN,
        metadata={"a2a_context_id": message.context_id, "a2a_message_id": message.message_id},
        idempotency_key=f"{ORIGIN} {call.node.name} {message.context_id!r} {message.message_id}",
    )


def check_media_types(message: wire.Message, call: A2aCall) -> None:
    """Raises `ContentTypeNotSupportedError` for a part that states a type which the node's card does not list."""
    modes = input_modes_of(call.node)
    for part in message.parts:
        stated = part.media_type or (part.url[5:].partition(",")[0].partition(";")[0] if is_data_url(part.url) else "")
        if stated and not is_among(stated, modes):
            raise ContentTypeNotSupportedError(f"{call.node.name} does not take {stated}. It takes {', '.join(modes)}.")


def reused_id(message: wire.Message) -> InvalidRequest:
    return InvalidRequest(
        f"The `messageId` {message.message_id!r} was already used for a different message. Give each a new one."
    )


def is_text(message: wire.Message) -> bool:
    return all(part.HasField("text") for part in message.parts)


def is_answer(message: wire.Message, asked: Sequence[Interrupt]) -> bool:
    """Whether a text that names no task is for these: it says `approve` or `reject`, or they are all questions."""
    only_questions = all(interrupt.kind == "question" for interrupt in asked)
    return bool(asked) and (only_questions or _decision(message) is not None or holds_decision(_text(message)))


def read_answers(message: wire.Message, asked: Sequence[Interrupt]) -> dict[str, Answer]:
    """The answers by their interrupts' ids. Raises `InvalidRequest`."""
    if not all(part.HasField("text") or part.HasField("data") for part in message.parts):
        raise InvalidRequest("Answer with text or data. To send a file, leave out `taskId`: that starts a new task.")
    if is_text(message):
        return _in_text(message, asked)
    answers = [pair for part in message.parts if part.HasField("data") for pair in _in_data(_data(part), asked).items()]
    if len(dict(answers)) < len(answers):
        raise InvalidRequest("The message answers the same question twice. Give each data part its own `id`.")
    return dict(answers)


def _in_text(message: wire.Message, asked: Sequence[Interrupt]) -> dict[str, Answer]:
    """Approvals come first. Once there are none, each text answers the first question, whatever its words."""
    if not (text := _text(message)).strip():
        raise InvalidRequest("The answer is empty.")
    if not (approvals := [interrupt for interrupt in asked if interrupt.kind != "question"]):
        return {asked[0].id: read_reply(asked[0], text)}
    if (decision := _decision(message)) is None and holds_decision(text):
        raise InvalidRequest(f"{UNCLEAR_REPLY} {how_to_reply(len(approvals))}")
    decision = decision or TextDecision(Answer(approved=False, note=text))
    return {interrupt.id: decision.answer for interrupt in decision.among(approvals)}


def _in_data(data: Any, asked: Sequence[Interrupt]) -> dict[str, Answer]:
    wanted = 'Answer an approval with data such as {"approved": true}, and a question with {"value": "the reply"}.'
    try:
        verdict = _Verdict.model_validate(data)
    except ValidationError as error:
        raise InvalidRequest(f"{wanted} {invalid_body(error)}") from None
    replies = verdict.value is not None
    answer = Answer(
        approved=replies if verdict.approved is None else verdict.approved,
        arguments=verdict.arguments,
        note=verdict.reason,
        for_session=verdict.always,
        value=verdict.value,
    )
    chosen = TextDecision(answer, () if verdict.id is None else (verdict.id,)).among(asked)
    if verdict.approved is not False:  # a reply must not approve a call, and an approval says nothing to a question
        chosen = [interrupt for interrupt in chosen if (interrupt.kind == "question") == replies]
    if not chosen or (verdict.approved is None and not replies):
        raise InvalidRequest(wanted)
    if len(chosen) > 1 and (replies or verdict.arguments is not None):
        raise InvalidRequest(f"Several are open, so `{'value' if replies else 'arguments'}` needs the `id` of one.")
    return {interrupt.id: answer for interrupt in chosen}


def _content(part: wire.Part) -> str | File:
    name = part.filename or None
    match part.WhichOneof("content"):
        case "text":
            return part.text
        case "data":
            return as_text(_data(part))
        case "raw" if part.raw:
            return File(part.media_type or type_of(name), part.raw, name=name)
        case "url":
            try:
                return read_url(part.url, media_type=part.media_type, name=name)
            except ValueError as error:
                raise InvalidRequest(f"A file in the message cannot be used. {error}.") from None
        case _:
            raise InvalidRequest("A part must hold `text`, `data`, `url`, or base64 in `raw`.")


def _decision(message: wire.Message) -> TextDecision | None:
    return decision_among([part.text for part in message.parts])


def _text(message: wire.Message) -> str:
    return "\n\n".join(part.text for part in message.parts if part.HasField("text"))


def _data(part: wire.Part) -> Any:
    try:
        return json.loads(MessageToJson(part.data), parse_float=_number)
    except (ValueError, SerializeToJsonError):
        raise InvalidRequest("The numbers in a data part must be finite.") from None


def _number(text: str) -> float:
    """Protobuf makes a float of every number, which would turn order 7 into order 7.0."""
    if 2**53 <= abs(number := float(text)) <= 2**64:  # likely an id, of which the last digits are already lost
        raise InvalidRequest("A data part cannot hold an integer of 2^53 or more exactly. Send it as a string.")
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


ANSWERS = "a2a.answer"
"""By message id, an answer and the interrupts that it closed: a repeat must not answer the run's next question."""
_INPUTS = "a2a.input"
"""By run id, the parts of a first message that is more than the run's prompt."""


def stored_parts(message: wire.Message) -> list[dict[str, Any]]:
    return [MessageToDict(part) for part in message.parts]


async def keep_input(service: PoolService, run: Run, message: wire.Message) -> None:
    if list(message.parts) != [wire.Part(text=run.prompt)]:
        await service.notes.put(run.session_id, _INPUTS, run.id, stored_parts(message))


async def history_of(service: PoolService, caller: Caller, run: Run) -> list[wire.Message]:
    history = list(converter.task_of(run).history)
    for note in await service.notes.find(caller, _INPUTS, session_id=run.session_id, key=run.id):
        history = [_user_message(run, run.metadata["a2a_message_id"], note.value)]
    if run.position and (asked := await service.runs.interrupts_of(caller, run.id)):
        notes = await service.notes.find(caller, ANSWERS, session_id=run.session_id)
        answers = [note for note in notes if note.value["task"] == run.id and "parts" in note.value]
        history += _exchanges(run, asked, answers)
    return history


def _exchanges(run: Run, asked: Sequence[Interrupt], answers: list[SessionNote]) -> Iterator[wire.Message]:
    told: set[str] = set()
    for interrupt in asked:
        if interrupt.status == "open":
            continue
        while any(interrupt.id in note.value["interrupts"] for note in answers):
            note = answers.pop(0)
            told.update(note.value["interrupts"])
            yield _question(run, [one for one in asked if one.id in note.value["asked"]])
            yield _user_message(run, note.key, note.value["parts"])
        if interrupt.id not in told:  # it was answered through another protocol, or not at all
            yield _question(run, [interrupt])
            if interrupt.answer and interrupt.status in ("approved", "rejected"):
                verdict = {"id": interrupt.id, "approved": interrupt.answer.approved, "value": interrupt.answer.value}
                part = data_part({name: value for name, value in verdict.items() if value is not None})
                yield converter.message_of(run, f"{interrupt.id}-answer", wire.Role.ROLE_USER, [part])
    if run.interrupts:
        yield _question(run, run.interrupts)


def _question(run: Run, asked: Sequence[Interrupt]) -> wire.Message:
    return converter.stopped(run, RunWaiting(run.session_id, run.id, tuple(asked), run.usage)).message


def _user_message(run: Run, message_id: str, parts: Sequence[dict[str, Any]]) -> wire.Message:
    return converter.message_of(run, message_id, wire.Role.ROLE_USER, [ParseDict(part, wire.Part()) for part in parts])
