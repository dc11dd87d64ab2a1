"""Turns one run's events into OpenCode's. It does no I/O."""

from __future__ import annotations

import time
from collections.abc import Sequence

from agentpool.events import (
    Ending,
    Event,
    InterruptClosed,
    PlanUpdated,
    RunCancelled,
    RunCompleted,
    RunFailed,
    RunWaiting,
    SpawnSessionEnd,
    ToolCallStarted,
)
from agentpool.messages import Message
from agentpool.runs.histories import may_precede_prompt
from agentpool.store import Cursor, Run, Session
from agentpool_server.opencode_server import dialogs, views
from agentpool_server.opencode_server.history import end_turn, model_of, prompt_of
from agentpool_server.opencode_server.thread import OpenCodeThread
from agentpool_server.opencode_server.views import Json, News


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
