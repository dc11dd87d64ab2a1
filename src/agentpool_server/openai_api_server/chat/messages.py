"""The messages of a request, and the conversation that they make."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, model_validator

from agentpool.messages import File, Message, Text, ToolCall, ToolResult
from agentpool_server.files import read_image
from agentpool_server.openai_api_server.content import read_audio, read_document
from agentpool_server.openai_api_server.tools import CalledFunction


def _as_image(value: object) -> object:
    return {"url": value} if isinstance(value, str) else value


def _as_parts(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else [] if value is None else value


class ChatImage(BaseModel):
    url: str


class ChatAudio(BaseModel):
    data: str
    format: Literal["wav", "mp3"]


class ChatDocument(BaseModel):
    file_data: str | None = None
    filename: str | None = None


class ChatContentPart(BaseModel):
    """Its content is in the field that `type` names."""

    type: Literal["text", "refusal", "image_url", "input_audio", "file"]
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[ChatImage | None, BeforeValidator(_as_image)] = None
    input_audio: ChatAudio | None = None
    file: ChatDocument | None = None

    @cached_property
    def part(self) -> Text | File:
        match getattr(self, self.type):
            case str(text):
                return Text(text)
            case ChatImage(url=url):
                return read_image(url)
            case ChatAudio(data=data, format=encoding):
                return read_audio(data, encoding)
            case ChatDocument(file_data=data, filename=name):
                return read_document(data, name)
            case _:
                raise ValueError(f"A part of the type {self.type} needs the field {self.type}")

    @model_validator(mode="after")
    def _readable(self) -> Self:
        _ = self.part  # read it now, so that an error names this part
        return self


class ChatToolCall(BaseModel):
    id: str
    function: CalledFunction


class ChatRequestMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[ChatContentPart], BeforeValidator(_as_parts)] = []
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        return "\n\n".join(item.part.text for item in self.content if isinstance(item.part, Text))

    @model_validator(mode="after")
    def _answers_a_call(self) -> Self:
        if self.role == "tool" and not self.tool_call_id:
            raise ValueError("A tool's message needs a tool_call_id")
        return self


def instructions_in(sent: Sequence[ChatRequestMessage]) -> str | None:
    return "\n\n".join(m.text for m in sent if m.role in ("system", "developer") and m.text) or None


def conversation_in(sent: Sequence[ChatRequestMessage]) -> Iterator[Message]:
    tools: dict[str, str] = {}
    for message in sent:
        if message.role == "user":
            yield Message("user", tuple(item.part for item in message.content))
        elif message.role == "assistant":
            calls = [ToolCall(c.id, c.function.name, c.function.parsed_arguments) for c in message.tool_calls or ()]
            tools.update((call.id, call.name) for call in calls)
            yield Message("assistant", (Text(message.text), *calls) if message.text else tuple(calls))
        elif message.role == "tool" and (call_id := message.tool_call_id):
            files = tuple(item.part for item in message.content if isinstance(item.part, File))
            yield Message("tool", (ToolResult(call_id, tools.get(call_id, "tool"), message.text, files=files),))
