"""A LangChain runnable as an agent, and the conversions that the LangGraph adapter shares with it."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.callbacks import AsyncCallbackHandler
from langchain_core.language_models import BaseLanguageModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, HumanMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langchain_core.prompts import BasePromptTemplate, ChatPromptTemplate, MessagesPlaceholder
from langchain_core.runnables import AddableDict, Runnable, RunnableConfig, RunnableSequence
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.runnables.graph import Graph

from agentpool.adapters.python.langchain_metering import (
    answers_in,
    metering_callbacks,
    pricing_of,
    reported_model,
    reported_usage,
)
from agentpool.adapters.python.langchain_requests import read_reasoning
from agentpool.adapters.turns import running_user_code, without_unanswered_files
from agentpool.errors import RunError
from agentpool.manifest import END, START
from agentpool.messages import (
    File,
    Message,
    Text,
    ToolResult,
    Usage,
    as_dict,
    as_json,
    as_text,
    parse_if_json,
    since_summary,
)
from agentpool.models.failures import is_failed_finish
from agentpool.models.message_conversion import NO_RESULT, provider_id
from agentpool.nodes.agent_folders import AgentFolder
from agentpool.nodes.node import MessageNode, Turn
from agentpool.nodes.plan import Edge, Plan, Step, unique_step_id
from agentpool.nodes.transcript import SINCE_SUMMARY

_TERMINALS = {"__start__": START, "__end__": END}


class LangChainAgent(MessageNode[Any, Any]):
    """Streams a chain, or any other runnable, and answers with its output."""

    kind = "python"
    agentpool_window = SINCE_SUMMARY

    def __init__(self, name: str, chain: Runnable[Any, Any], agent_folder: AgentFolder) -> None:
        super().__init__(name)
        self._chain = chain
        self._agent_folder = agent_folder

    @property
    def topology(self) -> Plan:
        return to_plan(self._chain.get_graph())

    async def process(self, turn: Turn) -> Any:
        output: Any = None
        config = runnable_config(turn, self._agent_folder)
        async with running_user_code(turn), metering_callbacks(turn) as callbacks:
            config["callbacks"] = [*callbacks, _UsageCounter(turn)]
            async for chunk in self._chain.astream(self._input(turn), config):
                is_delta = isinstance(chunk, str | AIMessageChunk | AddableDict)  # parsers yield the whole value so far
                output = output + chunk if is_delta and output is not None else chunk
                if isinstance(chunk, AIMessage):
                    turn.transcript.add_reasoning(read_reasoning(chunk))
                if isinstance(chunk, str | BaseMessage) and self.contract.response is None:
                    turn.transcript.add_text(str(chunk if isinstance(chunk, str) else chunk.text))
        if isinstance(output, AIMessage):
            check_complete(output)
        if isinstance(output, BaseMessage):
            return str(output.text)
        return "" if output is None else output

    def _input(self, turn: Turn) -> Any:
        """The input for the chain's first step: messages for a model, variables for a template, or else the prompt."""
        first: Any = self._chain
        while isinstance(first, RunnableSequence | RunnableBindingBase):
            first = first.first if isinstance(first, RunnableSequence) else first.bound  # pyright: ignore[reportUnknownMemberType, reportUnknownVariableType]
        messages = without_unanswered_files(turn, since_summary(turn.transcript.messages))
        conversation = list(to_langchain(messages))
        if isinstance(first, BaseLanguageModel):
            return conversation
        if not isinstance(first, BasePromptTemplate):
            return turn.input.content
        parts = first.messages if isinstance(first, ChatPromptTemplate) else []
        placeholders = [part.variable_name for part in parts if isinstance(part, MessagesPlaceholder)]
        variables = [name for name in first.input_variables if name not in placeholders]
        values = input_fields(turn)
        if len(variables) == 1 and variables[0] not in values:
            values = {variables[0]: turn.input.text}
        if missing := [name for name in variables if name not in values]:
            raise RunError(f"{self.name} takes a JSON object, and this lacks {', '.join(missing)}.", "invalid_input")
        files = {file for message in messages for file in message.files}
        earlier = [replace(m, parts=(Text(m.text), *(f for f in m.files if f in files))) for m in turn.conversation()]
        history = list(to_langchain(earlier)) if variables else conversation
        return {name: history if name == placeholders[0] else [] for name in placeholders} | values


