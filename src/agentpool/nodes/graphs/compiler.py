"""From a plan to a pydantic-graph.

    start -> route -> end
             route -> (each due job) -> its step -> join -> route

The plan's own edges are followed in `route`. As pydantic-graph's edges, they could neither await a condition nor be
journaled, and its joins would collect in the order of timing.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_graph import GraphBuilder, StepContext
from pydantic_graph.join import reduce_list_append

from agentpool.messages import Reply
from agentpool.nodes.graphs.jobs import perform
from agentpool.nodes.graphs.plan import Plan
from agentpool.nodes.graphs.walk import PlanRun, StepJob
from agentpool.nodes.node import AnyNode
from agentpool.nodes.turn import Suspended, Turn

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
