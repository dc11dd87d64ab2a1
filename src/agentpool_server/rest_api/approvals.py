"""Approvals, and the other things that runs wait for."""

from __future__ import annotations

from starlette.responses import Response

from agentpool.errors import InvalidRequest, NotFound
from agentpool.interrupts import Answer, Interrupt
from agentpool.store import Page
from agentpool_server.rest_api.inputs import Approval, ApprovalFilter, InterruptAnswer, InterruptFilter, Rejection
from agentpool_server.rest_api.operations import RestCall, respond
from agentpool_server.rest_api.runs import outcome_of
from agentpool_server.rest_api.sessions import id_of


async def list_approvals(call: RestCall, query: ApprovalFilter) -> Page[Interrupt]:
    """List the open approvals, the oldest first."""
    return await list_interrupts(call, InterruptFilter(kind="approval", **query.model_dump()))


async def get_approval(call: RestCall, approval_id: str) -> Interrupt:
    """Get an approval, with its answer if it has one."""
    asked = await call.pool.runner.interrupt(call.caller, approval_id)
    if asked.kind != "approval":
        raise NotFound(f"{asked.id} is a {asked.kind}, not an approval. It is listed under /interrupts.")
    return asked


async def approve(call: RestCall, approval_id: str, body: Approval) -> Response:
    """Let a tool run, and get the run as `invoke` gives it."""
    answer = Answer(approved=True, **body.model_dump(exclude={"wait"}))
    return await _answer(call, await get_approval(call, approval_id), answer, body.wait)


async def reject(call: RestCall, approval_id: str, body: Rejection) -> Response:
    """Refuse a tool, and get the run as `invoke` gives it."""
    answer = Answer(approved=False, note=body.reason)
    return await _answer(call, await get_approval(call, approval_id), answer, body.wait)


async def list_interrupts(call: RestCall, query: InterruptFilter) -> Page[Interrupt]:
    """List the open approvals, questions and breakpoints, the oldest first."""
    session_id = await id_of(call, query.session_id)
    return await call.pool.runner.open_interrupts(
        call.caller, kind=query.kind, session_id=session_id, after=query.after, limit=query.limit
    )


async def answer_interrupt(call: RestCall, interrupt_id: str, body: InterruptAnswer) -> Response:
    """Answer an interrupt of any kind, and get the run as `invoke` gives it."""
    asked = await call.pool.runner.interrupt(call.caller, interrupt_id)
    if asked.kind == "approval" and body.approved is None:
        raise InvalidRequest("approved: An approval needs true or false.")
    answer = Answer(approved=body.approved is not False, **body.model_dump(exclude={"approved", "wait"}))
    return await _answer(call, asked, answer, body.wait)


async def _answer(call: RestCall, asked: Interrupt, answer: Answer, wait: bool) -> Response:
    runner = call.pool.runner
    try:
        await runner.get(call.caller, asked.run_id)
    except NotFound:  # the caller has the approver's role, and the run is someone else's
        await runner.decide(call.caller, {asked.id: answer})
        return respond(204)
    answered = await runner.answer(call.caller, {asked.id: answer})
    return await outcome_of(call, answered.run, wait=wait)
