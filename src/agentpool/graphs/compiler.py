"""Compiles a plan to a pydantic-graph, and runs the plan's steps.

    start -> route -> end
             route -> (each due job) -> its step -> join -> route

The plan's own edges are followed in `route`. As pydantic-graph edges they could neither await a condition nor be
journaled, and the order of a join's results would depend on timing.

Connections are a plan too: the sender is its first step, and every node that they lead to is another.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from pydantic_graph import GraphBuilder, StepContext
from pydantic_graph.join import reduce_list_append

from agentpool.errors import RunError
from agentpool.graphs.plan_run import PlanRun, StepJob, join_replies, render_input, stop_reason_of
from agentpool.messages import ChatMessage, Reply, TeamRun
from agentpool.nodes.checkpoints import StepVisit
from agentpool.nodes.node import AnyNode, Graph, MessageNode, Team, Turn, TurnHandler
from agentpool.nodes.plan import Plan, connection_plan, describe_failures, team_reply
from agentpool.nodes.transcript import NO_HISTORY
from agentpool.nodes.turn import Suspended

MAX_PARALLEL_ITEMS = 10
"""For each step that maps over a list."""


_Outcome = tuple[StepJob, Reply | None]


@dataclass(frozen=True, slots=True)
class _Deps:
    plan_run: PlanRun
    semaphores: defaultdict[str, asyncio.Semaphore] = field(
        default_factory=lambda: defaultdict(lambda: asyncio.Semaphore(MAX_PARALLEL_ITEMS))
    )


@dataclass(frozen=True, slots=True)
class _Stop:
    waiting: bool


class CompiledPlan:
    """A plan as a pydantic-graph, with the node of each step by id."""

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
            work = graph.step(_run_step, node_id=f"step:{step.id}")
            dispatch = dispatch.branch(graph.match(StepJob, matches=lambda job, step=step: job.step is step).to(work))
            graph.add_edge(work, join)
        more: Any = graph.match(list[StepJob], matches=lambda due: not isinstance(due, _Stop))
        decision: Any = graph.decision(node_id="more").branch(graph.match(_Stop).to(graph.end_node))
        graph.add_edge(graph.start_node, route)
        graph.add_edge(route, decision.branch(more.map().to(dispatch)))
        graph.add_edge(join, route)
        self._graph = graph.build()

    async def run(self, turn: Turn, plan_run: PlanRun | None = None) -> PlanRun:
        """Run the plan to its end. Raises `RunError` or `Suspended`."""
        plan_run = plan_run or PlanRun(self._plan, self._nodes, turn)
        stop = await self._graph.run(deps=_Deps(plan_run), inputs=[], infer_name=False)
        if stop.waiting:
            raise Suspended
        return plan_run


async def _route(ctx: StepContext[None, _Deps, list[_Outcome]]) -> list[StepJob] | _Stop:
    plan_run = ctx.deps.plan_run
    for job, reply in ctx.inputs:
        if reply is None:
            return _Stop(waiting=True)
        plan_run.replies[job.key] = reply
    return await plan_run.advance() or _Stop(waiting=False)


async def _run_step(ctx: StepContext[None, _Deps, StepJob]) -> _Outcome:
    async with ctx.deps.semaphores[ctx.inputs.step.id]:
        return ctx.inputs, await _run_job(ctx.deps.plan_run, ctx.inputs)


_compiled: WeakKeyDictionary[Graph, CompiledPlan] = WeakKeyDictionary()


async def run_graph(turn: Turn, graph: Graph) -> Reply:
    """Run a team or graph, and return its answer. Raises `RunError` or `Suspended`."""
    if graph not in _compiled:
        _compiled[graph] = CompiledPlan(graph.plan, graph.nodes)
    plan_run = await _compiled[graph].run(turn)
    return _team_answer(graph, plan_run) if isinstance(graph, Team) else _graph_answer(graph, plan_run)


def _graph_answer(graph: Graph, plan_run: PlanRun) -> Reply:
    if not plan_run.ended:
        raise RunError(f"{graph.name} came to a dead end: no edge to `end` was taken.", "misconfigured")
    if (chosen := graph.plan.output) is not None:
        if chosen not in plan_run.outputs:
            raise RunError(f"{graph.name} ended without running {chosen}, its `output` step.", "misconfigured")
        answer = plan_run.outputs[chosen]
    elif len(plan_run.ended) == 1:
        (answer,) = plan_run.ended.values()
    else:
        answer = join_replies(plan_run.ended)
    return ChatMessage(answer.content, stop_reason=answer.stop_reason)


def _team_answer(team: Team, plan_run: PlanRun) -> Reply:
    messages = [plan_run.outputs[step.id] for step in team.plan.steps]
    failures = [message.error for message in messages if message.error]
    if len(failures) == len(messages):
        details = " ".join(describe_failures(team.plan, messages))
        raise RunError(f"Every member of {team.name} failed. {details}", failures[0].code)
    answers = [message for message in messages if not message.error]
    stop_reason = stop_reason_of(answers[-1:] if team.mode == "sequential" else answers)
    return team_reply(team.plan, team.mode, TeamRun("", stop_reason=stop_reason, messages=()), messages)


async def _run_job(plan_run: PlanRun, job: StepJob) -> Reply | None:
    """Return the job's reply, or None if it is suspended. Raising `Suspended` would cancel the parallel jobs.

    Raises:
        RunError: The job failed, and the plan stops at a failure.
    """
    turn, step = plan_run.turn, job.step
    if step.action == "context":
        turn.run.journal.add_context(step.node, turn.journal.child(job.key).path, job.input.text)
    if step.action != "run":
        return ChatMessage(job.input.content, name=step.node)
    inline = plan_run.plan.relay and not plan_run.replies  # a connection's sender answers in the turn's own session
    try:
        return await _call_node(plan_run, job, inline=inline)
    except Suspended:
        return None
    except RunError as error:
        if inline:
            raise
        if plan_run.plan.on_error == "continue":
            return ChatMessage("", name=step.node, error=error.failure)
        raise RunError(f"In {turn.node.name}, {step.id} failed: {error}", error.failure.code) from error


async def _call_node(plan_run: PlanRun, job: StepJob, *, inline: bool) -> Reply:
    turn, step, node = plan_run.turn, job.step, plan_run.nodes[job.step.id]

    async def call(message: Reply) -> Reply:
        if inline:
            return await turn.call_inline(node, job.key)
        return await turn.call(node, message, job.key, with_history=True, time_limit=step.time_limit)

    visit = StepVisit(turn, job.key, step.id, plan_run.round, inline=inline, stateful=plan_run.stateful)
    if not (inline or plan_run.stateful) and visit.must_pause:
        turn.journal.child(job.key).prompt = plan_run.prompt_of(job)
    try:
        message = turn.input if inline else _input_message(plan_run, job)
    except RunError as error:
        if "input" not in (turn.journal.child(job.key).edit or {}):
            return await visit.run(ChatMessage(None), partial(_fail, error))
        message = plan_run.input_of(job)
    return await (call(message) if turn.journal.child(job.key).is_finished else visit.run(message, call))


async def _fail(error: RunError, _: Reply) -> Reply:
    """Fails a step whose template cannot be rendered, so that it still gets events and a checkpoint to re-run from."""
    raise error


def _input_message(plan_run: PlanRun, job: StepJob) -> ChatMessage[Any]:
    """A job's input with its files. A template that uses the graph's input passes on that input's files too."""
    incoming = plan_run.input_of(job)
    files = incoming.files
    if plan_run.stateful:
        return ChatMessage(incoming.content, files=files)
    if (template := job.step.prompt_template) is not None:
        from agentpool.graphs import templates  # Jinja2 is slow to import

        if "input" in templates.variables_in(template):
            files = tuple(dict.fromkeys(plan_run.turn.input.files + files))
    return ChatMessage(render_input(plan_run.prompt_of(job), plan_run.state), files=files)


