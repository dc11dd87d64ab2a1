"""The event bus: a numbered log for each run, and a wake-up for those who follow it.

A run's owner appends without ever waiting. Followers pull: from a short tail in memory while they keep up, and
from the store when they do not, so a slow one loses nothing and slows no one.
"""

from agentpool.bus.following import EventBus
from agentpool.bus.writing import TAIL_LENGTH, RunLog
from agentpool.store.replays import EventRecord

__all__ = ["TAIL_LENGTH", "EventBus", "EventRecord", "RunLog"]
