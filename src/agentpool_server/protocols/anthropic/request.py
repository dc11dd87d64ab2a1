"""The body of a Messages request, and Claude Code's headers. Unknown fields are ignored, since clients send many."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, model_validator
from starlette.requests import Request

from agentpool.messages import UNKNOWN_TYPE, File, Message, Text, ToolCall, as_text
from agentpool.requests import RunOptions, RunRequest
from agentpool_server.shared.chat import session_in
from agentpool_server.shared.inputs import (
    UNREADABLE_NOTE,
    ClientFunction,
    OutputSchema,
    ResentConversation,
    ToolChoice,
    ToolName,
    ToolSchema,
    as_auxiliary,
    decode_base64,
    file_from_url,
    history_length,
    image_from_url,
    parse_tool_arguments,
    select_tools,
)
from agentpool_server.shared.web import InvalidBody


def _as_blocks(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else [] if value is None else value


class BlockSource(BaseModel):
    type: str
    media_type: str | None = None
    data: str = ""
    url: str = ""
    content: Blocks = []


class ContentBlock(BaseModel):
    """A block of any type, with the fields of all the types that are read."""

    type: str
    text: str | None = None
    source: BlockSource | str | None = None
    title: str | None = None
    context: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Annotated[list[ContentBlock] | dict[str, Any], BeforeValidator(_as_blocks)] = []
    """A server tool's result, which a history from elsewhere may hold, has an object here."""
    is_error: bool | None = None

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if missing := next((name for name in _NEEDED.get(self.type, ()) if getattr(self, name) is None), None):
            raise ValueError(f"A block of the type {self.type} needs the field {missing}")
        return self

    @property
    def blocks(self) -> list[ContentBlock]:
        return self.content if isinstance(self.content, list) else []

    def read(self) -> list[Text | File]:
        """The content of a user's block or of a tool's. Raises `ValueError`."""
        match self.type, self.source:
            case "text", _:
                return [Text(self.text)] if self.text else []
            case "image" | "document", BlockSource() as source:
                return [*([Text(self.context)] if self.context else []), *self._read_source(source)]
            case "search_result", str(source):
                return [Text(f"{self.title} ({source})\n\n{_text_in(self.blocks)}")]
            case _:
                raise ValueError(f"A block of the type {self.type} cannot be used here")

    def _read_source(self, source: BlockSource) -> list[Text | File]:
        match source.type:
            case "base64" if source.media_type:
                return [File(source.media_type, decode_base64(source.data), name=self.title)]
            case "text" if source.data:
                return [File("text/plain", source.data.encode(), name=self.title)]
            case "url" if self.type == "image":
                return [image_from_url(source.url)]
            case "url":  # the API takes only a PDF by its URL, which need not have an extension
                file = file_from_url(source.url, name=self.title)
                return [replace(file, media_type="application/pdf") if file.media_type == UNKNOWN_TYPE else file]
            case "content":
                return [part for block in source.content for part in block.read()]
            case "file":
                raise ValueError("This server stores no uploads, so it knows no file_id. Send the file as base64")
            case _:
                raise ValueError("A source needs the type base64 with media_type and data, or text, url or content")


Blocks = Annotated[list[ContentBlock], BeforeValidator(_as_blocks)]

_NEEDED = {
    "text": ("text",),
    "image": ("source",),
    "document": ("source",),
    "tool_use": ("id", "name"),
    "tool_result": ("tool_use_id",),
}


class AnthropicMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class AnthropicTool(BaseModel):
    type: str | None = None
    name: ToolName
    description: str | None = None
    input_schema: ToolSchema | None = None

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if self.type not in (None, "custom"):
            raise ValueError(f"Only a tool with an input_schema of its own can be offered, and not {self.type}")
        return self


class AnthropicToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("A choice of the type tool needs the field name")
        return self

    @property
    def choice(self) -> ToolChoice:
        if self.type in ("any", "tool"):
            return ToolChoice("required", self.name if self.type == "tool" else None)
        return ToolChoice(self.type)


class ThinkingRequest(BaseModel):
    type: str
    display: str | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    definition: OutputSchema = Field(alias="schema")


class OutputRequest(BaseModel):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class RequestMetadata(BaseModel):
    user_id: Any = None
    """The end user, if the key may name one. It is ignored otherwise."""


