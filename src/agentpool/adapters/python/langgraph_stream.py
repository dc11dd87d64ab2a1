"""Writes a LangGraph graph's stream into a turn: its nodes as steps, and its subgraphs as child sessions."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, HumanMessage, ToolMessage

from agentpool.adapters.python.langchain import check_complete, count_usage
from agentpool.adapters.python.langchain_metering import HeldAttempts
from agentpool.adapters.python.langchain_requests import read_reasoning
from agentpool.adapters.python.langgraph_checkpoints import LangGraphRounds
from agentpool.adapters.turns import open_calls
from agentpool.errors import Failure, RunError
from agentpool.events import Progress, StepFinished, StepStarted
from agentpool.ids import new_id
from agentpool.messages import ChatMessage, Outcome, Part, Reasoning, Text, ToolCall, ToolResult, as_json
from agentpool.models.message_conversion import provider_id
from agentpool.models.request_recorder import current_recorder
from agentpool.nodes.checkpoints import StepVisit
from agentpool.nodes.node import MessageNode, Turn
from agentpool.nodes.turn import Suspended

_Task = Mapping[str, Any]
"""An item of the `tasks` stream, which reports the start or the end of one run of a node."""


@dataclass(slots=True)
class _Draft:
    """A model's message that is not yet stored."""

    task_id: str
    chunks: list[AIMessage] = field(default_factory=list[AIMessage])
    streamed: int = 0
    """How many of the chunks have been streamed to the transcript."""
    done: bool = False


