"""Applies middleware to a turn. Each hook's result is journalled, so a replay does not call the hook again."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from agentpool.errors import RunError
from agentpool.messages import ChatMessage, Message, Reply, TeamRun
from agentpool.nodes.contexts import MiddlewareContext
from agentpool.nodes.hooks import Hook, Middleware, Refused
from agentpool.nodes.node import AnyNode, Turn, TurnHandler
from agentpool.nodes.transcript import load_history
from agentpool.nodes.turn import Suspended
from agentpool.runs.files import with_data
from agentpool.runs.outcomes import REPLY, as_reply, as_run_error, storable
from agentpool.runs.transitions import default_title
from agentpool.store import transcripts
from agentpool.threads import call_sync_or_async

logger = logging.getLogger(__name__)

REFUSED_NOTE = "[This message was refused.]"
_UNCHANGED = "unchanged"


async def apply_middleware(
    layers: Sequence[Middleware], scope: str, proceed: TurnHandler, node: AnyNode, turn: Turn
) -> Reply:
    """Run `proceed` inside `layers`, outermost first. `scope` prefixes their journal keys, as a turn has two stacks."""
    transcript = turn.transcript
    has_after = any(layer.after for layer in layers)
    with transcript.withholding() if has_after else nullcontext(list[Message]()) as withheld:
        reply = await _MiddlewareStack(layers, scope, proceed, node, turn).run()
    if has_after and reply.client_calls:  # not a final answer, so no `after` hook has seen its text
        return replace(reply, content="")
    if withheld and not transcript.has_answered:
        transcript.add_text(reply.text)
        transcript.finish_message(model=withheld[-1].model, usage=None if withheld[-1].calls else withheld[-1].usage)
    return reply


async def apply_before_hooks(turn: Turn, message: Message) -> Message:
    """Pass a message that joins a turn midway through the `before` hooks of the pool and of every node around it."""
    turns = turn.lineage[::-1]
    stacks = [(turns[0], turn.run.host.middleware), *((owner, owner.node.middleware) for owner in turns)]
    for owner, hook in [(owner, layer.before) for owner, layers in stacks for layer in layers if layer.before]:
        original = ChatMessage(message.text, files=message.files)
        try:
            returned = await _call_hook(
                hook, original, MiddlewareContext(replace(owner, input=original), owner.node.name)
            )
        except Refused:
            return message.rewritten_as(ChatMessage(REFUSED_NOTE))
        if returned is not None:
            message = message.rewritten_as(_rewritten(original, returned))
    return message


class _MiddlewareStack:
    def __init__(
        self, layers: Sequence[Middleware], scope: str, proceed: TurnHandler, node: AnyNode, turn: Turn
    ) -> None:
        self._layers = layers
        self._scope = scope
        self._proceed = proceed
        self._node = node
        self._turn = turn

    async def run(self, index: int = 0) -> Reply:
        """The reply of the layer at `index`, which wraps all later layers and the node."""
        key = f"{self._scope}.{index}.answer"
        if (stored := self._turn.recall(key)) is None:
            reply = await (self._run_layer(index) if index < len(self._layers) else self._run_node())
            stored = REPLY.dump_python(reply, mode="json")
            self._turn.remember(key, stored)
        return self._node.restore(REPLY.validate_python(stored))

    async def _run_node(self) -> Reply:
        try:
            output = await self._proceed(self._node, self._turn)
        except Suspended:
            raise
        except Exception as error:
            raise as_run_error(self._turn.run.host, self._node, error) from error
        return as_reply(output)

    async def _run_layer(self, index: int) -> Reply:
        layer, turn = self._layers[index], self._turn
        context = MiddlewareContext(turn, self._node.name)
        if layer.before:
            await self._apply_before(layer.before, f"{self._scope}.{index}.before", context)
        try:
            reply = await self.run(index + 1)
        except RunError as error:
            if not layer.on_error or (returned := await _call_hook(layer.on_error, error, context)) is None:
                raise
            substitute = self._validated(layer.on_error, _rewritten(ChatMessage(None), returned))
            self._retract_failed_output()
            return substitute
        if not layer.after or reply.client_calls:
            return storable(reply)
        reply = replace(reply, name=self._node.name, session_id=turn.session_id, run_id=turn.run_id, usage=turn.usage)
        returned = await _call_hook(layer.after, await with_data(turn, reply), context)
        return storable(reply) if returned is None else self._validated(layer.after, _rewritten(reply, returned))

    async def _apply_before(self, hook: Hook, key: str, context: MiddlewareContext) -> None:
        turn = self._turn
        await _load_imported(turn)
        earlier, latest = _user_messages(turn)
        try:
            for number, message in enumerate(earlier):
                await self._apply_before_to_history(hook, f"{key}.{number}", message)
            if turn.input.content == "" and not (turn.input.files or latest):  # only results of client tools
                return
            if (stored := turn.recall(key)) is None:
                returned = await _call_hook(hook, turn.input, context)
                stored = self._record_outcome(key, turn.input, returned)
                if returned is not None:
                    _replace_input(turn, latest, REPLY.validate_python(stored))
        except BaseException:  # input that has not passed the hook must not reach a model in a later turn
            for message in (*earlier, *latest):
                if message.run_id:
                    turn.transcript.remove(message)
            _replace_prompt(turn, "")
            raise
        if stored != _UNCHANGED:
            turn.input = REPLY.validate_python(stored)

    async def _apply_before_to_history(self, hook: Hook, key: str, message: Message) -> None:
        """A client that resends its history sends the original messages, so they need the hook again."""
        if (stored := self._turn.recall(key)) is None:
            original = ChatMessage(message.text, files=message.files)
            context = MiddlewareContext(self._turn, self._node.name, earlier=True)
            try:
                returned = await _call_hook(hook, original, context)
            except Refused:
                returned = ChatMessage(REFUSED_NOTE)
            stored = self._record_outcome(key, original, returned)
        elif message.run_id:  # the stored message is already rewritten
            return
        if stored != _UNCHANGED:
            self._turn.transcript.revise(message.rewritten_as(REPLY.validate_python(stored)))

    def _record_outcome(self, key: str, message: Reply, returned: Any) -> Any:
        stored = _UNCHANGED if returned is None else REPLY.dump_python(_rewritten(message, returned), mode="json")
        self._turn.remember(key, stored)
        return stored

    def _validated(self, hook: Hook, reply: Reply) -> Reply:
        try:
            self._node.restore(reply)
        except (ValidationError, RunError) as error:
            problem = f"gave an answer that does not fit the output of {self._node.name}"
            raise RunError(f"The middleware {_hook_name(hook)} {problem}.", "misconfigured") from error
        return reply

    def _retract_failed_output(self) -> None:
        turn = self._turn
        turn.transcript.retract()
        if turn.transcript.has_answered:
            turn.transcript.retract(turn.transcript.own_messages[-1])
        turn.drop_interrupts()


async def _call_hook(hook: Hook, value: Any, context: MiddlewareContext) -> Any:
    """Raises `RunError` for any exception. A synchronous hook runs in a thread, so it may block."""
    try:
        return await call_sync_or_async(_hook_name(hook), hook, value, context)
    except RunError:
        raise
    except (Exception, SystemExit) as error:
        # The exception's text is only logged, since it may quote what the hook was meant to hide.
        logger.exception("The middleware %s failed", _hook_name(hook))
        summary = f"The middleware {_hook_name(hook)} failed with {type(error).__name__}."
        raise RunError(f"{summary} The server's log has the details.") from error


def _hook_name(hook: Hook) -> str:
    return getattr(hook, "__qualname__", type(hook).__name__)


def _rewritten(message: Reply, returned: Any) -> Reply:
    result = as_reply(returned if isinstance(returned, ChatMessage) else replace(message, content=returned))
    if isinstance(result, TeamRun) and result.text != message.text:  # the members' messages would reveal the original
        return ChatMessage(result.content, files=result.files, stop_reason=result.stop_reason)
    return result


async def _load_imported(turn: Turn) -> None:
    """Read the whole session if it has messages that came without a run, since a node may later read any of them."""
    transcript, storage = turn.transcript, turn.run.host.storage
    if transcript.start is not None and await storage.read(transcripts.last_of_kind, turn.session_id, "imported"):
        await load_history(storage, transcript, None)


def _user_messages(turn: Turn) -> tuple[list[Message], list[Message]]:
    """The user's messages that came with this run: those sent as history, and those that form the input."""
    earlier: list[Message] = []
    latest: list[Message] = []
    context_ids = turn.context_ids
    for message in (message for message in turn.transcript.messages if not message.is_hidden):
        if message.role == "user" and message.run_id == turn.run_id:
            latest.append(message)
        elif message.role == "user" and not message.run_id and message.id not in context_ids:
            earlier.append(message)
        elif message.role == "assistant" and not message.node:
            earlier, latest = earlier + latest, []
    return earlier, latest


def _replace_input(turn: Turn, latest: Sequence[Message], rewritten: Reply) -> None:
    for message in latest[:-1]:
        turn.transcript.remove(message)
    if latest:
        turn.transcript.revise(latest[-1].rewritten_as(rewritten))
    else:  # a retried request, whose message was already in the session
        turn.transcript.append(replace(Message.user(rewritten.text, *rewritten.files), run_id=turn.run_id))
    _replace_prompt(turn, rewritten.text)


def _replace_prompt(turn: Turn, prompt: str) -> None:
    """Replace the copies of the input that were stored at submission: the run's prompt and the session's title."""
    log, session = turn.run.log, turn.run.session
    if turn.session_id != session.id or turn.run.journal.root.follow_ups:  # that input is not the run's prompt
        return
    log.changes.run["prompt"] = prompt
    if session.title in (None, default_title(log.run.prompt)):
        log.changes.session["title"] = default_title(prompt)
