"""A compiled LangGraph graph as an agent.

Its checkpoints lie in the run's journal while it waits, and beside the session once a turn has completed. So a turn
that fails or is cancelled leaves the graph's state as it was, and the next one learns of it from the transcript.

A LangGraph graph's `interrupt()`s as our approvals, and their answers as what it resumes with.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langgraph.channels.delta import DeltaChannel  # pyright: ignore[reportMissingTypeStubs]
from langgraph.constants import START
from langgraph.pregel import Pregel  # pyright: ignore[reportMissingTypeStubs]
from langgraph.types import Command
from pydantic import TypeAdapter

from agentpool.adapters.python import langchain, user_code
from agentpool.adapters.python.langgraph_checkpoints import (
    LangGraphAction,
    LangGraphCheckpoints,
    LangGraphRounds,
    update_of,
)
from agentpool.adapters.python.langgraph_stream import LangGraphStream
from agentpool.adapters.python.user_code import users_code
from agentpool.adapters.turns import NodeNote, edit_call, without_unanswered_files
from agentpool.errors import RunError
from agentpool.events import Progress
from agentpool.ids import new_id
from agentpool.interrupts import Answer
from agentpool.messages import ChatMessage, Message, ToolCall, as_json, as_text, since_summary
from agentpool.nodes.agent_folders import AgentFolder
from agentpool.nodes.checkpoints import StepVisit, breaks_at
from agentpool.nodes.node import MessageNode, Suspended, Turn
from agentpool.nodes.plan import Plan


@dataclass(frozen=True, slots=True)
class LangGraphInterrupt:
    """One interrupt. LangChain's middleware asks about a `batch` of tool calls, or about a single `call`."""

    id: str
    shape: Literal["batch", "call", "plain"]
    calls: tuple[ToolCall, ...]
    message: str | None = None


def pause_of(node: str, interrupt: Mapping[str, Any], open_calls: Iterable[ToolCall]) -> LangGraphInterrupt:
    unclaimed = list(open_calls)

    def call(action: Mapping[str, Any]) -> ToolCall:
        for index, known in enumerate(unclaimed):
            if (known.name, known.arguments) == (action["name"], action["args"]):
                return unclaimed.pop(index)
        return ToolCall(new_id("call"), action["name"], action["args"])

    value: Any = as_json(interrupt["value"])
    fields = cast("dict[str, Any]", value) if isinstance(value, dict) else {"value": value}
    if {"action_requests", "review_configs"} <= fields.keys():
        return LangGraphInterrupt(interrupt["id"], "batch", tuple(map(call, fields["action_requests"])))
    if fields.get("type") == "tool_approval":
        return LangGraphInterrupt(interrupt["id"], "call", (call(fields),))
    words = next((text for key in ("value", "question", "message") if isinstance(text := fields.get(key), str)), None)
    return LangGraphInterrupt(interrupt["id"], "plain", (ToolCall(new_id("call"), node, fields),), words)


def replies_to(turn: Turn, pauses: Iterable[LangGraphInterrupt], rejected: set[str]) -> dict[str, Any]:
    """What each interrupt returns, by its id. The ids of refused calls are added to `rejected`.

    Raises:
        Suspended: Not all are answered yet.
    """
    asked = [(pause, [_ask(turn, pause, call) for call in pause.calls]) for pause in pauses]
    if any(None in answers for _, answers in asked):
        raise Suspended
    replies: dict[str, Any] = {}
    for pause, answers in asked:
        pairs = list(zip(pause.calls, filter(None, answers), strict=True))
        rejected.update(call.id for call, answer in pairs if not answer.approved)
        if pause.shape == "plain":
            replies[pause.id] = _plain_reply(pairs[0][1])
        else:
            decisions = [_decision(turn, call, answer) for call, answer in pairs]
            replies[pause.id] = {"decisions": decisions} if pause.shape == "batch" else decisions[0]
    return replies


