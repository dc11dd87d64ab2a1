"""A run's events as running text."""

from __future__ import annotations

import json
from collections.abc import Callable

from agentpool.events import (
    Event,
    InterruptClosed,
    MessageRetracted,
    ReasoningDelta,
    TextDelta,
    ToolCallFinished,
    ToolCallStarted,
)
from agentpool.messages import as_text
from agentpool_server.cli import console
from agentpool_server.narration import PlainTextNarrator

BRIEF = 200
"""The most characters shown of a tool's arguments or result."""


class EventRenderer:
    """Writes progress to stderr and, if `streams`, the session's own text to stdout."""

    def __init__(self, session_id: str, *, streams: bool) -> None:
        self._session_id = session_id
        self._streams = streams
        self._narrator = PlainTextNarrator(session_id)
        self._passage: str | None = None
        self._unfinished: Callable[[], None] | None = None

    def show(self, event: Event) -> None:
        if told := self._narrator.tell(event):
            self._write(console.note, "members", told if self._passage == "members" else told.lstrip("\n"))
        if event.session_id != self._session_id:
            return
        match event:
            case TextDelta() if self._streams:
                self._write(console.say, f"text {event.message_id}", event.text)
            case ReasoningDelta():
                self._write(console.note, f"reasoning {event.message_id}", event.text, label="[thinking] ")
            case MessageRetracted() if self._streams:
                self._line("[that answer was withdrawn]")
            case ToolCallStarted():
                self._line(f"[{event.name}] {console.brief(json.dumps(event.arguments, ensure_ascii=False), BRIEF)}")
            case ToolCallFinished(result=result):
                self._line(f"[{result.name}] {result.outcome}: {console.brief(as_text(result.content), BRIEF)}")
            case InterruptClosed(interrupt=closed):
                self._line(f"[{closed.tool or closed.kind}] {closed.status}")
            case _:
                pass

    def end_line(self) -> None:
        if self._unfinished:
            self._unfinished()
        self._passage = self._unfinished = None

    def _line(self, text: str) -> None:
        self.end_line()
        console.note(text)

    def _write(self, write: Callable[..., None], passage: str, text: str, label: str = "") -> None:
        if passage != self._passage:
            self.end_line()
            text = label + text
        write(text, end="")
        self._passage, self._unfinished = passage, None if text.endswith("\n") else write
