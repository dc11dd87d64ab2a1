"""The processes table: the heartbeats of the processes that share the database."""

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


def record_heartbeat(connection: Connection, process_id: str) -> None:
    unregister(connection, process_id)
    is_postgres = _is_postgres(connection)
    seen_at = _microseconds(func.clock_timestamp()) if is_postgres else now()
    row = {"id": process_id, "machine": _pid_namespace(is_postgres), "pid": os.getpid(), "seen_at": seen_at}
    connection.execute(processes.insert().values(row))


def unregister(connection: Connection, process_id: str) -> None:
    connection.execute(processes.delete().where(processes.c.id == process_id))


def live_ids(connection: Connection) -> set[str]:
    """The ids of the processes with a recent heartbeat. A local process whose pid is gone is dead at once."""
    recent = connection.execute(select(processes).where(_has_recent_heartbeat(connection)))
    return {row.id for row in recent if row.machine != _pid_namespace(_is_postgres(connection)) or _pid_exists(row.pid)}


def prune(connection: Connection) -> None:
    connection.execute(processes.delete().where(~_has_recent_heartbeat(connection)))


def _is_postgres(connection: Connection) -> bool:
    return connection.dialect.name == "postgresql"


def _has_recent_heartbeat(connection: Connection) -> ColumnElement[bool]:
    if not _is_postgres(connection):
        return processes.c.seen_at > now() - DEAD_AFTER
    # The server's clock is the same for all replicas. Time before its start does not count: no heartbeat could arrive.
    last_seen = func.greatest(processes.c.seen_at, _microseconds(func.pg_postmaster_start_time()), type_=BigInteger)
    return last_seen > _microseconds(func.clock_timestamp()) - REPLICA_DEAD_AFTER // MICROSECOND


def _microseconds(time: ColumnElement[Any]) -> ColumnElement[int]:
    return cast(func.extract("epoch", time) * 1_000_000, BigInteger)


@cache
def _pid_namespace(across_hosts: bool) -> str:
    """Identifies the scope in which a pid is unique. Containers on one host each have their own."""
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        name += f"/{Path('/proc/self/ns/pid').readlink()}"
        if across_hosts:  # two hosts may have the same name
            name += f"/{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
    return name


def _pid_exists(pid: int) -> bool:
    if os.name != "posix":  # elsewhere signal 0 is not harmless
        return True
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
