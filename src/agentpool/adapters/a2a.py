"""The client for remote agents that speak A2A. A turn is one remote task, and a session is one remote context."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from typing import Any

import httpx2
from a2a import client as sdk
from a2a import types as wire
from a2a.client.card_resolver import parse_agent_card
from a2a.types import Part, TaskState
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from a2a.utils.errors import A2AError, InvalidParamsError, TaskNotFoundError
from google.protobuf.json_format import Error as ProtobufError
from google.protobuf.json_format import MessageToDict, MessageToJson, ParseDict
from pydantic import BaseModel, Field, ValidationError

from agentpool.a2a_parts import data_part, file_part
from agentpool.adapters.remote import (
    RemoteInterrupt,
    RemoteServer,
    drain,
    record_answers,
    record_interrupts,
    require_answers,
)
from agentpool.adapters.turns import (
    BackgroundTasks,
    NodeNote,
    UnseenMessages,
    answer_as_text,
    at_most_once,
    conversation_key,
    later_events,
)
from agentpool.errors import NotFound, RunError, Unavailable
from agentpool.events import Event
from agentpool.ids import new_id
from agentpool.interrupts import Answer
from agentpool.manifest import A2aAgentConfig
from agentpool.messages import ChatMessage, File, as_text, matches_media_type
from agentpool.nodes.node import Turn
from agentpool.nodes.turn import Suspended

logger = logging.getLogger(__name__)

_CONTEXT_NOTE = "a2a.context"
"""Holds the context's `id`, the last message `seen`, and the id of a task that is still `unfinished`."""
_TASK_KEY = "task"
_ARTIFACTS_KEY = "artifacts"

_BINDINGS = ["JSONRPC", "HTTP+JSON"]
_SDK_ERRORS = A2AError, ProtobufError, ValueError
_IN_PROGRESS = TaskState.TASK_STATE_UNSPECIFIED, TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING
_PAUSED = TaskState.TASK_STATE_INPUT_REQUIRED, TaskState.TASK_STATE_AUTH_REQUIRED
_CANCEL_TIMEOUT = 5
_MAX_POLL_INTERVAL = 2

_Updates = AsyncIterator[wire.StreamResponse]


