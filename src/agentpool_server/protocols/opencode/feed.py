"""The event streams. Each tells its client of all that caller's runs, whichever protocol or process began them.

Turns one run's events into OpenCode's. It does no I/O.
"""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Iterable, Sequence
from contextlib import aclosing, suppress
from datetime import timedelta
from functools import partial

from agentpool.errors import NotFound, Unavailable
from agentpool.events import (
    Ending,
    Event,
    InterruptClosed,
    PlanUpdated,
    RunCancelled,
    RunCompleted,
    RunFailed,
    RunStarted,
    RunWaiting,
    SpawnSessionEnd,
    SpawnSessionStart,
    ToolCallFinished,
    ToolCallStarted,
)
from agentpool.ids import new_id
from agentpool.messages import Message, now
from agentpool.records import Cursor, Run, Session
from agentpool.requests import Caller
from agentpool.service import PoolService, may_precede_prompt
from agentpool_server.protocols.opencode import views
from agentpool_server.protocols.opencode import views as dialogs
from agentpool_server.protocols.opencode.thread import OpenCodeThread, end_turn, model_of, prompt_of
from agentpool_server.protocols.opencode.views import Json, News
from agentpool_server.shared.consumers import RunFollower
from agentpool_server.shared.streams import StreamedResponse, frame


class OpenCodeConverter:
    def __init__(self, run: Run, directory: str) -> None:
        self.news: list[News] = []
        """What has yet to be sent. Whoever sends it empties it."""
        self._run = run
        self._directory = directory
        self._threads: dict[str, OpenCodeThread] = {}
        self._callers: dict[str, str] = {}
        """For each call, the id of the message that holds it."""
        self._asked: set[str] = set()
        self._queued: str | None = None
        self._heard = False
        """Whether the run's input has joined the transcript."""

    def show_queued(self) -> None:
        """A prompt joins the transcript only when its turn comes, but its sender must see it at once."""
        if sent := self._run.metadata.get("opencode"):
            self._show_unstored_prompt()
            self._queued = sent["id"]

    def open(self, session: Session, said: Sequence[Message]) -> None:
        """The run's own session, or a member's, begins its turn. `said` is what the run has stored in it."""
        if session.id in self._threads:
            return
        self._heard |= bool(said)
        prompts = [message for message in said if message.role == "user"]
        view = views.session_view(session, self._directory)
        if parent := self._threads.get(session.parent_id or ""):
            self.news.append(views.session_news("created", view))
        self.news.append(views.session_news("updated", view))
        thread = self._threads[session.id] = OpenCodeThread(session.id, self._directory, self.news)
        thread.begin(*((session.node or "", None) if parent else (self._run.node, model_of(self._run))))
        for prompt in prompts:
            thread.add_prompt(prompt)
        self._status(session.id, "busy")
        if parent:
            parent.add_child(session, prompts[0].text if prompts else "")

    def convert(self, event: Event, cursor: Cursor) -> None:
        now = time.time_ns() // 1_000_000
        match event:
            case RunCompleted() | RunFailed() | RunCancelled():
                self._end(event, now)
            case RunWaiting():
                if cursor.position >= self._run.position:  # an earlier wait was over before this client came
                    self._ask(event)
            case InterruptClosed():
                self.news.append(dialogs.closing_news(event.interrupt))
            case PlanUpdated():
                self.news.append(
                    ("todo.updated", {"sessionID": event.session_id, "todos": views.todos_view(event.entries)})
                )
            case SpawnSessionEnd():
                if event.status != "waiting":
                    error = views.error_view(event.error) if event.error else views.ABORTED
                    self._end_child(event, None if event.status == "completed" else error, now)
            case _:
                if isinstance(event, ToolCallStarted):
                    self._callers[event.call_id] = event.message_id
                if thread := self._threads.get(event.session_id):
                    thread.apply(event, now)

    def _show_unstored_prompt(self) -> OpenCodeThread:
        thread = OpenCodeThread(self._run.session_id, self._directory, self.news)
        thread.begin(self._run.node, model_of(self._run))
        thread.add_prompt(prompt_of(self._run))
        return thread

    def _ask(self, waiting: RunWaiting) -> None:
        for asked in waiting.interrupts:
            if asked.id not in self._asked:
                self._asked.add(asked.id)
                request = dialogs.request_view(asked, self._callers.get(asked.call_id or ""), self._directory)
                self.news.append((f"{dialogs.dialog_of(asked)}.asked", request))

    def _end_child(self, event: SpawnSessionEnd, error: Json | None, now: int) -> None:
        if child := self._threads.pop(event.child_session_id, None):
            answer = child.last_text
            child.end(now, error)
            self._status(child.session_id, "idle")
            if parent := self._threads.get(event.session_id):
                parent.end_member(child.session_id, answer, error, now)

    def _end(self, ending: Ending, now: int) -> None:
        if isinstance(ending, RunFailed) and not self._heard and may_precede_prompt(ending.error):
            end_turn(self._show_unstored_prompt(), ending, now)
            self._queued = None
        if not (root := self._threads.pop(ending.session_id, None)):  # it never started
            if isinstance(ending, RunFailed):
                self._report(views.error_view(ending.error))
            if self._queued:
                self.news.append(("message.removed", {"sessionID": ending.session_id, "messageID": self._queued}))
            return
        for child in self._threads.values():
            child.end(now, views.ABORTED)
            self._status(child.session_id, "idle")
        if error := end_turn(root, ending, now):
            self._report(error)
        self._status(ending.session_id, "idle")

    def _report(self, error: Json) -> None:
        self.news.append(("session.error", {"sessionID": self._run.session_id, "error": error}))

    def _status(self, session_id: str, status: str) -> None:
        self.news.append(("session.status", {"sessionID": session_id, "status": {"type": status}}))
        if status == "idle":
            self.news.append(("session.idle", {"sessionID": session_id}))


