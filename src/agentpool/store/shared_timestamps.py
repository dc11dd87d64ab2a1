"""Timestamps that all processes share, such as a schedule's last tick or the end of an alert's cooldown."""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime
from typing import Literal, NamedTuple

from sqlalchemy import Connection, select

from agentpool.manifest import Manifest
from agentpool.messages import now
from agentpool.store import locks
from agentpool.store.database import Database
from agentpool.store.schema import matching, shared_timestamps

TimestampKind = Literal[
    "tick", "watch", "skip", "pause", "cooldown", "rate_limit", "stored_agents", "deleted", "daemon"
]

_DEFAULT_URL = "http://127.0.0.1:8000"  # where `agentpool serve` will listen, unless it is told otherwise


class TimestampKey(NamedTuple):
    """Identifies a timestamp. A field that its kind does not use is empty.

    kind           node  name           variant               time                  note
    tick           yes   trigger        zone and schedule     last handled tick
    watch          yes   trigger        digest of the filter  last snapshot         the files' snapshot
    skip           yes   trigger                              last skipped firing   the reason
    pause          yes                                        start of the pause    the user
    cooldown       yes   alert          state of the check    end of the cooldown
    deleted        yes                                        its deletion, until the name is used again
    rate_limit           digest of URL                        earliest next request
    stored_agents        process id                           last reload           the version it serves
    daemon                                                    the last start        that daemon's address
    """

    kind: TimestampKind
    workspace: str = ""
    node: str = ""
    name: str = ""
    variant: str = ""


class SharedTimestamp(NamedTuple):
    at: datetime
    note: str | None


def lock_node(connection: Connection, workspace: str, node: str) -> None:
    """Lock a node's timestamps and firings. Inside a write, the functions that take a key do this themselves."""
    locks.lock(connection, "node", workspace, node)


def get(connection: Connection, key: TimestampKey) -> SharedTimestamp | None:
    _lock(connection, key)
    query = select(*shared_timestamps.c["at", "note"]).where(matching(shared_timestamps, **key._asdict()))
    row = connection.execute(query).first()
    return SharedTimestamp(*row) if row else None


def keys(connection: Connection, kind: TimestampKind, **equal: str) -> set[TimestampKey]:
    """The stored keys of one kind whose other fields have the given values."""
    query = select(*shared_timestamps.c[TimestampKey._fields]).where(matching(shared_timestamps, kind=kind, **equal))
    return {TimestampKey(*row) for row in connection.execute(query)}


def put(connection: Connection, key: TimestampKey, at: datetime, note: str | None = None) -> None:
    remove(connection, key)
    connection.execute(shared_timestamps.insert().values(at=at, note=note, **key._asdict()))


def advance(connection: Connection, key: TimestampKey, to: datetime, note: str | None = None) -> bool:
    """Set a timestamp if it is missing or earlier than `to`. Return whether it was set."""
    if (current := get(connection, key)) and current.at >= to:
        return False
    put(connection, key, to, note)
    return True


def remove(connection: Connection, key: TimestampKey) -> None:
    _lock(connection, key)
    connection.execute(shared_timestamps.delete().where(matching(shared_timestamps, **key._asdict())))


def keep_only(connection: Connection, kind: TimestampKind, wanted: Collection[TimestampKey], **equal: str) -> None:
    """Remove the timestamps that `keys` finds, except the wanted ones."""
    for key in keys(connection, kind, **equal).difference(wanted):
        remove(connection, key)


def remove_for_node(connection: Connection, workspace: str, node: str) -> None:
    connection.execute(shared_timestamps.delete().where(matching(shared_timestamps, workspace=workspace, node=node)))


def prune(connection: Connection, before: datetime) -> None:
    """Delete old timestamps of the kinds that lose their meaning with time."""
    expiring = shared_timestamps.c.kind.in_(("cooldown", "rate_limit", "stored_agents"))
    connection.execute(shared_timestamps.delete().where(expiring, shared_timestamps.c.at < before))


async def record_daemon_url(database: Database, url: str) -> None:
    await database.write(put, TimestampKey("daemon"), now(), url)


async def public_url(database: Database, manifest: Manifest) -> str:
    """The address for links that a browser opens: `server.public_url`, or that of the daemon that started last."""
    if not (base := manifest.server.public_url):
        daemon = await database.read(get, TimestampKey("daemon"))
        base = (daemon and daemon.note) or _DEFAULT_URL
    return base.rstrip("/")


def _lock(connection: Connection, key: TimestampKey) -> None:
    if key.node:
        lock_node(connection, key.workspace, key.node)
    else:
        locks.lock(connection, "timestamp", *key)
