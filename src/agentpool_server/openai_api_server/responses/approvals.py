"""`mcp_approval_response` items, as answers to a run's interrupts."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from agentpool.errors import InvalidRequest, NotFound
from agentpool.interrupts import Answer, Interrupt
from agentpool.requests import Caller
from agentpool.runs import Runner
from agentpool.store import Run
from agentpool_server.answers import settle, too_late
from agentpool_server.openai_api_server.chat.approvals import TextReply
from agentpool_server.openai_api_server.responses.inputs import ApprovalResponse
from agentpool_server.replies import UNCLEAR_REPLY, read_reply

ALONE = "Send an mcp_approval_response without new messages, and those once the run has gone on."


@dataclass(frozen=True, slots=True)
class Standing:
    """Where a run stands after the answers. The fields are those of `Stretch`."""

    run: Run
    after: int | None
    since: datetime
    notice: str

    @property
    def unanswered(self) -> list[str]:
        return [i.id for i in self.run.interrupts if i.is_open and i.created_at == self.since]


async def take(runner: Runner, caller: Caller, sent: Sequence[ApprovalResponse], session_id: str | None) -> Standing:
    """Answer those that are still open. If none is, what the run made of the earlier answers is the outcome."""
    given = {response.approval_request_id: response for response in sent}
    if any(response.approve != given[response.approval_request_id].approve for response in sent):
        raise InvalidRequest("The input both approves and rejects the same request.")
    asked = [await runner.interrupt(caller, interrupt_id) for interrupt_id in given]
    if stray := next((i for i in asked if session_id not in (None, i.session_id)), None):
        raise NotFound(f"There is no approval {stray.id!r} in this conversation.")
    return await _give(runner, caller, asked, {i.id: _answer(i, given[i.id]) for i in asked})


async def take_text(runner: Runner, caller: Caller, reply: TextReply) -> Standing:
    """As `take`, for a reply in words. One that is unclear leaves the run as it is."""
    if reply.answer:
        return await _give(runner, caller, reply.asked, {interrupt.id: reply.answer for interrupt in reply.asked})
    return Standing(await runner.get(caller, reply.asked[0].run_id), None, reply.asked[0].created_at, UNCLEAR_REPLY)


async def _give(runner: Runner, caller: Caller, asked: Sequence[Interrupt], answers: dict[str, Answer]) -> Standing:
    run, after, late = await settle(runner, caller, answers)
    notice = "\n".join(too_late(i) for i in late if _differs(i, answers[i.id]))
    if after:
        taken = {i.id for i in asked} - {i.id for i in late}
        return Standing(run, after.position, max(i.created_at for i in asked if i.id in taken), notice)
    since = max(i.created_at for i in await runner.interrupts_of(caller, run.id) if not i.is_open)
    stopped = run.ended_at or any(i.is_open for i in run.interrupts)
    return Standing(run, None if stopped else run.position, since, notice)


async def check_closed(runner: Runner, caller: Caller, sent: Sequence[ApprovalResponse]) -> None:
    """Answers that new messages follow can only be history. One that is still awaited must not be dropped."""
    for response in sent:
        with suppress(NotFound):
            if (await runner.interrupt(caller, response.approval_request_id)).is_open:
                raise InvalidRequest(ALONE)


def _answer(interrupt: Interrupt, response: ApprovalResponse) -> Answer:
    if interrupt.kind != "question" or not response.approve:
        return Answer(approved=response.approve, note=response.reason)
    answer = read_reply(interrupt, response.reason or "")
    if interrupt.is_open and not answer.approved:
        raise InvalidRequest(f"{interrupt.id} is a question. Give the reply as the reason, or set approve to false.")
    return answer


def _differs(closed: Interrupt, sent: Answer) -> bool:
    stored = closed.answer or Answer(approved=False)
    return (stored.approved, stored.value) != (sent.approved, sent.value)
