"""UI messages: the parts that a stream and a loaded history share, and a session's transcript for a page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from agentpool.interrupts import Interrupt
from agentpool.messages import File, Message, Reasoning, Text, ToolCall, ToolResult, as_json, as_text
from agentpool.records import Run
from agentpool.requests import Caller
from agentpool.service import PoolService
from agentpool_server.shared.files import MAX_INLINE_SIZE, file_url
from agentpool_server.shared.inputs import data_url, guess_media_type
from agentpool_server.shared.text_approvals import describe_interrupt, next_to_ask, split_by_answerer, waiting_notice

Fields = dict[str, Any]

UNFINISHED_CALL = "The run ended before this call had a result."


def split_wait(interrupts: Sequence[Interrupt], caller: Caller) -> tuple[list[Interrupt], str]:
    """The approvals to ask the caller for, and text about the rest: whom they wait for, or a question to answer."""
    own, others = split_by_answerer(interrupts, caller)
    asked, texts = next_to_ask(own), [waiting_notice(others)] if others else []
    if asked and asked[0].takes_reply:
        return [], "\n\n".join([*texts, describe_interrupt(asked[0])])
    return asked, "\n\n".join(texts)


def call_fields(call_id: str, name: str, arguments: Fields, *, is_clients: bool = False) -> Fields:
    """`providerExecuted` keeps the SDK from passing one of the agent's own calls to `onToolCall`."""
    return {"toolCallId": call_id, "toolName": name, "input": arguments, "providerExecuted": not is_clients}


def asked_call_fields(approval: Interrupt) -> Fields:
    call = call_fields(approval.call_id or approval.id, approval.tool or approval.kind, approval.arguments)
    return {**call, "title": approval.message}


def file_part(file: File) -> Fields:
    return {
        "type": "file",
        "mediaType": file.media_type,
        "url": file_url(file) if file.data is None else data_url(file),
    }


def source_parts(result: ToolResult, shown: set[str]) -> Iterator[Fields]:
    """A part for each place that a search cites, unless it is among those `shown`, to which it is added."""
    for passage in result.sources:
        if passage.citation not in shown:
            shown.add(passage.citation)
            yield {
                "type": "source-document",
                "sourceId": passage.citation,
                "mediaType": guess_media_type(passage.source),
                "title": passage.citation,
                "filename": passage.source,
                "providerMetadata": {"agentpool": {"text": passage.text, "base": passage.base, "page": passage.page}},
            }


_STEP_START: Fields = {"type": "step-start"}


async def load_messages(service: PoolService, caller: Caller, chat_id: str) -> list[Fields]:
    """The chat, without the reply that is being written, which the stream replays whole. Raises `NotFound`."""
    session = await service.sessions.get(caller, chat_id)
    # The runs are read first, so that the transcript has the call of every approval.
    latest = (await service.runs.recent(caller, session_id=session.id, limit=1)).items
    unfinished = await service.runs.unfinished(caller, session.id)
    history = await service.sessions.history(caller, session.id)
    stored_runs = {message.run_id for message in history.messages}
    unstored = [run for run in (*history.unrecorded_runs, *unfinished) if run.id not in stored_runs]
    prompts = [Message("user", (Text(r.prompt),), f"{r.id}-prompt", r.id) for r in unstored if r.prompt]
    stored = await service.files.messages_with_data(session.id, history.messages, MAX_INLINE_SIZE)
    writer = UiHistoryWriter([*stored, *prompts], [*latest, *unfinished], caller)
    for run_id, failure in history.failures.items():
        if reply := writer.reply_of(run_id):
            reply["metadata"]["error"] = as_json(failure)
    return writer.messages


