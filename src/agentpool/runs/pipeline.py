"""The stages that every turn passes through, from the run's first node down to each member and subagent.

A run is a tree of turns, and it resumes by replay: the root node starts again from the top, and each call that had
finished returns its answer from the journal.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from agentpool.agents.agent import Agent
from agentpool.cancellation import NODE_GRACE, Overdue, run_with_deadline
from agentpool.errors import RunError
from agentpool.events import SpawnSessionEnd, SpawnSessionStart
from agentpool.graphs.compiler import follow_connections, run_graph
from agentpool.graphs.outline import stored_outline
from agentpool.messages import ChatMessage, File, Message, Reply, Usage, as_json
from agentpool.models.request_recorder import RequestRecorder, current_recorder
from agentpool.nodes.checkpoints import reporting_status, take_step
from agentpool.nodes.node import AnyNode, Turn, TurnHandler
from agentpool.nodes.transcript import SINCE_SUMMARY, HistoryWindow, Transcript, load_history
from agentpool.nodes.turn import Suspended
from agentpool.runs import steering
from agentpool.runs.files import exchange_files, keep_files, with_data
from agentpool.runs.handoffs import follow_handoffs
from agentpool.runs.middleware import apply_middleware
from agentpool.runs.outcomes import as_reply, as_run_error, describe_exception
from agentpool.store import sessions, transcripts


async def _pause_recording(proceed: TurnHandler, node: AnyNode, turn: Turn) -> Any:
    """Keep what a turn's middleware sends to a model out of the record of the turn that called it."""
    token = current_recorder.set(None)
    try:
        return await proceed(node, turn)
    finally:
        current_recorder.reset(token)


async def _record_answer(proceed: TurnHandler, node: AnyNode, turn: Turn) -> Reply:
    """Close the turn's last message, write an answer that was not streamed, and turn any failure into `RunError`."""
    transcript = turn.transcript
    if "tool_executed" in turn.run.host.listeners:
        transcript.on_result = turn.notify_tool_result
    try:
        reply = as_reply(await proceed(node, turn))
        files = reply.files and keep_files(turn, reply.files)  # middleware may have added some
    except Suspended:
        transcript.finish_message()
        raise
    except asyncio.CancelledError:
        transcript.finish_message(status="cancelled")
        raise
    except Exception as error:
        transcript.finish_message(status="failed")
        if exception := describe_exception(turn.run.host, error):
            turn.journal.exception = exception
        raise as_run_error(turn.run.host, node, error) from error
    transcript.finish_message()
    streamed = "".join(message.text for message in transcript.own_messages)
    if not (reply.client_calls or transcript.has_answered or reply.text == streamed):
        transcript.add_text(reply.text)
        transcript.finish_message()
    if files:
        transcript.attach_files(files)
        reply = replace(reply, files=files)
    reply = replace(reply, name=transcript.node, session_id=turn.session_id, run_id=turn.run_id, usage=turn.usage)
    return reply.map_files(File.without_data) if turn.parent is None else reply


def _apply_pool_middleware(proceed: TurnHandler, node: AnyNode, turn: Turn) -> Awaitable[Any]:
    """The pool's middleware wraps only a run's root turn."""
    layers = turn.run.host.middleware
    if not layers or turn.parent or node.kind == "compaction":
        return proceed(node, turn)
    return apply_middleware(layers, "pool_middleware", proceed, node, turn)


async def _check_definition(proceed: TurnHandler, node: AnyNode, turn: Turn) -> Any:
    """Refuse to replay a turn that began under other plans or connections, since its journal no longer fits."""
    definition, recorded = node.definition(), turn.journal.definition
    if definition != recorded and (recorded or turn.transcript.own_messages):
        message = f"{node.name} was edited while this run was paused, so the run cannot go on. Start a new one."
        raise RunError(message, "misconfigured")
    if definition and not recorded:
        turn.journal.definition = definition
    if not turn.path and (outline := stored_outline(node)) and not turn.journal.outline:
        turn.journal.outline = outline
    return await proceed(node, turn)


