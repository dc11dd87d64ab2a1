"""One session's messages in OpenCode's form, built from events. It does no I/O.

History and the live stream both go through here, and every id and `time.created` follows from our own ids. So a
client that merges the two sees each message once. OpenCode sorts a message's parts by id, hence their slots.

Tells a stored session again, through the same `OpenCodeThread` as a live one.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import IntEnum
from itertools import groupby
from typing import Any

from agentpool.events import (
    Ending,
    Event,
    MessageFinished,
    MessageRetracted,
    ReasoningDelta,
    RunCompleted,
    RunFailed,
    TextDelta,
    ToolCallFinished,
    ToolCallStarted,
    replay,
)
from agentpool.ids import made_at
from agentpool.messages import File, Message, Text, ToolResult, Usage
from agentpool.records import Run, Session
from agentpool.requests import Caller
from agentpool.service import PoolService
from agentpool_server.protocols.opencode import views
from agentpool_server.protocols.opencode.views import Json, News, OpenCodeToolCall, milliseconds
from agentpool_server.shared.inputs import data_url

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


MAX_RUNS = 10_000

_FINISHES = {"max_tokens": "length", "refusal": "content-filter"}
_NO_ANSWER: Json = {"name": "UnknownError", "data": {"message": "The agent stopped before it had answered."}}


def model_of(run: Run) -> str | None:
    return run.metadata.get("opencode", {}).get("model")


def prompt_of(run: Run) -> Message:
    """Stands in for a prompt that is not in the transcript."""
    message = replace(Message.user(run.prompt), run_id=run.id)
    if not (sent := run.metadata.get("opencode")):
        return replace(message, id=views.renamed(run.id, "msg"), created_at=run.created_at)
    created = datetime.fromisoformat(sent["created_at"])
    return replace(message, id=sent["id"], parts=(Text(sent["text"]),), created_at=created)


async def transcript(service: PoolService, caller: Caller, session: Session) -> list[Message]:
    """With the turns that were undone, which the client hides, and the last prompts that failed to be stored."""
    history = await service.sessions.history(caller, session.id, with_undone=True)
    return [*history.messages, *map(prompt_of, history.unheard)]


def end_turn(thread: OpenCodeThread, ending: Ending, now: int) -> Json | None:
    """Return the error with which the turn ended, if it did."""
    if isinstance(ending, RunCompleted):
        content = ending.reply.content
        finish = _FINISHES.get(ending.reply.stop_reason, "stop")
        thread.end(now, finish=finish, structured=None if isinstance(content, str) else content)
        return None
    error = views.error_view(ending.error) if isinstance(ending, RunFailed) else views.ABORTED
    thread.end(now, error)
    return error


async def load(service: PoolService, caller: Caller, session: Session, directory: str) -> list[OpenCodeMessage]:
    """All of a session's messages, with what a run in progress has streamed so far."""
    if session.parent_id is None:
        runs = (await service.runs.recent(caller, session_id=session.id, limit=MAX_RUNS)).items
    else:
        runs = [await service.runs.get(caller, session.metadata["run_id"])]
    events = [event for run in runs if run.status == "running" for event in await service.runs.bus.so_far(run.id)]
    messages = await transcript(service, caller, session)
    children = [
        _Child(child, [] if child.metadata.get("call_id") else await service.sessions.messages(caller, child.id))
        for child in (await service.sessions.lineage(caller, session.id)).children
    ]
    telling = _Telling(session, session.cwd or directory, {run.id: run for run in runs}, children)
    return await asyncio.to_thread(telling.tell, messages, events)


@dataclass(frozen=True, slots=True)
class _Child:
    session: Session
    messages: list[Message]
    """A member's. A subagent's outcome is the result of the call to it."""


