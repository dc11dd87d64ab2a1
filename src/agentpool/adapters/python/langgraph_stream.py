"""Writes what a LangGraph graph streams into a turn: its nodes as steps, and its subgraphs as child sessions."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, HumanMessage, ToolMessage

from agentpool.adapters.python import langchain
from agentpool.adapters.python.langgraph_checkpoints import LangGraphRounds
from agentpool.adapters.turns import open_calls
from agentpool.errors import Failure, RunError
from agentpool.events import Progress, StepFinished, StepStarted
from agentpool.ids import new_id
from agentpool.messages import ChatMessage, Outcome, Part, Reasoning, Text, ToolCall, ToolResult, as_json
from agentpool.models.message_conversion import provider_id
from agentpool.nodes.checkpoints import StepVisit
from agentpool.nodes.node import MessageNode, Suspended, Turn

Task = Mapping[str, Any]


@dataclass(slots=True)
class _Draft:
    """A model's message, as far as it has come."""

    task: str
    pieces: list[AIMessage] = field(default_factory=list[AIMessage])
    shown: int = 0
    done: bool = False


class LangGraphStream:
    """One graph's part of the stream."""

    def __init__(
        self, turn: Turn, rejected: set[str], agent: str | None = None, rounds: LangGraphRounds | None = None
    ) -> None:
        """`rejected` holds the ids of the calls that were refused. `agent` is what LangChain calls this graph.

        A subgraph has no `rounds`.
        """
        self._rounds = rounds
        self.turn = turn
        self._rejected = rejected
        self._agent = agent
        self._tasks: dict[str, Task] = {}
        self._drafts: list[_Draft] = []
        self._children: dict[str, _Subgraph] = {}
        self._finished: list[LangGraphStream] = []
        self._written = {(message.native or {}).get("provider_response_id") for message in turn.transcript.own}

    @property
    def open_calls(self) -> Iterator[ToolCall]:
        """The tool calls that have no result, in subgraphs too."""
        yield from open_calls(self.turn.transcript)
        for child in self._finished:
            yield from child.open_calls

    async def write(self, namespace: Sequence[str], mode: str, data: Any) -> None:
        if path := [name for name in namespace if not name.isdigit()]:  # a number counts one task's subgraphs
            child = self._children.get(path[0]) or await self._open(path[0], data if mode == "tasks" else {})
            await child.stream.result().write(path[1:], mode, data)
        elif mode == "messages":
            self._write_message(data[0], data[1].get("langgraph_checkpoint_ns", "").rpartition(":")[2])
        elif "input" in data:
            self._agent = self._agent or data.get("metadata", {}).get("lc_agent_name")
            self._tasks[data["id"]] = data
            has_state = self._rounds and "__pregel_push" not in data["triggers"] and isinstance(data["input"], dict)
            self._visit(data).begin(None if has_state else data["input"])
            self.turn.emit(StepStarted(self.turn.session_id, f"{self.turn.path}/{data['id']}", data["name"]))
        else:
            status = "waiting" if data["interrupts"] else "failed" if data["error"] else "completed"
            await self._finish_task(data["id"], status, data)

    def restate(self, values: Any) -> None:
        """A re-run may begin between a model's calls and their results, which need those calls in the session."""
        match values:
            case {"messages": [*_, AIMessage(tool_calls=[_, *_]) as last]} if last.id not in self._written:
                self._store([last.model_copy(update={"usage_metadata": None, "response_metadata": {}})])
            case _:
                pass

    async def close(self, status: Progress) -> None:
        """End all that is still open."""
        for task in list(self._tasks):
            await self._finish_task(task, status)
        for name in list(self._children):
            await self._close_child(name, status)

    async def _finish_task(self, task_id: str, status: Progress, outcome: Task | None = None) -> None:
        for name in [name for name in self._children if name.endswith(task_id)]:
            await self._close_child(name, status)
        if status in ("completed", "waiting"):
            self._finish_drafts(task_id)
        elif self._drafts and self._drafts[0].task == task_id:
            self.turn.transcript.finish_message(status=status)
        self._drafts = [draft for draft in self._drafts if draft.done or draft.task != task_id]
        self._show()
        if task := self._tasks.pop(task_id, None):
            error = self.turn.run.host.redact(as_json(str(outcome["error"] or ""))) if outcome else ""
            output = as_json(outcome["result"]) if outcome and status == "completed" else None
            self._visit(task).end(
                status, output=output, error=Failure("internal", error) if status == "failed" and error else None
            )
            self.turn.emit(StepFinished(self.turn.session_id, f"{self.turn.path}/{task_id}", task["name"], status))

    def _visit(self, task: Task) -> StepVisit:
        number = len(self._rounds.all) if self._rounds else 0
        return StepVisit(self.turn, task["id"], task["name"], number, inline=True, stateful=True)

    def _write_message(self, message: BaseMessage, task: str) -> None:
        if isinstance(message, ToolMessage):
            self._finish_drafts(task)
            self._write_result(message)
        elif isinstance(message, AIMessage) and message.id not in self._written:
            draft = next((d for d in self._drafts if d.pieces[0].id == message.id and not d.done), None)
            if draft is None:
                self._finish_drafts(task, only_ended=True)
                self._drafts.append(draft := _Draft(task))
            draft.pieces.append(message)
            self._show()

    def _finish_drafts(self, task: str, *, only_ended: bool = False) -> None:
        for draft in self._drafts:
            if draft.task == task and (not only_ended or any(map(_is_last, draft.pieces))):
                draft.done = True
        self._show()

    def _show(self) -> None:
        """A session writes one message at a time, so those of parallel nodes wait for their turn."""
        while self._drafts:
            draft = self._drafts[0]
            for piece in draft.pieces[draft.shown :]:
                self.turn.transcript.add_reasoning(langchain.reasoning_in(piece))
                self.turn.transcript.add_text(str(piece.text))
            draft.shown = len(draft.pieces)
            if not draft.done:
                return
            self._store(self._drafts.pop(0).pieces)

    def _store(self, pieces: list[AIMessage]) -> None:
        whole = pieces[-1]
        if chunks := [piece for piece in pieces if isinstance(piece, AIMessageChunk)]:
            whole = chunks[0] + chunks[1:]
        langchain.check_whole(whole)
        self._written.add(whole.id)
        thought, text = as_json(langchain.reasoning_in(whole)), as_json(str(whole.text))
        parts: list[Part] = [*([Reasoning(thought)] if thought else []), *([Text(text)] if text else [])]
        for call in whole.tool_calls:
            parts.append(ToolCall(new_id("call"), call["name"], as_json(call["args"]), {"tool_call_id": call["id"]}))
        if usage := langchain.usage_of(whole):
            self.turn.add_usage(usage)
        model, native = whole.response_metadata.get("model_name"), {"provider_response_id": whole.id}
        if message := self.turn.transcript.finish_message(parts, model=model, usage=usage, native=native):
            for call in message.calls:
                self.turn.transcript.announce(message, call)

    def _write_result(self, message: ToolMessage) -> None:
        if call := self._own_call(message.tool_call_id):
            outcome: Outcome = "success" if message.status == "success" else "failed"
            content = as_json(self.turn.run.host.redact(str(message.text)))
            result = ToolResult(call.id, call.name, content, "rejected" if call.id in self._rejected else outcome)
            self.turn.transcript.add_result(result)

    def _own_call(self, known_as: str | None) -> ToolCall | None:
        return next((call for call in open_calls(self.turn.transcript) if provider_id(call) == known_as), None)

    async def _open(self, name: str, first: Task) -> _Subgraph:
        node, _, task_id = name.partition(":")
        agent = first.get("metadata", {}).get("lc_agent_name")
        title = re.sub(r"[^\w.-]", "_", agent if agent and agent != self._agent else node, flags=re.ASCII)
        call = self._own_call(_call_id(self._tasks.get(task_id, {}).get("input")))
        child = self._children[name] = _Subgraph(title, self._rejected, agent)
        prompt = ChatMessage(_last_prompt(first.get("input")) or self.turn.input.text)
        while self.turn.journal.child(name).is_finished:  # the journal would answer in its place
            name += "+"
        child.work = asyncio.create_task(self.turn.call(child, prompt, name, call_id=call.id if call else None))
        await asyncio.wait([child.work, child.stream], return_when=asyncio.FIRST_COMPLETED)
        if not child.stream.done():
            child.work.result()  # raises what kept the session from opening
        return child

    async def _close_child(self, name: str, status: Progress) -> None:
        child = self._children.pop(name)
        if child.stream.done():
            self._finished.append(child.stream.result())
            await child.stream.result().close(status)
        if status == "cancelled":
            child.work.cancel()
        child.ending.set_result(status)
        await asyncio.wait([child.work])
        with suppress(Suspended, RunError, asyncio.CancelledError):  # the graph itself tells what follows from these
            child.work.result()


