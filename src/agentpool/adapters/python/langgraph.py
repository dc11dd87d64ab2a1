"""A compiled LangGraph graph as an agent, with its `interrupt()` calls as approvals.

The graph's checkpoints are stored in the run's journal while the run waits, and in a session note once a turn has
completed. So a failed or cancelled turn leaves the graph's state unchanged, and the next turn gets its messages from
the transcript.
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

from agentpool.adapters.python.langchain import input_fields, runnable_config, to_langchain, to_plan
from agentpool.adapters.python.langchain_metering import HeldAttempts, metering_callbacks
from agentpool.adapters.python.langgraph_checkpoints import (
    ApprovedAction,
    LangGraphCheckpointSaver,
    LangGraphRounds,
    state_update,
)
from agentpool.adapters.python.langgraph_stream import LangGraphStreamReader
from agentpool.adapters.turns import (
    NodeNote,
    edits_arguments,
    messages_of_passing_runs,
    record_action,
    record_answer,
    running_user_code,
    update_arguments,
    without_unanswered_files,
)
from agentpool.errors import RunError
from agentpool.events import Progress
from agentpool.ids import new_id
from agentpool.interrupts import Answer
from agentpool.messages import ChatMessage, Message, ToolCall, as_json, as_text, since_summary
from agentpool.nodes.agent_folders import AgentFolder
from agentpool.nodes.checkpoints import StepVisit, breakpoints_of, has_breakpoint
from agentpool.nodes.node import MessageNode, Turn
from agentpool.nodes.plan import Plan
from agentpool.nodes.turn import Suspended

_THREAD_NOTE = "langgraph"
"""Holds the graph's `thread` of checkpoints, and the id of the last message `seen`."""
_STOP_KEY = "stop"


@dataclass(frozen=True, slots=True)
class LangGraphInterrupt:
    """One `interrupt()` of the graph. It is journaled, so keep the field names."""

    id: str
    shape: Literal["batch", "call", "plain"]
    """LangChain's middleware asks about a `batch` of tool calls or a single `call`. Any other value is `plain`."""
    calls: tuple[ToolCall, ...]
    message: str | None = None


@dataclass(frozen=True, slots=True)
class _StoppedGraph:
    """A graph that stopped at interrupts or, without any, before the nodes of its last round. It is journaled."""

    thread: dict[str, Any]
    pauses: tuple[LangGraphInterrupt, ...] = ()
    rerun: bool = False
    """A re-run starts here. Its `pauses` ask again for the approvals that the original run had been given."""


_STOPPED_GRAPH = TypeAdapter(_StoppedGraph)


class _BreakpointNodes(Sequence[str]):
    """The nodes to stop before. LangGraph reads it in every round, so it follows the run's present breakpoints."""

    def __init__(self, graph: Pregel[Any, Any, Any, Any], turn: Turn) -> None:
        self._graph = graph
        self._turn = turn

    def __len__(self) -> int:
        return len(self._names())

    def __getitem__(self, index: Any) -> Any:
        return cast(Any, self._names())[index]

    def _names(self) -> list[str]:
        requested, graph = breakpoints_of(self._turn.run), self._turn.node.name
        names = (name for name in self._graph.nodes if name != START and has_breakpoint(requested, graph, name))
        return [*self._graph.interrupt_before_nodes, *names]


