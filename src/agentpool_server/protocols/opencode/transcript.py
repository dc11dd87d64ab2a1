"""A session's messages in OpenCode's format, built from live events or from the stored history.

Both go through `OpenCodeTranscript`, and every id and `time.created` is derived from the pool's ids. A client that
merges history with the live stream therefore sees each message once.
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

from agentpool import events as ev
from agentpool.ids import timestamp_of
from agentpool.interrupts import Interrupt
from agentpool.messages import File, Message, Text, ToolResult, Usage, in_turn_order
from agentpool.records import Run, Session
from agentpool.requests import Caller
from agentpool.service import PoolService
from agentpool_server.protocols.opencode import views
from agentpool_server.protocols.opencode.views import Json, OpenCodeEvent, OpenCodeToolCall, milliseconds
from agentpool_server.shared.files import file_url, with_links
from agentpool_server.shared.inputs import data_url
from agentpool_server.shared.text_approvals import are_for_others, waiting_notice

MAX_RUNS = 10_000
_UNFINISHED_CALL = "The turn ended before this call had a result."
_NO_ANSWER: Json = {"name": "UnknownError", "data": {"message": "The agent stopped before it had answered."}}
_FINISH_REASONS = {"max_tokens": "length", "refusal": "content-filter"}


class _Slot(IntEnum):
    """The order of a message's parts. It is part of their ids, because OpenCode sorts parts by id."""

    START = 0
    REASONING = 1
    TEXT = 2
    TOOL = 3
    FINISH = 4


@dataclass(slots=True)
class OpenCodeMessage:
    """A message with its parts. `info` and the parts are replaced, never mutated, as unsent events refer to them."""

    info: Json
    parts: dict[str, Json] = field(default_factory=dict[str, Json])

    def view(self) -> Json:
        return {"info": self.info, "parts": [part for _, part in sorted(self.parts.items())]}


