"""Run segments: the part of a run between two waits, which is what one request and its response cover."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Self

from sqlalchemy import Connection

from agentpool.events import Event, RunCompleted, RunWaiting, TextDelta, ToolCallStarted, replay
from agentpool.interrupts import Interrupt
from agentpool.messages import Message, Usage, now
from agentpool.records import Cursor, Run
from agentpool.requests import Caller
from agentpool.store import interrupts, runs

EVENT_RETENTION = timedelta(days=1)
"""How long a run's events are kept after it has ended."""


@dataclass(frozen=True, slots=True)
class SegmentStart:
    """Where a segment begins. A protocol can store it, and load the segment again with `Runner.segment`."""

    run_id: str
    position: int | None = 0
    """The position in the run's log. None if the segment had already ended when it was first asked for."""
    wait_id: str | None = None
    """The wait that the segment follows. None for a run's first segment."""
    unanswered: tuple[str, ...] = ()
    """The ids of that wait's interrupts that were still open. If there are any, the segment only repeats them."""
    usage: Usage = field(default_factory=Usage)
    """The run's usage before the segment."""


@dataclass(frozen=True, slots=True)
class RunSegment:
    """The part of a run from its start or from a wait, to the next wait or its ending."""

    run: Run
    """The run as it was when the segment was loaded."""
    start: SegmentStart
    all_interrupts: Sequence[Interrupt] = ()
    """The interrupts of the whole run, oldest first."""
    late: Sequence[Interrupt] = ()
    """From `Runner.answer_open`: the interrupts that had already closed, so that their answers were ignored."""

    @classmethod
    def first(cls, run: Run) -> Self:
        """The segment of a run that has just been submitted."""
        return cls(run, SegmentStart(run.id))

    @property
    def is_first(self) -> bool:
        return self.start.wait_id is None

    @property
    def after(self) -> Cursor | None:
        """The cursor to follow the segment from. None if its events cannot be followed: use `replay` or `outcome`."""
        position = self.start.position
        return None if position is None or self.is_pruned else Cursor(self.run.id, position)

    @property
    def run_at_start(self) -> Run:
        """The run with the segment's start as its position, so that a follower stops at the next wait."""
        position = self.start.position or 0
        return self.run if self.run.position == position else replace(self.run, position=position)

    @property
    def interrupts(self) -> list[Interrupt]:
        """The interrupts that ended the segment. Empty if the segment is under way, or ended with the run."""
        if self.start.unanswered:
            return [interrupt for interrupt in self.all_interrupts if interrupt.id in self.start.unanswered]
        waits = [None, *dict.fromkeys(interrupt.wait_id for interrupt in self.all_interrupts)]
        next_wait = waits[waits.index(self.start.wait_id) + 1 :][:1]
        return [interrupt for interrupt in self.all_interrupts if interrupt.wait_id in next_wait]

    @property
    def has_ended(self) -> bool:
        return bool(self.run.ended_at or self.interrupts)

    @property
    def is_pruned(self) -> bool:
        """Whether the run ended too long ago for its events to be kept."""
        return self.run.ended_at is not None and self.run.ended_at < now() - EVENT_RETENTION

    def messages_to_end(self, transcript: Sequence[Message]) -> list[Message]:
        """The run's messages, from the run's start to the end of the segment."""
        wait = self.interrupts
        own = (message for message in transcript if message.run_id == self.run.id)
        return [message for message in own if not wait or message.created_at <= wait[0].created_at]

    def replay(self, transcript: Sequence[Message]) -> list[Event]:
        """The events of a segment that has ended, rebuilt from the transcript. Members' events are left out."""
        run = self.run
        began = next((i.created_at for i in self.all_interrupts if i.wait_id == self.start.wait_id), None)
        written = [m for m in self.messages_to_end(transcript) if m.node and (began is None or m.created_at > began)]
        client_calls = {call.id for call in run.reply.client_calls} if run.reply else set[str]()
        events = [
            event
            for event in replay(run.session_id, written)
            if not (isinstance(event, ToolCallStarted) and event.call_id in client_calls)
        ]
        if run.ending and not self.interrupts:
            return [*events, run.ending]
        usage = sum((message.usage for message in written if message.usage), self.start.usage)
        return [*events, RunWaiting(run.session_id, run.id, tuple(self.interrupts), usage)]

    def outcome(self) -> list[Event]:
        """The events for only the result of a stopped run: its reply and ending, or what it waits for."""
        run, ending = self.run, self.run.ending
        if isinstance(ending, RunCompleted) and ending.reply.text:
            return [TextDelta(run.session_id, run.id, ending.reply.text), ending]
        unanswered = tuple(interrupt for interrupt in run.interrupts if interrupt.is_open) or run.interrupts
        return [ending or RunWaiting(run.session_id, run.id, unanswered, run.usage)]


def load(connection: Connection, caller: Caller, start: SegmentStart) -> RunSegment:
    run = runs.get(connection, caller, start.run_id)
    return RunSegment(run, start, interrupts.of_run(connection, run.id))


def load_after(connection: Connection, caller: Caller, interrupt: Interrupt, position: int | None = None) -> RunSegment:
    """The segment that follows an interrupt's wait. Without a `position`, it begins where the run's log now ends."""
    run = runs.get(connection, caller, interrupt.run_id)
    still_open = [other for other in run.interrupts if other.is_open]
    if position is None and not (run.ended_at or still_open):
        position = run.position
    unanswered = tuple(other.id for other in still_open if other.wait_id == interrupt.wait_id)
    start = SegmentStart(run.id, position, interrupt.wait_id, unanswered, run.usage)
    return RunSegment(run, start, interrupts.of_run(connection, run.id))
