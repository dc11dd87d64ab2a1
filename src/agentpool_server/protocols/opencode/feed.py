"""OpenCode's event streams. Each reports all of its caller's runs, whichever protocol or process started them."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Iterable, Sequence
from contextlib import aclosing, suppress
from datetime import timedelta
from functools import partial

from agentpool import events as ev
from agentpool.errors import NotFound, Unavailable
from agentpool.ids import new_id
from agentpool.messages import Message, now
from agentpool.records import Cursor, Run, Session
from agentpool.requests import Caller
from agentpool.service import PoolService
from agentpool_server.protocols.opencode import views
from agentpool_server.protocols.opencode.transcript import OpenCodeTranscript, end_turn, placeholder_prompt, run_model
from agentpool_server.protocols.opencode.views import Json, OpenCodeEvent
from agentpool_server.shared.consumers import OutputTurn, RunFollower, is_past_wait
from agentpool_server.shared.streams import StreamedResponse, sse_frame
from agentpool_server.shared.text_approvals import are_for_others

HEARTBEAT_INTERVAL = 10
RECONNECT_WINDOW = timedelta(minutes=1)
"""How long after startup a new stream is assumed to be a client that reconnects."""
READ_DELAY = 0.25
"""Seconds. `opencode run` exits when its prompt returns, and prints only the events that it has read by then."""


class OpenCodeConverter:
    """Converts one run's events to OpenCode's, for its session and all child sessions. It does no I/O."""

    def __init__(self, run: Run, caller: Caller, directory: str) -> None:
        self.outgoing: list[OpenCodeEvent] = []
        """The events that have yet to be sent. The sender clears the list."""
        self._run = run
        self._caller = caller
        self._directory = directory
        self._transcripts: dict[str, OpenCodeTranscript] = {}
        self._call_messages: dict[str, str] = {}
        """The id of the message that contains each tool call."""
        self._shown_interrupts: set[str] = set()
        self._is_paused = False
        """Whether the session is shown as idle, because the run waits for someone else."""
        self._queued_id: str | None = None
        self._prompt_stored = False
        """Whether the run's input is in the stored transcript."""

    def show_queued(self) -> None:
        """Show a queued prompt at once, although it is stored only when its run starts."""
        if sent := self._run.metadata.get("opencode"):
            self._show_unstored_prompt()
            self._queued_id = sent["id"]

    def open(self, session: Session, stored: Sequence[Message]) -> None:
        """Start a turn in the run's session or a child's. `stored` holds the run's messages in that session."""
        if session.id in self._transcripts:
            return
        self._prompt_stored |= bool(stored)
        prompts = [message for message in stored if message.role == "user"]
        view = views.session_view(session, self._directory)
        if parent := self._transcripts.get(session.parent_id or ""):
            self.outgoing.append(views.session_event("created", view))
        self.outgoing.append(views.session_event("updated", view))
        transcript = self._transcripts[session.id] = OpenCodeTranscript(session.id, self._directory, self.outgoing)
        transcript.begin_turn(*((session.node or "", None) if parent else (self._run.node, run_model(self._run))))
        for prompt in prompts:
            transcript.add_prompt(prompt)
        self._set_status(session.id, "busy")
        if parent:
            parent.add_child(session, prompts[0].text if prompts else "")

    def convert(self, event: ev.Event, cursor: Cursor) -> None:
        now = time.time_ns() // 1_000_000
        match event:
            case ev.RunCompleted() | ev.RunFailed() | ev.RunCancelled():
                self._end(event, now)
            case ev.RunWaiting():
                if not is_past_wait(self._run, cursor):
                    self._show_interrupts(event)
            case ev.RunResumed() if self._is_paused:
                self._is_paused = False
                self._set_status(event.session_id, "busy")
            case ev.InterruptClosed():
                self.outgoing.append(views.reply_event(event.interrupt))
            case ev.PlanUpdated():
                self._emit("todo.updated", event.session_id, todos=views.todos_view(event.entries))
            case ev.SpawnSessionEnd():
                if event.status != "waiting":
                    error = views.error_view(event.error) if event.error else views.ABORTED
                    self._end_child(event, None if event.status == "completed" else error, now)
            case _:
                if isinstance(event, ev.ToolCallStarted):
                    self._call_messages[event.call_id] = event.message_id
                if transcript := self._transcripts.get(event.session_id):
                    transcript.apply(event, now)

    def add_steering(self, session_id: str, message: Message) -> None:
        if transcript := self._transcripts.get(session_id):
            transcript.add_prompt(message)

    def remove_message(self, message_id: str) -> None:
        self._emit("message.removed", self._run.session_id, messageID=message_id)

    def _show_unstored_prompt(self) -> OpenCodeTranscript:
        transcript = OpenCodeTranscript(self._run.session_id, self._directory, self.outgoing)
        transcript.begin_turn(self._run.node, run_model(self._run))
        transcript.add_prompt(placeholder_prompt(self._run))
        return transcript

    def _show_interrupts(self, waiting: ev.RunWaiting) -> None:
        if are_for_others(waiting.interrupts, self._caller) and (root := self._transcripts.get(waiting.session_id)):
            self._is_paused = True
            root.pause(waiting.interrupts)
            self._set_status(waiting.session_id, "idle")
        for interrupt in waiting.interrupts:
            if interrupt.is_for(self._caller) and interrupt.id not in self._shown_interrupts:
                self._shown_interrupts.add(interrupt.id)
                message_id = self._call_messages.get(interrupt.call_id or "")
                request = views.request_view(interrupt, message_id, self._directory)
                self.outgoing.append((f"{views.dialog_kind(interrupt)}.asked", request))

    def _end_child(self, event: ev.SpawnSessionEnd, error: Json | None, now: int) -> None:
        if child := self._transcripts.pop(event.child_session_id, None):
            answer = child.last_text
            child.end(now, error)
            self._set_status(child.session_id, "idle")
            if parent := self._transcripts.get(event.session_id):
                parent.end_member(child.session_id, answer, error, now)

    def _end(self, ending: ev.Ending, now: int) -> None:
        if isinstance(ending, ev.RunFailed) and not self._prompt_stored and ending.error.may_precede_prompt:
            end_turn(self._show_unstored_prompt(), ending, now)
            self._queued_id = None
        if not (root := self._transcripts.pop(ending.session_id, None)):  # it never started
            if isinstance(ending, ev.RunFailed):
                self._emit("session.error", ending.session_id, error=views.error_view(ending.error))
            if self._queued_id:
                self.remove_message(self._queued_id)
            return
        for child in self._transcripts.values():
            child.end(now, views.ABORTED)
            self._set_status(child.session_id, "idle")
        if error := end_turn(root, ending, now):
            self._emit("session.error", ending.session_id, error=error)
        self._set_status(ending.session_id, "idle")

    def _set_status(self, session_id: str, status: str) -> None:
        self._emit("session.status", session_id, status={"type": status})
        if status == "idle":
            self._emit("session.idle", session_id)

    def _emit(self, kind: str, session_id: str, **fields: object) -> None:
        self.outgoing.append((kind, {"sessionID": session_id, **fields}))