class _Subgraph(MessageNode[Any, Any]):
    """Holds a child session open for as long as a subgraph runs."""

    work: asyncio.Task[ChatMessage[Any]]

    def __init__(self, name: str, rejected: set[str], agent: str | None) -> None:
        super().__init__(name)
        self._rejected = rejected
        self._agent = agent
        self.stream: asyncio.Future[LangGraphStream] = asyncio.Future()
        self.ending: asyncio.Future[Progress] = asyncio.Future()

    async def process(self, turn: Turn) -> str:
        self.stream.set_result(LangGraphStream(turn, self._rejected, self._agent))
        status = await asyncio.shield(self.ending)
        if status == "waiting":
            raise Suspended
        if status == "failed":
            raise RunError(f"{self.name} failed.")
        return turn.transcript.own[-1].text if turn.transcript.answered else ""


def _is_last(piece: AIMessage) -> bool:
    return not isinstance(piece, AIMessageChunk) or piece.chunk_position == "last"


def _call_id(given: Any) -> str | None:
    """The id of the one tool call that a task was sent to carry out."""
    match given:
        case [{"id": str(found)}] | {"tool_call": {"id": str(found)}} | {"type": "tool_call", "id": str(found)}:
            return found
        case _:
            return None


def _last_prompt(state: Any) -> str | None:
    messages: Any = cast("Mapping[str, Any]", state).get("messages") if isinstance(state, Mapping) else None
    latest = reversed(cast("list[object]", messages) if isinstance(messages, list) else [])
    return next((str(message.text) for message in latest if isinstance(message, HumanMessage)), None)
