"""The processes that share a database, and which of them still live."""

from __future__ import annotations

import contextlib
import os
import socket
from datetime import timedelta
from functools import cache
from pathlib import Path

from sqlalchemy import Connection, select

from agentpool.messages import now
from agentpool.store.schema import processes

DEAD_AFTER = timedelta(seconds=15)


def beat(connection: Connection, process_id: str) -> None:
    """Show that this process lives."""
    leave(connection, process_id)
    connection.execute(processes.insert().values(id=process_id, machine=_machine(), pid=os.getpid(), seen_at=now()))


def leave(connection: Connection, process_id: str) -> None:
    connection.execute(processes.delete().where(processes.c.id == process_id))


def living(connection: Connection) -> set[str]:
    """Those that beat lately. One on this machine whose pid is gone is known to be dead without waiting."""
    recent = connection.execute(select(processes).where(processes.c.seen_at > now() - DEAD_AFTER))
    return {row.id for row in recent if row.machine != _machine() or _exists(row.pid)}


def prune(connection: Connection) -> None:
    connection.execute(processes.delete().where(processes.c.seen_at < now() - DEAD_AFTER))


@cache
def _machine() -> str:
    """Names the space in which our pid means something: containers on one host each have their own."""
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        name += f"/{Path('/proc/self/ns/pid').readlink()}"
    return name


def _exists(pid: int) -> bool:
    if os.name != "posix":  # elsewhere signal 0 is not harmless
        return True
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
