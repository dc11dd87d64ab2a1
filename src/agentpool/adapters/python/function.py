"""A function or a generator as an agent."""

from __future__ import annotations

import asyncio
import hashlib
import inspect
import json
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import TypeAdapter

from agentpool.adapters.turns import record_action, record_answer, running_user_code
from agentpool.errors import InvalidRequest
from agentpool.ids import new_id
from agentpool.interrupts import Answer, InterruptKind
from agentpool.messages import ChatMessage, File, ToolCall, as_json, as_text
from agentpool.nodes.agent_folders import AgentFolder
from agentpool.nodes.contexts import PythonAgentContext
from agentpool.nodes.files import as_file
from agentpool.nodes.node import MessageNode, Turn
from agentpool.nodes.transcript import SINCE_SUMMARY
from agentpool.nodes.turn import Suspended
from agentpool.threads import run_in_thread

_PAUSED_AT_KEY = "paused_at"
_UNANSWERED = TypeAdapter(dict[str, ToolCall | None])
_CONTEXT_NAMES = ("ctx", "context")
_DONE = object()


class FunctionPaused(BaseException):
    """Stops a function at an unanswered question. The function's own `except Exception` does not catch it."""


@dataclass(frozen=True, slots=True)
class ApprovalDecision:
    """The result of `FunctionContext.approve`. It is truthy if the action was approved."""

    approved: bool
    arguments: dict[str, Any]
    """The arguments to act on, which the approver may have edited."""
    reason: str | None = None

    def __bool__(self) -> bool:
        return self.approved


class FunctionContext(PythonAgentContext):
    """The `ctx` argument of a function agent.

    `approve` and `ask` stop the function until someone answers. The function is then called again from the start.
    """

    def __init__(self, turn: Turn, agent_folder: AgentFolder) -> None:
        super().__init__(turn, agent_folder)
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self.asked: list[str] = []
        """The keys of the interrupts that this call of the function has reached."""
        self.unanswered: dict[str, ToolCall | None] = {}
        """By key, the interrupts that stopped the function: the action to approve, or None for a question."""

    def approve(self, action: str, arguments: Mapping[str, Any] | None = None) -> ApprovalDecision:
        """Ask for approval of an action. Clients show it as a call to a tool with this name."""
        given = dict(arguments or {})
        call = ToolCall(new_id("call"), action, as_json(given))
        answer = self._require_answer(f"{self._turn.node.name} wants to run {action}.", "approval", call)
        return ApprovalDecision(answer.approved, given if answer.arguments is None else answer.arguments, answer.note)

    def ask(self, question: str) -> Any:
        """Ask the user a question. Returns the reply, or None if the question was declined."""
        answer = self._require_answer(as_json(question), "question", None)
        return answer.value if answer.approved else None

    def _require_answer(self, message: str, kind: InterruptKind, call: ToolCall | None) -> Answer:
        # The key includes a hash of the question, so that a replay which asks something else cannot use this answer.
        question = json.dumps([message, call and call.arguments], sort_keys=True)
        key = f"{len(self.asked)}.{hashlib.sha256(question.encode()).hexdigest()[:16]}"
        self.asked.append(key)
        if answer := self._in_event_loop(partial(self._turn.ask, key, message, kind=kind, call=call)):
            return answer
        self.unanswered[key] = call
        raise FunctionPaused

    def _in_event_loop(self, ask: Callable[[], Answer | None]) -> Answer | None:
        """A synchronous function runs in a thread, from which the run's log cannot be written."""

        async def asked() -> Answer | None:
            return ask()

        is_in_loop = threading.get_ident() == self._loop_thread
        return ask() if is_in_loop else asyncio.run_coroutine_threadsafe(asked(), self._loop).result()


