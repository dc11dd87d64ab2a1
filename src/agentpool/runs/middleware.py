"""Applies middleware to a turn. Each hook's outcome is journalled, so a replay never applies one again."""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, cast

from pydantic import ValidationError

from agentpool.errors import RunError
from agentpool.messages import ChatMessage, Message, Reply, TeamRun
from agentpool.nodes.contexts import MiddlewareContext
from agentpool.nodes.hooks import Hook, Middleware, Refused
from agentpool.nodes.node import AnyNode, Suspended, Turn
from agentpool.runs.outcomes import REPLY, as_reply, as_run_error, storable

logger = logging.getLogger(__name__)

LEFT_OUT = "[This message was refused.]"
_UNCHANGED = "unchanged"

Work = Callable[[Turn], Awaitable[Any]]


async def apply_middleware(layers: Sequence[Middleware], scope: str, node: AnyNode, turn: Turn, work: Work) -> Reply:
    """Do a node's work inside `layers`, the outermost first. `scope` tells them from others around the same turn."""
    transcript = turn.transcript
    withholds = any(layer.after for layer in layers)
    with transcript.withholding() if withholds else nullcontext(list[Message]()) as withheld:
        reply = await _Layers(layers, scope, node, turn, work).run()
    if withholds and reply.client_calls:  # no answer, so no hook has seen its text
        return replace(reply, content="")
    if withheld and not transcript.answered:
        transcript.add_text(reply.text)
        transcript.finish_message(model=withheld[-1].model, usage=None if withheld[-1].calls else withheld[-1].usage)
    return reply


class _Layers:
    def __init__(self, layers: Sequence[Middleware], scope: str, node: AnyNode, turn: Turn, work: Work) -> None:
        self._layers = layers
        self._scope = scope
        self._node = node
        self._turn = turn
        self._work = work

    async def run(self, index: int = 0) -> Reply:
        """The answer of this layer and all inside it."""
        key = f"{self._scope}.{index}.answer"
        if (stored := self._turn.recall(key)) is None:
            reply = await (self._layer(index) if index < len(self._layers) else self._core())
            stored = REPLY.dump_python(reply, mode="json")
            self._turn.remember(key, stored)
        return self._node.restore(REPLY.validate_python(stored))

    async def _core(self) -> Reply:
        try:
            output = await self._work(self._turn)
        except Suspended:
            raise
        except Exception as error:
            raise as_run_error(self._turn.run.host, self._node, error) from error
        return as_reply(output)

    async def _layer(self, index: int) -> Reply:
        layer, turn = self._layers[index], self._turn
        context = MiddlewareContext(turn, self._node.name)
        if layer.before:
            await self._before(layer.before, f"{self._scope}.{index}.before", context)
        try:
            reply = await self.run(index + 1)
        except RunError as error:
            if not layer.on_error or (given := await _call(layer.on_error, error, context)) is None:
                raise
            substitute = self._fitting(layer.on_error, _rewritten(ChatMessage(None), given))
            self._clear_failed_work()
            return substitute
        if not layer.after or reply.client_calls:
            return storable(reply)
        reply = replace(reply, name=self._node.name, session_id=turn.session_id, run_id=turn.run_id, usage=turn.usage)
        given = await _call(layer.after, reply, context)
        return storable(reply) if given is None else self._fitting(layer.after, _rewritten(reply, given))

    async def _before(self, hook: Hook, key: str, context: MiddlewareContext) -> None:
        turn = self._turn
        earlier, latest = _user_messages(turn)
        try:
            for number, message in enumerate(earlier):
                await self._before_earlier(hook, f"{key}.{number}", message)
            if turn.input.content == "" and not (turn.input.files or latest):  # the results of a client's tools
                return
            if (stored := turn.recall(key)) is None:
                given = await _call(hook, turn.input, context)
                stored = self._note(key, turn.input, given)
                if given is not None:
                    _replace_input(turn, latest, REPLY.validate_python(stored))
        except BaseException:  # what has not passed must not reach a model as the history of a later turn
            for message in (*earlier, *latest):
                if message.run_id:
                    turn.transcript.remove(message)
            raise
        if stored != _UNCHANGED:
            turn.input = REPLY.validate_python(stored)

    async def _before_earlier(self, hook: Hook, key: str, message: Message) -> None:
        """A client that resends its history sends what it was given to say, not what a hook made of it."""
        if (stored := self._turn.recall(key)) is None:
            said = ChatMessage(message.text, files=message.files)
            try:
                given = await _call(hook, said, MiddlewareContext(self._turn, self._node.name, earlier=True))
            except Refused:
                given = ChatMessage(LEFT_OUT)
            stored = self._note(key, said, given)
        elif message.run_id:  # the store has it as it was rewritten
            return
        if stored != _UNCHANGED:
            self._turn.transcript.revise(_saying(message, REPLY.validate_python(stored)))

    def _note(self, key: str, message: Reply, given: Any) -> Any:
        stored = _UNCHANGED if given is None else REPLY.dump_python(_rewritten(message, given), mode="json")
        self._turn.remember(key, stored)
        return stored

    def _fitting(self, hook: Hook, reply: Reply) -> Reply:
        try:
            self._node.restore(reply)
        except (ValidationError, RunError) as error:
            message = f"The middleware {_name(hook)} gave an answer that does not fit the output of {self._node.name}."
            raise RunError(message, "misconfigured") from error
        return reply

    def _clear_failed_work(self) -> None:
        turn = self._turn
        turn.transcript.retract()
        if turn.transcript.answered:
            turn.transcript.retract(turn.transcript.own[-1])
        turn.drop_questions()


