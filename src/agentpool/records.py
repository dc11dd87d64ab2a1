"""The records that the store returns: sessions, runs, and positions in a run's log."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, Literal, NamedTuple, Self, TypeVar

from agentpool.errors import Failure, InvalidRequest
from agentpool.events import Ending, Event, RunCancelled, RunCompleted, RunFailed
from agentpool.interrupts import Interrupt
from agentpool.messages import Message, Reply, Usage
from agentpool.requests import Caller

T = TypeVar("T")

RunStatus = Literal["queued", "running", "waiting", "completed", "failed", "cancelled"]

RERUN_OF = "rerun_of"
"""The key in a re-run's metadata that holds the id of the original run."""
AUTHOR = "author"
"""The key in a run's metadata that holds its caller's name, if the session is another user's."""

MISSED_REPLIES = "missed_replies"
"""The key in a run's metadata that holds the texts of earlier runs which it repeated for its client."""


def epoch_start(epoch: int) -> int:
    """The position just before an epoch's first event.

    Each process that claims a run starts a new epoch and numbers its events from 1. So positions only grow, and a
    position that a client saw is never reused, even if its event was lost in a crash.
    """
    return epoch << 32


class Cursor(NamedTuple):
    """A position in a run's log. Clients get it as opaque text."""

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
    """The id of the last message that was copied into the fork."""
    rewound_to: str | None = None
    """The id of the first undone message. It and all later ones are removed when the session gets a new message."""
    metadata: dict[str, Any]
    state: Any = None
    grants: tuple[str, ...] = ()
    """The tools that were allowed for this session."""
    unseen_runs: tuple[str, ...] = ()
    """The runs that waited for someone else's answer, and whose outcome the owner's client may not have seen."""
    created_at: datetime
    updated_at: datetime


@dataclass(frozen=True, slots=True, kw_only=True)
class FoundSession(Session):
    """A result of a search."""

    message: Message | None
    """The first message that holds the phrase. None if only the title or alias does."""
    excerpt: str | None
    """The part of that message around the phrase."""


@dataclass(frozen=True, slots=True, kw_only=True)
class AlertCheck:
    """The result of one alert for a run. The state is `failed`, with a `reason`, if there was no number to compare."""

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
    """The text of the input, as the `before` hooks of middleware left it."""
    metadata: dict[str, Any]
    detached: bool
    prompt_version: str | None = None
    """None for a node that has no prompt, such as a team."""
    usage: Usage = field(default_factory=Usage)
    reply: Reply | None = None
    error: Failure | None = None
    interrupts: tuple[Interrupt, ...] = ()
    """The open interrupts, while the run waits."""
    created_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None
    epoch: int = 0
    position: int = 0
    """The end of the log when the run last paused or ended."""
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
    def missed_replies(self) -> list[str]:
        """The texts that earlier runs wrote while the client was away. This run's events repeat them first."""
        return self.metadata.get(MISSED_REPLIES, [])

    def waits_for_others(self, caller: Caller) -> bool:
        """Whether the run waits for an answer that this caller may not give."""
        return not all(interrupt.is_for(caller) for interrupt in self.interrupts)

    @property
    def author(self) -> str | None:
        """Who sent the input, if that is not the session's own user."""
        return self.metadata.get(AUTHOR)

    @property
    def ending(self) -> Ending | None:
        """The run's last event, or None if it has not ended."""
        if self.reply is not None:
            return RunCompleted(self.session_id, self.id, self.reply)
        if self.error is not None:
            return RunFailed(self.session_id, self.id, self.error)
        return RunCancelled(self.session_id, self.id) if self.status == "cancelled" else None


class EventRecord(NamedTuple):
    """An event, with its run and its position in the run's log."""

    run_id: str
    position: int
    event: Event

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.run_id, self.position)