class A2aClient:
    """Runs turns as tasks of one remote agent, and cancels a task whose run has ended."""

    def __init__(self, name: str, config: A2aAgentConfig) -> None:
        self._name = name
        self._server = RemoteServer(name, config.url, config.headers, config.timeout)
        self._connection: tuple[sdk.Client, wire.AgentCard] | None = None
        self._cancellations = BackgroundTasks()
        """They run in the background, so that a run can end without waiting for the remote agent."""
        self._watchers: dict[str, asyncio.Task[None]] = {}
        """By `conversation_key`: watches the run of a task that waits for an answer."""

    async def respond(self, turn: Turn) -> ChatMessage[Any]:
        task = A2aTaskReader(turn)
        if watcher := self._watchers.pop(key := conversation_key(turn), None):
            watcher.cancel()
        try:
            async with at_most_once(turn):
                with self._server.translating_errors(*_SDK_ERRORS):
                    return await self._run_task(turn, task)
        except Suspended:
            watching = self._cancel_when_run_ends(key, NodeNote.of(turn, _CONTEXT_NOTE), task.id, later_events(turn))
            self._watchers[key] = asyncio.create_task(watching)
            raise
        except (RunError, asyncio.CancelledError) as error:
            if isinstance(error, RunError) and not task.has_ended:
                self._connection = None  # the agent may come back with another card
            if task.id and not task.has_ended:
                self._cancellations.spawn(self._cancel(task.id))
            raise

    async def aclose(self) -> None:
        for watcher in (watchers := list(self._watchers.values())):
            watcher.cancel()
        await asyncio.gather(*watchers, return_exceptions=True)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CANCEL_TIMEOUT):
                await asyncio.gather(*self._cancellations)
        await self._server.http.aclose()

    async def _run_task(self, turn: Turn, task: A2aTaskReader) -> ChatMessage[Any]:
        if not task.id:
            await self._start_task(turn, task)
        while not task.has_ended and (answered := require_answers(turn)):
            record_answers(turn, answered)
            parts = [_answer_part(interrupt, answer) for interrupt, answer in answered]
            await self._follow(turn, task, await self._send(parts, task.context_id, task.id))
        await _mark_finished(NodeNote.of(turn, _CONTEXT_NOTE), task.id)
        detail = _text_of(task.status.message.parts)
        match task.status.state:
            case TaskState.TASK_STATE_COMPLETED:
                return task.finish()
            case TaskState.TASK_STATE_CANCELED:
                raise self._server.error("cancelled the task by itself", "cancelled", detail)
            case TaskState.TASK_STATE_REJECTED:
                raise self._server.error("rejected the task", "model_refused", detail)
            case _:
                raise self._server.error("failed", detail=detail)

    async def _start_task(self, turn: Turn, task: A2aTaskReader) -> None:
        note = NodeNote.of(turn, _CONTEXT_NOTE)
        context = await note.read()
        if context.get("unfinished"):  # its run ended while no process was watching
            await self._cancel(context["unfinished"])
        unseen = UnseenMessages.of(turn, context.get("seen"))
        _, card = await self._connect()
        updates = await self._send(_prompt_parts(turn, unseen, card), "" if unseen.needs_new_history else context["id"])
        first_update = asyncio.ensure_future(anext(updates, None))
        try:
            first = await asyncio.shield(first_update)
        except asyncio.CancelledError:
            self._cancellations.spawn(self._cancel_when_id_arrives(first_update, updates))
            raise
        except (InvalidParamsError, TaskNotFoundError):  # the context may be lost, so the next turn starts a new one
            await note.write(None)
            raise
        if first is None:
            raise self._server.truncation_error()
        is_last = task.apply(first)
        context = {"id": task.context_id, "seen": unseen.input_id, "unfinished": task.id}
        await note.write(context if task.context_id else None)
        await self._follow(turn, task, updates, is_last)
        if task.status.state == TaskState.TASK_STATE_FAILED and (turn.input.files or unseen.files):
            await note.write(None)  # a file that the agent cannot read would fail every later task of this context

    async def _follow(self, turn: Turn, task: A2aTaskReader, updates: _Updates, done: bool = False) -> None:
        """Apply updates until the task ends, or until it needs input, and then record its interrupts."""
        while not done and (update := await anext(updates, None)) is not None:
            done = task.apply(update)
        await drain(updates)
        status = task.status
        if status.state in _IN_PROGRESS:
            raise self._server.truncation_error()
        if status.state == TaskState.TASK_STATE_AUTH_REQUIRED:
            problem = "needs credentials that its `headers` do not give"
            raise self._server.error(problem, "model_refused", _text_of(status.message.parts))
        if status.state == TaskState.TASK_STATE_INPUT_REQUIRED:
            task.save()
            record_interrupts(turn, _read_interrupts(status.message.parts, self._name))
            task.status = wire.TaskStatus()

    async def _send(self, parts: list[Part], context_id: str, task_id: str = "") -> _Updates:
        client, card = await self._connect()
        message = wire.Message(
            message_id=new_id("msg"), role=wire.Role.ROLE_USER, parts=parts, context_id=context_id, task_id=task_id
        )
        request = wire.SendMessageRequest(message=message)
        if card.capabilities.streaming:
            return client.send_message(request)
        request.configuration.return_immediately = not task_id  # a cancellation needs the task's id
        return self._poll(client, request)

    async def _poll(self, client: sdk.Client, request: wire.SendMessageRequest) -> _Updates:
        [update] = [update async for update in client.send_message(request)]
        yield update
        task, interval, unchanged_for = update.task, 0.05, 0.0
        while task.id and task.status.state in _IN_PROGRESS:
            if unchanged_for >= self._server.timeout:
                raise self._server.timeout_error()
            await asyncio.sleep(interval)
            previous, task = task, await client.get_task(wire.GetTaskRequest(id=task.id))
            unchanged_for = unchanged_for + interval if task == previous else 0
            interval = min(interval * 1.5, _MAX_POLL_INTERVAL)
            yield wire.StreamResponse(task=task)

    async def _connect(self) -> tuple[sdk.Client, wire.AgentCard]:
        if self._connection:
            return self._connection
        base_url = url = self._server.url
        if not url.path.endswith(".json"):
            url = url.copy_with(path=url.path.rstrip("/") + AGENT_CARD_WELL_KNOWN_PATH)
        response = await self._server.http.get(url)
        if response.status_code == 404:
            raise self._server.error(f"has no agent card at {url.path}. Check its `url`", "misconfigured")
        try:
            card = parse_agent_card(response.raise_for_status().json())
        except (ValueError, ProtobufError):
            raise self._server.error(f"has something other than an agent card at {url.path}") from None
        usable = [interface for interface in card.supported_interfaces if interface.protocol_binding in _BINDINGS]
        if not usable:
            raise self._server.error("offers neither JSON-RPC nor HTTP+JSON in its card", "misconfigured")
        for interface in usable:  # only the manifest decides which host gets the prompts and the headers
            interface.url = str(base_url.copy_with(raw_path=httpx2.URL(interface.url).raw_path))
        config = sdk.ClientConfig(httpx_client=self._server.http, supported_protocol_bindings=_BINDINGS)
        self._connection = sdk.ClientFactory(config).create(card), card
        return self._connection

    async def _cancel(self, task_id: str) -> None:
        try:
            async with asyncio.timeout(_CANCEL_TIMEOUT):
                client, _ = await self._connect()
                await client.cancel_task(wire.CancelTaskRequest(id=task_id))
        except (*_SDK_ERRORS, httpx2.HTTPError, RunError, TimeoutError) as error:  # usually the task has already ended
            logger.info("%s did not cancel its task %r: %s", self._name, task_id, type(error).__name__)

    async def _cancel_when_id_arrives(
        self, first_update: asyncio.Future[wire.StreamResponse | None], updates: _Updates
    ) -> None:
        with suppress(*_SDK_ERRORS, httpx2.HTTPError):
            if (first := await first_update) and (task_id := first.task.id or first.status_update.task_id):
                await self._cancel(task_id)
            await drain(updates)

    async def _cancel_when_run_ends(self, key: str, note: NodeNote, task_id: str, events: AsyncIterator[Event]) -> None:
        with suppress(Unavailable):  # this server is shutting down, and the run may outlive it
            with suppress(NotFound):  # the session was deleted
                async for _ in events:
                    pass
            if (await note.read()).get("unfinished", task_id) == task_id:  # otherwise another process finished it
                await asyncio.shield(self._cancellations.spawn(self._cancel(task_id)))
                await _mark_finished(note, task_id)
        del self._watchers[key]