async def _call(hook: Hook, value: Any, context: MiddlewareContext) -> Any:
    """Raises `RunError`, whatever the hook raised. A plain function runs in a thread, so it may block."""

    def call() -> Any:
        try:
            return hook(value, context)
        except StopIteration as error:  # a future cannot carry it, and would never finish
            raise RuntimeError("The hook raised StopIteration.") from error

    try:
        result = call() if inspect.iscoroutinefunction(hook) else await asyncio.to_thread(call)
        return await result if inspect.isawaitable(result) else result
    except RunError:
        raise
    except (Exception, SystemExit) as error:
        # Its words are kept from the caller, since they may quote what the hook was there to hide.
        logger.exception("The middleware %s failed", _name(hook))
        summary = f"The middleware {_name(hook)} failed with {type(error).__name__}."
        raise RunError(f"{summary} The server's log has the details.") from error


def _name(hook: Hook) -> str:
    return getattr(hook, "__qualname__", type(hook).__name__)


def _rewritten(message: Reply, given: Any) -> Reply:
    result = storable(cast("Reply", given) if isinstance(given, ChatMessage) else replace(message, content=given))
    if isinstance(result, TeamRun) and result.text != message.text:  # its members' messages would say otherwise
        return ChatMessage(result.content, files=result.files, stop_reason=result.stop_reason)
    return result


def _user_messages(turn: Turn) -> tuple[list[Message], list[Message]]:
    """The messages of the user's that came with this run: those given as history, and those that are the input."""
    earlier: list[Message] = []
    latest: list[Message] = []
    for message in turn.transcript.messages:
        if message.role == "user" and message.run_id == turn.run_id:
            latest.append(message)
        elif message.role == "user" and not message.run_id and message.text != turn.options.context:
            earlier.append(message)
        elif message.role == "assistant" and not (message.node or message.summarizes):
            earlier, latest = earlier + latest, []
    return earlier, latest


def _replace_input(turn: Turn, latest: Sequence[Message], rewritten: Reply) -> None:
    for message in latest[:-1]:
        turn.transcript.remove(message)
    if latest:
        turn.transcript.revise(_saying(latest[-1], rewritten))
    else:  # a request that was sent again, whose message the session held already
        turn.transcript.append(replace(Message.user(rewritten.text, *rewritten.files), run_id=turn.run_id))


def _saying(message: Message, rewritten: Reply) -> Message:
    return replace(message, parts=Message.user(rewritten.text, *rewritten.files).parts)
