"""One session's messages in OpenCode's form, built from events. It does no I/O.

History and the live stream both go through here, and every id and `time.created` follows from our own ids. So a
client that merges the two sees each message once. OpenCode sorts a message's parts by id, hence their slots.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from agentpool.events import (
    Event,
    MessageFinished,
    MessageRetracted,
    ReasoningDelta,
    TextDelta,
    ToolCallFinished,
    ToolCallStarted,
)
from agentpool.ids import made_at
from agentpool.messages import File, Message, Text, ToolResult, Usage
from agentpool.store import Session
from agentpool_server.files import data_url
from agentpool_server.opencode_server import views
from agentpool_server.opencode_server.tools import OpenCodeToolCall
from agentpool_server.opencode_server.views import Json, News

UNFINISHED = "The turn ended before this call had a result."


class _Slot(IntEnum):
    START = 0
    REASONING = 1
    TEXT = 2
    TOOL = 3
    FINISH = 4


@dataclass(slots=True)
class OpenCodeMessage:
    """A message. `info` and each part are replaced, never changed, since news that is not yet sent refers to them."""

    info: Json
    parts: dict[str, Json] = field(default_factory=dict[str, Json])

    def view(self) -> Json:
        return {"info": self.info, "parts": [part for _, part in sorted(self.parts.items())]}


class OpenCodeThread:
    def __init__(self, session_id: str, directory: str, news: list[News]) -> None:
        self.session_id = session_id
        self.entries: dict[str, OpenCodeMessage] = {}
        self._directory = directory
        self._news = news
        self._agent, self._model = "", views.OWN_MODEL
        self._prompt: OpenCodeMessage | None = None
        self._answers: list[OpenCodeMessage] = []
        self._open: OpenCodeMessage | None = None
        """The answer that is being written, or whose calls are running."""
        self._drafts: defaultdict[str, list[str]] = defaultdict(list)
        self._calls: dict[str, OpenCodeToolCall] = {}

    def begin(self, agent: str, model: str | None) -> None:
        self._agent, self._model, self._answers = agent, model or views.OWN_MODEL, []

    def add_prompt(self, message: Message) -> None:
        model = {"providerID": views.PROVIDER, "modelID": self._model}
        entry = self._add(message.id, views.milliseconds(message.created_at), role="user", model=model)
        for index, part in enumerate(message.parts):
            if isinstance(part, Text):
                self._put(entry, f"{index:04}", type="text", text=part.text)
            elif isinstance(part, File):
                file = views.present(mime=part.media_type, url=part.url or data_url(part), filename=part.name)
                self._put(entry, f"{index:04}", type="file", **file)
        self._prompt = entry

    def add_answer(self, message_id: str, created: int) -> OpenCodeMessage:
        self._close(created)
        entry = self._open = self._answer(message_id, created)
        self._put(entry, _Slot.START, type="step-start")
        return entry

    def apply(self, event: Event, now: int) -> None:
        match event:
            case TextDelta():
                self._stream(event, _Slot.TEXT, now)
            case ReasoningDelta():
                self._stream(event, _Slot.REASONING, now)
            case MessageFinished():
                entry = self._entry(event.message_id)
                self._seal(entry, now)
                self._update(entry, **views.present(modelID=event.model), **views.usage_view(event.usage or Usage()))
            case MessageRetracted():
                self._retract(event.message_id)
            case ToolCallStarted():
                self._entry(event.message_id)
                self._start(OpenCodeToolCall.of(event, now))
            case ToolCallFinished() if call := self._calls.get(event.result.call_id):
                self._show(call, call.finished(event.result, now, self._directory))
            case _:
                pass

    def add_child(self, child: Session, prompt: str) -> None:
        """A subagent belongs to the call that asked for it. A team's member has none, and gets a message."""
        if call_id := child.metadata.get("call_id"):
            if call := self._calls.get(call_id):
                self._start(call.leading_to(child.id))
            return
        created = made_at(child.id)
        self._close(created)
        entry = self._answer(views.renamed(child.id, "msg"), created)
        self._start(
            OpenCodeToolCall.task(child.id, entry.info["id"], child.node or "", prompt, created).leading_to(child.id)
        )

    def end_member(self, child_id: str, answer: str, error: Json | None, now: int) -> None:
        if call := self._calls.get(child_id):
            result = ToolResult(
                child_id, call.name, error["data"]["message"] if error else answer, "failed" if error else "success"
            )
            self._show(call, call.finished(result, now, self._directory))
            self._complete(self.entries[call.message_id], now, "tool-calls")

    @property
    def last_text(self) -> str:
        parts = self._answers[-1].parts.values() if self._answers else ()
        return "".join(part["text"] for part in parts if part["type"] == "text")

    def pause(self) -> None:
        """Bring what is being streamed into `entries`, as far as it has come."""
        if self._open:
            self._seal(self._open, None)

    def end(self, now: int, error: Json | None = None, finish: str = "stop", structured: Any = None) -> None:
        """Close the turn. Its last answer tells how it went; a turn without one gets an empty one."""
        if not self._answers and self._prompt:
            self._answer(f"{self._prompt.info['id']}_end", self._prompt.info["time"]["created"])
        for entry in self._answers[:-1]:
            if "completed" not in entry.info["time"]:
                self._complete(entry, now, "tool-calls")
        if self._answers:
            outcome = views.present(error=error, structured=structured)
            self._complete(self._answers[-1], now, "error" if error else finish, **outcome)
        self._open, self._answers = None, []

    def _stream(self, event: TextDelta | ReasoningDelta, slot: _Slot, now: int) -> None:
        entry = self._entry(event.message_id)
        part_id = _part_id(entry, slot)
        if part_id not in entry.parts:
            self._seal(entry, now, only=_Slot.REASONING)
            self._put(entry, slot, type=slot.name.lower(), text="", time={"start": entry.info["time"]["created"]})
        self._drafts[part_id].append(event.text)
        if self._news and (last := self._news[-1][1]).get("partID") == part_id:
            last["delta"] += event.text
            return
        where = {"sessionID": self.session_id, "messageID": entry.info["id"], "partID": part_id}
        self._news.append(("message.part.delta", {**where, "field": "text", "delta": event.text}))

    def _seal(self, entry: OpenCodeMessage, now: int | None, only: _Slot | None = None) -> None:
        """Send the parts that were streamed again, whole. Without `now` they have not ended."""
        for slot in [only] if only else (_Slot.REASONING, _Slot.TEXT):
            if pieces := self._drafts.pop(part_id := _part_id(entry, slot), None):
                part = entry.parts[part_id]
                time = views.present(start=part["time"]["start"], end=now)
                self._put(entry, slot, type=part["type"], text=part["text"] + "".join(pieces), time=time)

    def _close(self, now: int) -> None:
        if entry := self._open:
            calls = any(part["type"] == "tool" for part in entry.parts.values())
            self._complete(entry, now, "tool-calls" if calls else "stop")

    def _complete(self, entry: OpenCodeMessage, now: int, finish: str, **outcome: Any) -> None:
        self._seal(entry, now)
        for part in list(entry.parts.values()):
            if part["type"] == "tool" and part["state"]["status"] == "running":
                call = self._calls[part["callID"]]
                self._show(call, call.failed(UNFINISHED, now))
        if entry is self._open:
            self._open = None
            usage = {name: entry.info[name] for name in ("cost", "tokens")}
            self._put(entry, _Slot.FINISH, type="step-finish", reason=finish, **usage)
        self._update(entry, time={**entry.info["time"], "completed": now}, finish=finish, **outcome)

    def _retract(self, message_id: str) -> None:
        if entry := self.entries.pop(message_id, None):
            self._answers = [answer for answer in self._answers if answer is not entry]
            self._open = None if entry is self._open else self._open
            self._news.append(("message.removed", {"sessionID": self.session_id, "messageID": message_id}))

    def _start(self, call: OpenCodeToolCall) -> None:
        self._calls[call.id] = call
        self._show(call, call.running())

    def _show(self, call: OpenCodeToolCall, state: Json) -> None:
        if entry := self.entries.get(views.message_id(call.message_id)):
            self._put(entry, f"{_Slot.TOOL}{call.id}", type="tool", callID=call.id, tool=call.name, state=state)

    def _entry(self, own_id: str) -> OpenCodeMessage:
        entry = self.entries.get(own_id) or self.entries.get(views.message_id(own_id))
        return entry or self.add_answer(own_id, made_at(own_id))

    def _answer(self, own_id: str, created: int) -> OpenCodeMessage:
        entry = self._add(
            own_id,
            created,
            role="assistant",
            parentID=self._prompt.info["id"] if self._prompt else views.renamed(self.session_id, "msg"),
            providerID=views.PROVIDER,
            modelID=self._model,
            mode=self._agent,
            path={"cwd": self._directory, "root": self._directory},
            **views.usage_view(Usage()),
        )
        self._answers.append(entry)
        return entry

    def _add(self, own_id: str, created: int, **fields: Any) -> OpenCodeMessage:
        shown_id = views.message_id(own_id)
        entry = self.entries[shown_id] = OpenCodeMessage(
            {"id": shown_id, "sessionID": self.session_id, "agent": self._agent}
        )
        self._update(entry, time={"created": created}, **fields)
        return entry

    def _update(self, entry: OpenCodeMessage, **fields: Any) -> None:
        entry.info = {**entry.info, **fields}
        self._news.append(("message.updated", {"sessionID": self.session_id, "info": entry.info}))

    def _put(self, entry: OpenCodeMessage, slot: _Slot | str, **fields: Any) -> None:
        part = {"id": _part_id(entry, slot), "sessionID": self.session_id, "messageID": entry.info["id"], **fields}
        entry.parts[part["id"]] = part
        sent = {"sessionID": self.session_id, "part": part, "time": entry.info["time"]["created"]}
        self._news.append(("message.part.updated", sent))


def _part_id(entry: OpenCodeMessage, slot: _Slot | str) -> str:
    return f"prt{entry.info['id'][3:]}_{slot}"
