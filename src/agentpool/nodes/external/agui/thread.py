"""A session as the remote agent knows it. In AG-UI the client keeps the history, and sends all of it with each run.

It is kept as the remote wrote it, since servers recognise their messages by id and need their encrypted values back.
"""

from __future__ import annotations

import base64
from typing import Self
from uuid import uuid4

from ag_ui import core as ag
from pydantic import BaseModel, Field

from agentpool.ids import new_id
from agentpool.messages import File, as_json
from agentpool.nodes.external.backlog import UnseenMessages, omission_note
from agentpool.nodes.external.notes import NodeNote
from agentpool.nodes.history import NO_RESULT
from agentpool.nodes.turn import Turn

_NOTE = "agui.thread"
_MEDIA = {"image": ag.ImagePart, "audio": ag.AudioPart, "video": ag.VideoPart}


class AguiRemoteThread(BaseModel):
    id: str = Field(default_factory=lambda: str(uuid4()))
    """A UUID, as the official client sends."""
    messages: list[ag.Message] = []
    seen: str | None = None
    """The mark of the last turn that it was given."""
    summary: str | None = None
    """The id of the summary that it begins with."""
    waits: bool = False
    untried: list[str] = []
    """The ids of the messages with files that the agent has not yet got through a run with."""

    @classmethod
    async def of(cls, turn: Turn) -> Self:
        return cls.model_validate(await NodeNote.of(turn, _NOTE).read())

    async def save(self, turn: Turn) -> None:
        await NodeNote.of(turn, _NOTE).write(as_json(self.model_dump(by_alias=True, exclude_none=True)))

    def add_input(self, turn: Turn) -> None:
        """Add what the agent has missed of the session, and then this turn's input."""
        summary = next((message.id for message in reversed(turn.transcript.messages) if message.summarizes), None)
        missed = UnseenMessages.of(turn, self.seen if summary == self.summary else None)
        if missed.afresh:
            self.messages = []
        # A server takes nothing new on a thread whose interrupts are open, and may have kept the files by its id.
        if self._drop_untried_files(keep=missed.mark) or missed.afresh or self.waits:
            self.id = str(uuid4())
        self.seen, self.summary, self.waits = missed.mark, summary, False
        self._close_calls()
        for message in missed.messages:
            if message.role == "user":
                self._add_user_message(message.id, message.text, message.files)
            elif message.text:
                self.messages.append(ag.AssistantMessage(id=message.id, content=message.text))
        if all(message.id != missed.mark for message in self.messages):
            self._add_user_message(missed.mark, turn.input.text, turn.input.files)
        while self.messages[-1].role not in ("user", "tool"):  # what it had said when its last try at this input failed
            self.messages.pop()

    @property
    def last_word(self) -> str:
        """The agent's own last text since the input."""
        for message in reversed(self.messages):
            if message.role == "user":
                break
            if message.role == "assistant" and message.content and message.subagent_run_id is None:
                return message.content
        return ""

    def _add_user_message(self, message_id: str, text: str, files: tuple[File, ...]) -> None:
        self.messages.append(_user_message(message_id, text, files))
        if files:
            self.untried.append(message_id)

    def _drop_untried_files(self, keep: str) -> bool:
        """Whether there were any. A file that failed one run would fail them all, since each is sent every message."""
        dropped = set(self.untried) - {keep}
        self.untried = [keep] if keep in self.untried else []
        for message in self.messages:
            if message.id in dropped and isinstance(message, ag.UserMessage) and not isinstance(message.content, str):
                message.content = "\n\n".join(
                    part.text if isinstance(part, ag.TextPart) else omission_note(f"({part.type})")
                    for part in message.content
                )
        return bool(dropped)

    def _close_calls(self) -> None:
        """Models refuse a history in which a call has no result."""
        unanswered: list[str] = []
        for message in self.messages:
            if isinstance(message, ag.AssistantMessage) and message.subagent_run_id is None:
                unanswered += [call.id for call in message.tool_calls or ()]
            elif isinstance(message, ag.ToolMessage) and message.tool_call_id in unanswered:
                unanswered.remove(message.tool_call_id)
        self.messages += [ag.ToolMessage(id=new_id("msg"), tool_call_id=call, content=NO_RESULT) for call in unanswered]


def _user_message(message_id: str, text: str, files: tuple[File, ...]) -> ag.UserMessage:
    return ag.UserMessage(id=message_id, content=[ag.TextPart(text=text), *map(_media, files)] if files else text)


def _media(file: File) -> ag.ContentPart:
    if file.url:
        source = ag.UrlSource(value=file.url, mime_type=file.media_type)
    else:
        source = ag.DataSource(value=base64.b64encode(file.data or b"").decode(), mime_type=file.media_type)
    kind = _MEDIA.get(file.media_type.partition("/")[0], ag.DocumentPart)
    return kind(source=source, metadata={"filename": file.name} if file.name else None)
