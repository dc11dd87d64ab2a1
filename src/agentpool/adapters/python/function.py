"""A function or a generator as an agent.

What a function that is an agent gets beside its prompt.
"""

from __future__ import annotations

import hashlib
import inspect
import json
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio.to_thread
from pydantic import TypeAdapter

from agentpool.adapters.python import user_code
from agentpool.adapters.python.user_code import users_code
from agentpool.errors import InvalidRequest
from agentpool.ids import new_id
from agentpool.interrupts import Answer, InterruptKind
from agentpool.messages import ToolCall, as_json, as_text
from agentpool.nodes.agent_folders import AgentFolder
from agentpool.nodes.contexts import PythonAgentContext
from agentpool.nodes.node import MessageNode, Suspended, Turn


class FunctionPaused(BaseException):
    """Stops a function at a question that has no answer yet. Its own `except Exception` does not catch this."""


@dataclass(frozen=True, slots=True)
class ApprovalDecision:
    """True if the action was approved."""

    approved: bool
    arguments: dict[str, Any]
    """What to act on: whoever approved may have edited them."""
    reason: str | None = None

    def __bool__(self) -> bool:
        return self.approved


class FunctionContext(PythonAgentContext):
    """`approve` and `ask` stop the function until someone answers. It is then called again, from the top."""

    def __init__(self, turn: Turn, agent_folder: AgentFolder) -> None:
        super().__init__(turn, agent_folder)
        self.asked: list[str] = []
        """The keys of the questions that this call has come to."""
        self.unanswered: dict[str, ToolCall | None] = {}
        """Those that stopped it, each with the action that it is about."""

    def approve(self, action: str, arguments: Mapping[str, Any] | None = None) -> ApprovalDecision:
        """Ask for leave to do something. Clients show it as a call to a tool with this name."""
        given = dict(arguments or {})
        call = ToolCall(new_id("call"), action, as_json(given))
        answer = self._answer(f"{self._turn.node.name} wants to run {action}.", "approval", call)
        return ApprovalDecision(answer.approved, given if answer.arguments is None else answer.arguments, answer.note)

    def ask(self, question: str) -> Any:
        """The reply to a question, or None if it was declined."""
        answer = self._answer(as_json(question), "question", None)
        return answer.value if answer.approved else None

    def _answer(self, message: str, kind: InterruptKind, call: ToolCall | None) -> Answer:
        # The key holds what is asked, so that a replay which asks something else cannot use this answer.
        asked = json.dumps([message, call and call.arguments], sort_keys=True)
        key = f"{len(self.asked)}.{hashlib.sha256(asked.encode()).hexdigest()[:16]}"
        self.asked.append(key)
        if answer := self._turn.ask(key, message, kind=kind, call=call):
            return answer
        self.unanswered[key] = call
        raise FunctionPaused


_PAUSED_AT = "paused_at"
_CONTEXT_NAMES = ("ctx", "context")
_DONE = object()
_QUESTIONS = TypeAdapter(dict[str, ToolCall | None])


class FunctionAgent(MessageNode[Any, Any]):
    kind = "python"

    def __init__(self, name: str, function: Callable[..., Any], agent_folder: AgentFolder) -> None:
        """Raises `InvalidRequest` unless the function takes a prompt, and perhaps a context."""
        summary = (inspect.getdoc(function) or "").partition("\n\n")[0] if inspect.isroutine(function) else ""
        super().__init__(name, description=summary or None)
        self._function = function
        self._agent_folder = agent_folder
        self._prompt, self._context = _parameters(name, function)

    async def process(self, turn: Turn) -> Any:
        context = FunctionContext(turn, self._agent_folder)
        async with users_code(turn):
            _resume(turn)
            try:
                result = await self._call(turn, context)
                if inspect.isgenerator(result):
                    result = _in_threads(result)
                if inspect.isasyncgen(result):
                    return await self._stream(turn, context, result)
                return "" if result is None else result
            except* FunctionPaused:
                _pause(turn, context)
            raise Suspended

    async def _call(self, turn: Turn, context: FunctionContext) -> Any:
        prompt = turn.input.text if self._prompt.annotation in (str, "str") else turn.input.content
        call = partial(self._function)
        for parameter, value in ((self._prompt, prompt), (self._context, context)):
            if parameter and parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                call = partial(call, value)
            elif parameter:
                call = partial(call, **{parameter.name: value})
        if inspect.iscoroutinefunction(self._function) or inspect.isasyncgenfunction(self._function):
            result = call()
        else:
            result = await anyio.to_thread.run_sync(call, abandon_on_cancel=True)
        return await result if inspect.isawaitable(result) else result

    async def _stream(self, turn: Turn, context: FunctionContext, pieces: AsyncGenerator[Any, Any]) -> str:
        """Say the pieces, but not those of a replay that were said before the pause."""
        paused_at = next(iter(turn.recall(_PAUSED_AT) or ()), None)
        said = "".join(message.text for message in turn.transcript.own)
        live = self.contract.response is None  # otherwise nothing is said until all of it is known to fit
        replayed: list[str] = []
        new: list[str] = []
        async with aclosing(pieces):
            async for piece in pieces:
                if piece is None:
                    continue
                if live and paused_at and paused_at not in context.asked:
                    replayed.append(as_text(piece))
                    continue
                new.append(as_text(piece))
                if live:
                    turn.transcript.add_text(new[-1])
        if live and paused_at and paused_at not in context.asked:  # this time it took another way
            new = ["".join(replayed).removeprefix(said)]
            turn.transcript.add_text(new[0])
        return said + "".join(new)


def _pause(turn: Turn, context: FunctionContext) -> None:
    turn.remember(_PAUSED_AT, context.unanswered)
    for call in filter(None, context.unanswered.values()):
        user_code.show(turn, call)


def _resume(turn: Turn) -> None:
    for key, call in _QUESTIONS.validate_python(turn.recall(_PAUSED_AT) or {}).items():
        if call and (answer := turn.answer(key)):
            user_code.settle(turn, call, answer)


async def _in_threads(pieces: Generator[Any, Any, Any]) -> AsyncGenerator[Any]:
    try:
        while (piece := await anyio.to_thread.run_sync(next, pieces, _DONE, abandon_on_cancel=True)) is not _DONE:
            yield piece
    finally:
        with suppress(ValueError):  # it is still at work in an abandoned thread, and is closed when that lets go
            pieces.close()


def _parameters(name: str, function: Callable[..., Any]) -> tuple[inspect.Parameter, inspect.Parameter | None]:
    """The parameter for the prompt, and that for the context."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # some built-in functions have no signature to read
        return inspect.Parameter("prompt", inspect.Parameter.POSITIONAL_ONLY), None
    parameters = [p for p in parameters if p.kind is not p.VAR_KEYWORD]
    required = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_POSITIONAL]
    marked = (p for p in parameters if p.name in _CONTEXT_NAMES or FunctionContext.__name__ in str(p.annotation))
    context = next(marked, required[1] if len(required) > 1 else None)
    prompt = next((p for p in parameters if p is not context), None)
    if prompt is None or any(p not in (prompt, context) for p in required):
        raise InvalidRequest(f"The function of {name} must take (prompt) or (prompt, ctx).")
    return prompt, context
