"""Tool calls that an external agent runs itself, as entries of our transcript."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from agentpool.messages import ToolCall
from agentpool.nodes.transcript import Transcript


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


def edit_call(transcript: Transcript, call_id: str, arguments: dict[str, Any]) -> None:
    """Show a call with the arguments that it really runs with."""
    for message in transcript.own:
        if call := next((call for call in message.calls if call.id == call_id), None):
            parts = (replace(call, arguments=arguments) if part is call else part for part in message.parts)
            transcript.revise(replace(message, parts=tuple(parts)))
