"""Answers that another client may have been quicker to give."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from agentpool.errors import Conflict
from agentpool.interrupts import Answer, Interrupt
from agentpool.records import Cursor, Run
from agentpool.requests import Caller
from agentpool.service import Runner


class Settled(NamedTuple):
    run: Run
    after: Cursor | None
    """Follow from here to see what comes of the answers. None if none of them was taken."""
    late: list[Interrupt]
    """Those that had closed before their answer came, which therefore changed nothing."""


async def settle(runner: Runner, caller: Caller, answers: Mapping[str, Answer]) -> Settled:
    """Give, all together, those of one or more answers whose interrupts are still open."""
    refused: dict[str, Answer] | None = None
    while True:
        asked = [await runner.interrupt(caller, interrupt_id) for interrupt_id in answers]
        timely = {interrupt.id: answers[interrupt.id] for interrupt in asked if interrupt.is_open}
        late = [interrupt for interrupt in asked if interrupt.id not in timely]
        if not timely:
            return Settled(await runner.get(caller, asked[-1].run_id), None, late)
        try:
            segment = await runner.answer(caller, timely)
            return Settled(segment.run, segment.after, late)
        except Conflict:
            if timely == refused:  # so it was not that one of them had just closed
                raise
            refused = timely


async def current_run(runner: Runner, caller: Caller, session_id: str) -> Run | None:
    """The run that a session is at or, if another client has seen that to its end, its last."""
    runs = await runner.unfinished(caller, session_id)
    return next(iter(runs or (await runner.recent(caller, session_id=session_id, limit=1)).items), None)


def too_late(closed: Interrupt) -> str:
    """Tells a person that their answer did not count."""
    status = "expired" if closed.status == "open" else closed.status
    return f"Approval {closed.id} was already {status}, so your reply did not change it."
