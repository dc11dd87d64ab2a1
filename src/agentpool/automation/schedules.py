"""Cron. Every process works out the ticks, and the one that moves the schedule's mark on to a tick fires it."""

from __future__ import annotations

from collections import deque
from datetime import datetime, timedelta
from itertools import takewhile
from zoneinfo import ZoneInfo

from sqlalchemy import Connection

from agentpool.automation.firings import Admitted, Cause, admit, note_skip
from agentpool.automation.posts import Post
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


def cause_at(post: Post, trigger: TimeTriggerConfig, tick: datetime) -> Cause:
    variables = {"prompt": trigger.prompt, "time": tick.astimezone(ZoneInfo(trigger.timezone)).isoformat()}
    return Cause.of(post, trigger, tick.isoformat(), trigger.prompt, variables)


def resume_from(connection: Connection, post: Post, trigger: TimeTriggerConfig, now: datetime) -> datetime:
    """The time up to which the schedule has been dealt with. A new or changed one begins now."""
    if mark := marks.get(connection, "tick", _key(post, trigger)):
        return mark.at
    marks.advance(connection, "tick", _key(post, trigger), now)
    return now


def claim(
    connection: Connection, cause: Cause, trigger: TimeTriggerConfig, tick: datetime, now: datetime
) -> Admitted | None:
    """None if this tick or a later one has been dealt with."""
    if not marks.advance(connection, "tick", _key(cause.post, trigger), tick):
        return None
    if trigger.skip_missed and now - tick > LATE:
        return note_skip(connection, cause.post.key, cause.trigger, MISSED)
    return admit(connection, cause)


def _key(post: Post, trigger: TimeTriggerConfig) -> str:
    return f"{name_of(trigger)} {trigger.timezone} {trigger.schedule} {post.key}"
