"""The processes that share a database, and which of them still live."""

from __future__ import annotations

import contextlib
import os
import socket
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Connection, cast, func, select

from agentpool.messages import now
from agentpool.store.schema import MICROSECOND, processes

DEAD_AFTER = timedelta(seconds=15)
REPLICA_DEAD_AFTER = timedelta(seconds=9)


def beat(connection: Connection, process_id: str) -> None:
    """Show that this process lives."""
    leave(connection, process_id)
    on_server = _on_server(connection)
    seen_at = _microseconds(func.clock_timestamp()) if on_server else now()
    row = {"id": process_id, "machine": _machine(on_server), "pid": os.getpid(), "seen_at": seen_at}
    connection.execute(processes.insert().values(row))


def leave(connection: Connection, process_id: str) -> None:
    connection.execute(processes.delete().where(processes.c.id == process_id))


def living(connection: Connection) -> set[str]:
    """Those that beat lately. One on this machine whose pid is gone is known to be dead without waiting."""
    recent = connection.execute(select(processes).where(_beat_lately(connection)))
    return {row.id for row in recent if row.machine != _machine(_on_server(connection)) or _exists(row.pid)}


def prune(connection: Connection) -> None:
    connection.execute(processes.delete().where(~_beat_lately(connection)))


def _on_server(connection: Connection) -> bool:
    return connection.dialect.name == "postgresql"


def _beat_lately(connection: Connection) -> ColumnElement[bool]:
    if not _on_server(connection):
        return processes.c.seen_at > now() - DEAD_AFTER
    # By the server's clock, which is the same for all. While the server was down, no one could beat.
    last_chance = func.greatest(processes.c.seen_at, _microseconds(func.pg_postmaster_start_time()), type_=BigInteger)
    return last_chance > _microseconds(func.clock_timestamp()) - REPLICA_DEAD_AFTER // MICROSECOND


def _microseconds(time: ColumnElement[Any]) -> ColumnElement[int]:
    return cast(func.extract("epoch", time) * 1_000_000, BigInteger)


@cache
def _machine(among_many: bool) -> str:
    """Names the space in which our pid means something: containers on one host each have their own."""
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        name += f"/{Path('/proc/self/ns/pid').readlink()}"
        if among_many:  # two hosts may have the same name
            name += f"/{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
    return name


def _exists(pid: int) -> bool:
    if os.name != "posix":  # elsewhere signal 0 is not harmless
        return True
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
