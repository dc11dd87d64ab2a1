"""The calls on one connection, and the elicitations that their server makes.

Since protocol 2026-07-28, a server that asks ends the call, and the call is repeated with the answers. Before that, it
asks while the call stays open. Such a call is held in a task while its run waits, as a repeat could act twice.
"""

from __future__ import annotations

import asyncio
import secrets
import time
from typing import Any

import mcp_types as types
from mcp import Client
from mcp.shared.exceptions import MCPError, UrlElicitationRequiredError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from agentpool.tools.mcp_dialog import InputNeeded, InputRound
from agentpool.tools.policy import tool_caller

MAX_HOLD = 3600.0
"""Seconds for which a call is held open for the answer to a question."""

_CANCEL_GRACE = 300.0  # seconds for which a server may go on with a call that it was told to cancel

_User = tuple[str, str] | None


class HeldCallLost(Exception):
    """The call that asked is no longer open in this process."""


class _OpenCall:
    def __init__(self, task: asyncio.Task[types.CallToolResult]) -> None:
        self.task = task
        self.questions = asyncio.Queue[tuple[types.ElicitRequestParams, asyncio.Future[types.ElicitResult]]]()
        caller = tool_caller.get()
        self.user: _User = caller and (caller.workspace, caller.user)


class McpCalls:
    """Makes tool calls. A call that needs input raises `InputNeeded`, and goes on when it is made with the answers."""

    def __init__(self) -> None:
        self._running: set[_OpenCall] = set()
        self._held: dict[str, tuple[_OpenCall, asyncio.Future[types.ElicitResult], asyncio.TimerHandle]] = {}
        self._abandoned_at: dict[_User, float] = {}

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    async def call(
        self, client: Client, tool: str, arguments: dict[str, Any], seconds: float, answered: InputRound | None
    ) -> types.CallToolResult:
        """Raises `InputNeeded`, `HeldCallLost`, `TimeoutError`, and as the SDK's client does."""
        responses = {key: types.ElicitResult(**each) for key, each in answered.responses.items()} if answered else {}
        if answered and answered.held:
            return await self._follow(self._release(answered.held, *responses.values()), seconds)
        if client.protocol_version in MODERN_PROTOCOL_VERSIONS:
            return await _call_modern(client, tool, arguments, seconds, responses, answered and answered.state)
        if any(response.action != "accept" for response in responses.values()):
            raise MCPError(types.INVALID_REQUEST, "The user did not open the server's page, so the tool did not run.")
        try:
            return await self._follow(_OpenCall(asyncio.create_task(client.call_tool(tool, arguments))), seconds)
        except MCPError as error:
            if error.code != types.URL_ELICITATION_REQUIRED:
                raise
            pages = UrlElicitationRequiredError.from_error(error.error).elicitations
            raise InputNeeded(InputRound({str(i): _as_json(page) for i, page in enumerate(pages)})) from None

    async def on_elicitation(self, context: object, params: types.ElicitRequestParams) -> types.ElicitResult:
        """The request does not say which call it is for. It is cancelled unless that is certain."""
        if len(self._running) != 1:
            return types.ElicitResult(action="cancel")
        [call] = self._running
        recent = time.monotonic() - _CANCEL_GRACE
        others = {user for user, at in self._abandoned_at.items() if at > recent}
        others |= {held.user for held, reply, _ in self._held.values() if reply.done() and not held.task.done()}
        if others - {call.user}:
            return types.ElicitResult(action="cancel")
        reply = asyncio.get_running_loop().create_future()
        call.questions.put_nowait((params, reply))
        return await reply

    def close(self) -> None:
        for name in list(self._held):
            self._give_up(name)

    async def _follow(self, call: _OpenCall, seconds: float) -> types.CallToolResult:
        asked = asyncio.create_task(call.questions.get())
        self._running.add(call)
        try:
            async with asyncio.timeout(seconds):
                await asyncio.wait([call.task, asked], return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            self._abandon(call)
            raise
        finally:
            self._running.discard(call)
            asked.cancel()
        if call.task.done():
            return call.task.result()
        (params, reply), name = asked.result(), secrets.token_hex(16)
        timer = asyncio.get_running_loop().call_later(MAX_HOLD, self._give_up, name)
        self._held[name] = call, reply, timer
        raise InputNeeded(InputRound({"question": _as_json(params)}, held=name))

    def _release(self, name: str, response: types.ElicitResult) -> _OpenCall:
        if name not in self._held:
            raise HeldCallLost
        call, reply, timer = self._held.pop(name)
        timer.cancel()
        if not reply.done():  # the server may have stopped waiting
            reply.set_result(response)
        return call

    def _give_up(self, name: str) -> None:
        self._abandon(self._release(name, types.ElicitResult(action="cancel")))

    def _abandon(self, call: _OpenCall) -> None:
        self._abandoned_at[call.user] = time.monotonic()
        call.task.cancel()
        call.task.add_done_callback(lambda task: task.cancelled() or task.exception())


async def _call_modern(
    client: Client,
    tool: str,
    arguments: dict[str, Any],
    seconds: float,
    responses: dict[str, Any],
    state: str | None,
) -> types.CallToolResult:
    async def send() -> types.CallToolResult | types.InputRequiredResult:
        return await client.session.call_tool(
            tool, arguments, seconds, input_responses=responses or None, request_state=state, allow_input_required=True
        )

    try:
        result = await send()
    except MCPError as error:
        if error.code != types.HEADER_MISMATCH:
            raise
        async with asyncio.timeout(seconds):
            await client.list_tools()  # the tool's schema has changed, and the call was refused
        result = await send()
    if isinstance(result, types.CallToolResult):
        return result
    requests = result.input_requests or {}
    asked = {key: _as_json(each.params) for key, each in requests.items() if isinstance(each, types.ElicitRequest)}
    if len(asked) < len(requests):
        raise MCPError(types.INVALID_REQUEST, "The tool's server asked for sampling or roots, which are not offered.")
    raise InputNeeded(InputRound(asked, result.request_state))


def _as_json(params: types.ElicitRequestParams) -> dict[str, Any]:
    return params.model_dump(mode="json", by_alias=True, exclude_none=True)