class OpenCodeTranscript:
    """Builds one session's messages, and appends an OpenCode event to `outgoing` for each change. It does no I/O."""

    def __init__(self, session_id: str, directory: str, outgoing: list[OpenCodeEvent]) -> None:
        self.session_id = session_id
        self.entries: dict[str, OpenCodeMessage] = {}
        self._directory = directory
        self._outgoing = outgoing
        self.agent, self._model = "", views.OWN_MODEL
        self._prompt: OpenCodeMessage | None = None
        self._answers: list[OpenCodeMessage] = []
        self._open: OpenCodeMessage | None = None
        """The answer that is being streamed, or whose tool calls are running."""
        self._drafts: defaultdict[str, list[str]] = defaultdict(list)
        self._calls: dict[str, OpenCodeToolCall] = {}

    def begin_turn(self, agent: str, model: str | None) -> None:
        self.agent, self._model, self._answers, self._open = agent, model or views.OWN_MODEL, [], None

    def add_prompt(self, message: Message) -> None:
        model = {"providerID": views.PROVIDER, "modelID": self._model}
        entry = self._add_message(message.id, views.milliseconds(message.created_at), role="user", model=model)
        for index, part in enumerate(message.parts):
            if isinstance(part, Text):
                self._put_part(entry, f"{index:04}", type="text", text=part.text)
            elif isinstance(part, File):
                url = file_url(part) if part.data is None else part.url or data_url(part)
                file = views.without_none(mime=part.media_type, url=url, filename=part.name)
                self._put_part(entry, f"{index:04}", type="file", **file)
        self._prompt = entry

    def add_answer(self, message_id: str, created: int) -> OpenCodeMessage:
        self._complete_open_answer(created)
        entry = self._open = self._new_answer(message_id, created)
        self._put_part(entry, _Slot.START, type="step-start")
        return entry

    def apply(self, event: ev.Event, now: int) -> None:
        match event:
            case ev.TextDelta():
                self._add_delta(event, _Slot.TEXT, now)
            case ev.ReasoningDelta():
                self._add_delta(event, _Slot.REASONING, now)
            case ev.MessageFinished():
                entry = self._find_or_add_answer(event.message_id)
                self._flush_parts(entry, now)
                usage = views.usage_view(event.usage or Usage())
                self._update_info(entry, **views.without_none(modelID=event.model), **usage)
            case ev.SpeakerChanged():
                self.agent = event.node
            case ev.MessageRetracted():
                self._retract(event.message_id)
            case ev.ToolCallStarted():
                self._find_or_add_answer(event.message_id)
                self._start_call(OpenCodeToolCall.from_event(event, now))
            case ev.ToolCallFinished() if call := self._calls.get(event.result.call_id):
                self._put_call(call, call.finished(event.result, now, self._directory))
            case _:
                pass

    def add_child(self, child: Session, prompt: str) -> None:
        """Link a subagent to the call that started it. A team member has no call, so it gets a synthetic message."""
        if call_id := child.metadata.get("call_id"):
            if call := self._calls.get(call_id):
                self._start_call(replace(call, child=child.id))
            return
        created = timestamp_of(child.id)
        self._complete_open_answer(created)
        entry = self._new_answer(views.with_prefix(child.id, "msg"), created)
        task = OpenCodeToolCall.task(child.id, entry.info["id"], child.node or "", prompt, created)
        self._start_call(replace(task, child=child.id))

    def end_member(self, child_id: str, answer: str, error: Json | None, now: int) -> None:
        if call := self._calls.get(child_id):
            text = error["data"]["message"] if error else answer
            result = ToolResult(child_id, call.name, text, "failed" if error else "success")
            self._put_call(call, call.finished(result, now, self._directory))
            self._complete(self.entries[call.message_id], now, "tool-calls")

    @property
    def last_text(self) -> str:
        parts = self._answers[-1].parts.values() if self._answers else ()
        return "".join(part["text"] for part in parts if part["type"] == "text")

    def flush_drafts(self) -> None:
        """Store the text streamed so far in `entries`, without ending its parts."""
        if self._open:
            self._flush_parts(self._open, None)

    def pause(self, interrupts: Sequence[Interrupt]) -> None:
        """Say whom the turn waits for. Its answers count as complete, or the UI would show later prompts as queued."""
        asked_at = milliseconds(interrupts[0].created_at)
        entry = self._open or self._new_answer(views.with_prefix(interrupts[0].wait_id, "msg"), asked_at)
        time = {"start": asked_at, "end": asked_at}
        self._put_part(entry, f"{_Slot.TOOL}notice", type="text", text=waiting_notice(interrupts), time=time)
        for answer in self._answers:
            if "completed" not in answer.info["time"]:
                self._update_info(answer, time={**answer.info["time"], "completed": asked_at}, finish="tool-calls")

    def add_links(self, files: Sequence[File], now: int) -> None:
        """Link to the answer's files. OpenCode shows file parts only in a user's message."""
        if self._answers:
            time = {"start": self._answers[-1].info["time"]["created"], "end": now}
            self._put_part(self._answers[-1], f"{_Slot.TEXT}files", type="text", text=with_links("", files), time=time)

    def end(self, now: int, error: Json | None = None, finish: str = "stop", structured: Any = None) -> None:
        """End the turn and record its outcome on the last answer. A turn without an answer gets an empty one."""
        if not self._answers and self._prompt:
            self._new_answer(f"{self._prompt.info['id']}_end", self._prompt.info["time"]["created"])
        for entry in self._answers[:-1]:
            if "completed" not in entry.info["time"] or _running_calls(entry):
                self._complete(entry, now, "tool-calls")
        if self._answers:
            outcome = views.without_none(error=error, structured=structured)
            self._complete(self._answers[-1], now, "error" if error else finish, **outcome)
        self._open, self._answers = None, []

    def _add_delta(self, event: ev.TextDelta | ev.ReasoningDelta, slot: _Slot, now: int) -> None:
        entry = self._find_or_add_answer(event.message_id)
        part_id = _part_id(entry, slot)
        if part_id not in entry.parts:
            self._flush_parts(entry, now, only=_Slot.REASONING)
            self._put_part(entry, slot, type=slot.name.lower(), text="", time={"start": entry.info["time"]["created"]})
        self._drafts[part_id].append(event.text)
        if self._outgoing and (last := self._outgoing[-1][1]).get("partID") == part_id:
            last["delta"] += event.text
            return
        ids = {"sessionID": self.session_id, "messageID": entry.info["id"], "partID": part_id}
        self._outgoing.append(("message.part.delta", {**ids, "field": "text", "delta": event.text}))

    def _flush_parts(self, entry: OpenCodeMessage, now: int | None, only: _Slot | None = None) -> None:
        """Resend the streamed parts with their full text. If `now` is None, they get no end time."""
        for slot in [only] if only else (_Slot.REASONING, _Slot.TEXT):
            if pieces := self._drafts.pop(part_id := _part_id(entry, slot), None):
                part = entry.parts[part_id]
                time = views.without_none(start=part["time"]["start"], end=now)
                self._put_part(entry, slot, type=part["type"], text=part["text"] + "".join(pieces), time=time)

    def _complete_open_answer(self, now: int) -> None:
        if entry := self._open:
            calls = any(part["type"] == "tool" for part in entry.parts.values())
            self._complete(entry, now, "tool-calls" if calls else "stop")

    def _complete(self, entry: OpenCodeMessage, now: int, finish: str, **outcome: Any) -> None:
        self._flush_parts(entry, now)
        for call in [self._calls[call_id] for call_id in _running_calls(entry)]:
            self._put_call(call, call.failed(_UNFINISHED_CALL, now))
        if entry is self._open:
            self._open = None
            usage = {name: entry.info[name] for name in ("cost", "tokens")}
            self._put_part(entry, _Slot.FINISH, type="step-finish", reason=finish, **usage)
        self._update_info(entry, time={**entry.info["time"], "completed": now}, finish=finish, **outcome)

    def _retract(self, message_id: str) -> None:
        if entry := self.entries.pop(message_id, None):
            self._answers = [answer for answer in self._answers if answer is not entry]
            self._open = None if entry is self._open else self._open
            self._outgoing.append(("message.removed", {"sessionID": self.session_id, "messageID": message_id}))

    def _start_call(self, call: OpenCodeToolCall) -> None:
        self._calls[call.id] = call
        self._put_call(call, call.running())

    def _put_call(self, call: OpenCodeToolCall, state: Json) -> None:
        if entry := self.entries.get(views.message_id(call.message_id)):
            self._put_part(entry, f"{_Slot.TOOL}{call.id}", type="tool", callID=call.id, tool=call.name, state=state)

    def _find_or_add_answer(self, pool_id: str) -> OpenCodeMessage:
        entry = self.entries.get(pool_id) or self.entries.get(views.message_id(pool_id))
        return entry or self.add_answer(pool_id, timestamp_of(pool_id))

    def _new_answer(self, pool_id: str, created: int) -> OpenCodeMessage:
        entry = self._add_message(
            pool_id,
            created,
            role="assistant",
            parentID=self._prompt.info["id"] if self._prompt else views.with_prefix(self.session_id, "msg"),
            providerID=views.PROVIDER,
            modelID=self._model,
            mode=self.agent,
            path={"cwd": self._directory, "root": self._directory},
            **views.usage_view(Usage()),
        )
        self._answers.append(entry)
        return entry

    def _add_message(self, pool_id: str, created: int, **fields: Any) -> OpenCodeMessage:
        shown_id = views.message_id(pool_id)
        entry = self.entries[shown_id] = OpenCodeMessage({"id": shown_id, "sessionID": self.session_id})
        self._update_info(entry, agent=self.agent, time={"created": created}, **fields)
        return entry

    def _update_info(self, entry: OpenCodeMessage, **fields: Any) -> None:
        entry.info = {**entry.info, **fields}
        self._outgoing.append(("message.updated", {"sessionID": self.session_id, "info": entry.info}))

    def _put_part(self, entry: OpenCodeMessage, slot: _Slot | str, **fields: Any) -> None:
        part = {"id": _part_id(entry, slot), "sessionID": self.session_id, "messageID": entry.info["id"], **fields}
        entry.parts[part["id"]] = part
        sent = {"sessionID": self.session_id, "part": part, "time": entry.info["time"]["created"]}
        self._outgoing.append(("message.part.updated", sent))


