"""A compiled LangGraph graph as an agent.

Its checkpoints lie in the run's journal while it waits, and beside the session once a turn has completed. So a turn
that fails or is cancelled leaves the graph's state as it was, and the next one learns of it from the transcript.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, cast

from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langgraph.channels.delta import DeltaChannel  # pyright: ignore[reportMissingTypeStubs]
from langgraph.pregel import Pregel  # pyright: ignore[reportMissingTypeStubs]
from langgraph.types import Command
from pydantic import TypeAdapter

from agentpool.errors import RunError
from agentpool.events import Progress
from agentpool.messages import ChatMessage, Message, as_text, since_summary
from agentpool.nodes.external.python import runnables
from agentpool.nodes.external.python.checkpoints import Checkpoints
from agentpool.nodes.external.python.failures import users_code
from agentpool.nodes.external.python.graph_pauses import Pause, pause_of, replies_to
from agentpool.nodes.external.python.graph_stream import GraphStream
from agentpool.nodes.graphs.plan import Plan
from agentpool.nodes.homes import Belongings
from agentpool.nodes.node import MessageNode
from agentpool.nodes.turn import Suspended, Turn
from agentpool.store.notes import Notes

AnyGraph = Pregel[Any, Any, Any, Any]

_NOTE = "langgraph"
_STOP = "stop"


@dataclass(frozen=True, slots=True)
class _Stop:
    """Where a graph stands still: at interrupts, or else at a breakpoint before some nodes."""

    thread: dict[str, Any]
    pauses: tuple[Pause, ...]
    before: tuple[str, ...]
    checkpoint: str


_STOPS = TypeAdapter(_Stop)


class GraphAgent(MessageNode[Any, Any]):
    kind = "python"

    def __init__(self, name: str, graph: AnyGraph, belongings: Belongings) -> None:
        super().__init__(name)
        self._graph = graph
        self._belongings = belongings

    @property
    def topology(self) -> Plan:
        return runnables.plan_of(self._graph.get_graph(xray=True))

    async def process(self, turn: Turn) -> Any:
        notes, config = Notes(turn.run.host.storage), runnables.config_of(turn, self._belongings)
        rejected: set[str] = set()
        async with users_code(turn):
            if stored := turn.recall(_STOP):
                stop = _STOPS.validate_python(stored)
                saver, given = Checkpoints(stop.thread), _resumption(turn, stop, rejected)
            else:
                saver, given = await self._begin(turn, notes)
            graph = self._graph.copy({"checkpointer": saver})
            while True:
                pauses = await _advance(graph, given, config, GraphStream(turn, rejected))
                state = await graph.aget_state(config)
                if not (pauses or state.next):
                    break
                stop = _Stop(saver.thread, pauses, state.next, state.config.get("configurable", {})["checkpoint_id"])
                turn.remember(_STOP, stop)
                given = _resumption(turn, stop, rejected)
            answer = self._answer(state.values)
        self._say(turn, answer)
        deltas = [name for name, channel in cast(Any, graph).channels.items() if isinstance(channel, DeltaChannel)]
        note = {"seen": turn.transcript.messages[-1].id, "thread": saver.lasting(deltas)}
        await turn.run.log.sync()  # the note names the last message, so that must be stored first
        await notes.put(turn.session_id, _NOTE, self.name, note)
        return answer

    async def _begin(self, turn: Turn, notes: Notes) -> tuple[Checkpoints, Any]:
        """The session's checkpoints, and the input that brings the graph up to date with the session."""
        messages = turn.transcript.messages
        ids = [message.id for message in messages]
        for note in await notes.find(None, _NOTE, key=self.name, session_id=turn.session_id):
            if note.value["seen"] in ids:  # or else the session was cleared
                unseen = [m for m in messages[ids.index(note.value["seen"]) + 1 :] if not m.summarizes]
                return Checkpoints(note.value["thread"]), self._input(turn, unseen)
        return Checkpoints({}), self._input(turn, since_summary(messages))

    def _input(self, turn: Turn, unseen: Sequence[Message]) -> Any:
        if not hasattr(self._graph, "builder"):  # an `@entrypoint`, which takes any value
            return turn.input.content
        builder = cast(Any, self._graph).builder
        fields = list(builder.schemas[builder.input_schema])
        given = {key: value for key, value in (runnables.as_object(turn.input.content) or {}).items() if key in fields}
        if "messages" in fields:
            # A caller may set the state's other fields only if the agent's request model says which.
            others = given if self.contract.request else {}
            return {**others, "messages": list(runnables.to_langchain(unseen))}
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


async def _advance(graph: Any, given: Any, config: RunnableConfig, stream: GraphStream) -> tuple[Pause, ...]:
    """Run the graph until it ends or stops, and return the interrupts that it met."""
    met: list[tuple[str, Any]] = []
    parts = graph.astream(given, config, stream_mode=["messages", "tasks"], subgraphs=True, durability="exit")
    status: Progress = "failed"
    try:
        async with aclosing(cast("AsyncGenerator[Any]", parts)) as streamed:
            async for namespace, mode, data in streamed:
                await stream.write(namespace, mode, data)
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


def _resumption(turn: Turn, stop: _Stop, rejected: set[str]) -> Command[Any] | None:
    """The input that lets the graph go on. Raises `Suspended` until there are answers."""
    if stop.pauses:
        return Command(resume=replies_to(turn, stop.pauses, rejected))
    place = " and ".join(stop.before)
    answer = turn.ask(stop.checkpoint, f"{turn.node.name} has paused before {place}.", kind="breakpoint")
    if answer is None:
        raise Suspended
    if not answer.approved:
        raise RunError(f"{turn.node.name} was stopped before {place}.", "cancelled")
    return None
