"""Runs turns as prompts of an ACP agent.

An agent's permission request blocks its prompt. So while a run waits for an approval, the prompt stays open in this
process, and the resumed turn picks it up again.
"""

from __future__ import annotations

import asyncio
import base64
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote

from acp import RequestError, schema
from pydantic import BaseModel, ValidationError

from agentpool.adapters.acp import PROMPTED_KEY, lost_request_failure
from agentpool.adapters.acp.connection import NOT_FOUND, AcpConnection, AcpRemoteSession, AcpRequestRefused
from agentpool.adapters.acp.settings import AcpLaunchSettings
from agentpool.adapters.acp.tool_calls import AcpClientServices, ContentBlock, TerminalExit, block_text
from agentpool.adapters.turns import (
    BackgroundTasks,
    UnseenMessages,
    at_most_once,
    conversation_key,
    fail_open_calls,
    later_events,
)
from agentpool.decoding import decode_text
from agentpool.environment.folders import SessionFolder
from agentpool.errors import AgentPoolError, Failure, RunError, Unavailable
from agentpool.events import Event, PlanEntry, PlanUpdated, RunWaiting
from agentpool.ids import new_id
from agentpool.messages import ChatMessage, File, StopReason, Usage
from agentpool.nodes.node import HostContext, Turn
from agentpool.nodes.turn import Suspended
from agentpool.records import Run
from agentpool.store import interrupts
from agentpool.store.journal import JournalKey

logger = logging.getLogger(__name__)

CANCEL_TIMEOUT = 10
"""Seconds that an agent gets to end a cancelled prompt. After that it is stopped, since it may still be acting."""

_STOP_REASONS: dict[str, StopReason] = {"end_turn": "finished", "max_tokens": "max_tokens", "refusal": "refusal"}


@dataclass(frozen=True, slots=True)
class _ParkedPrompt:
    """A prompt whose run waits for an approval."""

    prompt: AcpPrompt
    run: Run
    watchers: tuple[asyncio.Task[None], ...]


