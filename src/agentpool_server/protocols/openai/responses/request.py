"""The body of a Responses request, with its input items. Unknown fields are ignored, since clients send many."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BaseModel, BeforeValidator, Field, WrapValidator, model_validator

from agentpool.messages import File, Message, Text, ToolCall, as_dict
from agentpool.requests import RunOptions
from agentpool_server.protocols.openai.request_fields import (
    CalledFunction,
    ContentPart,
    Effort,
    OpenAiRequest,
    Summary,
    TokenLimit,
    expand_tool_choice,
    note_unreadable_history,
    parts_of,
    read_document,
)
from agentpool_server.shared.inputs import (
    ClientFunction,
    OutputSchema,
    ResentConversation,
    ToolChoice,
    file_from_url,
    image_from_url,
    select_tools,
    text_in,
)


def _as_parts(value: object) -> object:
    return [{"type": "input_text", "text": value}] if isinstance(value, str) else value


def _with_type(value: object) -> object:
    if not isinstance(value, dict):
        return value
    item = cast(dict[str, Any], value)
    kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")
    return {**item, "type": kind}


class InputContentPart(ContentPart):
    type: Literal["input_text", "output_text", "refusal", "input_image", "input_file"]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None

    def read(self) -> Text | File:
        if self.type == "input_image":
            if self.image_url is None:
                raise ValueError("This server stores no uploads, so it knows no file_id. Send an image_url")
            return image_from_url(self.image_url)
        if self.type == "input_file":
            if self.file_url and not self.file_data:
                return file_from_url(self.file_url, name=self.filename)
            return read_document(self.file_data, self.filename)
        field = "refusal" if self.type == "refusal" else "text"
        if (text := getattr(self, field)) is None:
            raise ValueError(f"A part of the type {self.type} needs the field {field}")
        return Text(text)


Content = Annotated[list[InputContentPart], BeforeValidator(_as_parts)]


class InputMessage(BaseModel):
    type: Literal["message"]
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    @property
    def is_instruction(self) -> bool:
        return self.role in ("system", "developer")

    @property
    def text(self) -> str:
        return text_in(parts_of(self.content))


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
    """An output item that a client sends back, and that the model does not get again."""

    type: Literal["reasoning", "mcp_approval_request", "mcp_call", "mcp_list_tools"]


class ItemReference(BaseModel):
    type: Literal["item_reference"]
    id: str


InputItem = Annotated[
    InputMessage | FunctionCall | FunctionOutput | ApprovalResponse | IgnoredItem | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


def messages_in(
    items: Iterable[InputItem], earlier: Sequence[Message] = (), *, with_ids: bool = False
) -> list[Message]:
    """The messages in these items. Outputs may answer calls in `earlier`. `with_ids` keeps the assistant's ids."""
    conversation = ResentConversation(earlier)
    messages = conversation.messages
    for item in items:
        match item:
            case InputMessage(role="user"):
                conversation.add_user(parts_of(item.content))
            case InputMessage(role="assistant") if item.text:
                conversation.add_response(item.text, ())
                _join_response(messages)
                if with_ids and item.id and all(message.id != item.id for message in messages):
                    messages[-1] = replace(messages[-1], id=item.id)
            case FunctionCall():
                conversation.add_response(None, [ToolCall(item.call_id, item.name, item.parsed_arguments)])
                _join_response(messages)
            case FunctionOutput():
                conversation.add_result(item.call_id, parts_of(item.output))
            case _:
                pass
    return messages


def approvals_in(items: Iterable[InputItem]) -> tuple[list[ApprovalResponse], list[ApprovalResponse]]:
    """The approval responses that only the client's new messages follow, and those that end the input.

    Approval responses that come before an assistant's message or call are history, and are left out.
    """
    followed: list[ApprovalResponse] = []
    last: list[ApprovalResponse] = []
    for item in items:
        match item:
            case ApprovalResponse():
                last.append(item)
            case InputMessage(role="user") | FunctionOutput():
                followed, last = [*followed, *last], []
            case InputMessage(role="assistant") | FunctionCall():
                followed, last = [], []
            case _:
                pass
    return followed, last


def _join_response(messages: list[Message]) -> None:
    """Join the last message to the one before: a model's text and calls are separate items, but one response."""
    if len(messages) > 1 and (first := messages[-2]).role == "assistant" and (first.calls or messages[-1].calls):
        messages[-2:] = [replace(first, parts=first.parts + messages[-1].parts)]


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _conversation_id(value: object) -> object:
    return cast(dict[str, object], value).get("id", "") if isinstance(value, dict) else value


def _function_or_none(tool: object) -> object:
    """OpenAI's hosted tools are ignored: an agent's tools come from the manifest."""
    return tool if as_dict(tool).get("type", "function") == "function" else None


