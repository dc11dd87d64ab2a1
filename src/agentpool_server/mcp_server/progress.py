"""A result is not streamed, so what a run says on its way goes out as progress."""

from __future__ import annotations

from typing import NoReturn

import anyio

from agentpool.events import Event, MessageRetracted, TextDelta, ToolCallStarted
from agentpool.store import Cursor, Run
from agentpool_server.mcp_server.peer import McpCaller
from agentpool_server.narration import PlainTextNarrator

INTERVAL = 0.25
"""The least time between two notifications, in seconds."""
HEARTBEAT = 2
"""The most. Clients can restart their timeout at each one."""


class ProgressReporter:
    """Each notification's message is the text since the one before. On a quiet run it has none."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._narrator = PlainTextNarrator(run.session_id)
        self._unsent: list[str] = []
        self._speaker: str | None = None

    def note(self, event: Event, cursor: Cursor) -> None:
        if told := self._narrator.tell(event):
            self._add("members", told.lstrip("\n") if self._speaker != "members" else told)
        elif event.session_id == self._run.session_id:
            match event:
                case TextDelta():
                    self._add(event.message_id, event.text)
                case ToolCallStarted():
                    self._add(event.call_id, f"[{self._run.node}] calls {event.name}")
                case MessageRetracted():
                    self._add("retraction", f"[{self._run.node}] starts over")
                case _:
                    pass

    async def report_to(self, peer: McpCaller) -> NoReturn:
        count, last = 0, anyio.current_time()
        while True:
            await anyio.sleep(INTERVAL)
            if self._unsent or anyio.current_time() - last >= HEARTBEAT:
                message, self._unsent = "".join(self._unsent), []
                count, last = count + 1, anyio.current_time()
                await peer.report(count, message or None)

    def _add(self, speaker: str, text: str) -> None:
        self._unsent.append(text if self._speaker in (None, speaker) else f"\n\n{text}")
        self._speaker = speaker