class MessagesRequest(BaseModel):
    model: str
    messages: Annotated[list[AnthropicMessage], Field(min_length=1)]
    system: Blocks = []
    stream: bool | None = None
    tools: list[AnthropicTool] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: ThinkingRequest | None = None
    output_config: OutputRequest | None = None
    metadata: RequestMetadata | None = None

    max_tokens: PositiveInt | None = None
    temperature: float | None = Field(default=None, ge=0, le=1)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=0)
    stop_sequences: list[str] | None = None

    @property
    def thinks(self) -> bool:
        return self.thinking is not None and self.thinking.type != "disabled"

    @property
    def shows_thinking(self) -> bool:
        """A program that has not asked for thinking takes the first block to be the text."""
        return self.thinks and not (self.thinking and self.thinking.display == "omitted")

    def options(self) -> RunOptions:
        """Raises `InvalidBody` if `tools` and `tool_choice` are inconsistent."""
        choice, output = self.tool_choice, self.output_config or _DEFAULT_OUTPUT
        functions = (
            ClientFunction.model_construct(name=tool.name, description=tool.description, parameters=tool.input_schema)
            for tool in self.tools or ()
        )
        client_tools, required_tools = select_tools(functions, choice.choice if choice else None)
        system = [*self.system, *(block for m in self.messages if m.role == "system" for block in m.content)]
        settings = {
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k or None,
            "stop_sequences": self.stop_sequences or None,
            "thinking": False if self.thinking and not self.thinks else output.effort or self.thinks or None,
            "parallel_tool_calls": False if choice and choice.disable_parallel_tool_use else None,
        }
        return RunOptions(
            instructions=_text_in([b for b in system if not (b.text or "").startswith(_BILLING_NOTE)]) or None,
            client_tools=client_tools,
            required_tools=required_tools,
            output_schema=output.format.definition if output.format else None,
            settings={name: value for name, value in settings.items() if value is not None},
        )

    def conversation(self) -> list[Message]:
        """The messages, without the system's. Raises `InvalidBody` for a new block that cannot be read."""
        conversation, history = ResentConversation(), history_length([message.role for message in self.messages])
        for index, message in enumerate(self.messages):
            blocks, field = message.content, None if index < history else f"messages.{index}"
            if message.role == "assistant":
                text = "".join(block.text or "" for block in blocks if block.type == "text")
                conversation.add_response(text, [_read_call(block) for block in blocks if block.type == "tool_use"])
            elif message.role == "user":
                for block in blocks:
                    if block.type == "tool_result" and block.tool_use_id:
                        result = _read_content(block.blocks, field)
                        conversation.add_result(block.tool_use_id, result, failed=bool(block.is_error))
                if parts := _read_content([block for block in blocks if block.type != "tool_result"], field):
                    conversation.add_user(parts)
        return conversation.messages


_DEFAULT_OUTPUT = OutputRequest()
_BILLING_NOTE = "x-anthropic-billing-header:"
"""Starts a system block that Claude Code writes for Anthropic's servers. It is no instruction, and it varies."""


def _text_in(blocks: Sequence[ContentBlock]) -> str:
    return "\n\n".join(block.text for block in blocks if block.text)


def _read_call(block: ContentBlock) -> ToolCall:
    return ToolCall(block.id or "", block.name or "", parse_tool_arguments(as_text(block.input or {})))


def _read_content(blocks: Sequence[ContentBlock], field: str | None) -> list[Text | File]:
    """`field` names the message in an error. It is None in history, where an unreadable block becomes a note."""
    parts: list[Text | File] = []
    for block in blocks:
        try:
            parts += block.read()
        except ValueError as error:
            if field:
                raise InvalidBody(f"{field}: {error}.", field) from None
            parts.append(Text(UNREADABLE_NOTE))
    return parts


_CLAUDE_SESSION_HEADER = "x-claude-code-session-id"
_SUBAGENT_HEADER = "x-claude-code-agent-id"
_REQUEST_CLASS_HEADER = "x-claude-code-request-class"
"""Sent only with `CLAUDE_CODE_GATEWAY_HINT_HEADERS=1`."""


def in_claude_codes_session(request: Request, run: RunRequest) -> RunRequest:
    """Put a turn of Claude Code's conversation in its session, and keep its other requests out of that session.

    Its subagents and its own requests, such as for a title, all carry the conversation's session id.
    """
    if (own_session := session_in(request, _CLAUDE_SESSION_HEADER)) is None:
        return run
    headers, kind = request.headers, request.headers.get(_REQUEST_CLASS_HEADER)
    if kind in ("auxiliary", "compaction"):
        return as_auxiliary(run)
    if kind is None and not run.options.client_tools and headers.get("user-agent", "").startswith("claude-cli/"):
        # Either its own request, or a turn with all tools switched off, which works without a session.
        return as_auxiliary(run) if run.options.output_schema else replace(run, session=None)
    session = run.session or own_session
    return replace(run, session=f"{session}:{headers[_SUBAGENT_HEADER]}" if _SUBAGENT_HEADER in headers else session)