HEARTBEAT = 10
RECONNECTING_TIME = timedelta(minutes=1)
READING_TIME = 0.25
"""`opencode run` exits as soon as its prompt returns, and prints only the events that it has read by then."""


class OpenCodeFeeds:
    """The open streams, for the news that comes of no run."""

    def __init__(self) -> None:
        self.open: set[OpenCodeFeed] = set()
        self.started_at = now()

    def announce(self, session: Session, *news: News) -> None:
        for feed in self._seeing(session):
            feed.announcements.put_nowait(news)

    def mark_undone(self, session: Session, message_ids: list[str]) -> None:
        """Clients only hide the messages that were taken back, and must be told to drop them if the session goes on."""
        for feed in self._seeing(session):
            feed.undone[session.id] = message_ids

    async def let_read(self, session: Session, run: Run) -> None:
        """Give the clients of `/event` time to read the end of a run."""
        if feeds := [feed for feed in self._seeing(session) if not feed.wrapped]:
            if relays := [relay for feed in feeds if (relay := feed.relays.get(run.id))]:
                await asyncio.wait(relays, timeout=HEARTBEAT)
            await asyncio.sleep(READING_TIME)

    def _seeing(self, session: Session) -> list[OpenCodeFeed]:
        return [feed for feed in self.open if feed.caller.may_see(session.workspace, session.user)]


