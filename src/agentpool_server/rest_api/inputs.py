"""The bodies, queries and headers that clients send."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal, cast

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator

from agentpool.errors import InvalidRequest
from agentpool.interrupts import InterruptKind
from agentpool.records import Page, RunStatus

MAX_DEPTH = 64


def _storable(value: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"JSON may be nested at most {MAX_DEPTH} levels deep")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("Numbers must be finite")
    if isinstance(value, dict | list):
        for item in cast(list[Any], value.values() if isinstance(value, dict) else value):
            _storable(item, depth + 1)
    return cast(Any, value)


Json = Annotated[Any, AfterValidator(lambda value: _storable(value))]
JsonObject = Annotated[dict[str, Any], AfterValidator(lambda value: _storable(value))]
Alias = Annotated[str, Field(min_length=1, max_length=256)]
Breakpoints = Annotated[
    list[Alias], Field(max_length=256, description="Pause before these: a step's id, `graph/step`, or `*` for all.")
]
Wait = Annotated[bool, Field(description="Answer once the run has ended or waits. With false, answer at once.")]


class RestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True, val_json_bytes="base64")


class Upload(RestBody):
    media_type: str = Field(pattern=r"^[A-Za-z0-9.+-]+/[A-Za-z0-9.+_-]+$")
    data: bytes
    name: str | None = None


class Prompt(RestBody):
    input: Json = Field(json_schema_extra={"not": {"type": "null"}})
    """Text, or any other JSON value."""
    session_id: Alias | None = None
    """A session's id or alias. An unknown alias is created, and so is a new session if this is left out."""
    files: list[Upload] = []
    breakpoints: Breakpoints = []
    prompt_version: str | None = Field(default=None, min_length=1)
    """One of the agent's versions, in place of its default or its split. `X-Prompt-Version` does the same."""

    @field_validator("input")
    @classmethod
    def _given(cls, value: Any) -> Any:
        if value is None:
            raise ValueError("Give text or a JSON value other than null")
        return value


class Invocation(Prompt):
    wait: Wait = True
    context: bool = False
    """Add the steps, tool calls and their results to a run that has ended or waits."""


class Approval(RestBody):
    arguments: JsonObject | None = None
    """Run the tool with these instead of the model's."""
    note: str | None = None
    for_session: bool = False
    """Let this agent use this tool for the rest of the session without asking."""
    wait: Wait = True


class Rejection(RestBody):
    reason: str | None = None
    """The model sees it."""
    wait: Wait = True


class InterruptAnswer(Approval):
    approved: bool | None = None
    """Required for an approval. For a question or a breakpoint it is true unless given."""
    value: Json = None
    """The reply to a question."""


class SessionChanges(RestBody):
    title: str | None = None
    agent: str | None = None
    metadata: JsonObject = {}
    """Replaced as a whole."""


class NewSession(SessionChanges):
    alias: Alias | None = None
    """A name of your own, which works wherever the id does."""


class Fork(RestBody):
    at: str | None = None
    """The id of the last message to take along. Default: all."""
    alias: Alias | None = None
    title: str | None = None


class RestQuery(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Paging(RestQuery):
    limit: int = Field(default=50, ge=1, le=500)
    after: str | None = None
    """The `next` of the previous page."""

    def of(self, names: list[str]) -> Page[str]:
        """This page of a list that is in memory."""
        if self.after is not None and self.after not in names:
            raise InvalidRequest("`after` must be the `next` value of the previous page.")
        rest = names if self.after is None else names[names.index(self.after) + 1 :]
        return Page(rest[: self.limit], rest[self.limit - 1] if len(rest) > self.limit else None)


class SessionFilter(Paging):
    agent: str | None = None


class SessionSearch(SessionFilter):
    q: str | None = Field(default=None, min_length=1, max_length=200, pattern=r"^[^\x00]*$")
    """A phrase in the title, the alias or a message's text."""


class MessageOrder(Paging):
    order: Literal["oldest", "newest"] = "oldest"
    """Which come first."""


class ApprovalFilter(Paging):
    session_id: str | None = None
    """A session's id or alias."""


class InterruptFilter(ApprovalFilter):
    kind: InterruptKind | None = None


class RunFilter(SessionFilter, ApprovalFilter):
    status: RunStatus | None = None


class EventQuery(RestQuery):
    after: str | None = None
    """The `id` of the last event that you have."""


class EventHeaders(BaseModel):
    last_event_id: str | None = Field(default=None, alias="Last-Event-ID", description="Takes the place of `after`.")


class InvokeHeaders(BaseModel):
    idempotency_key: Alias | None = Field(
        default=None, alias="Idempotency-Key", description="A repeat with this key gets the first request's run."
    )
