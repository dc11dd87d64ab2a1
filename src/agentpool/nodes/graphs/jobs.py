"""Carrying out one job of a walk."""

from __future__ import annotations

from functools import partial
from typing import Any

from agentpool.errors import RunError
from agentpool.messages import ChatMessage, Reply
from agentpool.nodes.checkpoints import StepVisit, edit_of
from agentpool.nodes.graphs.walk import PlanRun, StepJob
from agentpool.nodes.turn import Suspended, Turn


async def perform(walk: PlanRun, job: StepJob) -> Reply | None:
    """The job's reply, or None if it waits for an answer: as an exception, that would cancel the jobs beside it.

    Raises:
        RunError: The job failed, and the plan stops at a failure.
    """
    turn, step = walk.turn, job.step
    if step.action == "context":
        _tell(turn, job)
    if step.action != "run":
        return ChatMessage(job.given.content, name=step.node)
    inline = walk.plan.relay and not walk.replies
    try:
        return await _call(walk, job, inline=inline)
    except Suspended:
        return None
    except RunError as error:
        if inline:
            raise
        if walk.plan.on_error == "continue":
            return ChatMessage("", name=step.node, error=error.failure)
        raise RunError(f"In {turn.node.name}, {step.id} failed: {error}", error.failure.code) from error


async def _call(walk: PlanRun, job: StepJob, *, inline: bool) -> Reply:
    turn, step, node = walk.turn, job.step, walk.nodes[job.step.id]

    async def call(message: Reply) -> Reply:
        if inline:
            return await turn.call_inline(node, job.key)
        return await turn.call(node, message, job.key, with_history=True, time_limit=step.time_limit)

    visit = StepVisit(turn, job.key, step.id, walk.round, inline=inline, stateful=walk.stateful)
    try:
        message = turn.input if inline else _input(walk, job)
    except RunError as error:
        if "input" not in edit_of(turn, job.key):
            return await visit.make(ChatMessage(None), partial(_fail, error))
        message = walk.given(job)
    return await (call(message) if turn.has_finished(job.key) else visit.make(message, call))


async def _fail(error: RunError, _: Reply) -> Reply:
    """A step whose template cannot be filled in still gets its events, and a checkpoint to mend it from."""
    raise error


def _input(walk: PlanRun, job: StepJob) -> ChatMessage[Any]:
    given = walk.given(job)
    message = ChatMessage(given.content, files=given.files)
    if walk.stateful:
        return message
    shared_prompt = walk.plan.shared_prompt
    before: list[str] = list(_context(walk.turn, job.step.node).values())
    if (template := job.step.prompt_template) is not None:
        from agentpool.nodes.graphs import templates

        variables = walk.variables(given)
        variables |= {"prompt": variables["output"], "shared_prompt": shared_prompt or ""}
        files = walk.turn.input.files if "input" in templates.variables_in(template) else ()
        message = ChatMessage(templates.render(template, variables), files=tuple(dict.fromkeys(files + message.files)))
    elif shared_prompt:
        before.insert(0, shared_prompt)
    return ChatMessage("\n\n".join([*before, message.text]), files=message.files) if before else message


def _context(turn: Turn, node: str) -> dict[str, str]:
    """What `context` connections have told a node in this run, by the path of the telling."""
    return _root(turn).recall(f"context:{node}") or {}


def _tell(turn: Turn, job: StepJob) -> None:
    told = {**_context(turn, job.step.node), f"{turn.path}/{job.key}": job.given.text}
    _root(turn).remember(f"context:{job.step.node}", told)


def _root(turn: Turn) -> Turn:
    return _root(turn.parent) if turn.parent else turn
