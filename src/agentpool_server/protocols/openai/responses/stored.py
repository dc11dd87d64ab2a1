"""A response is a view of one stretch of a run: from its start or from a wait, to the next wait or the ending.

Items as clients are shown them, and pages of them.
"""

from __future__ import annotations

import json
import secrets
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response

from agentpool.errors import NotFound
from agentpool.events import Event, RunWaiting, ToolCallStarted, replay
from agentpool.ids import new_id
from agentpool.interrupts import Interrupt
from agentpool.messages import File, Message, Text, ToolCall, ToolResult, Usage, as_text, now
from agentpool.records import Run
from agentpool.requests import Caller
from agentpool.service import KEEP_EVENTS, PoolService
from agentpool_server.protocols.openai.responses.request import InputItem, InputMessage
from agentpool_server.shared.inputs import data_url
from agentpool_server.shared.streams import encode
from agentpool_server.shared.web import InvalidBody, read_query

Item = dict[str, Any]

SERVER_LABEL = "agentpool"


class InstructionItem(BaseModel):
    """A system or developer message. Transcripts have no such role, so these are kept beside them."""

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


def guidance_in(items: Sequence[InputItem]) -> list[InstructionItem]:
    sent = (item for item in items if isinstance(item, InputMessage) and item.is_guidance and item.text)
    return [InstructionItem(role=message.role, text=message.text) for message in sent]


def output_text(text: str) -> Item:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def message_item(item_id: str, content: list[Item], status: str = "completed", role: str = "assistant") -> Item:
    return {"type": "message", "id": item_id, "role": role, "status": status, "content": content}


def call_item(call: ToolCall) -> Item:
    called = {"call_id": call.id, "name": call.name, "arguments": _json(call.arguments)}
    return {"type": "function_call", "id": id_of(call), "status": "completed", **called}


def approval_item(interrupt: Interrupt) -> Item:
    """A question or a breakpoint goes by its kind."""
    tool = interrupt.tool if interrupt.kind == "approval" else None
    arguments = interrupt.arguments if tool else {**interrupt.arguments, "message": interrupt.message}
    asked = {"name": tool or interrupt.kind, "arguments": _json(arguments)}
    return {"type": "mcp_approval_request", "id": interrupt.id, "server_label": SERVER_LABEL, **asked}


def id_of(part: ToolCall | ToolResult) -> str:
    return f"fc_{part.id}" if isinstance(part, ToolCall) else f"fco_{part.call_id}"


def items_of(
    messages: Sequence[Message],
    client_calls: Collection[str] = (),
    failed: Collection[str] = (),
    *,
    with_data: bool = True,
) -> Iterator[tuple[datetime, Item]]:
    """Each item with its time. The messages of the runs that `failed` are incomplete.

    A call is the client's if it sent the call or its result, or if in `client_calls`.
    """
    results = {result.call_id: (result, message.node) for message in messages for result in message.results}
    for message in messages:
        status = "completed" if message.status == "complete" and message.run_id not in failed else "incomplete"
        if message.role == "user":
            content = [_content(part, with_data) for part in message.parts if isinstance(part, Text | File)]
            yield message.created_at, message_item(message.id, content, status, "user")
        elif message.text:
            yield message.created_at, message_item(message.id, [output_text(message.text)], status)
        for call in message.calls:
            result, node = results.get(call.id, (None, message.node))
            if node is None or call.id in client_calls:
                yield message.created_at, call_item(call)
            elif result:
                yield message.created_at, _ran_item(call, result)
        for result in message.results if message.node is None else ():
            yield message.created_at, _output_item(result, with_data)


def page_of(items: list[Item], request: Request) -> Response:
    """The part of `items`, which are oldest first, that the request's query asks for."""
    query = read_query(request, PageQuery)
    ordered = items if query.order == "asc" else items[::-1]
    if query.after is not None:
        ids = [item["id"] for item in ordered]
        if query.after not in ids:
            raise InvalidBody(f"after: There is no item {query.after!r} in this list.", "after")
        ordered = ordered[ids.index(query.after) + 1 :]
    return listing(ordered[: query.limit], has_more=len(ordered) > query.limit)


def listing(items: list[Item], *, has_more: bool = False) -> Response:
    first, last = (items[0]["id"], items[-1]["id"]) if items else ("", "")
    return as_response({"object": "list", "data": items, "first_id": first, "last_id": last, "has_more": has_more})


def as_response(body: dict[str, Any], headers: dict[str, str] | None = None) -> Response:
    return Response(encode(body), headers=headers, media_type="application/json")


def _ran_item(call: ToolCall, result: ToolResult) -> Item:
    """Never a function call, which clients would try to run."""
    called = {"server_label": SERVER_LABEL, "name": call.name, "arguments": _json(call.arguments)}
    status = "completed" if result.outcome == "success" else "failed"
    return {"type": "mcp_call", "id": id_of(call), "status": status, "output": as_text(result.content), **called}


