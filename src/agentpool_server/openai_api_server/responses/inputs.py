"""The items that a client sends, and the messages that they make."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from agentpool.messages import File, Message, Text, ToolCall, ToolResult
from agentpool_server.files import read_image, read_url
from agentpool_server.openai_api_server.content import read_document
from agentpool_server.openai_api_server.tools import CalledFunction


def _as_parts(value: object) -> object:
    return [{"type": "input_text", "text": value}] if isinstance(value, str) else value


def _typed(value: object) -> object:
    if not isinstance(value, dict):
        return value
    item = cast(dict[str, Any], value)
    kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")
    return {**item, "type": kind}


class InputContentPart(BaseModel):
    type: Literal["input_text", "output_text", "refusal", "input_image", "input_file"]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None

    @cached_property
    def part(self) -> Text | File:
        if self.type == "input_image":
            if self.image_url is None:
                raise ValueError("This server stores no uploads, so it knows no file_id. Send an image_url")
            return read_image(self.image_url)
        if self.type == "input_file":
            if self.file_url and not self.file_data:
                return read_url(self.file_url, name=self.filename)
            return read_document(self.file_data, self.filename)
        field = "refusal" if self.type == "refusal" else "text"
        if (text := getattr(self, field)) is None:
            raise ValueError(f"A part of the type {self.type} needs the field {field}")
        return Text(text)

    @model_validator(mode="after")
    def _readable(self) -> Self:
        _ = self.part  # read it now, so that an error names this part
        return self


Content = Annotated[list[InputContentPart], BeforeValidator(_as_parts)]


class InputMessage(BaseModel):
    type: Literal["message"]
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    @property
    def is_guidance(self) -> bool:
        return self.role in ("system", "developer")

    @property
    def text(self) -> str:
        return _text_of(self.content)


class FunctionCall(CalledFunction):
    type: Literal["function_call"]
    call_id: str = Field(min_length=1)


class FunctionOutput(BaseModel):
    type: Literal["function_call_output"]
    call_id: str = Field(min_length=1)
    output: Content


class ApprovalResponse(BaseModel):
    type: Literal["mcp_approval_response"]
    approval_request_id: str
    approve: bool = Field(strict=True)
    reason: str | None = None


class IgnoredItem(BaseModel):
    """What the client was shown along the way. The model does not get it back."""

    type: Literal["reasoning", "mcp_approval_request", "mcp_call", "mcp_list_tools"]


class ItemReference(BaseModel):
    type: Literal["item_reference"]
    id: str


InputItem = Annotated[
    InputMessage | FunctionCall | FunctionOutput | ApprovalResponse | IgnoredItem | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


def messages_in(
    items: Iterable[InputItem], earlier: Sequence[Message] = (), *, with_ids: bool = False
) -> list[Message]:
    """`earlier` holds the calls that outputs among these items may answer. `with_ids` keeps the assistant's ids."""
    tools = {call.id: call.name for message in earlier for call in message.calls}
    messages: list[Message] = []
    for item in items:
        match item:
            case InputMessage(role="user"):
                messages.append(Message("user", tuple(sent.part for sent in item.content)))
            case InputMessage(role="assistant") if item.text:
                _add_to_turn(messages, Text(item.text))
                if with_ids and item.id and all(message.id != item.id for message in messages):
                    messages[-1] = replace(messages[-1], id=item.id)
            case FunctionCall():
                tools[item.call_id] = item.name
                _add_to_turn(messages, ToolCall(item.call_id, item.name, item.parsed_arguments))
            case FunctionOutput():
                files = tuple(sent.part for sent in item.output if isinstance(sent.part, File))
                result = ToolResult(item.call_id, tools.get(item.call_id, "tool"), _text_of(item.output), files=files)
                messages.append(Message("tool", (result,)))
            case _:
                pass
    return messages


def approvals_in(items: Iterable[InputItem]) -> tuple[list[ApprovalResponse], list[ApprovalResponse]]:
    """The answers that only the user's messages follow, and those that end the input. Earlier ones are history."""
    overtaken: list[ApprovalResponse] = []
    last: list[ApprovalResponse] = []
    for item in items:
        match item:
            case ApprovalResponse():
                last.append(item)
            case InputMessage(role="user") | FunctionOutput():
                overtaken, last = [*overtaken, *last], []
            case InputMessage(role="assistant") | FunctionCall():
                overtaken, last = [], []
            case _:
                pass
    return overtaken, last


def _add_to_turn(messages: list[Message], part: Text | ToolCall) -> None:
    """A model's text and calls are separate items, but providers want them in one message."""
    last = messages[-1] if messages else None
    if last and last.role == "assistant" and (last.calls or isinstance(part, ToolCall)):
        messages[-1] = replace(last, parts=(*last.parts, part))
    else:
        messages.append(Message("assistant", (part,)))


def _text_of(content: Iterable[InputContentPart]) -> str:
    return "\n\n".join(sent.part.text for sent in content if isinstance(sent.part, Text))