class OpenCodeFeeds:
    """The open streams, for publishing events that do not come from a run."""

    def __init__(self) -> None:
        self.open: set[OpenCodeFeed] = set()
        self.started_at = now()

    def publish(self, session: Session, *outgoing: OpenCodeEvent) -> None:
        for feed in self._feeds_for(session):
            feed.published.put_nowait(outgoing)

    def mark_undone(self, session: Session, message_ids: list[str]) -> None:
        """Record undone messages. Clients only hide them, and need `message.removed` when the session continues."""
        for feed in self._feeds_for(session):
            feed.undone[session.id] = message_ids

    async def wait_for_readers(self, session: Session, ended_run_id: str | None) -> None:
        """Give the clients of `/event` time to read a run's last events."""
        if feeds := [feed for feed in self._feeds_for(session) if not feed.is_global]:
            if relays := [relay for feed in feeds if (relay := feed.relays.get(ended_run_id or ""))]:
                await asyncio.wait(relays, timeout=HEARTBEAT_INTERVAL)
            await asyncio.sleep(READ_DELAY)

    def _feeds_for(self, session: Session) -> list[OpenCodeFeed]:
        return [feed for feed in self.open if feed.caller.may_see(session.workspace, session.user)]


class OpenCodeFeed(StreamedResponse):
    """One client's stream: `/event` or, if `is_global`, `/global/event`, which wraps each event with its folder."""

    keep_alive_after = HEARTBEAT_INTERVAL

    def __init__(
        self, service: PoolService, feeds: OpenCodeFeeds, caller: Caller, directory: str, *, is_global: bool
    ) -> None:
        super().__init__()
        self.service = service
        self.caller = caller
        self.directory = directory
        self.is_global = is_global
        self.published: asyncio.Queue[Iterable[OpenCodeEvent]] = asyncio.Queue()
        self.undone: dict[str, list[str]] = {}
        self.relays: dict[str, asyncio.Task[None]] = {}
        self._feeds = feeds
        self._turns: dict[str, list[OutputTurn]] = {}
        """By session id, the output turns of its runs' relays, oldest first."""
        stream_id = views.with_prefix(new_id("run"), "evt")
        self._event_ids = (f"{stream_id}{number:08x}" for number in itertools.count())

    async def send_events(self, outgoing: Iterable[OpenCodeEvent], directory: str | None = None) -> None:
        await self.write(self._frames(outgoing, directory))

    def keep_alive(self) -> bytes:
        return self._frames([("server.heartbeat", {})])

    async def produce(self) -> bytes:
        self._feeds.open.add(self)
        try:
            await self.write()
            async with (
                aclosing(self.service.runs.bus.follow_new_runs(self.caller)) as arrivals,
                asyncio.TaskGroup() as tasks,
            ):
                runs = await anext(arrivals)  # subscribes, so no later run is missed
                runs = await self._runs_ended_since_restart(runs) + runs
                await self.send_events([("server.connected", {})])
                publisher = tasks.create_task(self._send_published())
                with suppress(Unavailable):  # the relays still have their runs' last events to send
                    while True:
                        for run in runs:
                            self._start_relay(tasks, run)
                        runs = await anext(arrivals)
                publisher.cancel()
        except* Unavailable:
            pass  # the client reconnects
        finally:
            self._feeds.open.remove(self)
        return b""

    def _frames(self, outgoing: Iterable[OpenCodeEvent], directory: str | None = None) -> bytes:
        events = [{"id": next(self._event_ids), "type": kind, "properties": fields} for kind, fields in outgoing]
        if self.is_global:
            events = [{"directory": directory or self.directory, "payload": event} for event in events]
        return b"".join(map(sse_frame, events))

    async def _runs_ended_since_restart(self, unfinished: list[Run]) -> list[Run]:
        """Return the runs that spanned a restart and have ended. The terminal UI reconnects, but refetches nothing."""
        started = self._feeds.started_at
        if not self.is_global or now() - started > RECONNECT_WINDOW:
            return []
        known = {run.id for run in unfinished}
        latest = reversed((await self.service.runs.recent(self.caller)).items)
        return [
            run for run in latest if run.ended_at and run.created_at < started < run.ended_at and run.id not in known
        ]

    async def _send_published(self) -> None:
        while True:
            await self.send_events(await self.published.get())

    def _start_relay(self, tasks: asyncio.TaskGroup, run: Run) -> None:
        turns = self._turns.setdefault(run.session_id, [])
        earlier = turns[-1] if turns else None
        turns.append(turn := OutputTurn(earlier.lock if earlier else asyncio.Lock()))
        self.relays[run.id] = tasks.create_task(self._relay(run, turn, earlier))
        self.relays[run.id].add_done_callback(partial(self._remove_relay, run, turn))

    async def _relay(self, run: Run, turn: OutputTurn, earlier: OutputTurn | None) -> None:
        with suppress(NotFound):  # the session was deleted
            session = await self.service.sessions.get(self.caller, run.session_id)
            await _RunRelay(self, run, turn, session.cwd or self.directory).follow_after(earlier)

    def _remove_relay(self, run: Run, turn: OutputTurn, relay: asyncio.Task[None]) -> None:
        turn.give_up()
        del self.relays[run.id]
        self._turns[run.session_id].remove(turn)
        if not self._turns[run.session_id]:
            del self._turns[run.session_id]