def _output_item(result: ToolResult, with_data: bool) -> Item:
    text = as_text(result.content)
    output = [_content(part, with_data) for part in (Text(text), *result.files)] if result.files else text
    answered = {"call_id": result.call_id, "output": output}
    return {"type": "function_call_output", "id": id_of(result), "status": "completed", **answered}


def _content(part: Text | File, with_data: bool) -> Item:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    data = data_url(part) if part.data and with_data else None
    if part.media_type.startswith("image/"):
        return {"type": "input_image", "detail": "auto", "image_url": data or part.url}
    return {"type": "input_file", "filename": part.name, "file_data": data, "file_url": part.url}


def _json(arguments: dict[str, Any]) -> str:
    return json.dumps(arguments, ensure_ascii=False)


NOTE = "responses.response"

ApprovalForm = Literal["items", "text", "both"]
"""How a client is asked: by `mcp_approval_request` items, by a message as in Chat Completions, or by both."""


class StoredResponse(BaseModel):
    """What is kept of a response, as a note beside its session. Its output is always read from the run."""

    id: str = Field(default_factory=lambda: f"resp_{secrets.token_hex(16)}")
    created_at: datetime = Field(default_factory=now)
    run_id: str
    echo: dict[str, Any]
    input: list[Item]
    guidance: list[InstructionItem]
    """All that applies, with what came down from earlier responses."""
    after: int | None = 0
    """Where it begins in the run's log, or None if the run had already stopped again."""
    since: datetime | None = None
    """The time of the wait that it follows."""
    unanswered: list[str] = []
    """The interrupts of that wait which were left open. They are then all that it has to tell."""
    reported: Usage = Usage()
    """What the run had used before."""
    notice: str = ""
    approval_form: ApprovalForm = "items"
    followers: int = 0
    """How many requests with new messages have named it as their previous response."""

    @property
    def question_id(self) -> str:
        """That of the message which asks for approvals in text."""
        return f"msg_{self.id.removeprefix('resp_')}_question"


@dataclass(frozen=True, slots=True)
class ResponseState:
    """A stretch, with its run as that now stands."""

    stretch: StoredResponse
    run: Run
    asked: Sequence[Interrupt] = ()
    """The wait at which the stretch ended, if it has."""

    @classmethod
    async def find(cls, service: PoolService, caller: Caller, response_id: str) -> Self:
        if not (notes := await service.notes.find(caller, NOTE, key=response_id)):
            raise NotFound(f"There is no response {response_id!r}.")
        return await cls.of(service, caller, StoredResponse.model_validate(notes[0].value))

    @classmethod
    async def of(cls, service: PoolService, caller: Caller, stretch: StoredResponse) -> Self:
        run = await service.runs.get(caller, stretch.run_id)
        interrupts = await service.runs.interrupts_of(caller, run.id)
        if stretch.unanswered:
            return cls(stretch, run, [interrupt for interrupt in interrupts if interrupt.id in stretch.unanswered])
        later = [i for i in interrupts if stretch.since is None or i.created_at > stretch.since]
        return cls(stretch, run, [interrupt for interrupt in later if interrupt.created_at == later[0].created_at])

    @property
    def stopped(self) -> bool:
        return bool(self.asked or self.run.ended_at)

    @property
    def pruned(self) -> bool:
        return self.run.ended_at is not None and self.run.ended_at < now() - KEEP_EVENTS

    @property
    def rewound(self) -> Run:
        """The run as it stood at the stretch's start, so that a follower stops at the first wait after that."""
        return replace(self.run, position=self.stretch.after or 0)

    def through_end(self, transcript: Sequence[Message]) -> list[Message]:
        """The run's messages up to the end of the stretch."""
        own = (message for message in transcript if message.run_id == self.run.id)
        return [message for message in own if not self.asked or message.created_at <= self.asked[0].created_at]

    def retold(self, transcript: Sequence[Message]) -> list[Event]:
        """A stretch that has stopped, from the transcript instead of the log. What members said is left out."""
        run, since = self.run, self.stretch.since
        said = [m for m in self.through_end(transcript) if m.node and (since is None or m.created_at > since)]
        theirs = {call.id for call in run.reply.client_calls} if run.reply else set[str]()
        told = [e for e in replay(run.session_id, said) if not (isinstance(e, ToolCallStarted) and e.call_id in theirs)]
        if run.ending and not self.asked:
            return [*told, run.ending]
        usage = sum((message.usage for message in said if message.usage), self.stretch.reported)
        return [*told, RunWaiting(run.session_id, run.id, tuple(self.asked), usage)]
