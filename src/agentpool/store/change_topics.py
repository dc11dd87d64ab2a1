"""The topics of a transaction, so that other processes wake only the followers that it concerns.

A transaction that announces no topic wakes all followers.
"""

from __future__ import annotations

from sqlalchemy import Connection

ARRIVALS = "arrivals"
"""The topic of new runs. A session's topic is its id."""

WAITS = "waits"
"""The topic of new interrupts. Closing an interrupt is announced under its session's topic."""

TOPICS = "agentpool.topics"
"""A database that publishes topics keeps a set under this key of `Connection.info`."""


def announce(connection: Connection, *topics: str) -> None:
    """Name what this transaction changes, so that other processes wake only the followers that it concerns.

    A transaction that announces no topic wakes all followers.
    """
    if (announced := connection.info.get(TOPICS)) is not None:
        announced.update(topics)
