"""Remote agents that speak A2A, as nodes.

A turn as a task of the remote agent. Each session of ours is one context of its.

A remote task, as far as its updates have told of it, written into a turn.

The parts of messages and artifacts, in both directions.
"""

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

from agentpool.a2a_parts import data_part
from agentpool.adapters.remote import (
    RemoteQuestion,
    RemoteServer,
    answers_in,
    drain,
    in_words,
    is_edit,
    pose,
    settle,
)
from agentpool.adapters.turns import BackgroundTasks, NodeNote, UnseenMessages, later_events, unrepeatable
from agentpool.errors import NotFound, RunError, Unavailable
from agentpool.events import Event
from agentpool.ids import new_id
from agentpool.interrupts import Answer
from agentpool.manifest import A2aAgentConfig
from agentpool.messages import ChatMessage, File, as_text, is_among
from agentpool.nodes.node import Suspended, Turn

logger = logging.getLogger(__name__)


class _Interrupt(BaseModel):
    id: str
    kind: str
    message: str
    tool: str | None = None
    arguments: dict[str, Any] | None = None


class _Interrupts(BaseModel):
    """A2A has no form for an approval. This is the one that our own A2A server uses."""

    interrupts: list[_Interrupt] = Field(min_length=1)


def prompt_of(turn: Turn, missed: UnseenMessages, input_modes: Sequence[str]) -> list[Part]:
    """A file from an earlier turn is only named unless the agent takes its type, so that it blocks no session."""
    content = turn.input.content
    preamble = [Part(text=text) for text in (turn.options.instructions, turn.options.context, missed.text) if text]
    prompt = Part(text=content) if isinstance(content, str) else data_part(content)
    earlier = [
        _file_part(file)
        if is_among(file.media_type, input_modes or ["*"])
        else Part(text=f"[The earlier file {file.name or file.media_type} is left out: its type is not accepted.]")
        for file in missed.files
    ]
    return [*preamble, prompt, *earlier, *map(_file_part, turn.input.files)]


def answer_of(question: RemoteQuestion, answer: Answer) -> Part:
    if question.id is None:
        return Part(text=in_words(question, answer))
    verdict = {
        "id": question.id,
        "approved": answer.approved,
        "reason": answer.note,
        "arguments": answer.arguments if is_edit(question, answer) else None,
        "value": answer.value if question.kind == "question" else None,
    }
    return data_part({name: value for name, value in verdict.items() if value is not None})


def questions_in(parts: Sequence[Part], agent: str) -> list[RemoteQuestion]:
    for part in (part for part in parts if part.HasField("data")):
        try:
            asked = _Interrupts.model_validate(data_in(part)).interrupts
        except ValidationError:
            continue
        return [
            RemoteQuestion.question(one.id, one.message, one.arguments)
            if one.kind == "question"
            else RemoteQuestion.approval(one.id, one.message, one.tool, one.arguments)
            for one in asked
        ]
    return [RemoteQuestion.question(None, text_of(parts).strip() or f"{agent} needs more input.")]


def text_of(parts: Iterable[Part]) -> str:
    """Text parts are chunks of one text. Every other part is told on a line of its own."""
    return "".join(part.text if part.HasField("text") else f"\n{_describe(part)}\n" for part in parts)


def files_in(parts: Iterable[Part]) -> tuple[File, ...]:
    """Not those given by URL: a remote must not choose what this server fetches."""
    return tuple(
        File(part.media_type or "application/octet-stream", part.raw, name=part.filename or None)
        for part in parts
        if part.HasField("raw")
    )


def data_in(part: Part) -> Any:
    return json.loads(MessageToJson(part.data), parse_float=_number)


def _number(text: str) -> float:
    """Protobuf makes a float of every number."""
    return int(number) if (number := float(text)).is_integer() and abs(number) <= 2**53 else number


def _describe(part: Part) -> str:
    if part.HasField("data"):
        return as_text(data_in(part))
    return f"[{part.filename or part.media_type or 'file'}]" + (f"({part.url})" if part.url else "")


def _file_part(file: File) -> Part:
    if file.url:
        return Part(url=file.url, media_type=file.media_type, filename=file.name)
    return Part(raw=file.data, media_type=file.media_type, filename=file.name)


