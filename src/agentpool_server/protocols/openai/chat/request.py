"""The body of a Chat Completions request. Unknown fields are ignored, since clients send many."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, WrapValidator, field_validator, model_validator

from agentpool.messages import File, Message, Text, ToolCall
from agentpool.requests import RunOptions
from agentpool_server.protocols.openai.request_fields import (
    CalledFunction,
    ContentPart,
    Effort,
    LogitBias,
    OpenAiRequest,
    Seed,
    Stop,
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
    decode_base64,
    image_from_url,
    select_tools,
    text_in,
)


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


class ChatContentPart(ContentPart):
    """Its content is in the field that `type` names."""

    type: Literal["text", "refusal", "image_url", "input_audio", "file"]
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[ChatImage | None, BeforeValidator(_as_image)] = None
    input_audio: ChatAudio | None = None
    file: ChatDocument | None = None

    def read(self) -> Text | File:
        match getattr(self, self.type):
            case str(text):
                return Text(text)
            case ChatImage(url=url):
                return image_from_url(url)
            case ChatAudio(data=data, format=encoding):
                return File("audio/mpeg" if encoding == "mp3" else "audio/wav", decode_base64(data))
            case ChatDocument(file_data=data, filename=name):
                return read_document(data, name)
            case _:
                raise ValueError(f"A part of the type {self.type} needs the field {self.type}")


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
        return text_in(parts_of(self.content))

    @model_validator(mode="after")
    def _check_call_id(self) -> Self:
        if self.role == "tool" and not self.tool_call_id:
            raise ValueError("A tool's message needs a tool_call_id")
        return self


class ChatTool(BaseModel):
    type: Literal["function"] = "function"
    function: ClientFunction


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[ChatTool]


class ChatToolChoice(BaseModel):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: ClientFunction | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if self.type in ("function", "allowed_tools") and getattr(self, self.type) is None:
            raise ValueError(f"A choice of the type {self.type} needs the field {self.type}")
        return self

    @property
    def choice(self) -> ToolChoice:
        if self.function:
            return ToolChoice("required", self.function.name)
        if allowed := self.allowed_tools:
            return ToolChoice(allowed.mode, allowed=tuple(tool.function.name for tool in allowed.tools))
        return ToolChoice(self.type if self.type in ("none", "required") else "auto")


class NamedSchema(BaseModel):
    definition: OutputSchema = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("A format of the type json_schema needs the field json_schema")
        return self

    @property
    def output_schema(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        return self.json_schema.definition if self.json_schema else {"type": "object"}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class CompletionRequest(OpenAiRequest):
    model: str
    messages: Annotated[
        list[ChatRequestMessage], Field(min_length=1), WrapValidator(partial(note_unreadable_history, "text"))
    ]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = None
    tools: list[ChatTool] | None = None
    tool_choice: Annotated[ChatToolChoice | None, BeforeValidator(expand_tool_choice)] = None
    response_format: ResponseFormat | None = None

    max_tokens: TokenLimit = None
    max_completion_tokens: TokenLimit = None
    seed: Seed = None
    stop: Stop = None
    logit_bias: LogitBias = None
    reasoning_effort: Effort | None = None

    @field_validator("n")
    @classmethod
    def _check_n(cls, n: int | None) -> int | None:
        if n not in (None, 1):
            raise ValueError("Only 1 is supported, because each choice would run the agent's tools again")
        return n

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def options(self) -> RunOptions:
        """Raises `InvalidBody` if `tools` and `tool_choice` are inconsistent."""
        functions = (tool.function for tool in self.tools or ())
        client_tools, required_tools = select_tools(functions, self.tool_choice.choice if self.tool_choice else None)
        instructions = (message.text for message in self.messages if message.role in ("system", "developer"))
        return RunOptions(
            instructions="\n\n".join(filter(None, instructions)) or None,
            client_tools=client_tools,
            required_tools=required_tools,
            output_schema=self.response_format.output_schema if self.response_format else None,
            settings=self.settings(
                self.reasoning_effort,
                max_tokens=self.max_completion_tokens or self.max_tokens,
                seed=self.seed,
                stop_sequences=self.stop,
                logit_bias=self.logit_bias,
            ),
        )

    def conversation(self) -> list[Message]:
        """The messages, without the system's and the developer's."""
        conversation = ResentConversation()
        for message in self.messages:
            if message.role == "user":
                conversation.add_user(parts_of(message.content))
            elif message.role == "assistant":
                calls = [ToolCall(c.id, c.function.name, c.function.parsed_arguments) for c in message.tool_calls or ()]
                conversation.add_response(message.text, calls)
            elif message.role == "tool" and message.tool_call_id:
                conversation.add_result(message.tool_call_id, parts_of(message.content))
        return conversation.messages