def allowed_in(turn: Turn, pauses: Iterable[LangGraphInterrupt]) -> list[LangGraphAction]:
    """What has been approved of these, as it is to run."""
    answers = ((call, _answer(turn, pause, call)) for pause in pauses for call in pause.calls)
    return [
        LangGraphAction(name=call.name, arguments=call.arguments if answer.arguments is None else answer.arguments)
        for call, answer in answers
        if answer and answer.approved
    ]


def asked_again(allowed: Iterable[LangGraphAction]) -> tuple[LangGraphInterrupt, ...]:
    """A node that acts on an approval may come after the node that asked for it, so a re-run cannot rely on that."""
    return tuple(
        LangGraphInterrupt(
            "again",
            "plain",
            (ToolCall(new_id("call"), action["name"], action["arguments"]),),
            f"This re-run rests on an earlier approval of {action['name']}, and may act on it again.",
        )
        for action in allowed
    )


def allow_again(turn: Turn, pauses: Sequence[LangGraphInterrupt]) -> None:
    """Raises `Suspended` until all are answered, and `RunError` unless they were approved as they stand."""
    asked = [(call, _answer(turn, pause, call)) for pause in pauses for call in pause.calls]
    for call, answer in asked:
        if answer and not (answer.approved and answer.arguments in (None, call.arguments)):
            advice = "To decide anew, run it again from the step that asks."
            raise RunError(f"{call.name} was not approved again as it was. {advice}", "cancelled")
    if unanswered := [call for call, answer in asked if answer is None]:
        for call in unanswered:
            if not user_code.is_shown(turn, call):
                user_code.show(turn, call)
        raise Suspended
    for call, answer in asked:
        user_code.settle(turn, call, cast(Answer, answer))


def _answer(turn: Turn, pause: LangGraphInterrupt, call: ToolCall) -> Answer | None:
    message = pause.message or f"{turn.node.name} wants to run {call.name}."
    return turn.ask(f"{pause.id}.{call.id}", message, kind="approval", call=call)


def _ask(turn: Turn, pause: LangGraphInterrupt, call: ToolCall) -> Answer | None:
    answer = _answer(turn, pause, call)
    if call.native is None:  # no model made this call, so the stream tells nothing of it
        if answer:
            user_code.settle(turn, call, answer)
        else:
            user_code.show(turn, call)
    return answer


def _plain_reply(answer: Answer) -> Any:
    given = (value for value in (answer.value, answer.arguments) if value is not None)
    return answer.approved and next(given, True)


def _decision(turn: Turn, call: ToolCall, answer: Answer) -> dict[str, Any]:
    if not answer.approved:
        return {"type": "reject", "message": answer.refusal}
    if answer.arguments in (None, call.arguments):
        return {"type": "approve"}
    edit_call(turn.transcript, call.id, answer.arguments or {})
    return {"type": "edit", "edited_action": {"name": call.name, "args": answer.arguments}}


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
        return langchain.plan_of(self._graph.get_graph(xray=True))

    @property
    def view(self) -> Plan:
        return _view_of(self._graph)

    def check_state(self, before: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
        update_of(self._graph, changes)

    async def process(self, turn: Turn) -> Any:
        note, config = NodeNote.of(turn, _NOTE), langchain.config_of(turn, self._agent_folder)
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
        changes = {
            name: value
            for task in tasks
            for name, value in (turn.journal.child(task).edit or {}).get("state", {}).items()
        }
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
        given = {key: value for key, value in (langchain.as_object(turn.input.content) or {}).items() if key in fields}
        if "messages" in fields:
            # A caller may set the state's other fields only if the agent's request model says which.
            others = given if self.contract.request else {}
            return {**others, "messages": list(langchain.to_langchain(without_unanswered_files(turn, unseen)))}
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
    plan, inner = langchain.plan_of(graph.get_graph()), dict(graph.get_subgraphs())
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
