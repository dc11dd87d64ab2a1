"""Carrying out one job of a walk."""

from __future__ import annotations

from typing import Any

from agentpool.errors import RunError
from agentpool.events import Progress, StepFinished, StepStarted
from agentpool.messages import ChatMessage, Reply
from agentpool.nodes.graphs.walk import Job, Walk
from agentpool.nodes.turn import Suspended, Turn


async def perform(walk: Walk, job: Job) -> Reply | None:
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
        return await (turn.call_inline(walk.nodes[step.id], job.key) if inline else _call(walk, job))
    except Suspended:
        return None
    except RunError as error:
        if inline:
            raise
        if walk.plan.on_error == "continue":
            return ChatMessage("", name=step.node, error=error.failure)
        raise RunError(f"In {turn.node.name}, {step.id} failed: {error}", error.failure.code) from error


async def _call(walk: Walk, job: Job) -> Reply:
    turn, step = walk.turn, job.step

    async def call() -> Reply:
        message = _input(walk, job)
        return await turn.call(walk.nodes[step.id], message, job.key, with_history=True, time_limit=step.time_limit)

    if turn.has_finished(job.key):
        return await call()
    path = f"{turn.path}/{job.key}"
    turn.emit(StepStarted(turn.session_id, path, step.id))
    status: Progress = "cancelled"
    try:
        reply = await call()
        status = "completed"
        return reply
    except (Suspended, RunError) as error:
        status = "waiting" if isinstance(error, Suspended) else "failed"
        raise
    finally:
        turn.emit(StepFinished(turn.session_id, path, step.id, status))


def _input(walk: Walk, job: Job) -> ChatMessage[Any]:
    message = ChatMessage(job.given.content, files=job.given.files)
    shared_prompt = walk.plan.shared_prompt
    before: list[str] = list(_context(walk.turn, job.step.node).values())
    if (template := job.step.prompt_template) is not None:
        from agentpool.nodes.graphs import templates

        variables = walk.variables(job.given)
        variables |= {"prompt": variables["output"], "shared_prompt": shared_prompt or ""}
        files = walk.turn.input.files if "input" in templates.variables_in(template) else ()
        message = ChatMessage(templates.render(template, variables), files=tuple(dict.fromkeys(files + message.files)))
    elif shared_prompt:
        before.insert(0, shared_prompt)
    return ChatMessage("\n\n".join([*before, message.text]), files=message.files) if before else message


def _context(turn: Turn, node: str) -> dict[str, str]:
    """What `context` connections have told a node in this run, by the path of the telling."""
    return _root(turn).recall(f"context:{node}") or {}


def _tell(turn: Turn, job: Job) -> None:
    told = {**_context(turn, job.step.node), f"{turn.path}/{job.key}": job.given.text}
    _root(turn).remember(f"context:{job.step.node}", told)


def _root(turn: Turn) -> Turn:
    return _root(turn.parent) if turn.parent else turn
