"""The parts of messages and artifacts, in both directions."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, cast

from a2a.types import Part
from google.protobuf.json_format import MessageToJson, ParseDict
from pydantic import BaseModel, Field, ValidationError

from agentpool.interrupts import Answer
from agentpool.messages import File, as_json, as_text
from agentpool.nodes.external.backlog import UnseenMessages
from agentpool.nodes.external.remote.questions import RemoteQuestion, in_words, is_edit
from agentpool.nodes.turn import Turn


class _Interrupt(BaseModel):
    id: str
    kind: str
    message: str
    tool: str | None = None
    arguments: dict[str, Any] | None = None


class _Interrupts(BaseModel):
    """A2A has no form for an approval. This is the one that our own A2A server uses."""

    interrupts: list[_Interrupt] = Field(min_length=1)


def is_among(media_type: str, modes: Iterable[str]) -> bool:
    """Whether a card's input modes, which may have wildcards, admit a media type."""
    essence = media_type.partition(";")[0].strip().lower()
    names = (essence, "application/json") if essence.endswith("+json") else (essence,)
    return any(fnmatchcase(name, mode.lower()) for name in names for mode in modes)


def prompt_of(turn: Turn, missed: UnseenMessages, input_modes: Sequence[str]) -> list[Part]:
    """A file from an earlier turn is only named unless the agent takes its type, so that it blocks no session."""
    content = turn.input.content
    preamble = [Part(text=text) for text in (turn.options.instructions, turn.options.context, missed.text) if text]
    prompt = Part(text=content) if isinstance(content, str) else data_part(content)
    earlier = [
        _file_part(file)
        if is_among(file.media_type, input_modes or ["*"])
        else Part(text=f"[The earlier file {file.name or file.media_type} is left out: its type is not accepted.]")
        for file in missed.files
    ]
    return [*preamble, prompt, *earlier, *map(_file_part, turn.input.files)]


def answer_of(question: RemoteQuestion, answer: Answer) -> Part:
    if question.id is None:
        return Part(text=in_words(question, answer))
    verdict = {
        "id": question.id,
        "approved": answer.approved,
        "reason": answer.note,
        "arguments": answer.arguments if is_edit(question, answer) else None,
        "value": answer.value if question.kind == "question" else None,
    }
    return data_part({name: value for name, value in verdict.items() if value is not None})


def questions_in(parts: Sequence[Part], agent: str) -> list[RemoteQuestion]:
    for part in (part for part in parts if part.HasField("data")):
        try:
            asked = _Interrupts.model_validate(data_in(part)).interrupts
        except ValidationError:
            continue
        return [
            RemoteQuestion.question(one.id, one.message, one.arguments)
            if one.kind == "question"
            else RemoteQuestion.approval(one.id, one.message, one.tool, one.arguments)
            for one in asked
        ]
    return [RemoteQuestion.question(None, text_of(parts).strip() or f"{agent} needs more input.")]


def text_of(parts: Iterable[Part]) -> str:
    """Text parts are chunks of one text. Every other part is told on a line of its own."""
    return "".join(part.text if part.HasField("text") else f"\n{_describe(part)}\n" for part in parts)


def files_in(parts: Iterable[Part]) -> tuple[File, ...]:
    """Not those given by URL: a remote must not choose what this server fetches."""
    return tuple(
        File(part.media_type or "application/octet-stream", part.raw, name=part.filename or None)
        for part in parts
        if part.HasField("raw")
    )


def data_in(part: Part) -> Any:
    return json.loads(MessageToJson(part.data), parse_float=_number)


def _number(text: str) -> float:
    """Protobuf makes a float of every number."""
    return int(number) if (number := float(text)).is_integer() and abs(number) <= 2**53 else number


def _describe(part: Part) -> str:
    if part.HasField("data"):
        return as_text(data_in(part))
    return f"[{part.filename or part.media_type or 'file'}]" + (f"({part.url})" if part.url else "")


def data_part(value: Any) -> Part:
    return ParseDict({"data": _without_rounding(as_json(value)), "mediaType": "application/json"}, Part())


def _without_rounding(value: Any) -> Any:
    """The numbers of a data part are doubles. An integer too large for one becomes text, as in ProtoJSON."""
    if isinstance(value, dict):
        return {key: _without_rounding(item) for key, item in cast("dict[str, Any]", value).items()}
    if isinstance(value, list):
        return [_without_rounding(item) for item in cast("list[Any]", value)]
    return str(value) if isinstance(value, int) and abs(value) >= 2**53 else value


def _file_part(file: File) -> Part:
    if file.url:
        return Part(url=file.url, media_type=file.media_type, filename=file.name)
    return Part(raw=file.data, media_type=file.media_type, filename=file.name)
