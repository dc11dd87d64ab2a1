"""A compiled LangGraph graph as an agent.

Its checkpoints lie in the run's journal while it waits, and beside the session once a turn has completed. So a turn
that fails or is cancelled leaves the graph's state as it was, and the next one learns of it from the transcript.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, cast

from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langgraph.channels.delta import DeltaChannel  # pyright: ignore[reportMissingTypeStubs]
from langgraph.constants import START
from langgraph.pregel import Pregel  # pyright: ignore[reportMissingTypeStubs]
from langgraph.types import Command
from pydantic import TypeAdapter

from agentpool.errors import RunError
from agentpool.events import Progress
from agentpool.messages import ChatMessage, Message, as_text, since_summary
from agentpool.nodes.checkpoints import StepVisit, breaks_at, edit_of
from agentpool.nodes.external.backlog import without_unanswered_files
from agentpool.nodes.external.notes import NodeNote
from agentpool.nodes.external.python import runnables
from agentpool.nodes.external.python.checkpoints import LangGraphCheckpoints
from agentpool.nodes.external.python.failures import users_code
from agentpool.nodes.external.python.graph_pauses import (
    LangGraphInterrupt,
    allow_again,
    allowed_in,
    asked_again,
    pause_of,
    replies_to,
)
from agentpool.nodes.external.python.graph_rounds import LangGraphRounds, update_of
from agentpool.nodes.external.python.graph_stream import LangGraphStream
from agentpool.nodes.graphs.plan import Plan
from agentpool.nodes.homes import AgentFolder
from agentpool.nodes.node import MessageNode
from agentpool.nodes.turn import Suspended, Turn

AnyGraph = Pregel[Any, Any, Any, Any]

_NOTE = "langgraph"
_STOP = "stop"


@dataclass(frozen=True, slots=True)
class _Stop:
    """Where a graph stands still: at interrupts, or else before the nodes of its last round."""

    thread: dict[str, Any]
    pauses: tuple[LangGraphInterrupt, ...] = ()
    rerun: bool = False
    """The run begins here. Its `pauses` ask again for what the original had been allowed."""


_STOPS = TypeAdapter(_Stop)


class LangGraphAgent(MessageNode[Any, Any]):
    kind = "python"

    def __init__(self, name: str, graph: AnyGraph, agent_folder: AgentFolder) -> None:
        super().__init__(name)
        self._graph = graph
        self._agent_folder = agent_folder

    @property
    def topology(self) -> Plan:
        return runnables.plan_of(self._graph.get_graph(xray=True))

    @property
    def view(self) -> Plan:
        return _view_of(self._graph)

    def check_state(self, before: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
        update_of(self._graph, changes)

    async def process(self, turn: Turn) -> Any:
        note, config = NodeNote.of(turn, _NOTE), runnables.config_of(turn, self._agent_folder)
        channels = cast(Any, self._graph).channels
        deltas = [name for name, channel in channels.items() if isinstance(channel, DeltaChannel)]
        rounds = LangGraphRounds(turn, deltas)
        rejected: set[str] = set()
        async with users_code(turn):
            if rounds.all and not turn.recall(_STOP):
                if gone := {*rounds.all[-1]["tasks"].values()} - self._graph.nodes.keys():
                    raise RunError(
                        f"{self.name} has no node {min(gone)} any more. Run all of it again.", "misconfigured"
                    )
                turn.remember(_STOP, _Stop(rounds.thread(), asked_again(rounds.all[-1]["allowed"]), rerun=True))
            stream = LangGraphStream(turn, rejected, rounds=rounds)
            if stored := turn.recall(_STOP):
                stop = _STOPS.validate_python(stored)
                saver, given = LangGraphCheckpoints(stop.thread), self._resumption(turn, stop, rounds, rejected)
                if stop.rerun:
                    stream.restate((await self._graph.copy({"checkpointer": saver}).aget_state(config)).values)
            else:
                saver, given = self._begin(turn, await note.read())
                rounds.begin(saver.thread)
            graph = self._graph.copy({"checkpointer": saver, "interrupt_before_nodes": self._breakpoints(turn)})
            while True:
                try:
                    pauses = await _advance(graph, given, config, stream, rounds)
                finally:
                    rounds.keep(saver.thread)
                state = await graph.aget_state(config)
                if not (pauses or state.next):
                    break
                turn.remember(_STOP, stop := _Stop(saver.thread, pauses))
                given = self._resumption(turn, stop, rounds, rejected)
                stream = LangGraphStream(turn, rejected, rounds=rounds)
            answer = self._answer(state.values)
        self._say(turn, answer)
        await turn.run.log.sync()  # the note names the last message, so that must be stored first
        await note.write({"seen": turn.transcript.messages[-1].id, "thread": saver.lasting(deltas)})
        return answer

    def _breakpoints(self, turn: Turn) -> Any:
        own, wanted = self._graph.interrupt_before_nodes, turn.run.breakpoints
        names = [name for name in self._graph.nodes if name != START and breaks_at(wanted, turn.node.name, name)]
        return own if own == "*" else [*own, *names]

    def _resumption(self, turn: Turn, stop: _Stop, rounds: LangGraphRounds, rejected: set[str]) -> Command[Any] | None:
        """The input that lets the graph go on. Raises `Suspended` until there are answers."""
        if stop.pauses and not stop.rerun:
            replies = replies_to(turn, stop.pauses, rejected)
            rounds.allow(allowed_in(turn, stop.pauses))
            return Command(resume=replies)
        tasks = rounds.all[-1]["tasks"]
        visits = [
            StepVisit(turn, task, name, len(rounds.all), inline=True, stateful=True) for task, name in tasks.items()
        ]
        waits = False
        for visit in [visit for visit in visits if visit.is_held] or ([] if stop.rerun else visits):
            try:
                visit.hold()
            except Suspended:
                waits = True
        if waits:
            raise Suspended
        if stop.rerun:
            allow_again(turn, stop.pauses)
            rounds.allow(rounds.all[-1]["allowed"])
        changes = {name: value for task in tasks for name, value in edit_of(turn, task).get("state", {}).items()}
        return Command(update=update_of(self._graph, changes)) if changes else None

    def _begin(self, turn: Turn, last: Mapping[str, Any]) -> tuple[LangGraphCheckpoints, Any]:
        """The session's checkpoints, and the input that brings the graph up to date with the session."""
        messages = turn.transcript.messages
        ids = [message.id for message in messages]
        if last and last["seen"] in ids:  # or else the session was cleared
            unseen = [m for m in messages[ids.index(last["seen"]) + 1 :] if not m.summarizes]
            return LangGraphCheckpoints(last["thread"]), self._input(turn, unseen)
        return LangGraphCheckpoints({}), self._input(turn, since_summary(messages))

    def _input(self, turn: Turn, unseen: Sequence[Message]) -> Any:
        if not hasattr(self._graph, "builder"):  # an `@entrypoint`, which takes any value
            return turn.input.content
        builder = cast(Any, self._graph).builder
        fields = list(builder.schemas[builder.input_schema])
        given = {key: value for key, value in (runnables.as_object(turn.input.content) or {}).items() if key in fields}
        if "messages" in fields:
            # A caller may set the state's other fields only if the agent's request model says which.
            others = given if self.contract.request else {}
            return {**others, "messages": list(runnables.to_langchain(without_unanswered_files(turn, unseen)))}
        return given or {fields[0]: turn.input.text}

    def _answer(self, values: Any) -> Any:
        shown = self._graph.output_channels
        if isinstance(shown, str):
            return values
        output = {name: values[name] for name in shown if name in values}
        if output.get("structured_response") is not None:
            return output["structured_response"]
        if (model := self.contract.response) and model.model_fields.keys() & output.keys():
            return {name: value for name, value in output.items() if name in model.model_fields}
        if messages := output.get("messages"):
            last = messages[-1]
            if getattr(last, "type", None) == "human":
                raise RunError(f"{self.name} ended without adding a message.")
            return str(last.text) if isinstance(last, AIMessage) else getattr(last, "content", last)
        return next(iter(output.values())) if len(output) == 1 else output

    def _say(self, turn: Turn, answer: Any) -> None:
        """See that the answer is the last word, also where a subgraph or plain code gave it."""
        text = as_text(self.contract.read_response(self.name, ChatMessage(answer)).content)
        if not (turn.transcript.answered and turn.transcript.own[-1].text == text):
            turn.transcript.add_text(text)
            turn.transcript.finish_message()