def _running_calls(entry: OpenCodeMessage) -> list[str]:
    calls = (part for part in entry.parts.values() if part["type"] == "tool")
    return [part["callID"] for part in calls if part["state"]["status"] == "running"]


def _part_id(entry: OpenCodeMessage, slot: _Slot | str) -> str:
    return f"prt{entry.info['id'][3:]}_{slot}"


def run_model(run: Run) -> str | None:
    return run.metadata.get("opencode", {}).get("model")


def placeholder_prompt(run: Run) -> Message:
    """Rebuild the prompt of a run whose input is not in the stored transcript."""
    message = replace(Message.user(run.prompt), run_id=run.id)
    if not (sent := run.metadata.get("opencode")):
        return replace(message, id=views.with_prefix(run.id, "msg"), created_at=run.created_at)
    created = datetime.fromisoformat(sent["created_at"])
    return replace(message, id=sent["id"], created_at=created)


async def stored_messages(service: PoolService, caller: Caller, session: Session) -> list[Message]:
    """Return the stored messages, including undone turns (which the client hides) and prompts that were not stored."""
    history = await service.sessions.history(caller, session.id, with_undone=True)
    return [*history.messages, *map(placeholder_prompt, history.unrecorded_runs)]


def end_turn(transcript: OpenCodeTranscript, ending: ev.Ending, now: int) -> Json | None:
    """End a turn with a run's ending. Returns the error, if there is one."""
    if isinstance(ending, ev.RunCompleted):
        if ending.reply.files:
            transcript.add_links(ending.reply.files, now)
        content = ending.reply.content
        finish = _FINISH_REASONS.get(ending.reply.stop_reason, "stop")
        transcript.end(now, finish=finish, structured=None if isinstance(content, str) else content)
        return None
    error = views.error_view(ending.error) if isinstance(ending, ev.RunFailed) else views.ABORTED
    transcript.end(now, error)
    return error


