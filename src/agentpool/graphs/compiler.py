"""From a plan to a pydantic-graph.

    start -> route -> end
             route -> (each due job) -> its step -> join -> route

The plan's own edges are followed in `route`. As pydantic-graph's edges, they could neither await a condition nor be
journaled, and its joins would collect in the order of timing.

Carrying out one job of a walk.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic_graph import GraphBuilder, StepContext
from pydantic_graph.join import reduce_list_append

from agentpool.errors import RunError
from agentpool.graphs.plan_run import PlanRun, StepJob
from agentpool.messages import ChatMessage, Reply
from agentpool.nodes.checkpoints import StepVisit, edit_of
from agentpool.nodes.node import AnyNode, Suspended, Turn
from agentpool.nodes.plan import Plan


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
        from agentpool.graphs import templates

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


ITEMS_AT_ONCE = 10

_Outcome = tuple[StepJob, Reply | None]


@dataclass(frozen=True, slots=True)
class _Deps:
    walk: PlanRun
    seats: defaultdict[str, asyncio.Semaphore] = field(
        default_factory=lambda: defaultdict(lambda: asyncio.Semaphore(ITEMS_AT_ONCE))
    )


@dataclass(frozen=True, slots=True)
class _Stop:
    waiting: bool


class CompiledPlan:
    """A compiled plan, with the node of each step by id."""

    def __init__(self, plan: Plan, nodes: Mapping[str, AnyNode]) -> None:
        self._plan = plan
        self._nodes = nodes
        graph: GraphBuilder[None, _Deps, Any, _Stop] = GraphBuilder(
            deps_type=_Deps, input_type=list, output_type=_Stop, auto_instrument=False
        )
        route = graph.step(_route, node_id="route")
        join: Any = graph.join(reduce_list_append, initial_factory=list[_Outcome], node_id="join")
        dispatch: Any = graph.decision(node_id="dispatch")
        for step in plan.steps:
            work = graph.step(_work, node_id=f"step:{step.id}")
            dispatch = dispatch.branch(graph.match(StepJob, matches=lambda job, step=step: job.step is step).to(work))
            graph.add_edge(work, join)
        more: Any = graph.match(list[StepJob], matches=lambda due: not isinstance(due, _Stop))
        decision: Any = graph.decision(node_id="more").branch(graph.match(_Stop).to(graph.end_node))
        graph.add_edge(graph.start_node, route)
        graph.add_edge(route, decision.branch(more.map().to(dispatch)))
        graph.add_edge(join, route)
        self._graph = graph.build()

    async def run(self, turn: Turn, walk: PlanRun | None = None) -> PlanRun:
        """Raises `RunError` or `Suspended`."""
        walk = walk or PlanRun(self._plan, self._nodes, turn)
        stop = await self._graph.run(deps=_Deps(walk), inputs=[], infer_name=False)
        if stop.waiting:
            raise Suspended
        return walk


async def _route(ctx: StepContext[None, _Deps, list[_Outcome]]) -> list[StepJob] | _Stop:
    walk = ctx.deps.walk
    for job, reply in ctx.inputs:
        if reply is None:
            return _Stop(waiting=True)
        walk.replies[job.key] = reply
    return await walk.advance() or _Stop(waiting=False)


async def _work(ctx: StepContext[None, _Deps, StepJob]) -> _Outcome:
    async with ctx.deps.seats[ctx.inputs.step.id]:
        return ctx.inputs, await perform(ctx.deps.walk, ctx.inputs)
