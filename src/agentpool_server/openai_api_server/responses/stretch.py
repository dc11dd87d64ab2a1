"""A response is a view of one stretch of a run: from its start or from a wait, to the next wait or the ending."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from agentpool.errors import NotFound
from agentpool.events import Event, RunWaiting, ToolCallStarted, replay
from agentpool.interrupts import Interrupt
from agentpool.messages import Message, Usage, now
from agentpool.pool import AgentPool
from agentpool.requests import Caller
from agentpool.runs.upkeep import KEEP_EVENTS
from agentpool.store import Run
from agentpool_server.openai_api_server.responses.items import InstructionItem, Item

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
    async def find(cls, pool: AgentPool, caller: Caller, response_id: str) -> Self:
        if not (notes := await pool.notes.find(caller, NOTE, key=response_id)):
            raise NotFound(f"There is no response {response_id!r}.")
        return await cls.of(pool, caller, StoredResponse.model_validate(notes[0].value))

    @classmethod
    async def of(cls, pool: AgentPool, caller: Caller, stretch: StoredResponse) -> Self:
        run = await pool.runner.get(caller, stretch.run_id)
        interrupts = await pool.runner.interrupts_of(caller, run.id)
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
