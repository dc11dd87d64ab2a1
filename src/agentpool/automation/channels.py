"""What a chat app's protocol needs from the store: durable tasks, a session for each thread, and shared rate limits."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from sqlalchemy import Connection

from agentpool.automation.polling import poll_forever, wake_on_interrupts
from agentpool.errors import AgentPoolError, NotFound, Unavailable
from agentpool.interrupts import Interrupt
from agentpool.messages import now
from agentpool.records import Session
from agentpool.requests import Caller
from agentpool.runs.runner import Runner
from agentpool.store import channel_tasks, interrupts, locks, notes, sessions, shared_timestamps
from agentpool.store.channel_tasks import ChannelTask
from agentpool.store.database import Database, wait_for_database
from agentpool.store.shared_timestamps import TimestampKey

logger = logging.getLogger(__name__)

POLL_INTERVAL = 1
MAX_CONCURRENT = 2000
RETRY_DELAYS = (1, 2, 4, 15, 30, 60, *[300] * 288)
"""Seconds before each retry of a task: a day in all."""
KEEP_ENDED = timedelta(days=2)
PRUNE_INTERVAL = timedelta(hours=1)

_THREAD_NOTE = "channel.thread"

TaskHandler = Callable[[ChannelTask], Awaitable[Interrupt | None]]
"""Runs a task from its saved state. If it returns an interrupt, it is called again once that has closed.

It raises `Unavailable` to be called again later. Any other error ends the task.
"""


class ChannelService:
    """Stores the tasks of chat apps and runs each in one process. If that process dies, another continues it."""

    def __init__(self, database: Database, runner: Runner) -> None:
        self._database = database
        self._runner = runner
        self._wakeup = asyncio.Event()
        self._next_prune = now()

    async def add(self, task: ChannelTask) -> None:
        """Return once the task is on the disk. A task whose id is known is ignored."""
        await self._database.sync(channel_tasks.insert, task)
        self._wakeup.set()

    async def save(self, task: ChannelTask, state: Any) -> None:
        """Record a task's progress. Raises `Unavailable` if the task is no longer this process's."""
        if not await self._database.write(channel_tasks.update, task, state=state):
            raise Unavailable("It was deleted, or another process has taken it over.")

    async def serve(self, channel: str, handler: TaskHandler) -> None:
        """Do a chat app's tasks until cancelled."""
        running: dict[str, asyncio.Task[None]] = {}

        async def work(task: ChannelTask) -> None:
            with suppress(Unavailable):  # the task is still ready, so a later poll finds it
                try:
                    await self._run(task, handler)
                finally:
                    del running[task.id]
                self._wakeup.set()

        async def poll() -> float:
            found = await self._database.read(channel_tasks.available, channel, self._runner.process_id, {*running})
            for task in found[: MAX_CONCURRENT - len(running)]:
                running[task.id] = asyncio.create_task(work(task))
            if now() >= self._next_prune:
                self._next_prune = now() + PRUNE_INTERVAL
                await self._database.write(channel_tasks.prune, now() - KEEP_ENDED)
            return POLL_INTERVAL

        waking = asyncio.create_task(wake_on_interrupts(self._runner.bus, self._wakeup.set))
        try:
            await poll_forever(f"read the tasks of {channel}", poll, self._wakeup)
        finally:
            for task in (tasks := [waking, *running.values()]):
                task.cancel()
            await asyncio.wait(tasks)

    async def interrupt(self, workspace: str, interrupt_id: str) -> Interrupt:
        """An interrupt of this workspace, whoever may see it. Raises `NotFound`."""
        found = await self._database.read(interrupts.with_workspace, interrupt_id)
        if found is None or found[1] != workspace:
            raise NotFound(f"There is no approval or question {interrupt_id!r}. Its session may have been deleted.")
        return found[0]

    async def session_of(self, workspace: str, thread: str) -> Session | None:
        """The session that a thread continues, whoever owns it."""
        return await self._database.read(_session_of, workspace, thread)

    async def attach(self, caller: Caller, thread: str, name: str) -> Session:
        """Make a thread continue the caller's session with this id or alias. An unknown alias creates the session."""
        return await self._database.write(_attach, caller, thread, name)

    async def admit_request(self, limit: str, interval: float = 0, burst: int = 1) -> float:
        """Count a request against a rate limit that all processes share, and return 0; or return the seconds to wait.

        The limit allows one request in `interval` seconds, and `burst` at once after a pause.
        """
        return await self._database.write(_admit_request, TimestampKey("rate_limit", name=limit), interval, burst)

    async def delay_requests(self, limit: str, seconds: float) -> None:
        """Make `admit_request` wait this long, where it is called without an interval."""
        until = now() + timedelta(seconds=seconds)
        await self._database.write(shared_timestamps.advance, TimestampKey("rate_limit", name=limit), until)

    async def _run(self, task: ChannelTask, handler: TaskHandler) -> None:
        awaited, last_problem = None, None
        for delay in (*RETRY_DELAYS, None):
            if not (taken := await self._database.write(channel_tasks.take, task, self._runner.process_id)):
                return
            try:
                awaited = await handler(task := taken)
            except Unavailable as error:
                if delay is not None:
                    if last_problem != (last_problem := str(error)):
                        logger.warning("A task of %s will be tried again. %s", task.channel, error)
                    await asyncio.sleep(delay)
                    continue
                logger.error("Gave up a task of %s. %s", task.channel, error)
            except Exception as error:  # it would fail in the same way again, and hold up its queue
                is_expected = isinstance(error, AgentPoolError)
                logger.warning("Gave up a task of %s. %s", task.channel, error, exc_info=not is_expected)
            break
        with wait_for_database():
            if awaited:
                await self._database.write(channel_tasks.wait_for, task, awaited.id)
            else:
                await self._database.write(channel_tasks.update, task, status="done", state=None, user=None)


def _session_of(connection: Connection, workspace: str, thread: str) -> Session | None:
    found = (sessions.by_id(connection, each) for each in notes.session_ids(connection, _THREAD_NOTE, thread))
    return next((session for session in found if session and session.workspace == workspace), None)


def _attach(connection: Connection, caller: Caller, thread: str, name: str) -> Session:
    locks.lock(connection, "thread", thread)
    find = sessions.get if name.startswith("ses_") else sessions.find
    session = find(connection, caller, name) or sessions.create(connection, caller, alias=name)
    for earlier in notes.session_ids(connection, _THREAD_NOTE, thread):
        notes.update(connection, earlier, _THREAD_NOTE, thread, lambda _: None)
    notes.update(connection, session.id, _THREAD_NOTE, thread, lambda _: True)
    return session


def _admit_request(connection: Connection, key: TimestampKey, interval: float, burst: int) -> float:
    stored = shared_timestamps.get(connection, key)
    backlog = max((stored.at - now()).total_seconds(), 0) if stored else 0
    if (wait := backlog - interval * (burst - 1)) > 0:
        return wait
    if interval:
        shared_timestamps.put(connection, key, now() + timedelta(seconds=backlog + interval))
    return 0