class LangGraphAgent(MessageNode[Any, Any]):
    """Runs a compiled graph or an `@entrypoint`, whose state lasts for the session."""

    kind = "python"

    def __init__(self, name: str, graph: Pregel[Any, Any, Any, Any], agent_folder: AgentFolder) -> None:
        super().__init__(name)
        self._graph = graph
        self._agent_folder = agent_folder

    @property
    def topology(self) -> Plan:
        return to_plan(self._graph.get_graph(xray=True))

    @property
    def view(self) -> Plan:
        return _nested_plan(self._graph)

    def check_state(self, before: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
        state_update(self._graph, changes)

    async def process(self, turn: Turn) -> Any:
        note, config = NodeNote.of(turn, _THREAD_NOTE), runnable_config(turn, self._agent_folder)
        channels = cast(Any, self._graph).channels
        delta_channels = [name for name, channel in channels.items() if isinstance(channel, DeltaChannel)]
        rounds = LangGraphRounds(turn, delta_channels)
        rejected: set[str] = set()
        held = HeldAttempts(turn.transcript.own_messages)
        async with running_user_code(turn), metering_callbacks(turn, held) as callbacks:
            config["callbacks"] = callbacks
            if rounds.all and not turn.recall(_STOP_KEY):
                turn.remember(_STOP_KEY, self._rerun_start(rounds))
            reader = LangGraphStreamReader(turn, rejected, held, rounds=rounds)
            if stored := turn.recall(_STOP_KEY):
                stop = _STOPPED_GRAPH.validate_python(stored)
                saver, graph_input = LangGraphCheckpointSaver(stop.thread), self._resume(turn, stop, rounds, rejected)
                if stop.rerun:
                    reader.restore_calls((await self._graph.copy({"checkpointer": saver}).aget_state(config)).values)
            else:
                saver, graph_input = self._start(turn, await note.read())
                rounds.save_base(saver.thread)
            graph = self._graph.copy({"checkpointer": saver})
            if graph.interrupt_before_nodes != "*":
                graph.interrupt_before_nodes = _BreakpointNodes(self._graph, turn)
            while True:
                try:
                    interrupts = await _run_until_stopped(graph, graph_input, config, reader, rounds)
                finally:
                    rounds.save(saver.thread)
                state = await graph.aget_state(config)
                if not (interrupts or state.next):
                    break
                turn.remember(_STOP_KEY, stop := _StoppedGraph(saver.thread, interrupts))
                graph_input = self._resume(turn, stop, rounds, rejected)
                reader = LangGraphStreamReader(turn, rejected, held, rounds=rounds)
            output = self._output(state.values)
        self._record_output(turn, output)
        await turn.run.log.sync()  # the note names the last message, so that must be stored first
        await note.write({"seen": turn.transcript.messages[-1].id, "thread": saver.pruned(delta_channels)})
        return output

    def _start(self, turn: Turn, note: Mapping[str, Any]) -> tuple[LangGraphCheckpointSaver, Any]:
        """The session's checkpoints, and an input with the messages that the graph has not seen."""
        messages = turn.transcript.messages
        ids = [message.id for message in messages]
        if note and note["seen"] in ids:  # otherwise the session was cleared
            seen_count = ids.index(note["seen"]) + 1
            later = (message for message in messages[seen_count:] if not message.summarizes)
            unseen = [*messages_of_passing_runs(messages[:seen_count]), *later]
            return LangGraphCheckpointSaver(note["thread"]), self._input(turn, unseen)
        return LangGraphCheckpointSaver({}), self._input(turn, since_summary(messages))

    def _rerun_start(self, rounds: LangGraphRounds) -> _StoppedGraph:
        """Where a re-run starts. Approvals are asked again, since the node that acts may follow the node that asked."""
        last = rounds.all[-1]
        if removed := {*last["tasks"].values()} - self._graph.nodes.keys():
            raise RunError(f"{self.name} has no node {min(removed)} any more. Run all of it again.", "misconfigured")
        return _StoppedGraph(rounds.thread_before_last(), tuple(map(_reapproval, last["allowed"])), rerun=True)

    def _resume(
        self, turn: Turn, stop: _StoppedGraph, rounds: LangGraphRounds, rejected: set[str]
    ) -> Command[Any] | None:
        """The input that resumes a stopped graph. Raises `Suspended` until all its interrupts are answered."""
        if stop.pauses and not stop.rerun:
            return Command(resume=_resume_values(turn, stop.pauses, rounds, rejected))
        tasks = rounds.all[-1]["tasks"]
        visits = [
            StepVisit(turn, task, name, len(rounds.all), inline=True, stateful=True) for task, name in tasks.items()
        ]
        is_waiting = False
        for visit in [visit for visit in visits if visit.must_pause] or ([] if stop.rerun else visits):
            try:
                visit.pause()
            except Suspended:
                is_waiting = True
        if is_waiting:
            raise Suspended
        if stop.rerun:
            _require_reapproval(turn, stop.pauses)
            rounds.add_approved(rounds.all[-1]["allowed"])
        edits = ((turn.journal.child(task).edit or {}).get("state", {}) for task in tasks)
        changes = {name: value for edit in edits for name, value in edit.items()}
        return Command(update=state_update(self._graph, changes)) if changes else None

    def _input(self, turn: Turn, unseen: Sequence[Message]) -> Any:
        if not hasattr(self._graph, "builder"):  # an `@entrypoint`, which takes any value
            return turn.input.content
        builder = cast(Any, self._graph).builder
        fields = list(builder.schemas[builder.input_schema])
        values = {key: value for key, value in input_fields(turn).items() if key in fields}
        if "messages" in fields:
            # A caller may set the state's other fields only if the agent has a request model, which lists them.
            others = values if self.contract.request else {}
            return {**others, "messages": list(to_langchain(without_unanswered_files(turn, unseen)))}
        return values or {fields[0]: turn.input.text}

    def _output(self, state: Any) -> Any:
        """The answer in the final state: structured output, the last message, or else the output channels."""
        channels = self._graph.output_channels
        if isinstance(channels, str):
            return state
        output = {name: state[name] for name in channels if name in state}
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

    def _record_output(self, turn: Turn, output: Any) -> None:
        """Make the answer the transcript's last message, even if a subgraph or plain code produced it."""
        text = as_text(self.contract.read_response(self.name, ChatMessage(output)).content)
        if not (turn.transcript.has_answered and turn.transcript.own_messages[-1].text == text):
            turn.transcript.add_text(text)
            turn.transcript.finish_message()


def _nested_plan(graph: Any) -> Plan:
    plan, subgraphs = to_plan(graph.get_graph()), dict(graph.get_subgraphs())
    steps = (replace(s, inner=_nested_plan(subgraphs[s.id])) if s.id in subgraphs else s for s in plan.steps)
    return replace(plan, steps=tuple(steps))


async def _run_until_stopped(
    graph: Any, graph_input: Any, config: RunnableConfig, reader: LangGraphStreamReader, rounds: LangGraphRounds
) -> tuple[LangGraphInterrupt, ...]:
    """Run the graph until it ends or stops, and return its interrupts."""
    raised: list[tuple[str, Any]] = []
    modes = ["messages", "tasks", "checkpoints"]
    stream: AsyncGenerator[Any] = graph.astream(
        graph_input, config, stream_mode=modes, subgraphs=True, durability="sync"
    )
    status: Progress = "failed"
    try:
        async with aclosing(stream):
            async for namespace, mode, data in stream:
                if mode != "checkpoints":
                    await reader.read(namespace, mode, data)
                elif not namespace:
                    rounds.add_checkpoint(data)
                if mode == "tasks":
                    raised += [(data["name"], interrupt) for interrupt in data.get("interrupts", ())]
        status = "waiting" if raised else "completed"
    except asyncio.CancelledError:
        status = "cancelled"
        raise
    finally:
        await reader.close(status)
    # Every graph that an interrupt passes through reports it, and the graph that raised it does so first.
    innermost = {interrupt["id"]: (node, interrupt) for node, interrupt in reversed(raised)}
    return tuple(_read_interrupt(*found, reader.open_calls) for found in reversed(innermost.values()))


def _read_interrupt(node: str, interrupt: Mapping[str, Any], open_calls: Iterable[ToolCall]) -> LangGraphInterrupt:
    unmatched = list(open_calls)

    def matching_call(action: Mapping[str, Any]) -> ToolCall:
        for index, call in enumerate(unmatched):
            if (call.name, call.arguments) == (action["name"], action["args"]):
                return unmatched.pop(index)
        return ToolCall(new_id("call"), action["name"], action["args"])

    value: Any = as_json(interrupt["value"])
    fields = cast("dict[str, Any]", value) if isinstance(value, dict) else {"value": value}
    if {"action_requests", "review_configs"} <= fields.keys():
        return LangGraphInterrupt(interrupt["id"], "batch", tuple(map(matching_call, fields["action_requests"])))
    if fields.get("type") == "tool_approval":
        return LangGraphInterrupt(interrupt["id"], "call", (matching_call(fields),))
    message = next((text for key in ("value", "question", "message") if isinstance(text := fields.get(key), str)), None)
    return LangGraphInterrupt(interrupt["id"], "plain", (ToolCall(new_id("call"), node, fields),), message)


def _ask(turn: Turn, interrupt: LangGraphInterrupt, call: ToolCall) -> Answer | None:
    message = interrupt.message or f"{turn.node.name} wants to run {call.name}."
    parameters = {"type": "object"} if interrupt.shape == "plain" else None  # its edit is a reply, of any shape
    return turn.ask(f"{interrupt.id}.{call.id}", message, kind="approval", call=call, parameters=parameters)


def _resume_values(
    turn: Turn, interrupts: Sequence[LangGraphInterrupt], rounds: LangGraphRounds, rejected: set[str]
) -> dict[str, Any]:
    """What each `interrupt()` returns, by its id. Adds approved calls to `rounds`, and the others' ids to `rejected`.

    Raises:
        Suspended: Some calls are not yet answered.
    """
    answers: dict[str, Answer] = {}
    for interrupt in interrupts:
        for call in interrupt.calls:
            if answer := _ask(turn, interrupt, call):
                answers[f"{interrupt.id}.{call.id}"] = answer
            if call.native is None and answer:  # no model made this call, so the stream has neither it nor a result
                record_answer(turn.transcript, call, answer)
            elif call.native is None:
                record_action(turn.transcript, call)
    if len(answers) < sum(len(interrupt.calls) for interrupt in interrupts):
        raise Suspended
    values: dict[str, Any] = {}
    for interrupt in interrupts:
        answered = [(call, answers[f"{interrupt.id}.{call.id}"]) for call in interrupt.calls]
        rejected.update(call.id for call, answer in answered if not answer.approved)
        rounds.add_approved([_approved_action(call, answer) for call, answer in answered if answer.approved])
        if interrupt.shape == "plain":
            values[interrupt.id] = _plain_value(answered[0][1])
        else:
            decisions = [_middleware_decision(turn, call, answer) for call, answer in answered]
            values[interrupt.id] = {"decisions": decisions} if interrupt.shape == "batch" else decisions[0]
    return values


def _approved_action(call: ToolCall, answer: Answer) -> ApprovedAction:
    return ApprovedAction(name=call.name, arguments=call.arguments if answer.arguments is None else answer.arguments)


def _plain_value(answer: Answer) -> Any:
    """False for a rejection. For an approval, its value, or else its edited arguments, or else True."""
    return answer.approved and next((value for value in (answer.value, answer.arguments) if value is not None), True)


def _middleware_decision(turn: Turn, call: ToolCall, answer: Answer) -> dict[str, Any]:
    if not answer.approved:
        return {"type": "reject", "message": answer.refusal}
    if not edits_arguments(answer, call):
        return {"type": "approve"}
    update_arguments(turn.transcript, call.id, answer.arguments or {})
    return {"type": "edit", "edited_action": {"name": call.name, "args": answer.arguments}}


def _reapproval(action: ApprovedAction) -> LangGraphInterrupt:
    message = f"This re-run rests on an earlier approval of {action['name']}, and may act on it again."
    call = ToolCall(new_id("call"), action["name"], action["arguments"])
    return LangGraphInterrupt("again", "plain", (call,), message)


def _require_reapproval(turn: Turn, interrupts: Sequence[LangGraphInterrupt]) -> None:
    """Raises `Suspended` until all calls are answered, and `RunError` if one is rejected or edited."""
    asked = [(call, _ask(turn, interrupt, call)) for interrupt in interrupts for call in interrupt.calls]
    answered = [(call, answer) for call, answer in asked if answer]
    for call, answer in answered:
        if not answer.approved or edits_arguments(answer, call):
            advice = "To decide anew, run it again from the step that asks."
            raise RunError(f"{call.name} was not approved again as it was. {advice}", "cancelled")
    if unanswered := [call for call, answer in asked if answer is None]:
        for call in unanswered:
            record_action(turn.transcript, call)
        raise Suspended
    for call, answer in answered:
        record_answer(turn.transcript, call, answer)