class AcpClient:
    """The connections that this process has to one ACP agent, and the prompts that are open on them."""

    def __init__(self, settings: AcpLaunchSettings, host: HostContext) -> None:
        self._settings = settings
        self._host = host
        self._connections: list[AcpConnection] = []
        self._parked: dict[str, _ParkedPrompt] = {}
        """By `conversation_key`."""
        self._closing: dict[str, asyncio.Task[None]] = {}
        """The tasks that close prompts, by `conversation_key`."""
        self._tasks = BackgroundTasks()

    async def respond(self, turn: Turn) -> ChatMessage[str]:
        async with turn.meter.reserving(), at_most_once(turn):
            is_resumed = turn.recall(PROMPTED_KEY)
            prompt = self._resume_prompt(turn) if is_resumed else await self._start_prompt(turn)
            is_parked = False
            try:
                if is_resumed:
                    await self._check_expiry(turn)
                return await prompt.follow(turn)
            except Suspended:
                self._park(turn, prompt)
                is_parked = True
                raise
            finally:
                if not is_parked:
                    self._close_prompt(conversation_key(turn), prompt)

    async def aclose(self) -> None:
        problem = "was stopped when the server shut down."
        failure = Failure("interrupted", f"{self._settings.name} {problem}")
        for key, parked in list(self._parked.items()):
            self._discard_parked(key)
            with suppress(Unavailable):
                await self._host.runner.abandon(parked.run, failure)
        if self._closing:  # let the cancellations reach the agent
            await asyncio.wait(self._closing.values(), timeout=1)
        for connection in self._connections:
            connection.stop(problem, "interrupted")
        await asyncio.gather(*self._tasks, *(c.closed for c in self._connections), return_exceptions=True)

    async def _start_prompt(self, turn: Turn) -> AcpPrompt:
        self._discard_parked(conversation_key(turn))  # this turn supersedes it
        if closing := self._closing.get(conversation_key(turn)):
            await asyncio.wait([closing])
        folder = await self._settings.working_folder(turn)
        cwd, session = str(folder.root), await AcpRemoteSession.load(turn)
        if session and (session.cwd != cwd or UnseenMessages.of(turn, session.seen).needs_new_history):
            session = None
        connection = await self._acquire_connection(session, cwd)
        try:
            await connection.wait_until_ready()
            notice = connection.missing_servers_notice()
            if session and not await connection.reopen_session(session):
                session = None
            unseen = UnseenMessages.of(turn, session.seen if session else None)
            blocks = _prompt_blocks(turn, unseen, connection.capabilities, None if session else notice)
            if session:
                session = replace(session, seen=unseen.input_id)
            else:
                session = AcpRemoteSession(await connection.create_session(cwd), cwd, unseen.input_id)
            connection.mark_used(session)
            await session.save(turn)
            turn.remember(PROMPTED_KEY, True)
            return AcpPrompt(connection, session, folder, blocks)
        finally:
            connection.release()

    def _resume_prompt(self, turn: Turn) -> AcpPrompt:
        if prompt := self._unpark(conversation_key(turn)):
            return prompt
        failure = lost_request_failure(turn.node.name)
        raise RunError(failure.message, failure.code)

    async def _check_expiry(self, turn: Turn) -> None:
        """Fail the turn if its approval expired, since nobody is there to see what the agent would do next."""
        asked = await self._host.storage.read(interrupts.of_run, turn.run_id)
        if any(i.status == "expired" and JournalKey.parse(i.key).path == turn.path for i in asked):
            raise RunError(f"No one answered {turn.node.name} in time, so the call did not run.", "timed_out")

    async def _acquire_connection(self, session: AcpRemoteSession | None, cwd: str) -> AcpConnection:
        """In order of preference: the connection that has the session, an idle one, a new one, the least busy one.

        Folders that need different variables do not share connections, and each group has its own `max_processes`.
        """
        known = (c.environment for c in self._connections if cwd in c.folders and not c.ended.done())
        environment = next(known, None) or await self._settings.environment_for(cwd)
        while True:
            self._connections = [c for c in self._connections if not c.closed.done()]
            group = [c for c in self._connections if c.environment == environment]
            live = [c for c in group if not c.ended.done()]
            chosen = next((c for c in live if session and c.has_session(session)), None)
            if chosen is None:
                chosen = min(live, key=lambda c: c.users, default=None)
                if (chosen is None or chosen.users) and len(group) < self._settings.config.max_processes:
                    self._connections.append(chosen := AcpConnection(self._settings, environment))
            if chosen:
                chosen.folders.add(cwd)
                chosen.acquire()
                return chosen
            await asyncio.wait([c.closed for c in group], return_when=asyncio.FIRST_COMPLETED)

    def _park(self, turn: Turn, prompt: AcpPrompt) -> None:
        run = turn.run.log.run
        watchers = (
            self._tasks.spawn(self._discard_when_run_ends(conversation_key(turn), later_events(turn))),
            self._tasks.spawn(self._fail_run_when_agent_dies(prompt, run, later_events(turn))),
        )
        self._parked[conversation_key(turn)] = _ParkedPrompt(prompt, run, watchers)

    def _unpark(self, key: str) -> AcpPrompt | None:
        if (parked := self._parked.pop(key, None)) is None:
            return None
        for watcher in parked.watchers:
            watcher.cancel()
        return parked.prompt

    async def _discard_when_run_ends(self, key: str, events: AsyncGenerator[Event]) -> None:
        with suppress(Unavailable):  # the server is shutting down, and `aclose` follows
            async for _ in events:
                pass
            self._discard_parked(key)

    async def _fail_run_when_agent_dies(self, prompt: AcpPrompt, run: Run, events: AsyncGenerator[Event]) -> None:
        failure = await asyncio.shield(prompt.connection.ended)
        with suppress(Unavailable):
            async with aclosing(events):
                async for event in events:  # the run waits only once the team's other members have stopped
                    if isinstance(event, RunWaiting):
                        await self._host.runner.abandon(run, failure)

    def _discard_parked(self, key: str) -> None:
        if prompt := self._unpark(key):
            self._close_prompt(key, prompt)

    def _close_prompt(self, key: str, prompt: AcpPrompt) -> None:
        """Close it in the background, so that the run can end at once. The session's next turn waits for this."""
        task = self._closing[key] = self._tasks.spawn(prompt.close())
        task.add_done_callback(lambda _: self._closing.pop(key, None))


