"""What a transaction is about, so that it wakes only those whom it concerns. One that does not say wakes everyone."""

from __future__ import annotations

from sqlalchemy import Connection

ARRIVALS = "arrivals"
"""The topic of new runs. A session's topic is its id."""

WAITS = "waits"
"""The topic of new interrupts. One that closes is news of its session."""

TOPICS = "agentpool.topics"
"""A database that delivers news keeps a set under this key of `Connection.info`."""


def announce(connection: Connection, *topics: str) -> None:
    if (announced := connection.info.get(TOPICS)) is not None:
        announced.update(topics)
