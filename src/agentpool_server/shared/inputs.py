"""Readers for the parts of a request that several protocols share: files, resent messages, tools and JSON Schemas.

An invalid file or schema raises `ValueError`, so those readers can be used as pydantic validators.
"""

from __future__ import annotations

import base64
import json
import mimetypes
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, cast
from urllib.parse import unquote_to_bytes, urlsplit

from pydantic import AfterValidator, BaseModel, Field
from pydantic_ai import StructuredDict, UserError

from agentpool.json_limits import check_embedded_json
from agentpool.messages import UNKNOWN_TYPE, File, Message, Part, Text, ToolCall, ToolResult, as_json
from agentpool.requests import ClientTool, RunRequest
from agentpool_server.shared.web import InvalidBody

UNREADABLE_NOTE = "[An attachment could not be read and was left out. If the user asks about it, say so.]"
"""Replaces a file in resent history that was refused when it was new."""

_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_LITERAL_KEYWORDS = ("const", "default", "enum", "examples")

_SUGGESTION_TOOL = "copilotkitSuggest"
_AUXILIARY_PROMPTS = (
    r"### Task:(?!\s*Respond to the user query)",  # Open WebUI; the excluded prompt wraps a user's question
    r"Your task is to reflect the speaker's likely facial expression",  # Open WebUI
    r"You have been provided with a set of responses from various models",  # Open WebUI
    r".{0,80}5-word-or-less title for the conversation",  # LibreChat
    r"Analyze this conversation and provide:\s+1\. The detected language",  # LibreChat, with structured output
    r"Generate a title for this conversation:",  # OpenCode
    r"Given the following\.\.\. please reply with a title",  # Continue
    r"Please generate a four to five word title summarizing our conversation",  # NextChat
    r"Based on the chat history, give this conversation a name",  # Chatbox
    rf"Suggest what the user could say next\.[\s\S]*{_SUGGESTION_TOOL}",  # CopilotKit
)
_AUXILIARY_INSTRUCTIONS = (
    r"Available Tools: [\s\S]*Your task is to choose and return the correct tool",  # Open WebUI
    r"You are a title generator\. You output ONLY a thread title",  # OpenCode
    r"You are a professional conversation summarizer\. Generate a concise title",  # LobeChat
    r"你是一名擅长会话的助理.你需要将用户的会话总结为",  # LobeChat, in earlier releases
    r"(- )?You will generate a short title based on the first message",  # Vercel's chatbot, Crush
)
_PROMPT = re.compile("|".join(_AUXILIARY_PROMPTS), re.IGNORECASE)
_INSTRUCTION = re.compile("|".join(_AUXILIARY_INSTRUCTIONS), re.IGNORECASE)


def file_from_url(url: str, *, media_type: str | None = None, name: str | None = None) -> File:
    """Read a data URL, or wrap an HTTP link. The runner checks and fetches links when the request is submitted."""
    if is_data_url(url):
        return _from_data_url(url, media_type, name)
    address = urlsplit(url)
    if address.scheme not in ("http", "https") or not address.hostname:
        raise ValueError("A file's URL must start with data:, http:// or https://")
    return File(media_type or guess_media_type(name, address.path), url=url, name=name)


def image_from_url(url: str, *, media_type: str | None = None, name: str | None = None) -> File:
    """Read an image's URL. A linked image needs no exact media type, since providers detect it."""
    file = file_from_url(url, media_type=media_type, name=name)
    return file if file.data or file.media_type.startswith("image/") else File("image/*", url=url, name=name)


def data_url(file: File) -> str:
    return f"data:{file.media_type};base64,{base64.b64encode(file.data or b'').decode()}"


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def decode_base64(text: str) -> bytes:
    """Decode base64 that may contain line breaks and may lack padding."""
    text = "".join(text.split())
    try:
        data = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise ValueError("The data is not valid base64") from None
    return _require_data(data)


def guess_media_type(*names: str | None) -> str:
    """Return the media type of the first name that has a known extension."""
    return next(filter(None, (mimetypes.guess_type(name or "")[0] for name in names)), UNKNOWN_TYPE)


def _from_data_url(url: str, declared_type: str | None, name: str | None) -> File:
    head, comma, payload = url[5:].partition(",")
    url_type, *parameters = head.lower().split(";")
    media_type = declared_type or url_type
    if not comma or "/" not in media_type:
        raise ValueError("A data URL must look like data:image/png;base64,DATA")
    data = decode_base64(payload) if "base64" in parameters else _require_data(unquote_to_bytes(payload))
    return File(guess_media_type(name) if media_type == UNKNOWN_TYPE else media_type, data, name=name)


def _require_data(data: bytes) -> bytes:
    if not data:
        raise ValueError("The data is empty")
    return data


def parse_tool_arguments(text: str) -> dict[str, Any]:
    """Parse a tool call's arguments. Anything but a JSON object is wrapped in one, as providers require."""
    check_embedded_json(text)
    try:
        value = as_json(json.loads(text or "{}"))
    except (ValueError, RecursionError):
        value = None
    return cast(dict[str, Any], value) if isinstance(value, dict) else {"arguments": text}


def history_length(roles: Sequence[object]) -> int:
    """How many of a request's messages are history: those before the user's last message.

    A client resends a message that was refused. An unreadable file in history therefore becomes `UNREADABLE_NOTE`,
    or it would fail every later request too.
    """
    return next((index for index in reversed(range(len(roles))) if roles[index] == "user"), 0)


def text_in(parts: Iterable[Text | File]) -> str:
    return "\n\n".join(part.text for part in parts if isinstance(part, Text))


