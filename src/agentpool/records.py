"""What the store gives back."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, Literal, NamedTuple, Self, TypeVar

from agentpool.errors import Failure, InvalidRequest
from agentpool.events import Ending, Event, RunCancelled, RunCompleted, RunFailed
from agentpool.interrupts import Interrupt
from agentpool.messages import Reply, Usage

T = TypeVar("T")

RunStatus = Literal["queued", "running", "waiting", "completed", "failed", "cancelled"]

RERUN_OF = "rerun_of"
"""The key in a re-run's metadata that holds the id of the original run."""


def epoch_start(epoch: int) -> int:
    """The position just before an epoch's first event.

    Whoever takes a run starts a new epoch and numbers its events from 1. So positions only ever grow, and one that
    a client saw is not used again even if the event was lost in a crash.
    """
    return epoch << 32


class Cursor(NamedTuple):
    """A place in a run's log. Clients get it as opaque text."""

    run_id: str
    position: int

    def __str__(self) -> str:
        return f"{self.run_id}.{self.position:x}"

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := re.fullmatch(r"(run_[0-9a-f]+)\.([0-9a-f]{1,15})", text)):
            raise InvalidRequest("The event cursor is not one that this server gave out.")
        return cls(match[1], int(match[2], 16))


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    """Part of a list. Pass `next` as `after` for the following part; it is None on the last."""

    items: list[T]
    next: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Session:
    id: str
    workspace: str
    user: str
    alias: str | None = None
    node: str | None = None
    """The node that ran last."""
    title: str | None = None
    cwd: str | None = None
    parent_id: str | None = None
    """Set on the session of a member or subagent, whose `metadata` has the `run_id` and any `call_id` that began it."""
    forked_from: str | None = None
    forked_at: str | None = None
    """The id of the last message that the fork took along."""
    rewound_to: str | None = None
    """The id of the first message that was taken back. It and all after it go when the session goes on."""
    metadata: dict[str, Any]
    state: Any = None
    grants: tuple[str, ...] = ()
    """The tools that were allowed for this session."""
    created_at: datetime
    updated_at: datetime


@dataclass(frozen=True, slots=True, kw_only=True)
class AlertCheck:
    """What one alert made of a run. It has `failed`, with a `reason`, if the run gave no number to compare."""

    alert: str
    metric: str
    operator: str
    threshold: float
    state: Literal["ok", "fired", "failed"]
    value: float | None = None
    reason: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    id: str
    session_id: str
    node: str
    status: RunStatus
    origin: str
    prompt: str
    metadata: dict[str, Any]
    detached: bool
    prompt_version: str | None = None
    """None for a node that has no prompt, such as a team."""
    usage: Usage = field(default_factory=Usage)
    reply: Reply | None = None
    error: Failure | None = None
    interrupts: tuple[Interrupt, ...] = ()
    """The open ones, while the run waits."""
    created_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None
    epoch: int = 0
    position: int = 0
    """The end of the log as of the last time that the run paused or ended."""
    process_id: str | None = None
    cancel_requested: bool = False
    recoveries: int = 0

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.id, self.position)

    @property
    def rerun_of(self) -> str | None:
        """The id of the run that this one repeats from a checkpoint."""
        return self.metadata.get(RERUN_OF)

    @property
    def ending(self) -> Ending | None:
        if self.reply is not None:
            return RunCompleted(self.session_id, self.id, self.reply)
        if self.error is not None:
            return RunFailed(self.session_id, self.id, self.error)
        return RunCancelled(self.session_id, self.id) if self.status == "cancelled" else None


class EventRecord(NamedTuple):
    """An event, and where in which run's log it stands."""

    run_id: str
    position: int
    event: Event

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.run_id, self.position)