def _follow_connections(proceed: TurnHandler, node: AnyNode, turn: Turn) -> Awaitable[Any]:
    return follow_connections(turn, proceed) if node.connections and not turn.handed_back else proceed(node, turn)


async def _load_history(proceed: TurnHandler, node: AnyNode, turn: Turn) -> Any:
    if turn.transcript.start is not None:
        await load_history(turn.run.host.storage, turn.transcript, node.agentpool_window)
    return await proceed(node, turn)


def _apply_node_middleware(proceed: TurnHandler, node: AnyNode, turn: Turn) -> Awaitable[Any]:
    if not node.middleware or turn.handed_back:
        return proceed(node, turn)
    return apply_middleware(node.middleware, "middleware", proceed, node, turn)


async def _check_contract(proceed: TurnHandler, node: AnyNode, turn: Turn) -> Any:
    """Validate the input and the answer against the node's `Request` and `Response` models."""
    turn.input = replace(turn.input, content=node.contract.read_request(node.name, turn.input.content))
    return node.contract.read_response(node.name, await proceed(node, turn))


async def _process(node: AnyNode, turn: Turn) -> Any:
    """Call the node, and record the model requests that it makes."""
    stored, secrets = partial(_stored_messages, turn), turn.run.host.manifest.secrets
    with RequestRecorder(turn.run.log, turn.transcript, stored, secrets, turn.count_usage):
        return await node.process(turn)


STAGES = (
    _pause_recording,
    _record_answer,
    _apply_pool_middleware,
    _check_definition,
    _follow_connections,
    _apply_node_middleware,
    _check_contract,
    follow_handoffs,
    _load_history,
    exchange_files,
)
"""In order, from the outermost to the innermost. `_process` follows them."""

_all_stages: TurnHandler = reduce(lambda inner, stage: partial(stage, inner), reversed(STAGES), _process)


class TurnPipeline:
    """Runs turns through the stages. Nodes call it through `Turn`, which documents these methods."""

    step = staticmethod(take_step)
    run_graph = staticmethod(run_graph)
    take_steering = staticmethod(steering.take)

    async def run(self, turn: Turn) -> Reply:
        """Raises `RunError` for every kind of failure, and `Suspended` if the turn waits for answers."""
        with turn.meter.charging():
            return await _all_stages(turn.node, turn)

    async def call(
        self,
        turn: Turn,
        node: AnyNode,
        message: ChatMessage[Any],
        key: str,
        *,
        with_history: bool,
        call_id: str | None,
        time_limit: float | None,
    ) -> ChatMessage[Any]:
        journal = turn.journal.child(key)
        if (reply := _recorded_reply(turn, key)) is not None:
            return await _receive(turn, node.restore(reply), call_id)
        recorded_id = journal.session_id
        stored = await turn.run.host.storage.read(transcripts.load, recorded_id) if recorded_id else []
        session_id = recorded_id or _new_child_session(turn, node, call_id)
        if with_history:
            await load_history(turn.run.host.storage, turn.transcript, _window_as_member(node))
        history = turn.conversation() if with_history else []
        transcript = Transcript(turn.run.log, session_id, node.name, [*history, *stored])
        transcript.muted = turn.transcript.muted
        child = Turn(
            run=turn.run,
            pipeline=self,
            node=node,
            input=message,
            transcript=transcript,
            path=journal.path,
            parent=turn,
            depth=turn.depth + (call_id is not None),
        )
        if not recorded_id:
            journal.session_id = session_id
            transcript.append(replace(Message.user(message.text, *message.files), run_id=turn.run_id))
        turn.emit(SpawnSessionStart(turn.session_id, session_id, node.name, call_id, resumed=bool(recorded_id)))
        end = partial(SpawnSessionEnd, turn.session_id, session_id, node.name)
        with reporting_status(lambda status, failure: turn.emit(end(status, failure))):
            reply = await self._run_child(child, time_limit)
        return await _receive(turn, reply, call_id)

    async def call_inline(self, turn: Turn, node: AnyNode, key: str) -> ChatMessage[Any]:
        if (reply := _recorded_reply(turn, key)) is not None:
            return node.restore(reply)
        return await self._run_child(replace(turn, node=node, path=turn.journal.child(key).path, parent=turn), None)

    async def hand_over(self, turn: Turn, node: AnyNode, *, is_back: bool) -> ChatMessage[Any]:
        """Like `call_inline`, for a node that takes the conversation over and answers with its own model."""
        if (reply := _recorded_reply(turn, "handoff")) is not None:
            return node.restore(reply)
        child = replace(
            turn,
            node=node,
            input=replace(turn.input, content=as_json(turn.input.content)),
            options=replace(turn.options, model=None),
            path=turn.journal.child("handoff").path,
            parent=turn,
            handed_back=is_back,
        )
        return await self._run_child(child, None)

    async def _run_child(self, turn: Turn, time_limit: float | None) -> ChatMessage[Any]:
        """Record the reply or the failure, so that a replay does not run the turn again."""
        turn.usage = turn.journal.usage or Usage()
        try:
            with turn.run.host.observer.member_span(turn.node.name, turn.session_id):
                reply = await (self.run(turn) if time_limit is None else self._run_within(turn, time_limit))
        except (RunError, asyncio.CancelledError) as error:
            turn.drop_interrupts()
            if isinstance(error, RunError):
                turn.journal.failure = error.failure
            raise
        turn.journal.reply = reply
        return turn.node.restore(reply)

    async def _run_within(self, turn: Turn, seconds: float) -> Reply:
        try:
            return await run_with_deadline(partial(self.run, turn), turn.node.name, seconds, NODE_GRACE)
        except Overdue:
            raise RunError(f"{turn.node.name} did not answer within {seconds:g} s.", "timed_out") from None


