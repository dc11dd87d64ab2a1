"""Runs one case through a node, in a session of its own and with no person to ask."""

from __future__ import annotations

from contextlib import aclosing
from dataclasses import replace
from typing import cast

import anyio

from agentpool.errors import AgentPoolError
from agentpool.evals.conversations import CaseConversation
from agentpool.evals.datasets import Case
from agentpool.evals.metrics import Attempt
from agentpool.events import RunWaiting
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import Message, as_json, as_text
from agentpool.nodes.node import AnyNode, reply_of
from agentpool.requests import Caller, RunOptions, RunRequest
from agentpool.runs import Runner
from agentpool.runs.traces import TraceBuilder
from agentpool.store import Run


async def attempt(node: AnyNode, case: Case, *, approve: bool, time_limit: float | None) -> Attempt:
    host = node.host_context
    runner, caller = cast(Runner, host.runner), host.local_caller
    request = RunRequest(
        node=node.name,
        messages=(Message.user(as_text(case.input)),),
        data=None if isinstance(case.input, str) else as_json(case.input),
        caller=caller,
        origin="eval",
    )
    if conversation := CaseConversation.of(case.input):
        options = RunOptions(instructions=conversation.instructions)
        request = replace(request, messages=conversation.messages, data=None, options=options)
    run = await runner.submit(request, node=None if node.is_registered else node)
    tracer, output, error = TraceBuilder(run), None, None
    try:
        with anyio.fail_after(time_limit):
            await _see_through(runner, caller, run, tracer, approve)
        run = await runner.get(caller, run.id)
        output = node.restore(reply_of(run.ending)).content
    except TimeoutError:
        error = f"There was no answer within {time_limit:g} s."
    except AgentPoolError as failure:
        error = str(failure)
    finally:
        if not run.ending:
            with anyio.CancelScope(shield=True):
                run = await runner.cancel(caller, run.id)
    return Attempt(case, output, error, tracer.trace, run.usage, run.id)


async def _see_through(runner: Runner, caller: Caller, run: Run, tracer: TraceBuilder, approve: bool) -> None:
    async with aclosing(runner.follow(run)) as batches:
        async for batch in batches:
            for record in batch:
                tracer.add(record.event)
                if isinstance(record.event, RunWaiting):
                    asked = record.event.interrupts
                    # A rejection releases nothing, so it needs no approver. An approval does.
                    roles = () if approve else tuple(i.approver_role for i in asked if i.approver_role)
                    answers = {interrupt.id: _answer(interrupt, approve) for interrupt in asked}
                    await runner.answer(replace(caller, roles=caller.roles + roles), answers)


def _answer(interrupt: Interrupt, approve: bool) -> Answer:
    if interrupt.kind == "breakpoint" or (interrupt.kind == "approval" and approve):
        return Answer(approved=True)
    return Answer(approved=False, note="This is an evaluation, and no one is there to answer.")