class UiHistoryWriter:
    """Joins the consecutive responses of a run into one message, with a step for each, as its stream did."""

    def __init__(self, transcript: Sequence[Message], runs: Sequence[Run], caller: Caller) -> None:
        """`runs` are the unfinished runs and the latest one."""
        self.messages: list[Fields] = []
        self._last_of_run: dict[str | None, Fields] = {}
        self._named_runs: set[str | None] = {None}
        self._sources: set[str] = set()
        self._results = {result.call_id: result for message in transcript for result in message.results}
        self._client_calls = {result.call_id for m in transcript if m.node is None for result in m.results}
        self._client_calls.update(call.id for run in runs if run.reply for call in run.reply.client_calls)
        self._waits = {run.id: split_wait(run.interrupts, caller) for run in runs if run.status == "waiting"}
        active = {run.id for run in runs if run.status in ("queued", "running")}
        for message in transcript:
            if message.role == "user":
                self._add_prompt(message)
            elif message.role == "assistant" and message.run_id not in active:
                self._add_response(message)
        for run_id, (approvals, text) in self._waits.items():
            if reply := self.reply_of(run_id):
                reply["parts"] += [_STEP_START, *map(_approval_part, approvals), *([_text_part(text)] if text else [])]

    def reply_of(self, run_id: str) -> Fields | None:
        """The run's last message, which is added if the run has only a prompt. None if the run is not shown."""
        last = self._last_of_run.get(run_id)
        if last is None or last["role"] == "assistant":
            return last
        reply = self._new_reply(run_id, f"{last['id']}-reply")
        self.messages.insert(self.messages.index(last) + 1, reply)
        return reply

    def _new_reply(self, run_id: str | None, other_id: str) -> Fields:
        """A run's first reply has the run's id, as in its stream."""
        message_id = other_id if run_id in self._named_runs else run_id
        self._named_runs.add(run_id)
        reply: Fields = {"id": message_id, "role": "assistant", "metadata": {"runId": run_id}, "parts": []}
        self._last_of_run[run_id] = reply
        return reply

    def _add_prompt(self, message: Message) -> None:
        self._last_of_run[message.run_id] = shown = {"id": message.id, "role": "user", "parts": [*self._parts(message)]}
        self.messages.append(shown)

    def _add_response(self, message: Message) -> None:
        reply = self._last_of_run.get(message.run_id)
        if reply is None or reply is not self.messages[-1] or reply["role"] == "user":
            self.messages.append(reply := self._new_reply(message.run_id, message.id))
            self._sources.clear()
        reply["metadata"]["agent"] = message.node
        reply["parts"] += [_STEP_START, *self._parts(message)]

    def _parts(self, message: Message) -> Iterator[Fields]:
        for part in message.parts:
            match part:
                case Text() | Reasoning() if part.text:
                    yield {"type": part.type, "text": part.text}
                case File():
                    yield file_part(part) | ({"filename": part.name} if part.name else {})
                case ToolCall():
                    yield from self._call_parts(part, message.run_id or "")
                case _:
                    pass

    def _call_parts(self, call: ToolCall, run_id: str) -> Iterator[Fields]:
        is_clients = call.id in self._client_calls
        part = {"type": "dynamic-tool", **call_fields(call.id, call.name, call.arguments, is_clients=is_clients)}
        if result := self._results.get(call.id):
            yield part | _outcome_fields(result)
            yield from source_parts(result, self._sources)
        elif not (is_clients or run_id in self._waits):
            yield part | {"state": "output-error", "errorText": UNFINISHED_CALL}
        elif is_clients or all(approval.call_id != call.id for approval in self._waits[run_id][0]):
            yield part | {"state": "input-available"}


def _outcome_fields(result: ToolResult) -> Fields:
    if result.outcome == "success":
        return {"state": "output-available", "output": as_json(result.content)}
    return {"state": "output-error", "errorText": as_text(result.content)}


def _approval_part(approval: Interrupt) -> Fields:
    request = {"id": approval.id} | ({"requestReason": approval.reason} if approval.reason else {})
    return {"type": "dynamic-tool", **asked_call_fields(approval), "state": "approval-requested", "approval": request}


def _text_part(text: str) -> Fields:
    return {"type": "text", "text": text}