class FunctionAgent(MessageNode[Any, Any]):
    """Answers with a function's result, or streams what a generator yields. Synchronous code runs in threads."""

    kind = "python"
    agentpool_window = SINCE_SUMMARY

    def __init__(self, name: str, function: Callable[..., Any], agent_folder: AgentFolder) -> None:
        """Raises `InvalidRequest` unless the function takes a prompt, and optionally a context."""
        summary = (inspect.getdoc(function) or "").partition("\n\n")[0] if inspect.isroutine(function) else ""
        super().__init__(name, description=summary or None)
        self._function = function
        self._agent_folder = agent_folder
        self._prompt_parameter, self._context_parameter = _find_parameters(name, function)

    async def process(self, turn: Turn) -> Any:
        context = FunctionContext(turn, self._agent_folder)
        async with running_user_code(turn):
            paused_at = _UNANSWERED.validate_python(turn.recall(_PAUSED_AT_KEY) or {})
            for key, call in paused_at.items():
                if call and (answer := turn.answer(key)):
                    record_answer(turn.transcript, call, answer)
            try:
                result = await self._call(turn, context)
                if inspect.isgenerator(result):
                    result = _iterate_in_threads(self.name, result)
                if inspect.isasyncgen(result):
                    return await self._stream(turn, context, result, next(iter(paused_at), None))
                return "" if result is None else result
            except* FunctionPaused:
                turn.remember(_PAUSED_AT_KEY, context.unanswered)
                for call in filter(None, context.unanswered.values()):
                    record_action(turn.transcript, call)
            raise Suspended

    async def _call(self, turn: Turn, context: FunctionContext) -> Any:
        prompt = turn.input.text if self._prompt_parameter.annotation in (str, "str") else turn.input.content
        call = partial(self._function)
        for parameter, value in ((self._prompt_parameter, prompt), (self._context_parameter, context)):
            if parameter and parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                call = partial(call, value)
            elif parameter:
                call = partial(call, **{parameter.name: value})
        if inspect.iscoroutinefunction(self._function) or inspect.isasyncgenfunction(self._function):
            result = call()
        else:
            result = await run_in_thread(self.name, call)
        return await result if inspect.isawaitable(result) else result

    async def _stream(
        self, turn: Turn, context: FunctionContext, chunks: AsyncGenerator[Any, Any], paused_at: str | None
    ) -> ChatMessage[str]:
        """Stream the chunks, and return them all. A replay skips the text before the interrupt `paused_at`."""
        already_streamed = "".join(message.text for message in turn.transcript.own_messages)
        is_live = self.contract.response is None  # with a response model, the whole text is validated first
        replayed: list[str] = []
        new: list[str] = []
        files: list[File] = []
        async with aclosing(chunks):
            async for chunk in chunks:
                if chunk is None:
                    continue
                if file := as_file(chunk):
                    files.append(file)
                    continue
                if is_live and paused_at and paused_at not in context.asked:
                    replayed.append(as_text(chunk))
                    continue
                new.append(as_text(chunk))
                if is_live:
                    turn.transcript.add_text(new[-1])
        if is_live and paused_at and paused_at not in context.asked:  # the replay never reached that interrupt
            new = ["".join(replayed).removeprefix(already_streamed)]
            turn.transcript.add_text(new[0])
        return ChatMessage(already_streamed + "".join(new), files=tuple(files))


async def _iterate_in_threads(name: str, chunks: Generator[Any, Any, Any]) -> AsyncGenerator[Any]:
    try:
        while (chunk := await run_in_thread(name, partial(next, chunks, _DONE))) is not _DONE:
            yield chunk
    finally:
        with suppress(ValueError):  # an abandoned thread is still running it, and it is closed when collected
            chunks.close()


def _find_parameters(name: str, function: Callable[..., Any]) -> tuple[inspect.Parameter, inspect.Parameter | None]:
    """The function's parameters for the prompt and for the context."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # some built-in functions have no signature
        return inspect.Parameter("prompt", inspect.Parameter.POSITIONAL_ONLY), None
    parameters = [p for p in parameters if p.kind is not p.VAR_KEYWORD]
    required = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_POSITIONAL]
    marked = (p for p in parameters if p.name in _CONTEXT_NAMES or FunctionContext.__name__ in str(p.annotation))
    context = next(marked, required[1] if len(required) > 1 else None)
    prompt = next((p for p in parameters if p is not context), None)
    if prompt is None or any(p not in (prompt, context) for p in required):
        raise InvalidRequest(f"The function of {name} must take (prompt) or (prompt, ctx).")
    return prompt, context