class _RunRelay(RunFollower):
    """Follows one run for a feed, and loads the data that the converter needs but events do not carry."""

    def __init__(self, feed: OpenCodeFeed, run: Run, turn: OutputTurn, directory: str) -> None:
        super().__init__(feed.service.runs, run, self._convert, through_waits=True, owns=False)
        self._feed = feed
        self._sessions = feed.service.sessions
        self._directory = directory
        self._turn = turn
        self._converter = OpenCodeConverter(run, feed.caller, directory)
        self._changed_files = False

    async def follow_after(self, earlier: OutputTurn | None) -> None:
        if earlier:
            self._converter.show_queued()
            await self._write()
            await asyncio.wait([earlier.has_yielded])
        await self.follow()
        await self._write()

    async def _convert(self, event: ev.Event, cursor: Cursor) -> None:
        await self._turn.take()
        if isinstance(event, ev.RunStarted):
            await self._open(event.session_id)
            for message_id in self._feed.undone.pop(event.session_id, ()):
                self._converter.remove_message(message_id)
        elif isinstance(event, ev.SpawnSessionStart):
            await self._open(event.child_session_id)
        elif isinstance(event, ev.RunSteered):
            for message in await self._stored(event.session_id):
                if message.id == event.message_id:
                    self._converter.add_steering(event.session_id, message)
        elif isinstance(event, ev.ToolCallFinished):
            self._changed_files |= bool(event.result.changes)
        elif isinstance(event, ev.Ending) and self._changed_files:
            changes = await self._sessions.changes(self._feed.caller, event.session_id)
            self._converter.outgoing.append(views.diff_event(event.session_id, changes, self._directory))
        self._converter.convert(event, cursor)
        if isinstance(event, ev.RunWaiting | ev.InterruptClosed):  # a later run may be shown before this one resumes
            await self._write()
            self._turn.give_up()

    async def _open(self, session_id: str) -> None:
        stored = await self._stored(session_id)
        self._converter.open(await self._sessions.get(self._feed.caller, session_id), stored)

    async def _stored(self, session_id: str) -> list[Message]:
        """The run's messages in a session, up to now."""
        await self.runner.bus.flush(self.run.id)
        return await self._sessions.messages(self._feed.caller, session_id, run_id=self.run.id)

    async def _after_event_batch(self, session_id: str) -> None:
        await self._write()

    async def _write(self) -> None:
        outgoing = self._converter.outgoing.copy()
        self._converter.outgoing.clear()
        await self._feed.send_events(outgoing, self._directory)
