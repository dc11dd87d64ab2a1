"""What clients get back. Messages, interrupts and events go out as the core's own dataclasses, through `public`.

The core's dataclasses as clients see them, in data and in schema: without what is private.
"""

from __future__ import annotations

import base64
from dataclasses import dataclass, fields, is_dataclass
from datetime import datetime
from functools import cache
from typing import Any, Literal, cast

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from agentpool.errors import Failure
from agentpool.interrupts import Interrupt
from agentpool.manifest.stored_agents import AgentStatus
from agentpool.messages import ProviderPart, Usage, as_json
from agentpool.records import Run, RunStatus, Session
from agentpool.service import OutlineEdge, OutlineNode, Trace


@dataclass(frozen=True, slots=True)
class Problem:
    """An error, as RFC 9457 describes it."""

    title: str
    status: int
    detail: str
    type: str = "about:blank"


@dataclass(frozen=True, slots=True)
class StreamCut:
    """The server could not go on with this stream. The run is stored: reconnect with the last event's id."""

    message: str
    type: Literal["stream_cut"] = "stream_cut"


@dataclass(frozen=True, slots=True)
class InterruptsOpen:
    """The first page of `GET /interrupts`, as it now stands."""

    items: list[Interrupt]
    next: str | None
    type: Literal["interrupts_open"] = "interrupts_open"


@dataclass(frozen=True, slots=True)
class PendingApproval:
    id: str
    tool: str | None
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class RunView:
    """`output` is text or the agent's structured answer, and null unless the run completed."""

    run_id: str
    session_id: str
    agent: str
    status: RunStatus
    output: Any
    usage: Usage
    error: Failure | None
    approvals: list[PendingApproval]
    prompt_version: str | None


@dataclass(frozen=True, slots=True)
class RunWithContext(RunView):
    context: Trace


@dataclass(frozen=True, slots=True)
class ListedRun(RunView):
    """`origin` is the protocol or command that the run came through."""

    prompt: str
    origin: str
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None


def run_view(run: Run) -> RunView:
    return RunView(*_state(run), run.prompt_version)


def run_with_context(run: Run, trace: Trace) -> RunWithContext:
    return RunWithContext(*_state(run), run.prompt_version, trace)


def listed_run(run: Run) -> ListedRun:
    return ListedRun(
        *_state(run),
        prompt_version=run.prompt_version,
        prompt=run.prompt,
        origin=run.origin,
        created_at=run.created_at,
        started_at=run.started_at,
        ended_at=run.ended_at,
    )


def _state(run: Run) -> tuple[str, str, str, RunStatus, Any, Usage, Failure | None, list[PendingApproval]]:
    approvals = [PendingApproval(i.id, i.tool, i.arguments) for i in run.interrupts if i.kind == "approval"]
    error = Failure("cancelled", "The run was cancelled.") if run.status == "cancelled" else run.error
    return run.id, run.session_id, run.node, run.status, run.reply and run.reply.content, run.usage, error, approvals


@dataclass(frozen=True, slots=True)
class SessionView:
    """`agent` is the one that ran last. `parent_id` is set on the session of a member or subagent."""

    id: str
    alias: str | None
    agent: str | None
    title: str | None
    user: str
    metadata: dict[str, Any]
    parent_id: str | None
    forked_from: str | None
    forked_at: str | None
    created_at: datetime
    updated_at: datetime


def session_view(session: Session) -> SessionView:
    return SessionView(
        id=session.id,
        alias=session.alias,
        agent=session.node,
        title=session.title,
        user=session.user,
        metadata=session.metadata,
        parent_id=session.parent_id,
        forked_from=session.forked_from,
        forked_at=session.forked_at,
        created_at=session.created_at,
        updated_at=session.updated_at,
    )


@dataclass(frozen=True, slots=True)
class SessionSummary:
    """`usage` is that of all the session's runs, with their members and subagents."""

    session: SessionView
    messages: int
    runs: int
    usage: Usage
    agents: tuple[str, ...]
    tool_calls: dict[str, int]
    last_prompt: str | None
    last_reply: str | None


@dataclass(frozen=True, slots=True)
class SessionLineage:
    """`ancestors` are the sessions that this one was spawned or forked from, the nearest first."""

    ancestors: list[SessionView]
    children: list[SessionView]
    forks: list[SessionView]


@dataclass(frozen=True, slots=True)
class AgentView:
    name: str
    display_name: str
    description: str | None
    kind: str


@dataclass(frozen=True, slots=True)
class ListedAgent(AgentView):
    """Only a stored agent has a `status`."""

    status: AgentStatus | None


@dataclass(frozen=True, slots=True)
class ToolView:
    name: str
    description: str | None
    parameters: dict[str, Any]


@dataclass(frozen=True, slots=True)
class AgentCard(AgentView):
    """`model` and `tools` are a native agent's model and function tools. `output_schema` is null for text."""

    model: str | None
    tools: list[ToolView]
    output_schema: dict[str, Any] | None


@dataclass(frozen=True, slots=True)
class AgentHealth:
    """Judged by recent runs: `failing` if the last that completed or failed did fail, `unknown` if there is none."""

    name: str
    status: Literal["ok", "failing", "unknown"]
    recent_runs: dict[str, int]
    last_error: Failure | None


@dataclass(frozen=True, slots=True)
class AgentGraph:
    """A step's `id` is the `name` in its events."""

    name: str
    mermaid: str
    nodes: list[OutlineNode]
    edges: list[OutlineEdge]


_PRIVATE = {"agentpool.messages": "native", "agentpool.interrupts": "key"}
"""By module, so that a user's own data keeps fields of these names."""


def public(value: Any) -> Any:
    """Plain JSON data."""
    match value:
        case str() | int() | None:
            return value
        case bytes():
            return base64.b64encode(value).decode()
        case tuple() | list():
            return [public(item) for item in cast(list[Any], value) if not isinstance(item, ProviderPart)]
        case _ if is_dataclass(value):
            return {name: public(getattr(value, name)) for name in _public_fields(type(value))}
        case _:
            return as_json(value)


@cache
def _public_fields(kind: Any) -> list[str]:
    return [field.name for field in fields(kind) if field.name != _PRIVATE.get(kind.__module__)]


class PublicSchema(GenerateJsonSchema):
    """Describes what `public` gives."""

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> JsonSchemaValue:
        described = super().dataclass_schema(schema)
        names = _public_fields(schema["cls"])
        properties = {name: described["properties"][name] for name in names}
        return {**described, "properties": properties, "required": names}

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        choices = {tag: choice for tag, choice in schema["choices"].items() if tag != "opaque"}
        return super().tagged_union_schema({**schema, "choices": choices})

    def bytes_schema(self, schema: core_schema.BytesSchema) -> JsonSchemaValue:
        return {"type": "string", "contentEncoding": "base64"}

    def field_title_should_be_set(self, schema: object) -> bool:
        return False
