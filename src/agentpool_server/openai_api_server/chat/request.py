"""The body of a request. Fields that are not named here are ignored, since clients send many."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, field_validator, model_validator

from agentpool.requests import RunOptions
from agentpool_server.openai_api_server.chat.messages import ChatRequestMessage, instructions_in
from agentpool_server.openai_api_server.sampling import Effort, LogitBias, SamplingSettings, Seed, Stop, TokenLimit
from agentpool_server.openai_api_server.tools import ClientFunction, ToolChoice, as_choice, offer
from agentpool_server.schemas import OutputSchema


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
    def _complete(self) -> Self:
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
    def _complete(self) -> Self:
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


class CompletionRequest(SamplingSettings):
    model: str
    messages: list[ChatRequestMessage] = Field(min_length=1)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = None
    tools: list[ChatTool] | None = None
    tool_choice: Annotated[ChatToolChoice | None, BeforeValidator(as_choice)] = None
    response_format: ResponseFormat | None = None

    max_tokens: TokenLimit = None
    max_completion_tokens: TokenLimit = None
    seed: Seed = None
    stop: Stop = None
    logit_bias: LogitBias = None
    reasoning_effort: Effort | None = None

    @field_validator("n")
    @classmethod
    def _one_choice(cls, n: int | None) -> int | None:
        if n not in (None, 1):
            raise ValueError("Only 1 is supported, because each choice would run the agent's tools again")
        return n

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def options(self) -> RunOptions:
        """Raises `InvalidBody` if the tools and the choice among them do not fit together."""
        functions = (tool.function for tool in self.tools or ())
        client_tools, required_tools = offer(functions, self.tool_choice.choice if self.tool_choice else None)
        return RunOptions(
            instructions=instructions_in(self.messages),
            client_tools=client_tools,
            required_tools=required_tools,
            output_schema=self.response_format.output_schema if self.response_format else None,
            settings=self.settings(
                self.reasoning_effort,
                max_tokens=self.max_completion_tokens or self.max_tokens,
                seed=self.seed,
                stop_sequences=self.stop or None,
                logit_bias=self.logit_bias or None,
            ),
        )
