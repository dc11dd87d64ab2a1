"""The items of the Responses API, built from messages and interrupts, and paged lists of them."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response

from agentpool.ids import new_id
from agentpool.interrupts import Interrupt
from agentpool.messages import File, Message, Text, ToolCall, ToolResult, as_text, now
from agentpool_server.protocols.openai.responses.request import InputItem, InputMessage
from agentpool_server.shared.files import with_links
from agentpool_server.shared.inputs import data_url
from agentpool_server.shared.web import InvalidBody, json_response, read_query

Item = dict[str, Any]

SERVER_LABEL = "agentpool"


class InstructionItem(BaseModel):
    """A system or developer message. Transcripts have no such role, so these are stored as notes."""

    id: str = Field(default_factory=lambda: new_id("msg"))
    role: str
    text: str
    created_at: datetime = Field(default_factory=now)

    @property
    def item(self) -> Item:
        return message_item(self.id, [{"type": "input_text", "text": self.text}], role=self.role)


class PageQuery(BaseModel):
    after: str | None = None
    limit: int = Field(default=20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


def instructions_in(items: Sequence[InputItem]) -> list[InstructionItem]:
    sent = (item for item in items if isinstance(item, InputMessage) and item.is_instruction and item.text)
    return [InstructionItem(role=message.role, text=message.text) for message in sent]


def output_text(text: str) -> Item:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def message_item(item_id: str, content: list[Item], status: str = "completed", role: str = "assistant") -> Item:
    return {"type": "message", "id": item_id, "role": role, "status": status, "content": content}


def call_item(call: ToolCall) -> Item:
    fields = {"call_id": call.id, "name": call.name, "arguments": _json(call.arguments)}
    return {"type": "function_call", "id": item_id_of(call), "status": "completed", **fields}


def approval_item(interrupt: Interrupt) -> Item:
    """An `mcp_approval_request`. For a question or a breakpoint, its `name` is the interrupt's kind."""
    tool = interrupt.tool if interrupt.kind == "approval" else None
    arguments = interrupt.arguments if tool else {**interrupt.arguments, "message": interrupt.message}
    fields = {"name": tool or interrupt.kind, "arguments": _json(arguments)}
    return {"type": "mcp_approval_request", "id": interrupt.id, "server_label": SERVER_LABEL, **fields}


def item_id_of(part: ToolCall | ToolResult) -> str:
    return f"fc_{part.id}" if isinstance(part, ToolCall) else f"fco_{part.call_id}"


def items_of(
    messages: Sequence[Message],
    client_calls: Collection[str] = (),
    failed: Collection[str] = (),
    *,
    with_data: bool = True,
) -> Iterator[tuple[datetime, Item]]:
    """The items of these messages, each with its time. Messages of the runs in `failed` are marked incomplete.

    A call belongs to the client if the client sent the call or its result, or if its id is in `client_calls`.
    """
    results = {result.call_id: (result, message.node) for message in messages for result in message.results}
    for message in messages:
        status = "completed" if message.status == "complete" and message.run_id not in failed else "incomplete"
        if message.role == "user":
            content = [_content(part, with_data) for part in message.parts if isinstance(part, Text | File)]
            yield message.created_at, message_item(message.id, content, status, "user")
        elif text := with_links(message.text, message.files):
            yield message.created_at, message_item(message.id, [output_text(text)], status)
        for call in message.calls:
            result, node = results.get(call.id, (None, message.node))
            if node is None or call.id in client_calls:
                yield message.created_at, call_item(call)
            elif result:
                yield message.created_at, _agent_call_item(call, result)
        for result in message.results if message.node is None else ():
            yield message.created_at, _output_item(result, with_data)


def page_response(items: list[Item], request: Request) -> Response:
    """The page of `items`, given oldest first, that the request's query asks for."""
    query = read_query(request, PageQuery)
    ordered = items if query.order == "asc" else items[::-1]
    if query.after is not None:
        ids = [item["id"] for item in ordered]
        if query.after not in ids:
            raise InvalidBody(f"after: There is no item {query.after!r} in this list.", "after")
        ordered = ordered[ids.index(query.after) + 1 :]
    return list_response(ordered[: query.limit], has_more=len(ordered) > query.limit)


def list_response(items: list[Item], *, has_more: bool = False) -> Response:
    first, last = (items[0]["id"], items[-1]["id"]) if items else ("", "")
    return json_response({"object": "list", "data": items, "first_id": first, "last_id": last, "has_more": has_more})


def _agent_call_item(call: ToolCall, result: ToolResult) -> Item:
    """A call to one of the agent's own tools. Not a `function_call`, which clients would try to run."""
    fields = {"server_label": SERVER_LABEL, "name": call.name, "arguments": _json(call.arguments)}
    status = "completed" if result.outcome == "success" else "failed"
    return {"type": "mcp_call", "id": item_id_of(call), "status": status, "output": as_text(result.content), **fields}


def _output_item(result: ToolResult, with_data: bool) -> Item:
    text = as_text(result.content)
    output = [_content(part, with_data) for part in (Text(text), *result.files)] if result.files else text
    fields = {"call_id": result.call_id, "output": output}
    return {"type": "function_call_output", "id": item_id_of(result), "status": "completed", **fields}


def _content(part: Text | File, with_data: bool) -> Item:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    data = data_url(part) if part.data and with_data else None
    if part.media_type.startswith("image/"):
        return {"type": "input_image", "detail": "auto", "image_url": data or part.url}
    return {"type": "input_file", "filename": part.name, "file_data": data, "file_url": part.url}


def _json(arguments: dict[str, Any]) -> str:
    return json.dumps(arguments, ensure_ascii=False)