_IDS = "task"
_ARTIFACTS = "artifacts"

UNDER_WAY = (TaskState.TASK_STATE_UNSPECIFIED, TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING)


class A2aTaskReader:
    """Its artifacts are the answer, and what its status says on the way is reasoning."""

    def __init__(self, turn: Turn) -> None:
        self.id: str
        self.context_id: str
        self.id, self.context_id = turn.recall(_IDS) or ("", "")
        self.status = wire.TaskStatus()
        self._turn = turn
        kept = [ParseDict(artifact, wire.Artifact()) for artifact in turn.recall(_ARTIFACTS) or ()]
        self._artifacts = {artifact.artifact_id: list(artifact.parts) for artifact in kept}
        self._said = [self._text()]
        """What the transcript has of the artifacts."""
        self._behind = False
        self._progress: Sequence[Part] = ()

    @property
    def has_ended(self) -> bool:
        paused = TaskState.TASK_STATE_INPUT_REQUIRED, TaskState.TASK_STATE_AUTH_REQUIRED
        return self.status.state not in (*UNDER_WAY, *paused)

    def apply(self, update: wire.StreamResponse) -> bool:
        """Whether this was the stream's last word. A snapshot that waits is not: it may be from before our answer."""
        match update.WhichOneof("payload"):
            case "artifact_update":
                chunk = update.artifact_update
                self._identify(chunk.task_id, chunk.context_id)
                self._write(chunk.artifact, chunk.append)
            case "status_update":
                self._identify(update.status_update.task_id, update.status_update.context_id)
                self._report(update.status_update.status)
                return self.status.state not in UNDER_WAY
            case "task":
                self._identify(update.task.id, update.task.context_id)
                self._artifacts.update((one.artifact_id, list(one.parts)) for one in update.task.artifacts)
                self._catch_up()
                self._report(update.task.status)
            case "message":
                self._identify(update.message.task_id, update.message.context_id)
                self.status = wire.TaskStatus(state=TaskState.TASK_STATE_COMPLETED, message=update.message)
            case _:
                pass
        return self.has_ended

    def pause(self) -> None:
        """Keep what the turn needs when it goes on, perhaps in another process."""
        self._catch_up()
        artifacts = (wire.Artifact(artifact_id=name, parts=parts) for name, parts in self._artifacts.items())
        self._turn.remember(_ARTIFACTS, list(map(MessageToDict, artifacts)))

    def conclude(self) -> ChatMessage[Any]:
        closing = self.status.message.parts
        if not self._text():
            self._artifacts = {"": list(closing or self._progress)}
        elif closing:
            self._turn.transcript.add_reasoning(text_of(closing))
        self._catch_up()
        parts = [part for parts in self._artifacts.values() for part in parts]
        only_data = len(parts) == 1 and parts[0].HasField("data")
        return ChatMessage(data_in(parts[0]) if only_data else self._text(), files=files_in(parts))

    def _identify(self, task_id: str, context_id: str) -> None:
        if not (self.id or self.context_id):
            self.id, self.context_id = task_id, context_id
            self._turn.remember(_IDS, (task_id, context_id))

    def _report(self, status: wire.TaskStatus) -> None:
        if status.state in UNDER_WAY and status.message.parts and status.message != self.status.message:
            self._progress = status.message.parts
            self._turn.transcript.add_reasoning(f"{text_of(self._progress)}\n")
        self.status = status

    def _write(self, artifact: wire.Artifact, append: bool) -> None:
        name = artifact.artifact_id
        if not (append and name in self._artifacts):
            self._artifacts[name] = list(artifact.parts)
            return self._catch_up()
        earlier = self._artifacts[name]
        earlier += artifact.parts
        if self._behind or name != next(reversed(self._artifacts)):  # a stream of text can only grow at its end
            self._behind = True
        elif earlier[:1] and earlier[0].text:
            self._say(text_of(artifact.parts))
        else:
            self._catch_up()
        return None

    def _catch_up(self) -> None:
        text, said = self._text(), "".join(self._said)
        if not text.startswith(said):
            if self._behind or not text:
                self._turn.transcript.retract()
            self._turn.transcript.finish_message()
            self._said, said = [], ""
        self._behind = False
        self._say(text[len(said) :])

    def _say(self, text: str) -> None:
        self._said.append(text)
        self._turn.transcript.add_text(text)

    def _text(self) -> str:
        return "\n\n".join(filter(None, map(_text_of_artifact, self._artifacts.values())))


