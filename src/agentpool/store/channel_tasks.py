"""The channel_tasks table: a chat app's work that must outlast a crash, such as an event or a reply."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, func, select, text

from agentpool.errors import NotFound
from agentpool.messages import now
from agentpool.store import locks, processes
from agentpool.store.schema import channel_tasks, interrupts, matching, runs
from agentpool.store.statements import RowMapper


@dataclass(frozen=True, slots=True, kw_only=True)
class ChannelTask:
    """One piece of a chat app's work, with its saved progress."""

    id: str
    """Derived from its cause, so that a cause which is reported twice makes one task."""
    channel: str
    """The chat app, such as `slack`."""
    state: Any
    """JSON that says what to do, and how far it has got. Dropped when the task ends."""
    queue: str | None = None
    """The tasks of one queue run one after the other."""
    workspace: str | None = None
    user: str | None = None
    """Whose text the state holds."""
    run_id: str | None = None
    """The task is deleted with this run."""
    process_id: str | None = None
    created_at: datetime = field(default_factory=now)


_TASKS = RowMapper(ChannelTask, channel_tasks)
_READY = text("channel_tasks.status = 'ready'")  # a literal, or SQLite would not use the partial index


def insert(connection: Connection, task: ChannelTask) -> None:
    """Store a task, unless its id is already stored. Raises `NotFound` if its run was deleted."""
    locks.lock(connection, "channel queue", task.queue or task.id)  # so that a queue's numbers follow its commits
    if connection.scalar(select(channel_tasks.c.number).where(channel_tasks.c.id == task.id)):
        return
    if task.run_id and not connection.scalar(select(runs.c.id).where(runs.c.id == task.run_id)):
        raise NotFound(f"There is no run {task.run_id!r}.")
    connection.execute(channel_tasks.insert(), _TASKS.to_row(task) | {"status": "ready"})


def available(connection: Connection, channel: str, process_id: str, running: Collection[str]) -> list[ChannelTask]:
    """The first ready task of each queue, oldest first, unless it is `running` or belongs to another live process."""
    columns = channel_tasks.c
    firsts = select(func.min(columns.number)).where(_READY).group_by(func.coalesce(columns.queue, columns.id))
    query = _TASKS.select.where(columns.number.in_(firsts.correlate(None)), columns.channel == channel)
    tasks = [task for task in _TASKS.all(connection, query.order_by(columns.number)) if task.id not in running]
    others = processes.live_ids(connection) - {process_id} if tasks else ()
    return [task for task in tasks if task.process_id not in others]


def take(connection: Connection, task: ChannelTask, process_id: str) -> ChannelTask | None:
    """Take a task from the process that had it when it was read. None if another process was first."""
    if not update(connection, task, process_id=process_id):
        return None
    state = connection.scalar(select(channel_tasks.c.state).where(channel_tasks.c.id == task.id))
    return replace(task, process_id=process_id, state=state)


def update(connection: Connection, task: ChannelTask, **values: Any) -> bool:
    """Returns False if the task has ended, was deleted, or has another owner by now."""
    owned = matching(channel_tasks, id=task.id, process_id=task.process_id)
    return bool(connection.execute(channel_tasks.update().where(_READY, owned).values(**values)).rowcount)


def wait_for(connection: Connection, task: ChannelTask, interrupt_id: str) -> None:
    """Set a task aside until an interrupt closes. If it has closed already, the task stays ready."""
    locks.lock_session_of(connection, interrupts, interrupt_id)
    if connection.scalar(select(interrupts.c.status).where(interrupts.c.id == interrupt_id)) == "open":
        update(connection, task, status="waiting", interrupt_id=interrupt_id, process_id=None)


def release(connection: Connection, run_id: str, interrupt_id: str) -> None:
    """Make the tasks ready that waited for an interrupt."""
    waiting = matching(channel_tasks, run_id=run_id, interrupt_id=interrupt_id, status="waiting")
    connection.execute(channel_tasks.update().where(waiting).values(status="ready"))


def prune(connection: Connection, before: datetime) -> None:
    """Delete old tasks that have ended. Until then, a repeated event is recognized by its task."""
    connection.execute(
        channel_tasks.delete().where(channel_tasks.c.status == "done", channel_tasks.c.created_at < before)
    )
