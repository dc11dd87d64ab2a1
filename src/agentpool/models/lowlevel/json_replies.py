"""Converts the reply of a server that answers `stream: true` with one JSON object into an event stream."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import httpx2
from pydantic_core import from_json, to_json

_STREAM_FIELD = re.compile(rb'"stream": ?true')

_Json = dict[str, Any]


def requests_stream(request: httpx2.Request) -> bool:
    content = request.content if isinstance(request.stream, httpx2.ByteStream) else b""
    try:  # a tool's arguments may have such a key too
        return bool(_STREAM_FIELD.search(content)) and from_json(content).get("stream") is True
    except ValueError:
        return False


class EventsOnlyStream(httpx2.AsyncByteStream):
    """The response body for a streamed request. A JSON reply is recognized by its first character, not its type."""

    def __init__(self, response: httpx2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncGenerator[bytes]:
        pieces, start = self._response.aiter_bytes(), b""
        async for piece in pieces:
            if start := piece.lstrip():  # OpenRouter sends white space while it waits
                break
        if start.startswith(b"{"):
            start = reply_as_events(b"".join([start, *[piece async for piece in pieces]]))
        yield start
        async for piece in pieces:
            yield piece

    async def aclose(self) -> None:
        await self._response.aclose()


def reply_as_events(body: bytes) -> bytes:
    """Convert a complete JSON reply to the equivalent event stream. Any other body is returned unchanged."""
    if not body.lstrip().startswith(b"{"):
        return body
    try:
        reply: _Json = from_json(body)
        if "choices" in reply:
            events = [_chat_chunk(reply)]
        elif "output" in reply:
            events = list(_responses_events(reply))
        else:
            events = list(_anthropic_events(reply)) if "content" in reply else [reply]  # an error object
    except (ValueError, LookupError, TypeError, AttributeError):
        return body
    return b"".join(b"event: %b\ndata: %b\n\n" % (str(e.get("type", "message")).encode(), to_json(e)) for e in events)


def _chat_chunk(reply: _Json) -> _Json:
    choices: list[_Json] = []
    for choice in reply["choices"] or ():
        delta = choice.pop("message")
        calls = [call | {"index": index} for index, call in enumerate(delta.get("tool_calls") or ())]
        reason = choice.get("finish_reason") or "stop"  # the JSON is valid, so the reply is complete
        choices.append(choice | {"delta": delta | {"tool_calls": calls or None}, "finish_reason": reason})
    return reply | {"object": "chat.completion.chunk", "choices": choices}


def _responses_events(reply: _Json) -> Iterator[_Json]:
    yield {"type": "response.created", "response": reply | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(reply["output"]):
        position = {"output_index": index, "item_id": item.setdefault("id", f"item_{index}")}
        emptied: _Json = {key: [] for key in ("content", "summary") if key in item}
        yield {"type": "response.output_item.added", "output_index": index, "item": item | emptied}
        for number, part in enumerate(item.get("summary") or ()):
            yield {"type": "response.reasoning_summary_part.added", "summary_index": number, "part": part, **position}
        for number, part in enumerate(item.get("content") or ()):
            key = "refusal" if part["type"] == "refusal" else "text"
            yield {"type": f"response.{part['type']}.delta", "content_index": number, "delta": part[key], **position}
            yield {"type": f"response.{part['type']}.done", "content_index": number, key: part[key], **position}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    status = reply.get("status") or "completed"
    ending = status if status in ("completed", "incomplete") else "failed"
    yield {"type": f"response.{ending}", "response": reply | {"status": status}}


def _anthropic_events(reply: _Json) -> Iterator[_Json]:
    yield {"type": "message_start", "message": reply | {"content": [], "stop_reason": None}}
    for index, block in enumerate(reply["content"]):
        has_input = "input" in block
        started = block | {"input": {}} if has_input else block
        yield {"type": "content_block_start", "index": index, "content_block": started}
        if has_input:
            delta = {"type": "input_json_delta", "partial_json": to_json(block["input"]).decode()}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": reply.get("stop_reason") or "end_turn"}
    yield {"type": "message_delta", "delta": ending, "usage": reply.get("usage")}
    yield {"type": "message_stop"}