def connection_plan_of(sender: AnyNode) -> tuple[Plan, dict[str, AnyNode]]:
    return connection_plan(sender, lambda node: node.connections, lambda node: node.name)


async def follow_connections(turn: Turn, run_node: TurnHandler) -> Reply:
    """Run the turn's node, and pass its answer along its connections. `run_node` runs a node without following them."""
    if _is_following(turn):
        return await turn.call_inline(_WithoutConnections(turn.node, run_node), "alone")
    plan, nodes = connection_plan_of(turn.node)
    steps = {step_id: _WithoutConnections(node, run_node) for step_id, node in nodes.items()}
    plan_run = await CompiledPlan(plan, steps).run(turn)
    return next(iter(plan_run.replies.values()))


def _is_following(turn: Turn) -> bool:
    """Whether the node's own connections led to a team that holds it. Following them again would never end."""
    return any(above.node is turn.node and above.depth == turn.depth for above in turn.lineage[1:])


class _WithoutConnections(MessageNode[Any, Any]):
    """A node as a step of a connection plan, whose edges replace the node's own connections."""

    def __init__(self, node: AnyNode, run_node: TurnHandler) -> None:
        super().__init__(node.name)
        self._node = node
        self._run_node = run_node
        self.agentpool_window = NO_HISTORY

    async def process(self, turn: Turn) -> Any:
        return await self._run_node(self._node, turn)

    def restore(self, reply: Reply) -> ChatMessage[Any]:
        return self._node.restore(reply)