class _Telling:
    def __init__(self, session: Session, directory: str, runs: dict[str, Run], children: list[_Child]) -> None:
        self._session = session
        self._runs = runs
        self._thread = OpenCodeThread(session.id, directory, [])
        self._members: dict[str | None, list[_Child]] = {}
        self._subagents: dict[str, Session] = {}
        for child in children:
            if call_id := child.session.metadata.get("call_id"):
                self._subagents[call_id] = child.session
            elif child.messages:
                self._members.setdefault(child.messages[0].run_id, []).append(child)

    def tell(self, messages: list[Message], events: list[Event]) -> list[OpenCodeMessage]:
        for turn in _turns(messages):
            self._tell_turn(turn)
        over = {message.id for message in messages} | {e.message_id for e in events if isinstance(e, MessageRetracted)}
        for event in events:
            if (
                isinstance(event, TextDelta | ReasoningDelta)
                and event.session_id == self._session.id
                and event.message_id not in over
            ):
                self._thread.apply(
                    event, milliseconds(messages[-1].created_at if messages else self._session.updated_at)
                )
        self._thread.pause()
        return list(self._thread.entries.values())

    def _tell_turn(self, turn: list[Message]) -> None:
        run = self._runs.get(turn[0].run_id or "")
        own = run if self._session.parent_id is None else None
        writer = next((message.node for message in turn if message.node), self._session.node or "")
        self._thread.begin(own.node if own else writer, model_of(own) if own else None)
        members = self._members.pop(turn[0].run_id, [])
        for message in turn:
            while members and message.node and views.renamed(members[0].session.id, "msg") < message.id:
                self._tell_member(members.pop(0), run)
            self._tell_message(message)
        for member in members:
            self._tell_member(member, run)
        last = milliseconds(turn[-1].created_at)
        if turn[0].run_id is None:  # forked, or added without a run
            if turn[-1].role != "user":
                self._thread.end(last, {"failed": _NO_ANSWER, "cancelled": views.ABORTED}.get(turn[-1].status))
        elif own:
            if own.ending and own.ended_at:
                end_turn(self._thread, own.ending, milliseconds(own.ended_at))
        elif _is_over(turn, run):
            self._thread.end(last, _error_of(turn, run))

    def _tell_message(self, message: Message) -> None:
        stored = milliseconds(message.created_at)
        if message.role == "user":
            return self._thread.add_prompt(message)
        if message.role == "assistant" and message.node is None:  # a client brought it, under an id of its own
            self._thread.add_answer(message.id, stored)
        for event in replay(self._session.id, [message]):
            self._thread.apply(event, stored)
        for call in message.calls:
            if subagent := self._subagents.get(call.id):
                self._thread.add_child(subagent, "")
        return None

    def _tell_member(self, member: _Child, run: Run | None) -> None:
        self._thread.add_child(member.session, member.messages[0].text)
        if _is_over(member.messages, run):
            last = member.messages[-1]
            self._thread.end_member(
                member.session.id, last.text, _error_of(member.messages, run), milliseconds(last.created_at)
            )


def _turns(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """Each run's messages. Where there was no run, each prompt begins a turn."""
    for run_id, group in groupby(messages, lambda message: message.run_id):
        turn: list[Message] = []
        for message in group:
            if turn and run_id is None and message.role == "user":
                yield turn
                turn = []
            turn.append(message)
        yield turn


def _has_answered(turn: Sequence[Message]) -> bool:
    return turn[-1].role == "assistant" and turn[-1].status == "complete" and not turn[-1].calls


def _is_over(turn: Sequence[Message], run: Run | None) -> bool:
    return _has_answered(turn) or turn[-1].status != "complete" or bool(run and run.ended_at)


def _error_of(turn: Sequence[Message], run: Run | None) -> Json | None:
    """How a member's or subagent's turn ended. Only the run as a whole keeps the reason for a failure."""
    if _has_answered(turn):
        return None
    if run and run.error:
        return views.error_view(run.error)
    return views.ABORTED if run and run.status == "cancelled" else _NO_ANSWER