class LangGraphStreamReader:
    """Reads the stream items of one graph, and passes those of each subgraph to a reader of its own."""

    def __init__(
        self,
        turn: Turn,
        rejected: set[str],
        held: HeldAttempts,
        agent_name: str | None = None,
        rounds: LangGraphRounds | None = None,
    ) -> None:
        """`rejected` holds the ids of rejected tool calls, and `agent_name` is LangChain's name for this graph.

        Only the root graph has `rounds`.
        """
        self._turn = turn
        self._rejected = rejected
        self._held = held
        self._recorder = current_recorder.get()
        self._agent_name = agent_name
        self._rounds = rounds
        self._tasks: dict[str, _Task] = {}
        self._drafts: list[_Draft] = []
        self._subgraphs: dict[str, _SubgraphNode] = {}
        self._closed_readers: list[LangGraphStreamReader] = []
        self._stored_ids = {
            (message.native or {}).get("provider_response_id") for message in turn.transcript.own_messages
        }

    @property
    def open_calls(self) -> Iterator[ToolCall]:
        """The tool calls that have no result, including those of subgraphs."""
        yield from open_calls(self._turn.transcript)
        for reader in self._closed_readers:
            yield from reader.open_calls

    async def read(self, namespace: Sequence[str], mode: str, data: Any) -> None:
        if path := [name for name in namespace if not name.isdigit()]:  # digits number the subgraphs of one task
            first_task: _Task = data if mode == "tasks" else {}
            subgraph = self._subgraphs.get(path[0]) or await self._open_subgraph(path[0], first_task)
            await subgraph.reader.result().read(path[1:], mode, data)
        elif mode == "messages":
            self._read_message(data[0], data[1].get("langgraph_checkpoint_ns", "").rpartition(":")[2])
        elif "input" in data:
            self._start_task(data)
        else:
            status = "waiting" if data["interrupts"] else "failed" if data["error"] else "completed"
            await self._finish_task(data["id"], status, data)

    def restore_calls(self, state: Any) -> None:
        """Store the state's last tool calls. A re-run may start just before their results, which need them."""
        match state:
            case {"messages": [*_, AIMessage(tool_calls=[_, *_]) as last]} if last.id not in self._stored_ids:
                self._store_message([last.model_copy(update={"usage_metadata": None, "response_metadata": {}})])
            case _:
                pass

    async def close(self, status: Progress) -> None:
        """End the open tasks and subgraphs with this status."""
        for task_id in list(self._tasks):
            await self._finish_task(task_id, status)
        for name in list(self._subgraphs):
            await self._close_subgraph(name, status)

    def _start_task(self, task: _Task) -> None:
        self._agent_name = self._agent_name or task.get("metadata", {}).get("lc_agent_name")
        self._tasks[task["id"]] = task
        gets_state = self._rounds and "__pregel_push" not in task["triggers"] and isinstance(task["input"], dict)
        self._visit(task).begin(None if gets_state else task["input"])
        self._turn.emit(StepStarted(self._turn.session_id, f"{self._turn.path}/{task['id']}", task["name"]))

    async def _finish_task(self, task_id: str, status: Progress, outcome: _Task | None = None) -> None:
        for name in [name for name in self._subgraphs if name.endswith(task_id)]:
            await self._close_subgraph(name, status)
        if status in ("completed", "waiting"):
            self._finish_drafts(task_id)
        elif self._drafts and self._drafts[0].task_id == task_id:
            self._turn.transcript.finish_message(status=status)
        self._drafts = [draft for draft in self._drafts if draft.done or draft.task_id != task_id]
        self._flush_drafts()
        if task := self._tasks.pop(task_id, None):
            error = self._turn.run.host.redact(str(outcome["error"] or "")) if outcome else ""
            failure = Failure("internal", error) if status == "failed" and error else None
            output = as_json(outcome["result"]) if outcome and status == "completed" else None
            self._visit(task).end(status, output=output, error=failure)
            self._turn.emit(StepFinished(self._turn.session_id, f"{self._turn.path}/{task_id}", task["name"], status))

    def _visit(self, task: _Task) -> StepVisit:
        round_number = len(self._rounds.all) if self._rounds else 0
        return StepVisit(self._turn, task["id"], task["name"], round_number, inline=True, stateful=True)

    def _read_message(self, message: BaseMessage, task_id: str) -> None:
        if isinstance(message, ToolMessage):
            self._finish_drafts(task_id)
            self._store_result(message)
        elif isinstance(message, AIMessage) and message.id not in self._stored_ids:
            draft = next((d for d in self._drafts if d.chunks[0].id == message.id and not d.done), None)
            if draft is None:
                self._finish_drafts(task_id, only_complete=True)
                self._drafts.append(draft := _Draft(task_id))
            draft.chunks.append(message)
            self._flush_drafts()

    def _finish_drafts(self, task_id: str, *, only_complete: bool = False) -> None:
        for draft in self._drafts:
            if draft.task_id == task_id and (not only_complete or any(map(_is_last_chunk, draft.chunks))):
                draft.done = True
        self._flush_drafts()

    def _flush_drafts(self) -> None:
        """Stream the oldest draft. A transcript streams one message at a time, so those of parallel nodes queue."""
        while self._drafts:
            draft = self._drafts[0]
            for chunk in draft.chunks[draft.streamed :]:
                self._turn.transcript.add_reasoning(read_reasoning(chunk))
                self._turn.transcript.add_text(str(chunk.text))
            draft.streamed = len(draft.chunks)
            if not draft.done:
                return
            self._store_message(self._drafts.pop(0).chunks)

    def _store_message(self, chunks: list[AIMessage]) -> None:
        deltas = [chunk for chunk in chunks if isinstance(chunk, AIMessageChunk)]
        whole = deltas[0] + deltas[1:] if deltas else chunks[-1]
        check_complete(whole)
        self._stored_ids.add(whole.id)
        reasoning, text = as_json(read_reasoning(whole)), as_json(str(whole.text))
        parts: list[Part] = [*([Reasoning(reasoning)] if reasoning else []), *([Text(text)] if text else [])]
        for call in whole.tool_calls:
            parts.append(ToolCall(new_id("call"), call["name"], as_json(call["args"]), {"tool_call_id": call["id"]}))
        attempts = self._held.take(whole) if parts or whole.usage_metadata else []
        if self._recorder:
            for attempt in attempts or ():
                self._recorder.add(attempt)
        usage = None if attempts is None else count_usage(self._turn, whole)
        model, native = whole.response_metadata.get("model_name"), {"provider_response_id": whole.id}
        message = self._turn.transcript.finish_message(parts, model=model, usage=usage, native=native)
        if self._recorder:
            self._recorder.finish_request(message)
        if message:
            for call in message.calls:
                self._turn.transcript.emit_tool_call(message, call)

    def _store_result(self, message: ToolMessage) -> None:
        if call := self._open_call(message.tool_call_id):
            outcome: Outcome = "success" if message.status == "success" else "failed"
            content = self._turn.run.host.redact(str(message.text))
            result = ToolResult(call.id, call.name, content, "rejected" if call.id in self._rejected else outcome)
            self._turn.transcript.add_result(result)

    def _open_call(self, langchain_id: str | None) -> ToolCall | None:
        return next((call for call in open_calls(self._turn.transcript) if provider_id(call) == langchain_id), None)

    async def _open_subgraph(self, name: str, first_task: _Task) -> _SubgraphNode:
        node, _, task_id = name.partition(":")
        agent_name = first_task.get("metadata", {}).get("lc_agent_name")
        title = agent_name if agent_name and agent_name != self._agent_name else node
        title = re.sub(r"[^\w.-]", "_", title, flags=re.ASCII)
        call = self._open_call(_tool_call_id(self._tasks.get(task_id, {}).get("input")))
        subgraph = self._subgraphs[name] = _SubgraphNode(title, self._rejected, self._held, agent_name)
        prompt = ChatMessage(_last_prompt(first_task.get("input")) or self._turn.input.text)
        key = name
        while self._turn.journal.child(key).is_finished:  # a used key would replay its reply instead of running
            key += "+"
        subgraph.task = asyncio.create_task(self._turn.call(subgraph, prompt, key, call_id=call.id if call else None))
        await asyncio.wait([subgraph.task, subgraph.reader], return_when=asyncio.FIRST_COMPLETED)
        if not subgraph.reader.done():
            subgraph.task.result()  # raises the error that kept the session from opening
        return subgraph

    async def _close_subgraph(self, name: str, status: Progress) -> None:
        subgraph = self._subgraphs.pop(name)
        if subgraph.reader.done():
            self._closed_readers.append(subgraph.reader.result())
            await subgraph.reader.result().close(status)
        if status == "cancelled":
            subgraph.task.cancel()
        subgraph.status.set_result(status)
        await asyncio.wait([subgraph.task])
        with suppress(Suspended, RunError, asyncio.CancelledError):  # the parent graph reports the consequences
            subgraph.task.result()