def runnable_config(turn: Turn, agent_folder: AgentFolder) -> RunnableConfig:
    context = {"caller": turn.run.caller, "shared_deps": turn.run.host.shared_deps, "prompts": agent_folder.prompts}
    return {"configurable": {"thread_id": turn.session_id, "session_id": turn.session_id, **context}}


def input_fields(turn: Turn) -> dict[str, Any]:
    """The turn's input if it is a JSON object, as data or as text. Otherwise an empty dict."""
    return as_dict(parse_if_json(as_json(turn.input.content)))


def to_langchain(messages: Sequence[Message]) -> Iterator[BaseMessage]:
    """Convert a transcript's messages. Every tool call is followed by a result, as models require."""
    results = {result.call_id: result for message in messages for result in message.results}
    ids: set[str] = set()
    for message in messages:
        if message.role == "user":
            blocks: list[Any] = [{"type": "text", "text": message.text}, *map(_file_block, message.files)]
            yield HumanMessage(blocks if message.files else message.text, id=message.id)
        elif message.role == "assistant" and message.status != "failed" and (message.text or message.calls):
            calls = [{"id": provider_id(call), "name": call.name, "args": call.arguments} for call in message.calls]
            yield AIMessage(message.text, tool_calls=calls, id=None if message.id in ids else message.id)
            for call in message.calls:
                result = results.get(call.id) or ToolResult(call.id, call.name, NO_RESULT, "failed")
                status = "success" if result.outcome == "success" else "error"
                yield ToolMessage(as_text(result.content), tool_call_id=provider_id(call), status=status)
        ids.add(message.id)  # the note on a pending call repeats an id, and LangGraph keeps one message for each


class _UsageCounter(AsyncCallbackHandler):
    """Counts every model call of a chain, since a parser at its end drops the usage."""

    raise_error = True

    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    async def on_llm_end(self, response: LLMResult, **kwargs: Any) -> None:
        for message in answers_in(response):
            count_usage(self._turn, message)


def count_usage(turn: Turn, message: AIMessage) -> Usage | None:
    """Add a model response's tokens and cost to the turn. `metering_callbacks` has charged for it.

    Raises:
        RunError: A `cost_limit` applies, and the response's cost is unknown.
    """
    manifest, name = turn.run.host.manifest, reported_model(message)
    if usage := reported_usage(message, pricing_of(manifest, name, message.response_metadata.get("model_provider"))):
        turn.count_usage(usage)
    if name and manifest.limits.cost_limit is not None and (usage is None or usage.cost is None):
        cause = "has no known price. Give it a `price` in `model_variants`" if usage else "reported no usage"
        raise RunError(f"A cost_limit cannot be kept, because the model {name!r} {cause}.", "misconfigured")
    return usage


def check_complete(message: AIMessage) -> None:
    """Raises `RunError` for an answer that the provider cut off, which LangChain treats as finished."""
    metadata = message.response_metadata
    if is_failed_finish(reason := str(metadata.get("finish_reason") or metadata.get("stop_reason") or "")):
        raise RunError(f"The model ended its answer with the finish reason {reason!r}.", "model_unavailable")
    is_openai_stream = isinstance(message, AIMessageChunk) and metadata.get("model_provider") == "openai"
    if is_openai_stream and not (metadata.get("finish_reason") or metadata.get("status")):
        raise RunError("The model's answer was cut off before its end.", "model_misbehaved")


def to_plan(graph: Graph) -> Plan:
    """A runnable's nodes and edges as a plan that can be drawn, but not run."""
    ids: dict[str, str] = {}
    for key, node in graph.nodes.items():
        ids[key] = _TERMINALS.get(key) or unique_step_id(node.name, list(ids.values()))
    edges = [
        Edge((ids[e.source],), (ids[e.target],), label=str(e.data) if e.data else None, conditional=e.conditional)
        for e in graph.edges
    ]
    if START not in ids.values() and (first := graph.first_node()):
        edges.insert(0, Edge((START,), (ids[first.id],)))
    if START not in ids.values() and (last := graph.last_node()):
        edges.append(Edge((ids[last.id],), (END,)))
    return Plan(tuple(Step(name, name) for name in ids.values() if name not in (START, END)), tuple(edges))


def _file_block(file: File) -> dict[str, Any]:
    kind = file.media_type.partition("/")[0]
    source = {"url": file.url} if file.data is None else {"base64": base64.b64encode(file.data).decode()}
    return {"type": kind if kind in ("image", "audio", "video") else "file", "mime_type": file.media_type, **source}
