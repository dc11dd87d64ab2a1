"""`mcp_approval_response` items, as answers to a run's interrupts."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from agentpool.errors import Conflict, InvalidRequest, NotFound
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import now
from agentpool.requests import Caller
from agentpool.runs import Runner
from agentpool.store import Run
from agentpool_server.openai_api_server.responses.inputs import ApprovalResponse

ALONE = "Send an mcp_approval_response without new messages, and those once the run has gone on."


@dataclass(frozen=True, slots=True)
class Settled:
    """Where a run stands after the answers. The fields are those of `Stretch`."""

    run: Run
    after: int | None
    since: datetime
    notice: str

    @property
    def unanswered(self) -> list[str]:
        return [i.id for i in self.run.interrupts if _is_open(i) and i.created_at == self.since]


async def settle(runner: Runner, caller: Caller, sent: Sequence[ApprovalResponse], session_id: str | None) -> Settled:
    """Answer those that are still open. If none is, what the run made of the earlier answers is the outcome."""
    given = {response.approval_request_id: response for response in sent}
    if any(response.approve != given[response.approval_request_id].approve for response in sent):
        raise InvalidRequest("The input both approves and rejects the same request.")
    asked = [await runner.interrupt(caller, interrupt_id) for interrupt_id in given]
    if stray := next((i for i in asked if session_id not in (None, i.session_id)), None):
        raise NotFound(f"There is no approval {stray.id!r} in this conversation.")
    still_open = [interrupt for interrupt in asked if _is_open(interrupt)]
    overruled = (i for i in asked if i not in still_open and (i.status == "approved") != given[i.id].approve)
    notice = "\n".join(map(_notice, overruled))
    if not still_open:
        closed = [i for i in await runner.interrupts_of(caller, asked[-1].run_id) if not _is_open(i)]
        run = await runner.get(caller, asked[-1].run_id)
        stopped = run.ended_at or any(map(_is_open, run.interrupts))
        return Settled(run, None if stopped else run.position, max(i.created_at for i in closed), notice)
    try:
        run, after = await runner.answer(caller, {i.id: _answer(i, given[i.id]) for i in still_open})
    except Conflict:
        if all([_is_open(await runner.interrupt(caller, interrupt.id)) for interrupt in still_open]):
            raise
        return await settle(runner, caller, sent, session_id)  # another client was quicker
    return Settled(run, after.position, still_open[0].created_at, notice)


async def check_closed(runner: Runner, caller: Caller, sent: Sequence[ApprovalResponse]) -> None:
    """Answers that new messages follow can only be history. One that is still awaited must not be dropped."""
    for response in sent:
        with suppress(NotFound):
            if _is_open(await runner.interrupt(caller, response.approval_request_id)):
                raise InvalidRequest(ALONE)


def _answer(interrupt: Interrupt, response: ApprovalResponse) -> Answer:
    if interrupt.kind != "question" or not response.approve:
        return Answer(approved=response.approve, note=response.reason)
    if not response.reason:
        raise InvalidRequest(f"{interrupt.id} is a question. Give the reply as the reason, or set approve to false.")
    return Answer(approved=True, value=response.reason)


def _is_open(interrupt: Interrupt) -> bool:
    return interrupt.status == "open" and interrupt.expires_at > now()


def _notice(closed: Interrupt) -> str:
    status = "expired" if closed.status == "open" else closed.status
    return f"Approval {closed.id} was already {status}, so this answer did not change it."