async def _mark_finished(note: NodeNote, task_id: str) -> None:
    await note.update(lambda old: {**old, "unfinished": None} if old and old["unfinished"] == task_id else old)


class A2aTaskReader:
    """Writes a remote task's updates into a turn: artifacts as the answer, and status messages as reasoning."""

    def __init__(self, turn: Turn) -> None:
        self.id: str
        self.context_id: str
        self.id, self.context_id = turn.recall(_TASK_KEY) or ("", "")
        self.status = wire.TaskStatus()
        self._turn = turn
        saved = [ParseDict(artifact, wire.Artifact()) for artifact in turn.recall(_ARTIFACTS_KEY) or ()]
        self._artifacts = {artifact.artifact_id: list(artifact.parts) for artifact in saved}
        self._streamed = [self._text()]
        """The artifacts' text that is already in the transcript."""
        self._stale = False
        """An artifact other than the last has grown. Streamed text can only grow at its end, so it must be redone."""
        self._progress: Sequence[Part] = ()

    @property
    def has_ended(self) -> bool:
        return self.status.state not in (*_IN_PROGRESS, *_PAUSED)

    def apply(self, update: wire.StreamResponse) -> bool:
        """Apply an update, and return whether it is the stream's last.

        A snapshot of a paused task never counts as the last, since it may predate the answer that was just sent.
        """
        match update.WhichOneof("payload"):
            case "artifact_update":
                chunk = update.artifact_update
                self._set_ids(chunk.task_id, chunk.context_id)
                self._update_artifact(chunk.artifact, chunk.append)
            case "status_update":
                self._set_ids(update.status_update.task_id, update.status_update.context_id)
                self._set_status(update.status_update.status)
                return self.status.state not in _IN_PROGRESS
            case "task":
                self._set_ids(update.task.id, update.task.context_id)
                self._artifacts.update((a.artifact_id, list(a.parts)) for a in update.task.artifacts)
                self._sync_transcript()
                self._set_status(update.task.status)
            case "message":
                self._set_ids(update.message.task_id, update.message.context_id)
                self.status = wire.TaskStatus(state=TaskState.TASK_STATE_COMPLETED, message=update.message)
            case _:
                pass
        return self.has_ended

    def save(self) -> None:
        """Journal the artifacts, since the turn may resume in another process."""
        self._sync_transcript()
        artifacts = (wire.Artifact(artifact_id=name, parts=parts) for name, parts in self._artifacts.items())
        self._turn.remember(_ARTIFACTS_KEY, list(map(MessageToDict, artifacts)))

    def finish(self) -> ChatMessage[Any]:
        """The answer of a completed task: its artifacts, or failing that its last status message."""
        final_message = self.status.message.parts
        if not self._text():
            self._artifacts = {"": list(final_message or self._progress)}
        elif final_message:
            self._turn.transcript.add_reasoning(_text_of(final_message))
        self._sync_transcript()
        parts = [part for parts in self._artifacts.values() for part in parts]
        only_data = len(parts) == 1 and parts[0].HasField("data")
        return ChatMessage(_read_data(parts[0]) if only_data else self._text(), files=_read_files(parts))

    def _set_ids(self, task_id: str, context_id: str) -> None:
        if not (self.id or self.context_id):
            self.id, self.context_id = task_id, context_id
            self._turn.remember(_TASK_KEY, (task_id, context_id))

    def _set_status(self, status: wire.TaskStatus) -> None:
        if status.state in _IN_PROGRESS and status.message.parts and status.message != self.status.message:
            self._progress = status.message.parts
            self._turn.transcript.add_reasoning(f"{_text_of(self._progress)}\n")
        self.status = status

    def _update_artifact(self, artifact: wire.Artifact, append: bool) -> None:
        name = artifact.artifact_id
        if not (append and name in self._artifacts):
            self._artifacts[name] = list(artifact.parts)
            self._sync_transcript()
            return
        parts = self._artifacts[name]
        parts += artifact.parts
        if self._stale or name != next(reversed(self._artifacts)):
            self._stale = True
        elif parts and parts[0].text:
            self._stream(_text_of(artifact.parts))
        else:
            self._sync_transcript()

    def _sync_transcript(self) -> None:
        """Stream the text that the transcript lacks, in a new message if earlier text has changed."""
        text, streamed = self._text(), "".join(self._streamed)
        if not text.startswith(streamed):
            if self._stale or not text:
                self._turn.transcript.retract()
            self._turn.transcript.finish_message()
            self._streamed, streamed = [], ""
        self._stale = False
        self._stream(text[len(streamed) :])

    def _stream(self, text: str) -> None:
        self._streamed.append(text)
        self._turn.transcript.add_text(text)

    def _text(self) -> str:
        return "\n\n".join(filter(None, map(_artifact_text, self._artifacts.values())))