@dataclass(frozen=True, slots=True, eq=False)
class _AgentRequest:
    """A request from the agent that needs a `Turn`, and so is queued."""

    params: BaseModel
    handler: Callable[[Turn, str, Any], Awaitable[Any]]
    response: asyncio.Future[Any] = field(default_factory=asyncio.Future[Any])
    key: str = field(default_factory=lambda: new_id("call"))

    def cancel(self) -> None:
        if self.response.done():
            return
        if isinstance(self.params, schema.RequestPermissionRequest):
            self.response.set_result(schema.RequestPermissionResponse(outcome=schema.DeniedOutcome()))
        else:
            self.response.set_exception(RequestError.request_cancelled())


_InboxItem = schema.SessionNotification | _AgentRequest | TerminalExit | None
"""None follows the prompt's response."""


class AcpPrompt:
    """One prompt that the agent is working on. It outlives the `Turn` that sent it if the run waits.

    Everything that the agent sends goes into one queue, which the current turn processes in order.
    """

    def __init__(
        self, connection: AcpConnection, session: AcpRemoteSession, folder: SessionFolder, blocks: list[ContentBlock]
    ) -> None:
        self.connection = connection
        self._config = connection.settings.config
        self._session = session
        self._total_cost = session.cost
        self._inbox: asyncio.Queue[_InboxItem] = asyncio.Queue()
        self._services = AcpClientServices(self._config, folder, self._inbox.put_nowait)
        self._open_requests: set[_AgentRequest] = set()
        self._current_request: _AgentRequest | None = None
        self._is_closing = False
        self._agent_has_started = False
        self._has_files = any(block.type != "text" for block in blocks)
        connection.acquire()
        connection.listeners[session.id] = self._receive
        self._response = asyncio.create_task(self._send(schema.PromptRequest(session_id=session.id, prompt=blocks)))
        self._response.add_done_callback(lambda _: self._inbox.put_nowait(None))

    async def follow(self, turn: Turn) -> ChatMessage[str]:
        """Write what the agent does into this turn, and return its answer.

        Raises:
            Suspended: The agent needs an approval. Call this again when the run resumes.
            RunError: The agent failed.
        """
        try:
            response = await self._read_inbox(turn)
        except BaseException as error:
            with suppress(AgentPoolError):
                await self._add_usage(turn, Usage())  # a turn that pauses, fails or is cancelled has its cost too
            # The agent has lost the session, or might fail on the same file in every later turn.
            if isinstance(error, AcpRequestRefused) and (error.rpc_code == NOT_FOUND or self._has_files):
                await AcpRemoteSession.forget(turn)
            raise
        return await self._finish(turn, response)

    async def close(self) -> None:
        """Cancel the prompt if it is still open, cancel the agent's requests, and kill its commands."""
        self._is_closing = True
        try:
            async with asyncio.timeout(CANCEL_TIMEOUT):
                if not self._response.done():
                    await self.connection.cancel(self._session.id)
                for request in self._open_requests:
                    request.cancel()
                await asyncio.gather(*(terminal.kill() for terminal in self._services.terminals.values()))
                await asyncio.wait([self._response])
        except TimeoutError:
            self.connection.stop(f"did not end a cancelled prompt within {CANCEL_TIMEOUT} s, and was stopped.")
        with suppress(RunError):
            await self._response
        del self.connection.listeners[self._session.id]
        self.connection.release()

    async def _send(self, request: schema.PromptRequest) -> schema.PromptResponse:
        try:
            return await self.connection.prompt(request)
        except AcpRequestRefused as refusal:
            if self._agent_has_started:  # a retry would repeat what it has done
                raise
            await self.connection.authenticate_after(refusal)
            if self._is_closing:
                raise
        return await self.connection.prompt(request)

    async def _receive(self, method: str, params: dict[str, Any]) -> Any:
        """The SDK handles each message in its own task. To keep their order, await nothing before queueing one."""
        services, config = self._services, self._config
        self._agent_has_started = self._agent_has_started or _shows_work(method, params)
        match method:
            case "session/update":
                try:
                    return self._inbox.put_nowait(schema.SessionNotification.model_validate(params))
                except ValidationError:
                    return logger.warning("%s sent an update that is not understood", self.connection.settings.name)
            case "session/request_permission":
                request = _AgentRequest(schema.RequestPermissionRequest.model_validate(params), services.permit)
            case "fs/read_text_file" if config.allow_file_operations:
                request = _AgentRequest(schema.ReadTextFileRequest.model_validate(params), services.read_file)
            case "fs/write_text_file" if config.allow_file_operations:
                request = _AgentRequest(schema.WriteTextFileRequest.model_validate(params), services.write_file)
            case "terminal/create" if config.allow_terminal:
                request = _AgentRequest(schema.CreateTerminalRequest.model_validate(params), services.create_terminal)
            case "terminal/output":
                return services.terminal(params).snapshot()
            case "terminal/wait_for_exit":
                return await services.terminal(params).wait()
            case "terminal/kill" | "terminal/release":
                await services.terminal(params).kill()
                return {}
            case _:
                raise RequestError.method_not_found(method)
        return await self._enqueue(request)

    async def _enqueue(self, request: _AgentRequest) -> Any:
        if self._is_closing:
            request.cancel()
        self._inbox.put_nowait(request)
        self._open_requests.add(request)
        try:
            return await request.response
        finally:
            self._open_requests.remove(request)

    async def _next_item(self) -> _InboxItem:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._config.timeout):
                    return await self._inbox.get()
            if all(terminal.task.done() for terminal in self._services.terminals.values()):  # else it awaits a command
                raise self.connection.error(f"was silent for {self._config.timeout:g} s.", "timed_out")

    async def _handle_request(self, turn: Turn, request: _AgentRequest) -> None:
        self._current_request = request  # stays set if the handler raises `Suspended`
        if not (request.response.done() or self._response.done()):  # otherwise the agent has stopped waiting
            self._services.record_calls(turn)
            result: Any = None
            refusal: RequestError | None = None
            try:
                result = await request.handler(turn, request.key, request.params)
            except AgentPoolError as error:
                self._services.fail_request(turn, request.key, error)
                refusal = RequestError(-32603, turn.run.host.redact(str(error)))
            except RequestError as error:
                refusal = error
            if refusal and not request.response.done():
                request.response.set_exception(refusal)
            elif not request.response.done():
                request.response.set_result(result)
        self._current_request = None

    def _handle_update(self, turn: Turn, notification: schema.SessionNotification) -> None:
        match update := notification.update:
            case schema.AgentMessageChunk():
                self._services.record_calls(turn)
                turn.transcript.add_text(block_text(update.content))
            case schema.AgentThoughtChunk():
                self._services.record_calls(turn)
                turn.transcript.add_reasoning(block_text(update.content))
            case schema.ToolCallStart() | schema.ToolCallProgress():
                self._services.update_call(turn, update)
            case schema.AgentPlanUpdate():
                turn.emit(PlanUpdated(turn.session_id, tuple(PlanEntry(e.content, e.status) for e in update.entries)))
            case schema.UsageUpdate(cost=schema.Cost(currency="USD", amount=amount)):
                self._total_cost = amount
            case _:
                pass

    async def _read_inbox(self, turn: Turn) -> schema.PromptResponse:
        if self._current_request:
            await self._handle_request(turn, self._current_request)
        while (item := await self._next_item()) is not None:
            match item:
                case schema.SessionNotification():
                    self._handle_update(turn, item)
                case _AgentRequest():
                    await self._handle_request(turn, item)
                case TerminalExit():
                    item.record(turn)
        return self._response.result()

    async def _add_usage(self, turn: Turn, usage: Usage) -> Usage:
        """Add these tokens to the turn, with the cost that the agent has reported since the last time."""
        if not (spent := self._total_cost - self._session.cost):
            turn.add_usage(usage)
            return usage
        # The agent's total may restart from zero when the session is reloaded.
        turn.add_usage(usage := replace(usage, cost=spent if spent > 0 else self._total_cost))
        self._session = replace(self._session, cost=self._total_cost)
        await self._session.save(turn)
        return usage

    async def _finish(self, turn: Turn, response: schema.PromptResponse) -> ChatMessage[str]:
        self._services.record_calls(turn)
        fail_open_calls(turn.transcript)
        usage = await self._add_usage(turn, _read_usage(response.usage))
        if response.stop_reason == "max_turn_requests":
            raise RunError(f"{turn.node.name} reached its limit of model requests for one turn.", "limit_exceeded")
        if response.stop_reason == "cancelled":
            raise RunError(f"{turn.node.name} cancelled the turn by itself.", "cancelled")
        turn.transcript.finish_message(usage=usage)
        # An agent may end on a tool call. A user has then seen all its text, but a team still needs an answer.
        texts = [message.text for message in turn.transcript.own_messages if message.text]
        answer = texts[-1] if texts and (turn.transcript.has_answered or turn.parent) else ""
        return ChatMessage(answer, stop_reason=_STOP_REASONS[response.stop_reason])


