"""The routes for approvals and other interrupts: reading and answering them, and the grants that answers leave."""

from __future__ import annotations

from starlette.responses import Response

from agentpool.errors import InvalidRequest, NotFound
from agentpool.interrupts import Answer, Interrupt, InterruptKind, StatusFilter
from agentpool.records import Page
from agentpool.service import Grant, SessionGrant
from agentpool_server.rest_api.operations import Json, JsonObject, Paging, RestBody, RestCall, Wait, respond
from agentpool_server.rest_api.runs import ApprovalView, InSession, run_response
from agentpool_server.rest_api.sessions import session_id_for


class Approval(RestBody):
    arguments: JsonObject | None = None
    """Run the tool with these instead of the model's. They must match the approval's `parameters`."""
    note: str | None = None
    for_session: bool = False
    """Do not ask again in this session about the calls of this tool that the same rule asks about."""
    wait: Wait = True


class Rejection(RestBody):
    reason: str | None = None
    """The model sees it."""
    wait: Wait = True


class InterruptAnswer(Approval):
    approved: bool | None = None
    """Required for an approval. For a question or a breakpoint it is true unless given."""
    value: Json = None
    """The reply to a question."""


class ApprovalFilter(InSession):
    status: StatusFilter = "open"
    """Open ones are listed oldest first, and the others newest first."""
    tool: str | None = None
    """Only those about this tool. It needs a `status` other than `open`."""


class InterruptFilter(ApprovalFilter):
    kind: InterruptKind | None = None


async def list_approvals(call: RestCall, query: ApprovalFilter) -> Page[ApprovalView]:
    """List approvals, by default the open ones."""
    page = await list_interrupts(call, InterruptFilter(kind="approval", **query.model_dump()))
    return Page(await ApprovalView.of(call, page.items), page.next)


async def get_approval(call: RestCall, approval_id: str) -> ApprovalView:
    """Get an approval, with its answer if it has one."""
    [view] = await ApprovalView.of(call, [await _find_approval(call, approval_id)])
    return view


async def approve(call: RestCall, approval_id: str, body: Approval) -> Response:
    """Let a tool run, and get the run as `invoke` gives it."""
    answer = Answer(approved=True, **body.model_dump(exclude={"wait"}))
    return await _answer(call, await _find_approval(call, approval_id), answer, body.wait)


async def reject(call: RestCall, approval_id: str, body: Rejection) -> Response:
    """Refuse a tool, and get the run as `invoke` gives it."""
    answer = Answer(approved=False, note=body.reason)
    return await _answer(call, await _find_approval(call, approval_id), answer, body.wait)


async def list_interrupts(call: RestCall, query: InterruptFilter) -> Page[Interrupt]:
    """List approvals, questions and breakpoints, by default the open ones."""
    filters = query.model_dump(exclude={"status", "tool"})
    filters["session_id"] = await session_id_for(call, query.session_id)
    if query.status == "open":
        if query.tool is not None:
            raise InvalidRequest("tool: This filter needs a `status` other than open.")
        return await call.service.runs.open_interrupts(call.caller, **filters)
    return await call.service.approvals.recent(call.caller, query.status, tool=query.tool, **filters)


async def get_interrupt(call: RestCall, interrupt_id: str) -> Interrupt:
    """Get an interrupt of any kind, with its answer if it has one."""
    return await call.service.runs.interrupt(call.caller, interrupt_id)


async def answer_interrupt(call: RestCall, interrupt_id: str, body: InterruptAnswer) -> Response:
    """Answer an interrupt of any kind, and get the run as `invoke` gives it."""
    interrupt = await call.service.runs.interrupt(call.caller, interrupt_id)
    if interrupt.kind == "approval" and body.approved is None:
        raise InvalidRequest("approved: An approval needs true or false.")
    answer = Answer(approved=body.approved is not False, **body.model_dump(exclude={"approved", "wait"}))
    return await _answer(call, interrupt, answer, body.wait)


async def list_all_grants(call: RestCall, query: Paging) -> Page[SessionGrant]:
    """List the grants of all sessions, the most recently used session first. `limit` counts sessions."""
    return await call.service.approvals.all_grants(call.caller, after=query.after, limit=query.limit)


async def list_grants(call: RestCall, name: str) -> Page[Grant]:
    """List what was allowed for the rest of a session."""
    return Page(await call.service.approvals.grants(call.caller, name), None)


async def revoke_grant(call: RestCall, name: str, grant_id: str) -> None:
    """Take a grant back, so that its calls ask again."""
    await call.service.approvals.revoke_grant(call.caller, name, grant_id)


async def _find_approval(call: RestCall, approval_id: str) -> Interrupt:
    interrupt = await call.service.runs.interrupt(call.caller, approval_id)
    if interrupt.kind != "approval":
        raise NotFound(f"{interrupt.id} is a {interrupt.kind}, not an approval. It is listed under /interrupts.")
    return interrupt


async def _answer(call: RestCall, interrupt: Interrupt, answer: Answer, wait: bool) -> Response:
    runner = call.service.runs
    try:
        await runner.get(call.caller, interrupt.run_id)
    except NotFound:  # the caller has the approver's role, and the run is someone else's
        await runner.decide(call.caller, {interrupt.id: answer})
        return respond(204)
    answered = await runner.answer(call.caller, {interrupt.id: answer})
    return await run_response(call, answered.run, wait=wait)
