"""The pipeline's stages that record a node's model requests."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from agentpool.messages import Message
from agentpool.models.request_recorder import RequestRecorder, current_recorder
from agentpool.nodes.node import AnyNode, Turn


async def pause_recording(proceed: Callable[[AnyNode, Turn], Awaitable[Any]], node: AnyNode, turn: Turn) -> Any:
    """Keep what a turn's middleware sends to a model out of the record of the turn that called it."""
    token = current_recorder.set(None)
    try:
        return await proceed(node, turn)
    finally:
        current_recorder.reset(token)


async def record_requests(proceed: Callable[[AnyNode, Turn], Awaitable[Any]], node: AnyNode, turn: Turn) -> Any:
    stored, secrets = partial(_stored_messages, turn), turn.run.host.manifest.secrets
    with RequestRecorder(turn.run.log, turn.transcript, stored, secrets, turn.count_usage):
        return await proceed(node, turn)


def _stored_messages(turn: Turn) -> Iterator[Message]:
    """The messages of a turn and of the turns above it, without those that only a model is shown."""
    if turn.parent:
        yield from _stored_messages(turn.parent)
        if turn.transcript is not turn.parent.transcript:  # a member's other messages are copies of its parent's
            yield from (message for message in turn.transcript.messages if message.run_id)
        return
    previous_id = None
    for message in turn.transcript.messages:
        is_context = not message.run_id and message.text == turn.options.context
        is_note = message.id == previous_id or message.replaced_calls  # a note on a waiting run repeats an id
        if not (is_context or is_note):
            yield message
        previous_id = message.id
