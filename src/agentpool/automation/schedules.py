"""Cron. Every process works out the ticks, and the one that moves the schedule's mark on to a tick fires it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from datetime import datetime, timedelta
from itertools import takewhile
from zoneinfo import ZoneInfo

from sqlalchemy import Connection

from agentpool.automation.firings import Admitted, TriggerEvent, admit, note_skip
from agentpool.automation.posts import TriggerTarget
from agentpool.manifest.triggers import TimeTriggerConfig, name_of
from agentpool.store import marks

LATE = timedelta(minutes=1)
"""A tick that no process has fired within this time was missed."""
MISSED = "It was due while no daemon was running."

_SPANS = (timedelta(minutes=1), timedelta(hours=1), timedelta(days=1), timedelta(days=32))


def last_tick(trigger: TimeTriggerConfig, after: datetime, until: datetime) -> datetime | None:
    """The last tick in a period. A long period is searched from its end, since it may hold millions."""
    for start in (*(until - span for span in _SPANS if until - span > after), after):
        if last := deque(takewhile(lambda tick: tick <= until, trigger.ticks(start)), maxlen=1):
            return last[0]
    return None


def cause_at(post: TriggerTarget, trigger: TimeTriggerConfig, tick: datetime) -> TriggerEvent:
    variables = {"prompt": trigger.prompt, "time": tick.astimezone(ZoneInfo(trigger.effective_timezone)).isoformat()}
    return TriggerEvent.of(post, trigger, tick.isoformat(), trigger.prompt, variables)


def resume_from(connection: Connection, post: TriggerTarget, trigger: TimeTriggerConfig, now: datetime) -> datetime:
    """The time up to which the schedule has been dealt with. A new or changed one begins now."""
    if mark := marks.get(connection, "tick", _key(post.key, trigger)):
        return mark.at
    marks.advance(connection, "tick", _key(post.key, trigger), now)
    return now


def claim(
    connection: Connection, cause: TriggerEvent, trigger: TimeTriggerConfig, tick: datetime, now: datetime
) -> Admitted | None:
    """None if this tick or a later one has been dealt with."""
    if not marks.advance(connection, "tick", _key(cause.post.key, trigger), tick):
        return None
    if trigger.skip_missed and now - tick > LATE:
        return note_skip(connection, cause.post.key, cause.trigger, MISSED)
    return admit(connection, cause)


def forget_others(connection: Connection, running: Iterable[tuple[str, TimeTriggerConfig]]) -> None:
    """Drop the marks of all schedules but these, each with its post, so that one that returns has missed nothing."""
    marks.keep_only(connection, "tick", {_key(post, trigger) for post, trigger in running})


def set_schedule(connection: Connection, post: str, trigger: TimeTriggerConfig | None, now: datetime) -> None:
    """Make this a post's only schedule. Unless it was on already, it begins now."""
    wanted = {_key(post, trigger)} if trigger and trigger.enabled else set[str]()
    known = marks.keys(connection, "tick", post)
    for key in known - wanted:
        marks.remove(connection, "tick", key)
    for key in wanted - known:
        marks.advance(connection, "tick", key, now)


def end_pause(connection: Connection, post: str, now: datetime) -> None:
    """The ticks of the pause count as dealt with, also those that no daemon was there to skip."""
    if marks.get(connection, "pause", post):
        marks.remove(connection, "pause", post)
        for key in marks.keys(connection, "tick", post):
            marks.advance(connection, "tick", key, now)


def _key(post: str, trigger: TimeTriggerConfig) -> str:
    return f"{name_of(trigger)} {trigger.timezone} {trigger.schedule} {post}"
