"""One prompt that the agent is working on. It stays open while its run waits, and so outlives the `Turn` that sent it.

All that the agent sends joins one queue, and the turn of the moment works through it in order.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any

from acp import RequestError, schema
from pydantic import BaseModel, ValidationError

from agentpool.adapters.acp.connection import NOT_FOUND, AcpConnection, AcpRemoteSession, AcpRequestRefused
from agentpool.adapters.acp.services import AcpClientServices
from agentpool.adapters.acp.settings import AcpLaunchSettings
from agentpool.adapters.acp.tool_calls import AcpRemoteCall, AcpTerminal, Block, text_of
from agentpool.adapters.turns import fail_open_calls
from agentpool.environment.folders import SessionFolder
from agentpool.errors import AgentPoolError, RunError
from agentpool.events import PlanEntry, PlanUpdated
from agentpool.ids import new_id
from agentpool.messages import ChatMessage, StopReason, Usage, well_formed
from agentpool.nodes.node import Turn

logger = logging.getLogger(__name__)

CANCEL_TIMEOUT = 10
"""Seconds that an agent gets to end a cancelled prompt. After that it is stopped, since it may still be at work."""

_STOP_REASONS: dict[str, StopReason] = {"end_turn": "finished", "max_tokens": "max_tokens", "refusal": "refusal"}


@dataclass(frozen=True, slots=True, eq=False)
class _Request:
    params: BaseModel
    serve: Callable[[Turn, str, Any], Awaitable[Any]]
    response: asyncio.Future[Any] = field(default_factory=asyncio.Future[Any])
    key: str = field(default_factory=lambda: new_id("call"))


@dataclass(frozen=True, slots=True)
class _Exit:
    call: AcpRemoteCall
    terminal: AcpTerminal


class AcpPrompt:
    def __init__(
        self,
        setup: AcpLaunchSettings,
        link: AcpConnection,
        session: AcpRemoteSession,
        folder: SessionFolder,
        blocks: list[Block],
    ) -> None:
        self.link = link
        self._setup = setup
        self._session = session
        self._cost = session.cost
        self._inbox: asyncio.Queue[schema.SessionNotification | _Request | _Exit | None] = asyncio.Queue()
        self._services = AcpClientServices(
            setup, folder, lambda call, terminal: self._inbox.put_nowait(_Exit(call, terminal))
        )
        self._unanswered: set[_Request] = set()
        self._serving: _Request | None = None
        self._closing = False
        self._has_begun = False
        self._has_files = any(block.type != "text" for block in blocks)
        link.hold()
        link.listeners[session.id] = self._receive
        request = schema.PromptRequest(session_id=session.id, prompt=blocks)
        self._response = asyncio.create_task(self._send(request))
        self._response.add_done_callback(lambda _: self._inbox.put_nowait(None))

    async def follow(self, turn: Turn) -> ChatMessage[str]:
        """Write what the agent does into this turn, until it has answered.

        Raises:
            Suspended: It needs an approval. Call this again when the run goes on.
            RunError: It failed.
        """
        if self._serving:
            await self._serve(turn, self._serving)
        while (item := await self._next()) is not None:
            match item:
                case schema.SessionNotification():
                    self._show(turn, item)
                case _Request():
                    await self._serve(turn, item)
                case _Exit(call, terminal):
                    outcome = "success" if terminal.exit_code == 0 else "failed"
                    call.close(turn, terminal.output, outcome, terminal.exit_code)
        try:
            response = self._response.result()
        except AcpRequestRefused as refusal:
            # The agent has lost the session, or might fail on the same file in every later turn of it.
            if refusal.rpc_code == NOT_FOUND or self._has_files:
                await AcpRemoteSession.forget(turn)
            raise
        return await self._conclude(turn, response)

    async def close(self) -> None:
        """Cancel the prompt if it is still open, answer the agent's requests, and end its commands."""
        self._closing = True
        try:
            async with asyncio.timeout(CANCEL_TIMEOUT):
                if not self._response.done():
                    await self.link.cancel(self._session.id)
                for request in self._unanswered:
                    _withdraw(request)
                await asyncio.gather(*(terminal.kill() for terminal in self._services.terminals.values()))
                await asyncio.wait([self._response])
        except TimeoutError:
            self.link.stop(f"did not end a cancelled prompt within {CANCEL_TIMEOUT} s, and was stopped.")
        with contextlib.suppress(RunError):
            await self._response
        del self.link.listeners[self._session.id]
        self.link.release()

    async def _send(self, request: schema.PromptRequest) -> schema.PromptResponse:
        try:
            return await self.link.exchange("session/prompt", request, schema.PromptResponse)
        except AcpRequestRefused as refusal:
            if self._has_begun:  # what it did must not be done twice
                raise
            await self.link.authenticate_after(refusal)
            if self._closing:
                raise
        return await self.link.exchange("session/prompt", request, schema.PromptResponse)

    async def _receive(self, method: str, params: dict[str, Any]) -> Any:
        """The SDK gives each message a task of its own, so nothing may be awaited before it has joined the queue."""
        services, config = self._services, self._setup.config
        self._has_begun = self._has_begun or _is_work(method, params)
        match method:
            case "session/update":
                try:
                    return self._inbox.put_nowait(schema.SessionNotification.model_validate(params))
                except ValidationError:
                    return logger.warning("%s sent an update that is not understood", self._setup.name)
            case "session/request_permission":
                request = _Request(schema.RequestPermissionRequest.model_validate(params), services.permit)
            case "fs/read_text_file" if config.allow_file_operations:
                request = _Request(schema.ReadTextFileRequest.model_validate(params), services.read)
            case "fs/write_text_file" if config.allow_file_operations:
                request = _Request(schema.WriteTextFileRequest.model_validate(params), services.write)
            case "terminal/create" if config.allow_terminal:
                request = _Request(schema.CreateTerminalRequest.model_validate(params), services.run)
            case "terminal/output":
                return self._terminal(params).snapshot()
            case "terminal/wait_for_exit":
                return await self._terminal(params).wait()
            case "terminal/kill" | "terminal/release":
                await self._terminal(params).kill()
                return {}
            case _:
                raise RequestError.method_not_found(method)
        return await self._queue(request)

    async def _queue(self, request: _Request) -> Any:
        if self._closing:
            _withdraw(request)
        self._inbox.put_nowait(request)
        self._unanswered.add(request)
        try:
            return await request.response
        finally:
            self._unanswered.remove(request)

    def _terminal(self, params: dict[str, Any]) -> AcpTerminal:
        if terminal := self._services.terminals.get(name := str(params.get("terminalId"))):
            return terminal
        raise RequestError.resource_not_found(name)

    async def _next(self) -> schema.SessionNotification | _Request | _Exit | None:
        patience = self._setup.config.timeout
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    return await self._inbox.get()
            if all(terminal.task.done() for terminal in self._services.terminals.values()):  # else it waits for us
                raise self.link.error(f"was silent for {patience:g} s.", "timed_out")

    async def _serve(self, turn: Turn, request: _Request) -> None:
        self._serving = request
        if not (request.response.done() or self._response.done()):  # or the agent has stopped waiting for it
            self._record_calls(turn)
            result: Any = None
            refusal: RequestError | None = None
            try:
                result = await request.serve(turn, request.key, request.params)
            except AgentPoolError as error:
                self._services.fail(turn, request.key, error)
                refusal = RequestError(-32603, turn.run.host.redact(well_formed(str(error))))
            except RequestError as error:
                refusal = error
            if refusal and not request.response.done():
                request.response.set_exception(refusal)
            elif not request.response.done():
                request.response.set_result(result)
        self._serving = None

    def _show(self, turn: Turn, notification: schema.SessionNotification) -> None:
        match update := notification.update:
            case schema.AgentMessageChunk():
                self._record_calls(turn)
                turn.transcript.add_text(text_of(update.content))
            case schema.AgentThoughtChunk():
                self._record_calls(turn)
                turn.transcript.add_reasoning(text_of(update.content))
            case schema.ToolCallStart() | schema.ToolCallProgress():
                call = self._services.note(update)
                if call.state.status in ("completed", "failed"):
                    call.finish(turn, self._services.terminals)
                elif not call.recorded and (call.state.raw_input or call.state.status == "in_progress"):
                    call.record(turn)  # not before, since agents announce a call while its arguments are being written
            case schema.AgentPlanUpdate():
                entries = tuple(PlanEntry(well_formed(entry.content), entry.status) for entry in update.entries)
                turn.emit(PlanUpdated(turn.session_id, entries))
            case schema.UsageUpdate(cost=schema.Cost(currency="USD", amount=amount)):
                self._cost = amount
            case _:
                pass

    def _record_calls(self, turn: Turn) -> None:
        for call in self._services.calls.values():
            if not call.recorded:
                call.record(turn)

    async def _conclude(self, turn: Turn, response: schema.PromptResponse) -> ChatMessage[str]:
        self._record_calls(turn)
        fail_open_calls(turn.transcript)
        usage = _usage_of(response.usage)
        if self._cost != self._session.cost:  # its total, which may start again when the session is reloaded
            spent = self._cost - self._session.cost
            usage = replace(usage, cost=spent if spent > 0 else self._cost)
            await replace(self._session, cost=self._cost).save(turn)
        turn.add_usage(usage)
        if response.stop_reason == "max_turn_requests":
            raise RunError(f"{turn.node.name} reached its limit of model requests for one turn.", "limit_exceeded")
        if response.stop_reason == "cancelled":
            raise RunError(f"{turn.node.name} cancelled the turn by itself.", "cancelled")
        turn.transcript.finish_message(usage=usage)
        # An agent may end on a tool call. Its user has then seen all that it said, but a team still needs an answer.
        said = [message.text for message in turn.transcript.own if message.text]
        answer = said[-1] if said and (turn.transcript.answered or turn.parent) else ""
        return ChatMessage(answer, stop_reason=_STOP_REASONS[response.stop_reason])


def _is_work(method: str, params: dict[str, Any]) -> bool:
    """Whether a message shows the agent at work on the prompt, unlike a list of commands or a title."""
    match method, params:
        case "session/update", {"update": {"sessionUpdate": str(kind)}}:
            return kind.startswith(("agent_", "tool_call", "plan"))
        case _:
            return True


def _withdraw(request: _Request) -> None:
    if request.response.done():
        return
    if isinstance(request.params, schema.RequestPermissionRequest):
        request.response.set_result(schema.RequestPermissionResponse(outcome=schema.DeniedOutcome()))
    else:
        request.response.set_exception(RequestError.request_cancelled())


def _usage_of(usage: schema.Usage | None) -> Usage:
    if usage is None:
        return Usage()
    return Usage(1, usage.input_tokens, usage.output_tokens, usage.cached_read_tokens or 0, usage.thought_tokens or 0)