class OpenCodeFeed(StreamedResponse):
    keep_alive_after = HEARTBEAT

    def __init__(
        self, service: PoolService, feeds: OpenCodeFeeds, caller: Caller, directory: str, *, wrapped: bool
    ) -> None:
        super().__init__()
        self.service = service
        self.caller = caller
        self.directory = directory
        self.wrapped = wrapped
        self.announcements: asyncio.Queue[Iterable[News]] = asyncio.Queue()
        self.undone: dict[str, list[str]] = {}
        self.relays: dict[str, asyncio.Task[None]] = {}
        self._feeds = feeds
        self._latest: dict[str, asyncio.Task[None]] = {}
        """For each session, the relay of its newest run."""
        stream_id = views.renamed(new_id("run"), "evt")
        self._event_ids = (f"{stream_id}{number:08x}" for number in itertools.count())

    async def tell(self, news: Iterable[News], directory: str | None = None) -> None:
        await self.write(self._frames(news, directory))

    def keep_alive(self) -> bytes:
        return self._frames([("server.heartbeat", {})])

    async def produce(self) -> bytes:
        self._feeds.open.add(self)
        try:
            await self.write()
            async with aclosing(self.service.runs.bus.arrivals(self.caller)) as arrivals, asyncio.TaskGroup() as tasks:
                runs = await anext(arrivals)  # from here on nothing is missed
                runs = await self._missed(runs) + runs
                await self.tell([("server.connected", {})])
                announcer = tasks.create_task(self._announce())
                with suppress(Unavailable):  # the relays still have their runs' last events to send
                    while True:
                        for run in runs:
                            relay = tasks.create_task(self._relay(run, self._latest.get(run.session_id)))
                            relay.add_done_callback(partial(self._forget, run))
                            self.relays[run.id] = self._latest[run.session_id] = relay
                        runs = await anext(arrivals)
                announcer.cancel()
        except* Unavailable:
            pass  # the client connects again
        finally:
            self._feeds.open.remove(self)
        return b""

    def _frames(self, news: Iterable[News], directory: str | None = None) -> bytes:
        events = [{"id": next(self._event_ids), "type": kind, "properties": fields} for kind, fields in news]
        if self.wrapped:
            events = [{"directory": directory or self.directory, "payload": event} for event in events]
        return b"".join(map(frame, events))

    async def _missed(self, unfinished: list[Run]) -> list[Run]:
        """The runs that a restart cut and that have ended since. The terminal UI reconnects, but fetches nothing."""
        started = self._feeds.started_at
        if not self.wrapped or now() - started > RECONNECTING_TIME:
            return []
        known = {run.id for run in unfinished}
        latest = reversed((await self.service.runs.recent(self.caller)).items)
        return [
            run for run in latest if run.ended_at and run.created_at < started < run.ended_at and run.id not in known
        ]

    async def _announce(self) -> None:
        while True:
            await self.tell(await self.announcements.get())

    async def _relay(self, run: Run, earlier: asyncio.Task[None] | None) -> None:
        with suppress(NotFound):  # the session was deleted
            session = await self.service.sessions.get(self.caller, run.session_id)
            await _Relay(self, run, session.cwd or self.directory).follow_after(earlier)

    def _forget(self, run: Run, relay: asyncio.Task[None]) -> None:
        del self.relays[run.id]
        if self._latest[run.session_id] is relay:
            del self._latest[run.session_id]


class _Relay(RunFollower):
    """Follows one run for a feed, and reads for the converter what events do not carry."""

    def __init__(self, feed: OpenCodeFeed, run: Run, directory: str) -> None:
        super().__init__(feed.service.runs, run, self._convert, through_waits=True, owns=False)
        self._feed = feed
        self._sessions = feed.service.sessions
        self._directory = directory
        self._converter = OpenCodeConverter(run, directory)
        self._changed_files = False

    async def follow_after(self, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            self._converter.show_queued()
            await self._write()
            await asyncio.wait([earlier])
        await self.follow()
        await self._write()

    async def _convert(self, event: Event, cursor: Cursor) -> None:
        if isinstance(event, RunStarted):
            await self._open(event.session_id)
            if undone := self._feed.undone.pop(event.session_id, None):
                self._converter.news += [
                    ("message.removed", {"sessionID": event.session_id, "messageID": m}) for m in undone
                ]
        elif isinstance(event, SpawnSessionStart):
            await self._open(event.child_session_id)
        elif isinstance(event, ToolCallFinished):
            self._changed_files |= bool(event.result.changes)
        elif isinstance(event, Ending) and self._changed_files:
            changes = await self._sessions.changes(self._feed.caller, event.session_id)
            self._converter.news.append(views.diff_news(event.session_id, changes, self._directory))
        self._converter.convert(event, cursor)

    async def _open(self, session_id: str) -> None:
        await self.runner.bus.settle(self.run.id)
        session = await self._sessions.get(self._feed.caller, session_id)
        self._converter.open(session, await self._sessions.messages(self._feed.caller, session_id, run_id=self.run.id))

    async def _after_event_batch(self, session_id: str) -> None:
        await self._write()

    async def _write(self) -> None:
        news = self._converter.news.copy()
        self._converter.news.clear()
        await self._feed.tell(news, self._directory)