class _InterruptData(BaseModel):
    id: str
    kind: str
    message: str
    tool: str | None = None
    arguments: dict[str, Any] | None = None


class _InterruptsPart(BaseModel):
    """The data part in which agentpool's own A2A server lists interrupts. A2A has no standard form for approvals."""

    interrupts: list[_InterruptData] = Field(min_length=1)


def _read_interrupts(parts: Sequence[Part], agent: str) -> list[RemoteInterrupt]:
    """The interrupts that a status message lists, or else its text as one question."""
    for part in (part for part in parts if part.HasField("data")):
        with suppress(ValidationError):
            return [
                RemoteInterrupt.question(item.id, item.message, item.arguments)
                if item.kind == "question"
                else RemoteInterrupt.approval(item.id, item.message, item.tool, item.arguments)
                for item in _InterruptsPart.model_validate(_read_data(part)).interrupts
            ]
    return [RemoteInterrupt.question(None, _text_of(parts).strip() or f"{agent} needs more input.")]


def _answer_part(interrupt: RemoteInterrupt, answer: Answer) -> Part:
    if interrupt.id is None:
        return Part(text=answer_as_text(interrupt.call, answer))
    fields = {
        "id": interrupt.id,
        "approved": answer.approved,
        "reason": answer.note,
        "arguments": interrupt.edited_arguments(answer),
        "value": answer.value if interrupt.kind == "question" else None,
    }
    return data_part({name: value for name, value in fields.items() if value is not None})


def _prompt_parts(turn: Turn, unseen: UnseenMessages, card: wire.AgentCard) -> list[Part]:
    """An earlier file of a type that the agent does not accept is only named, so that it cannot block the session."""
    accepted = [*card.default_input_modes, *(mode for skill in card.skills for mode in skill.input_modes)] or ["*"]
    content = turn.input.content
    preamble = [Part(text=text) for text in (turn.options.instructions, turn.options.context, unseen.text) if text]
    prompt = Part(text=content) if isinstance(content, str) else data_part(content)
    earlier_files = [
        file_part(file)
        if matches_media_type(file.media_type, accepted)
        else Part(text=f"[The earlier file {file.name or file.media_type} is left out: its type is not accepted.]")
        for file in unseen.files
    ]
    return [*preamble, prompt, *earlier_files, *map(file_part, turn.input.files)]


def _read_files(parts: Iterable[Part]) -> tuple[File, ...]:
    """The inline files. Those given by URL are skipped: a remote agent must not choose what this server fetches."""
    return tuple(
        File(part.media_type or "application/octet-stream", part.raw, name=part.filename or None)
        for part in parts
        if part.HasField("raw")
    )


def _read_data(part: Part) -> Any:
    return json.loads(MessageToJson(part.data), parse_float=_parse_number)


def _parse_number(text: str) -> float:
    """Restore integers, since protobuf makes a float of every number."""
    return int(number) if (number := float(text)).is_integer() and abs(number) <= 2**53 else number


def _text_of(parts: Iterable[Part]) -> str:
    """Join text parts, which are chunks of one text. Any other part is described on a line of its own."""
    return "".join(part.text if part.HasField("text") else f"\n{_describe(part)}\n" for part in parts)


def _artifact_text(parts: Sequence[Part]) -> str:
    text = _text_of(parts)
    return text.strip("\n") if parts and not parts[0].HasField("text") else text


def _describe(part: Part) -> str:
    if part.HasField("data"):
        return as_text(_read_data(part))
    return f"[{part.filename or part.media_type or 'file'}]" + (f"({part.url})" if part.url else "")