def _view_of(graph: Any) -> Plan:
    plan, inner = runnables.plan_of(graph.get_graph()), dict(graph.get_subgraphs())
    steps = (replace(step, inner=_view_of(inner[step.id])) if step.id in inner else step for step in plan.steps)
    return replace(plan, steps=tuple(steps))


async def _advance(
    graph: Any, given: Any, config: RunnableConfig, stream: LangGraphStream, rounds: LangGraphRounds
) -> tuple[LangGraphInterrupt, ...]:
    """Run the graph until it ends or stops, and return the interrupts that it met."""
    met: list[tuple[str, Any]] = []
    parts = graph.astream(
        given, config, stream_mode=["messages", "tasks", "checkpoints"], subgraphs=True, durability="sync"
    )
    status: Progress = "failed"
    try:
        async with aclosing(cast("AsyncGenerator[Any]", parts)) as streamed:
            async for namespace, mode, data in streamed:
                if mode != "checkpoints":
                    await stream.write(namespace, mode, data)
                elif not namespace:
                    rounds.reach(data)
                if mode == "tasks":
                    met += [(data["name"], interrupt) for interrupt in data.get("interrupts", ())]
        status = "waiting" if met else "completed"
    except asyncio.CancelledError:
        status = "cancelled"
        raise
    finally:
        await stream.close(status)
    # An interrupt is told once by each graph that it passes through, and first by its own.
    innermost = {interrupt["id"]: (node, interrupt) for node, interrupt in reversed(met)}
    return tuple(pause_of(node, interrupt, stream.open_calls) for node, interrupt in reversed(innermost.values()))