def _prompt_blocks(
    turn: Turn, unseen: UnseenMessages, capabilities: schema.AgentCapabilities, notice: str | None
) -> list[ContentBlock]:
    """Raises `RunError` if the input has a file that the agent does not accept. Earlier such files are skipped."""
    accepts = capabilities.prompt_capabilities or schema.PromptCapabilities()
    texts = (notice, turn.options.instructions, unseen.text, turn.options.context, turn.input.text)
    blocks: list[ContentBlock] = [schema.TextContentBlock(text=text) for text in texts if text]
    blocks += filter(None, (_file_block(file, accepts) for file in unseen.files))
    for file in turn.input.files:
        if (block := _file_block(file, accepts)) is None:
            raise RunError(f"{turn.node.name} does not take files of the type {file.media_type}.", "invalid_input")
        blocks.append(block)
    return blocks


def _file_block(file: File, accepts: schema.PromptCapabilities) -> ContentBlock | None:
    name, media_type = file.name or "file", file.media_type
    if file.data is None:
        return schema.ResourceContentBlock(name=name, uri=file.url or "", mime_type=media_type)
    data, uri = base64.b64encode(file.data).decode(), f"attachment:{quote(name)}"
    if media_type.startswith("image/"):
        return schema.ImageContentBlock(data=data, mime_type=media_type) if accepts.image else None
    if media_type.startswith("audio/"):
        return schema.AudioContentBlock(data=data, mime_type=media_type) if accepts.audio else None
    if media_type != "application/pdf" and (decoded := decode_text(file.data)):
        text, encoding = decoded
        text += f"\n[This file was read as {encoding}, which is a guess.]" if encoding else ""
        resource = schema.TextResourceContents(text=text, mime_type=media_type, uri=uri)
    else:
        resource = schema.BlobResourceContents(blob=data, mime_type=media_type, uri=uri)
    if accepts.embedded_context:
        return schema.EmbeddedResourceContentBlock(resource=resource)
    if isinstance(resource, schema.TextResourceContents):
        return schema.TextContentBlock(text=f"{name}:\n{resource.text}")
    return None


def _shows_work(method: str, params: dict[str, Any]) -> bool:
    """Whether a message shows that the agent is working on the prompt. A list of commands or a title does not."""
    match method, params:
        case "session/update", {"update": {"sessionUpdate": str(kind)}}:
            return kind.startswith(("agent_", "tool_call", "plan"))
        case _:
            return True


def _read_usage(usage: schema.Usage | None) -> Usage:
    if usage is None:
        return Usage()
    return Usage(1, usage.input_tokens, usage.output_tokens, usage.cached_read_tokens or 0, usage.thought_tokens or 0)