class ResentConversation:
    """Collects a client's messages. A tool's result comes without the tool's name, which is taken from its call."""

    def __init__(self, earlier: Iterable[Message] = ()) -> None:
        """`earlier` are stored messages, whose calls the results may answer too."""
        self.messages: list[Message] = []
        self._tools = {call.id: call.name for message in earlier for call in message.calls}

    def add_user(self, parts: Iterable[Text | File], message_id: str | None = None) -> None:
        self._add("user", tuple(parts), message_id)

    def add_response(self, text: str | None, calls: Sequence[ToolCall], message_id: str | None = None) -> None:
        self._tools.update((call.id, call.name) for call in calls)
        self._add("assistant", (Text(text), *calls) if text else tuple(calls), message_id)

    def add_result(
        self, call_id: str, parts: Sequence[Text | File], message_id: str | None = None, *, failed: bool = False
    ) -> None:
        name, files = self._tools.get(call_id, "tool"), tuple(part for part in parts if isinstance(part, File))
        result = ToolResult(call_id, name, text_in(parts), "failed" if failed else "success", files)
        self._add("tool", (result,), message_id)

    def _add(self, role: Literal["user", "assistant", "tool"], parts: tuple[Part, ...], message_id: str | None) -> None:
        self.messages.append(Message(role, parts, message_id) if message_id else Message(role, parts))


def check_references(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the schema, or raise `ValueError` if a `$ref` is external or does not resolve."""
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    for reference in _references(schema):
        if not reference.startswith("#"):
            raise ValueError(f"A $ref must point inside its schema, and {reference!r} does not")
        try:
            Registry[Any]().with_resource("", DRAFT202012.create_resource(schema)).resolver().lookup(reference)
        except (Unresolvable, AttributeError, TypeError, ValueError):  # the rest come from malformed schemas
            raise ValueError(f"The $ref {reference!r} points at nothing") from None
    return schema


def _check_output_schema(schema: dict[str, Any]) -> dict[str, Any]:
    try:
        StructuredDict(schema, validate=True)
    except (UserError, AttributeError, KeyError, TypeError) as error:  # the last three: malformed schemas
        reason = str(error).replace("`StructuredDict(validate=True)`", "it").replace("`StructuredDict`", "it")
        raise ValueError(f"The schema cannot be used: {reason.partition(' See http')[0]}") from None
    return schema


def _references(schema: object) -> Iterator[str]:
    if isinstance(schema, list):
        for item in cast(list[object], schema):
            yield from _references(item)
    elif isinstance(schema, dict):
        for keyword, value in cast(dict[str, object], schema).items():
            if keyword in ("$ref", "$dynamicRef"):
                yield str(value)
            elif keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
                yield from _references(list(cast(dict[str, object], value).values()))
            elif keyword not in _LITERAL_KEYWORDS:
                yield from _references(value)


ToolSchema = Annotated[dict[str, Any], AfterValidator(check_references)]
OutputSchema = Annotated[ToolSchema, AfterValidator(_check_output_schema)]


def is_auxiliary(request: RunRequest) -> bool:
    """Recognise a chat client's own request for a title, tags or suggestions, by that client's default prompt."""
    last = request.messages[-1] if request.messages else None
    prompt = last.text if last and last.role == "user" else ""
    return bool(_PROMPT.match(prompt.lstrip()) or _INSTRUCTION.match((request.options.instructions or "").lstrip()))


def as_auxiliary(request: RunRequest) -> RunRequest:
    """Detach a request from its session, and keep only the client tools that deliver its result."""
    options = request.options
    wanted = (*options.required_tools, _SUGGESTION_TOOL)
    tools = tuple(tool for tool in options.client_tools if tool.name in wanted)
    return replace(request, session=None, auxiliary=True, options=replace(options, client_tools=tools))


ToolName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]


class ClientFunction(BaseModel):
    name: ToolName
    description: str | None = None
    parameters: ToolSchema | None = None


@dataclass(frozen=True, slots=True)
class ToolChoice:
    """A `tool_choice`, in a form common to all APIs."""

    mode: Literal["none", "auto", "required"] = "auto"
    forced: str | None = None
    allowed: tuple[str, ...] | None = None
    """None allows all of the request's tools."""


def select_tools(
    functions: Iterable[ClientFunction], choice: ToolChoice | None
) -> tuple[tuple[ClientTool, ...], tuple[str, ...]]:
    """The tools that the model may call, and the names of those among which it must call one.

    Raises:
        InvalidBody: `tools` and `tool_choice` are inconsistent.
    """
    offered: dict[str, ClientTool] = {}
    for function in functions:
        if function.name in offered:
            raise InvalidBody(f"tools: Two tools are named {function.name}. Each needs a name of its own.", "tools")
        parameters = function.parameters or {"type": "object", "properties": {}}
        offered[function.name] = ClientTool(function.name, function.description, parameters)
    choice = choice or ToolChoice()
    allowed = () if choice.mode == "none" else tuple(offered) if choice.allowed is None else choice.allowed
    required = (choice.forced,) if choice.forced else allowed if choice.mode == "required" else ()
    if unknown := next((name for name in (*allowed, *required) if name not in offered), None):
        raise InvalidBody(f"tool_choice: {unknown} is not one of the request's tools.", "tool_choice")
    if choice.mode == "required" and not required:
        raise InvalidBody("tool_choice: A call is required, but the request has no tools.", "tool_choice")
    chosen = set(allowed)
    return tuple(tool for name, tool in offered.items() if name in chosen), required
