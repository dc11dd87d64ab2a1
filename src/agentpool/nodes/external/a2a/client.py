"""A turn as a task of the remote agent. Each session of ours is one context of its."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import httpx2
from a2a import client as sdk
from a2a import types as wire
from a2a.client.card_resolver import parse_agent_card
from a2a.types import TaskState
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from a2a.utils.errors import A2AError, InvalidParamsError, TaskNotFoundError
from google.protobuf.json_format import Error as ProtobufError

from agentpool.errors import NotFound, RunError, Unavailable
from agentpool.events import Event
from agentpool.ids import new_id
from agentpool.manifest import A2aAgentConfig
from agentpool.messages import ChatMessage
from agentpool.nodes.external import unrepeatable
from agentpool.nodes.external.a2a.parts import answer_of, prompt_of, questions_in, text_of
from agentpool.nodes.external.a2a.task import UNDER_WAY, A2aTaskReader
from agentpool.nodes.external.background import BackgroundTasks, later_events
from agentpool.nodes.external.backlog import UnseenMessages
from agentpool.nodes.external.notes import NodeNote
from agentpool.nodes.external.remote.questions import answers_in, pose, settle
from agentpool.nodes.external.remote.server import RemoteServer, drain
from agentpool.nodes.turn import Suspended, Turn

logger = logging.getLogger(__name__)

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