class FunctionTool(ClientFunction):
    type: Literal["function"] = "function"
    strict: bool | None = None


class NamedTool(BaseModel):
    type: Literal["function"] = "function"
    name: str


class ResponseToolChoice(BaseModel):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = []

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if self.type == "function" and not self.name:
            raise ValueError("A choice of the type function needs the field name")
        return self

    @property
    def choice(self) -> ToolChoice:
        if self.type == "allowed_tools":
            return ToolChoice(self.mode, allowed=tuple(tool.name for tool in self.tools))
        return ToolChoice("required", self.name) if self.type == "function" else ToolChoice(self.type)

    @property
    def echo(self) -> object:
        fields = {"function": {"type", "name"}, "allowed_tools": {"type", "mode", "tools"}}.get(self.type)
        return self.model_dump(include=fields) if fields else self.type


class TextFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "output"
    description: str | None = None
    definition: OutputSchema | None = Field(default=None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if self.type == "json_schema" and self.definition is None:
            raise ValueError("A format of the type json_schema needs the field schema")
        return self

    @property
    def output_schema(self) -> dict[str, Any] | None:
        return {"text": None, "json_object": {"type": "object"}, "json_schema": self.definition}[self.type]

    @property
    def echo(self) -> object:
        return self.model_dump(by_alias=True) if self.type == "json_schema" else {"type": self.type}


class TextOptions(BaseModel):
    format: TextFormat | None = None


class ReasoningOptions(BaseModel):
    effort: Effort | None = None
    summary: Summary = None


class ResponseRequest(OpenAiRequest):
    model: str
    input: Annotated[
        list[InputItem], WrapValidator(partial(note_unreadable_history, "input_text")), BeforeValidator(_as_items)
    ] = Field(default=[])
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: Annotated[Annotated[str, Field(min_length=1)] | None, BeforeValidator(_conversation_id)] = None
    stream: bool | None = None
    background: bool | None = None
    store: bool | None = None
    metadata: dict[str, str] | None = None
    tools: list[Annotated[FunctionTool | None, BeforeValidator(_function_or_none)]] | None = None
    declared_tools: list[Any] | None = Field(default=None, validation_alias="tools")
    tool_choice: Annotated[ResponseToolChoice | None, BeforeValidator(expand_tool_choice)] = None
    text: TextOptions | None = None

    max_output_tokens: TokenLimit = None
    reasoning: ReasoningOptions | None = None

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if self.previous_response_id and self.conversation:
            raise ValueError("Give previous_response_id or conversation, not both")
        if self.background and not self.stored:
            raise ValueError("A background response must be stored, or it could not be retrieved")
        return self

    @property
    def stored(self) -> bool:
        return self.store is not False

    @property
    def supports_approval_items(self) -> bool:
        """Whether the request shows that its client can answer an `mcp_approval_request`."""
        answers = any(isinstance(item, ApprovalResponse) for item in self.input)
        return answers or any(as_dict(tool).get("type") == "mcp" for tool in self.declared_tools or ())

    def options(self, instructions: Iterable[str]) -> RunOptions:
        """Raises `InvalidBody` if `tools` and `tool_choice` are inconsistent."""
        client_tools, required_tools = select_tools(
            self._functions, self.tool_choice.choice if self.tool_choice else None
        )
        effort = self.reasoning.effort if self.reasoning else None
        return RunOptions(
            instructions="\n\n".join(filter(None, (self.instructions, *instructions))) or None,
            client_tools=client_tools,
            required_tools=required_tools,
            output_schema=self._format.output_schema,
            settings=self.settings(effort, max_tokens=self.max_output_tokens),
        )

    def echo(self) -> dict[str, Any]:
        """The fields of a response that repeat its request. Strict clients need all, so unset ones get defaults."""
        return {
            "model": self.model,
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "conversation": {"id": self.conversation} if self.conversation else None,
            "background": bool(self.background),
            "store": self.stored,
            "metadata": self.metadata or {},
            "tools": [function.model_dump() for function in self._functions],
            "tool_choice": self.tool_choice.echo if self.tool_choice else "auto",
            "text": {"format": self._format.echo},
            "reasoning": (self.reasoning or ReasoningOptions()).model_dump(),
            "max_output_tokens": self.max_output_tokens,
            "temperature": 1,
            "top_p": 1,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "parallel_tool_calls": True,
            **self.sampling,
        }

    @property
    def _functions(self) -> list[FunctionTool]:
        return [tool for tool in self.tools or () if tool]

    @property
    def _format(self) -> TextFormat:
        return (self.text and self.text.format) or TextFormat()