async def load_messages(
    service: PoolService, caller: Caller, session: Session, directory: str
) -> list[OpenCodeMessage]:
    """Return all of a session's messages, including what an active run has streamed so far."""
    if session.parent_id is None:
        runs = (await service.runs.recent(caller, session_id=session.id, limit=MAX_RUNS)).items
    else:
        runs = [await service.runs.get(caller, session.metadata["run_id"])]
    running = (run for run in runs if run.status == "running")
    events = [event for run in running for event in await service.runs.bus.events_so_far(run.id)]
    messages = await stored_messages(service, caller, session)
    children = [
        _Child(child, [] if child.metadata.get("call_id") else await service.sessions.messages(caller, child.id))
        for child in (await service.sessions.lineage(caller, session.id)).children
    ]
    history = _HistoryReplay(caller, session, session.cwd or directory, {run.id: run for run in runs}, children)
    return await asyncio.to_thread(history.replay, messages, events)


@dataclass(frozen=True, slots=True)
class _Child:
    session: Session
    messages: list[Message]
    """A team member's messages. Empty for a subagent, whose outcome is the result of its tool call."""


class _HistoryReplay:
    """Replays stored messages through an `OpenCodeTranscript`."""

    def __init__(
        self, caller: Caller, session: Session, directory: str, runs: dict[str, Run], children: list[_Child]
    ) -> None:
        self._caller = caller
        self._session = session
        self._runs = runs
        self._transcript = OpenCodeTranscript(session.id, directory, [])
        self._members: dict[str | None, list[_Child]] = {}
        self._subagents: dict[str, Session] = {}
        for child in children:
            if call_id := child.session.metadata.get("call_id"):
                self._subagents[call_id] = child.session
            elif child.messages:
                self._members.setdefault(child.messages[0].run_id, []).append(child)

    def replay(self, messages: list[Message], events: list[ev.Event]) -> list[OpenCodeMessage]:
        running = next((run.id for run in self._runs.values() if run.status == "running"), None)
        ordered = in_turn_order(messages, running)
        for turn in _turns(ordered):
            self._replay_turn(turn)
        retracted = {event.message_id for event in events if isinstance(event, ev.MessageRetracted)}
        finished_ids = retracted | {message.id for message in messages}
        now = milliseconds(messages[-1].created_at if messages else self._session.updated_at)
        deltas = (event for event in events if isinstance(event, ev.TextDelta | ev.ReasoningDelta))
        for delta in deltas:
            if delta.session_id == self._session.id and delta.message_id not in finished_ids:
                self._transcript.apply(delta, now)
        self._transcript.flush_drafts()
        entries = list(self._transcript.entries.values())
        return entries if ordered == messages else sorted(entries, key=lambda entry: entry.info["time"]["created"])

    def _replay_turn(self, turn: list[Message]) -> None:
        run = self._runs.get(turn[0].run_id or "")
        own_run = run if self._session.parent_id is None else None
        author = next((message.node for message in turn if message.node), self._session.node or "")
        self._transcript.begin_turn(own_run.node if own_run else author, run_model(own_run) if own_run else None)
        members = self._members.pop(turn[0].run_id, [])
        for message in turn:
            while members and message.node and views.with_prefix(members[0].session.id, "msg") < message.id:
                self._replay_member(members.pop(0), run)
            self._replay_message(message)
        for member in members:
            self._replay_member(member, run)
        last = milliseconds(turn[-1].created_at)
        if turn[0].run_id is None:  # forked, or added without a run
            if turn[-1].role != "user":
                self._transcript.end(last, {"failed": _NO_ANSWER, "cancelled": views.ABORTED}.get(turn[-1].status))
        elif own_run:
            if own_run.ending and own_run.ended_at:
                end_turn(self._transcript, own_run.ending, milliseconds(own_run.ended_at))
            elif are_for_others(own_run.interrupts, self._caller):
                self._transcript.pause(own_run.interrupts)
        elif _is_over(turn, run):
            self._transcript.end(last, _error_of(turn, run))

    def _replay_message(self, message: Message) -> None:
        stored = milliseconds(message.created_at)
        if message.role == "user":
            return self._transcript.add_prompt(message)
        if message.role == "assistant" and message.node is None:  # supplied by a client, with the client's id
            self._transcript.add_answer(message.id, stored)
        if message.node:
            self._transcript.agent = message.node
        for event in ev.replay(self._session.id, [message]):
            self._transcript.apply(event, stored)
        for call in message.calls:
            if subagent := self._subagents.get(call.id):
                self._transcript.add_child(subagent, "")
        return None

    def _replay_member(self, member: _Child, run: Run | None) -> None:
        self._transcript.add_child(member.session, member.messages[0].text)
        if _is_over(member.messages, run):
            last, error = member.messages[-1], _error_of(member.messages, run)
            self._transcript.end_member(member.session.id, last.text, error, milliseconds(last.created_at))


def _turns(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """Group messages by run. Among messages without a run, each prompt starts a turn."""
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
    """Return the error of a member's or subagent's turn. Only the whole run records the cause of a failure."""
    if _has_answered(turn):
        return None
    if run and run.error:
        return views.error_view(run.error)
    return views.ABORTED if run and run.status == "cancelled" else _NO_ANSWER
