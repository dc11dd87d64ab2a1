"""Reads as much of a session as a node needs, so that a turn's cost does not grow with messages that it never sees."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from agentpool.messages import Message, as_history
from agentpool.nodes.transcript import Transcript
from agentpool.store import transcripts
from agentpool.store.database import Database
from agentpool.store.transcripts import MessageTail


@dataclass(frozen=True, slots=True)
class HistoryWindow:
    """The most that a node sees of the messages since a session's last summary. None sets no limit."""

    messages: int | None = None
    characters: int | None = None

    def is_within(self, latest: Sequence[Message]) -> bool:
        """Whether these messages are enough. Only text is counted, since that is all that a member is shown."""
        summary = next((message for message in reversed(latest) if message.summarizes), None)
        if summary and any(message.id == summary.summarizes for message in latest):
            return True
        texts = [text for m in latest if m.status != "failed" and not m.summarizes and (text := m.text)]
        if self.messages is not None and len(texts) >= self.messages:
            return True
        return self.characters is not None and sum(map(len, texts)) >= self.characters


SINCE_SUMMARY = HistoryWindow()
NO_HISTORY = HistoryWindow(messages=0)


async def load_history(database: Database, transcript: Transcript, window: HistoryWindow | None) -> None:
    """Add older messages to a transcript until it covers the window or, with None, the whole session."""
    while (start := transcript.start) is not None and not (window and window.is_within(transcript.messages)):
        has_end = window and (window != SINCE_SUMMARY or any(message.summarizes for message in transcript.messages))
        count = len(transcript.messages) if has_end else None
        older = await database.read(transcripts.older, transcript.session_id, start, count)
        if transcript.start == start:  # a parallel member may have read them meanwhile
            extended = MessageTail(transcript.messages, start).after(older)
            transcript.messages, transcript.start = as_history(extended.messages), extended.start
