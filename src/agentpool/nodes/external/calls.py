"""Tool calls that an external agent runs itself, as entries of our transcript."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from agentpool.messages import ToolCall, ToolResult
from agentpool.nodes.history import NO_RESULT
from agentpool.nodes.transcript import Transcript

NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]+")
"""What a model would refuse in a tool's name, later in the session."""


def record_call(transcript: Transcript, call: ToolCall) -> None:
    """End the message that is being streamed with this call. Calls that follow one another share a message."""
    own = transcript.own
    if message := transcript.finish_message() or (own[-1] if own and own[-1].calls else None):
        transcript.revise(replace(message, parts=(*message.parts, call)))
    if message := message or transcript.finish_message([call]):
        transcript.announce(message, call)


def open_calls(transcript: Transcript) -> list[ToolCall]:
    """The calls of this run that have no result yet."""
    own = transcript.own
    finished = {result.call_id for message in own for result in message.results}
    return [call for message in own for call in message.calls if call.id not in finished]


def fail_open_calls(transcript: Transcript, reason: str = NO_RESULT) -> None:
    for call in open_calls(transcript):
        transcript.add_result(ToolResult(call.id, call.name, reason, "failed"))


def edit_call(transcript: Transcript, call_id: str, arguments: dict[str, Any]) -> None:
    """Show a call with the arguments that it really runs with."""
    for message in transcript.own:
        if call := next((call for call in message.calls if call.id == call_id), None):
            parts = (replace(call, arguments=arguments) if part is call else part for part in message.parts)
            transcript.revise(replace(message, parts=tuple(parts)))
