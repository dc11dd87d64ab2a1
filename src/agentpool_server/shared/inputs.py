"""Readers for the parts of a request that several protocols share: files, JSON Schemas and auxiliary prompts.

Invalid input raises `ValueError`, so the readers can be used as pydantic validators, before a run is created.
"""

from __future__ import annotations

import base64
import json
import mimetypes
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, cast
from urllib.parse import unquote_to_bytes, urlsplit

from pydantic import AfterValidator
from pydantic_ai import StructuredDict, UserError

from agentpool.json_limits import check_embedded_json
from agentpool.messages import UNKNOWN_TYPE, File, as_json
from agentpool.requests import RunRequest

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