class _SubgraphNode(MessageNode[Any, Any]):
    """A placeholder node that keeps a child session open for as long as a subgraph runs."""

    task: asyncio.Task[ChatMessage[Any]]

    def __init__(self, name: str, rejected: set[str], held: HeldAttempts, agent_name: str | None) -> None:
        super().__init__(name)
        self._rejected = rejected
        self._held = held
        self._agent_name = agent_name
        self.reader: asyncio.Future[LangGraphStreamReader] = asyncio.Future()
        self.status: asyncio.Future[Progress] = asyncio.Future()

    async def process(self, turn: Turn) -> str:
        self.reader.set_result(LangGraphStreamReader(turn, self._rejected, self._held, self._agent_name))
        status = await asyncio.shield(self.status)
        if status == "waiting":
            raise Suspended
        if status == "failed":
            raise RunError(f"{self.name} failed.")
        return turn.transcript.own_messages[-1].text if turn.transcript.has_answered else ""


def _is_last_chunk(chunk: AIMessage) -> bool:
    return not isinstance(chunk, AIMessageChunk) or chunk.chunk_position == "last"


def _tool_call_id(task_input: Any) -> str | None:
    """The id of the tool call that a task runs, if it runs exactly one."""
    match task_input:
        case [{"id": str(found)}] | {"tool_call": {"id": str(found)}} | {"type": "tool_call", "id": str(found)}:
            return found
        case _:
            return None


def _last_prompt(state: Any) -> str | None:
    messages: Any = cast("Mapping[str, Any]", state).get("messages") if isinstance(state, Mapping) else None
    newest_first = reversed(cast("list[object]", messages) if isinstance(messages, list) else [])
    return next((str(message.text) for message in newest_first if isinstance(message, HumanMessage)), None)