async def _receive(turn: Turn, reply: ChatMessage[Any], call_id: str | None) -> ChatMessage[Any]:
    """Load a reply's files. A member's join this turn's answer, and a subagent's go to the tool that delegated."""
    reply = await with_data(turn, reply)
    if call_id is None:
        turn.transcript.received_files += reply.files
    return reply


def _recorded_reply(turn: Turn, key: str) -> Reply | None:
    """The reply of a call that has finished. Raises its `RunError` if it failed."""
    journal = turn.journal.child(key)
    if failure := journal.failure:
        raise RunError(failure.message, failure.code)
    return journal.reply


def _window_as_member(node: AnyNode) -> HistoryWindow:
    """The history that a member gets. It cannot read more later, so a member that may pass it on gets all of it."""
    has_delegates = isinstance(node, Agent) and node.delegates
    if node.members or node.connections or node.agentpool_handoffs or node.middleware or has_delegates:
        return SINCE_SUMMARY
    return node.agentpool_window or SINCE_SUMMARY


def _new_child_session(turn: Turn, node: AnyNode, call_id: str | None) -> str:
    root, metadata = turn.run.session, {"run_id": turn.run_id, "call_id": call_id}
    child = sessions.new(
        root.workspace, root.user, parent_id=turn.session_id, node=node.name, cwd=root.cwd, metadata=metadata
    )
    turn.run.log.changes.children.append(child)
    return child.id


def _stored_messages(turn: Turn) -> Iterator[Message]:
    """The messages of a turn and of the turns above it, without those that only a model is shown."""
    if turn.parent:
        yield from _stored_messages(turn.parent)
        if turn.transcript is not turn.parent.transcript:  # a member's other messages are copies of its parent's
            yield from (message for message in turn.transcript.messages if message.run_id)
        return
    previous_id, context_ids = None, turn.context_ids
    for message in turn.transcript.messages:
        is_note = message.id == previous_id or message.replaced_calls  # a note on a waiting run repeats an id
        if not (message.id in context_ids or is_note):
            yield message
        previous_id = message.id