def _text_of_artifact(parts: Sequence[Part]) -> str:
    text = text_of(parts)
    return text.strip("\n") if parts and not parts[0].HasField("text") else text


_NOTE = "a2a.context"
_BINDINGS = ["JSONRPC", "HTTP+JSON"]
_SDK_ERRORS = A2AError, ProtobufError, ValueError
_CANCEL_TIMEOUT = 5
_LONGEST_POLL = 2

_Updates = AsyncIterator[wire.StreamResponse]


class A2aClient:
    def __init__(self, name: str, config: A2aAgentConfig) -> None:
        self._name = name
        self._server = RemoteServer(name, config.url, config.headers, config.timeout)
        self._connection: tuple[sdk.Client, bool] | None = None
        self._input_modes: list[str] = []
        self._cancellations = BackgroundTasks()
        """So that a run's ending does not wait for the remote."""
        self._watchers: dict[str, asyncio.Task[None]] = {}
        """For each task that waits for an answer, by the id of our session."""

    async def answer(self, turn: Turn) -> ChatMessage[Any]:
        task = A2aTaskReader(turn)
        if watcher := self._watchers.pop(turn.session_id, None):
            watcher.cancel()
        try:
            async with unrepeatable(turn):
                with self._server.explained(*_SDK_ERRORS):
                    return await self._work(turn, task)
        except Suspended:
            watching = self._cancel_at_ending(NodeNote.of(turn, _NOTE), task.id, later_events(turn))
            self._watchers[turn.session_id] = asyncio.create_task(watching)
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

    async def _work(self, turn: Turn, task: A2aTaskReader) -> ChatMessage[Any]:
        if not task.id:
            await self._begin(turn, task)
        while answered := answers_in(turn) if not task.has_ended else None:
            for question, answer in answered:
                settle(turn, question, answer)
            parts = [answer_of(*pair) for pair in answered]
            await self._follow(turn, task, await self._send(parts, task.context_id, task.id))
        await _mark_finished(NodeNote.of(turn, _NOTE), task.id)
        words = text_of(task.status.message.parts)
        match task.status.state:
            case TaskState.TASK_STATE_COMPLETED:
                return task.conclude()
            case TaskState.TASK_STATE_CANCELED:
                raise self._server.error("cancelled the task by itself", "cancelled", words)
            case TaskState.TASK_STATE_REJECTED:
                raise self._server.error("rejected the task", "model_refused", words)
            case _:
                raise self._server.error("failed", words=words)

    async def _begin(self, turn: Turn, task: A2aTaskReader) -> None:
        note = NodeNote.of(turn, _NOTE)
        last = await note.read()
        if last.get("unfinished"):  # its run has ended, and this process did not see to it
            await self._cancel(last["unfinished"])
        missed = UnseenMessages.of(turn, last.get("seen"))
        await self._connect()
        updates = await self._send(prompt_of(turn, missed, self._input_modes), "" if missed.afresh else last["id"])
        opening = asyncio.ensure_future(anext(updates, None))
        try:
            first = await asyncio.shield(opening)
        except asyncio.CancelledError:
            self._cancellations.spawn(self._cancel_once_named(opening, updates))
            raise
        except (InvalidParamsError, TaskNotFoundError):  # it may have lost the context, so the next turn begins another
            await note.write(None)
            raise
        if first is None:
            raise self._server.cut()
        stopped = task.apply(first)
        context = {"id": task.context_id, "seen": missed.mark, "unfinished": task.id}
        await note.write(context if task.context_id else None)
        await self._follow(turn, task, updates, stopped)
        if task.status.state == TaskState.TASK_STATE_FAILED and (turn.input.files or missed.files):
            await note.write(None)  # a file that it cannot read would fail every later task of this context

    async def _follow(self, turn: Turn, task: A2aTaskReader, updates: _Updates, stopped: bool = False) -> None:
        """Until the task has ended, or its questions are posed."""
        while not stopped and (update := await anext(updates, None)) is not None:
            stopped = task.apply(update)
        await drain(updates)
        status = task.status
        if status.state in UNDER_WAY:
            raise self._server.cut()
        if status.state == TaskState.TASK_STATE_AUTH_REQUIRED:
            wanted = "needs credentials that its `headers` do not give"
            raise self._server.error(wanted, "model_refused", text_of(status.message.parts))
        if status.state == TaskState.TASK_STATE_INPUT_REQUIRED:
            task.pause()
            pose(turn, questions_in(status.message.parts, self._name))
            task.status = wire.TaskStatus()

    async def _send(self, parts: list[wire.Part], context_id: str, task_id: str = "") -> _Updates:
        client, streams = await self._connect()
        message = wire.Message(
            message_id=new_id("msg"), role=wire.Role.ROLE_USER, parts=parts, context_id=context_id, task_id=task_id
        )
        request = wire.SendMessageRequest(message=message)
        if streams:
            return client.send_message(request)
        request.configuration.return_immediately = not task_id  # a cancellation needs the task's id
        return self._poll(client, request)

    async def _poll(self, client: sdk.Client, request: wire.SendMessageRequest) -> _Updates:
        [update] = [update async for update in client.send_message(request)]
        yield update
        task, pause, silent = update.task, 0.05, 0.0
        while task.id and task.status.state in UNDER_WAY:
            if silent >= self._server.timeout:
                raise self._server.silence()
            await asyncio.sleep(pause)
            before, task = task, await client.get_task(wire.GetTaskRequest(id=task.id))
            silent, pause = silent + pause if task == before else 0, min(pause * 1.5, _LONGEST_POLL)
            yield wire.StreamResponse(task=task)

    async def _connect(self) -> tuple[sdk.Client, bool]:
        """The SDK's client, and whether the agent streams."""
        if self._connection:
            return self._connection
        home = url = self._server.url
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
        for interface in usable:  # only the manifest says which host gets the prompts and the headers
            interface.url = str(home.copy_with(raw_path=httpx2.URL(interface.url).raw_path))
        self._input_modes = [*card.default_input_modes, *(mode for skill in card.skills for mode in skill.input_modes)]
        config = sdk.ClientConfig(httpx_client=self._server.http, supported_protocol_bindings=_BINDINGS)
        self._connection = sdk.ClientFactory(config).create(card), card.capabilities.streaming
        return self._connection

    async def _cancel(self, task_id: str) -> None:
        try:
            async with asyncio.timeout(_CANCEL_TIMEOUT):
                client, _ = await self._connect()
                await client.cancel_task(wire.CancelTaskRequest(id=task_id))
        except (*_SDK_ERRORS, httpx2.HTTPError, RunError, TimeoutError) as error:  # mostly, it has ended already
            logger.info("%s did not cancel its task %r: %s", self._name, task_id, type(error).__name__)

    async def _cancel_once_named(self, opening: asyncio.Future[wire.StreamResponse | None], updates: _Updates) -> None:
        with suppress(*_SDK_ERRORS, httpx2.HTTPError):
            if (first := await opening) and (task_id := first.task.id or first.status_update.task_id):
                await self._cancel(task_id)
            await drain(updates)

    async def _cancel_at_ending(self, note: NodeNote, task_id: str, events: AsyncIterator[Event]) -> None:
        with suppress(Unavailable):  # the server is shutting down, and the run may outlive it
            with suppress(NotFound):  # the session was deleted
                async for _ in events:
                    pass
            last = await note.read()
            if last.get("unfinished", task_id) == task_id:  # or else another process has finished it
                await asyncio.shield(self._cancellations.spawn(self._cancel(task_id)))
                await _mark_finished(note, task_id)
        del self._watchers[note.session_id]


async def _mark_finished(note: NodeNote, task_id: str) -> None:
    await note.change(lambda last: {**last, "unfinished": None} if last and last["unfinished"] == task_id else last)
