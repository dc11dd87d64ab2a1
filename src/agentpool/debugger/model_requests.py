"""All that one model request sent and received, put together from its digests."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from sqlalchemy import Connection

from agentpool.debugger.checkpoints import CheckpointHistory
from agentpool.errors import Failure, NotFound
from agentpool.messages import Message, Usage
from agentpool.models.request_recorder import Item, ItemRole, ItemType, digest_of, split_digests, stored_items
from agentpool.store import model_requests
from agentpool.store.model_requests import RequestStatus, StoredRequest


@dataclass(frozen=True, slots=True)
class RequestItem:
    """A text, file, tool call or result. `name` is the tool's or the file's, and a file's `content` describes it.

    It is `missing` if it is not stored: middleware withheld it, or an undo has deleted its message.
    """

    role: ItemRole | None
    type: Literal[ItemType, "missing"]
    name: str | None = None
    content: Any = None


@dataclass(frozen=True, slots=True)
class OfferedTool:
    name: str
    description: str | None
    parameters: dict[str, Any] | None


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelExchange:
    """One attempt at a model request. `attempt` counts from 1, through retries and fallbacks.

    `output` is as much as had arrived. `is_estimate` is true if the provider did not report the usage.
    """

    id: str
    agent: str
    model: str
    attempt: int
    status: RequestStatus
    error: Failure | None
    finish_reason: str | None
    usage: Usage
    is_estimate: bool
    started_at: datetime
    ended_at: datetime
    prompt_version: str | None
    system_prompt: str | None
    tools: list[OfferedTool]
    settings: dict[str, Any]
    input: list[RequestItem]
    output: list[RequestItem]


def exchange_of(connection: Connection, history: CheckpointHistory, request_id: str) -> ModelExchange:
    """Raises `NotFound` if the run made no such request."""
    run = history.run
    if not (request := next((r for r in model_requests.of_run(connection, run.id) if r.id == request_id), None)):
        raise NotFound(f"The run has no model request {request_id!r}.")
    wanted = [*request.input_blocks, *filter(None, [request.instructions, request.tools])]
    stored = model_requests.contents(connection, run.session_id, wanted)
    sent = "".join([*(stored[block] for block in request.input_blocks), request.input])
    reader = ItemReader(connection, history, model_requests.source_messages(connection, request.session_id))
    return ModelExchange(
        id=request.id,
        agent=request.node,
        model=request.model,
        attempt=request.attempt,
        status=request.status,
        error=request.error,
        finish_reason=request.finish_reason,
        usage=request.usage,
        is_estimate=request.is_estimate,
        started_at=request.started_at,
        ended_at=request.ended_at,
        prompt_version=request.prompt_version,
        system_prompt=stored.get(request.instructions or ""),
        tools=[OfferedTool(*tool) for tool in stored.get(request.tools or "", ())],
        settings=request.settings,
        input=reader.read(sent),
        output=reader.read(request.output),
    )


class ItemReader:
    """Finds items by their digests, among these messages and the run's stored contents."""

    def __init__(self, connection: Connection, history: CheckpointHistory, messages: Sequence[Message]) -> None:
        self._connection = connection
        self._history = history
        self._items = {digest_of(*item): item for item in stored_items(messages)}

    def read(self, joined: str) -> list[RequestItem]:
        digests = split_digests(joined)
        if others := {*digests} - self._items.keys():
            stored = model_requests.contents(self._connection, self._history.run.session_id, others)
            self._items |= {digest: tuple(item) for digest, item in stored.items()}
        return [self._shown(self._items.get(digest)) for digest in digests]

    def text(self, request: StoredRequest) -> dict[str, Any]:
        """What had arrived of a request's text and reasoning, in the shape of a span's output."""
        items = self.read(request.output)
        texts = {kind: "".join(item.content for item in items if item.type == kind) for kind in ("text", "reasoning")}
        return {**texts, "tool_calls": []}

    def _shown(self, item: Item | None) -> RequestItem:
        if item is None:
            return RequestItem(None, "missing")
        role, kind, name, content = item
        value = content if kind in ("text", "reasoning") else json.loads(content)
        return RequestItem(role, kind, name or None, self._history.visible(value))
