"""One `tools/call`: it starts or picks up a run, and stays with it until there is something to return."""

from __future__ import annotations

import anyio
from mcp import MCPError
from mcp_types import (
    INVALID_PARAMS,
    CallToolRequestParams,
    CallToolResult,
    ElicitRequest,
    InputRequiredResult,
    TextContent,
)

from agentpool.errors import AgentPoolError, InvalidRequest, NotFound, Unavailable
from agentpool.events import Event, InterruptClosed
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import Message
from agentpool.pool import AgentPool
from agentpool.requests import RunRequest
from agentpool.runs.approvers import objection_to
from agentpool.store import Cursor, Run
from agentpool_server.answers import current_run, settle
from agentpool_server.mcp_server import results
from agentpool_server.mcp_server.forms import answer_in, form_for
from agentpool_server.mcp_server.peer import McpCaller
from agentpool_server.mcp_server.progress import ProgressReporter
from agentpool_server.mcp_server.tools import McpToolArguments
from agentpool_server.mixins import RunFollower
from agentpool_server.web import validated

Outcome = CallToolResult | InputRequiredResult


class McpToolCall:
    def __init__(self, pool: AgentPool, peer: McpCaller, params: CallToolRequestParams) -> None:
        self._pool = pool
        self._runner = pool.runner
        self._peer = peer
        self._params = params
        self._owns = False
        self._dismissed: set[str] = set()
        """The interrupts that the user saw and left open. Asking again at once would trap them in the form."""
        self._too_late: list[str] = []
        """Those that were answered otherwise before this user's answer came."""

    async def serve(self) -> Outcome:
        """Raises `MCPError` for a `requestState` that does not belong to this call."""
        outcome: Outcome = results.refusal(Unavailable("The client has left."))
        try:
            run = await self._find_run()
            progress = ProgressReporter(run)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(progress.report_to, self._peer)
                tasks.start_soon(self._cancel_on_leaving, tasks.cancel_scope)
                outcome = await self._attend(run, progress)
                tasks.cancel_scope.cancel()
        except* AgentPoolError as errors:
            outcome = results.refusal(_first(errors))
        except* MCPError as errors:
            raise _first(errors) from None
        if self._too_late and isinstance(outcome, CallToolResult):
            late = f"The user's answer to {', '.join(self._too_late)} did not count: it was no longer open."
            outcome.content.append(TextContent(text=late))
        return outcome

    async def _cancel_on_leaving(self, scope: anyio.CancelScope) -> None:
        await self._peer.left.wait()
        scope.cancel()

    async def _find_run(self) -> Run:
        arguments = validated(McpToolArguments, self._params.arguments or {})
        if self._params.request_state is not None or self._params.input_responses:
            return await self._take_answers(arguments.session_id)
        if arguments.prompt and arguments.prompt.strip():
            self._owns = True
            request = RunRequest(
                node=self._params.name,
                messages=(Message.user(arguments.prompt),),
                caller=self._peer.caller,
                session=arguments.session_id or None,
                origin="mcp",
            )
            return await self._runner.submit(request)
        if arguments.session_id:
            return await self._pick_up(arguments.session_id)
        raise InvalidRequest("Give a prompt, or the session_id of a session whose run you want to pick up.")

    async def _pick_up(self, name: str) -> Run:
        caller = self._peer.caller
        session = await self._pool.sessions.get(caller, name)
        if not (run := await current_run(self._runner, caller, session.id)):
            raise NotFound(f"The session {name!r} has no run to pick up. Give a prompt.")
        if run.node != self._params.name:  # its output would not match this tool's schema
            raise InvalidRequest(f"That session's run belongs to {run.node}. Call that tool with this session_id.")
        return run

    async def _take_answers(self, session: str | None) -> Run:
        """The state is just the run's id. It needs no seal or expiry, since the store says who may answer what."""
        caller, replies = self._peer.caller, self._params.input_responses or {}
        foreign = MCPError(INVALID_PARAMS, "The requestState or inputResponses do not belong to this call.")
        try:
            run = await self._runner.get(caller, self._params.request_state or "")
            session_id = (await self._pool.sessions.get(caller, session)).id if session else run.session_id
        except NotFound:
            raise foreign from None
        asked = {interrupt.id: interrupt for interrupt in await self._runner.interrupts_of(caller, run.id)}
        if (run.node, run.session_id) != (self._params.name, session_id) or not replies.keys() <= asked.keys():
            raise foreign
        await self._answer({key: answer_in(reply, asked[key]) for key, reply in replies.items()})
        return await self._runner.get(caller, run.id)

    async def _attend(self, run: Run, progress: ProgressReporter) -> Outcome:
        while not run.ending:
            if run.status != "waiting" or not all(asked.is_open for asked in run.interrupts):  # one is about to expire
                await RunFollower(self._runner, run, progress.note, after=run.cursor, owns=self._owns).follow()
            elif not all(map(self._can_ask, run.interrupts)):
                return results.waiting(run, self._pool, self._peer)
            elif self._peer.asks_by_result:
                requests = {asked.id: ElicitRequest(params=form_for(asked)) for asked in run.interrupts}
                return InputRequiredResult(input_requests={**requests}, request_state=run.id)
            else:
                await self._ask_all(run)
            run = await self._runner.get(self._peer.caller, run.id)
        return results.ended(run)

    def _can_ask(self, asked: Interrupt) -> bool:
        return self._peer.can_elicit and asked.id not in self._dismissed and not objection_to(self._peer.caller, asked)

    async def _ask_all(self, run: Run) -> None:
        """Return when each has been answered or dismissed. One that closes elsewhere is withdrawn here."""
        forms = {asked.id: anyio.CancelScope() for asked in run.interrupts}

        async def ask(asked: Interrupt) -> None:
            with forms[asked.id]:
                await self._answer({asked.id: await self._peer.ask(asked)})

        def withdraw(event: Event, cursor: Cursor) -> None:
            if isinstance(event, InterruptClosed) and event.interrupt.id in forms:
                forms[event.interrupt.id].cancel()

        follower = RunFollower(self._runner, run, withdraw, after=run.cursor, through_waits=True, owns=False)
        async with anyio.create_task_group() as watching:
            watching.start_soon(follower.follow)
            async with anyio.create_task_group() as asking:
                for asked in run.interrupts:
                    asking.start_soon(ask, asked)
            watching.cancel_scope.cancel()

    async def _answer(self, answers: dict[str, Answer | None]) -> None:
        """Store them together, so that allowing a tool for the session does not overrule a rejection beside it."""
        given = {key: answer for key, answer in answers.items() if answer is not None}
        self._dismissed |= answers.keys() - given.keys()
        if given:
            settled = await settle(self._runner, self._peer.caller, given)
            self._too_late += [closed.id for closed in settled.late if closed.answer != given[closed.id]]


def _first(error: Exception) -> Exception:
    match error:
        case ExceptionGroup(exceptions=[Exception() as inner, *_]):
            return _first(inner)
        case _:
            return error
