"""Converts a run's events into a message, whole or streamed, and errors into Anthropic's format.

Only calls to the client's tools are `tool_use` blocks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import JSONResponse, Response

from agentpool.errors import Failure
from agentpool.ids import new_id
from agentpool.messages import StopReason, ToolCall, Usage, as_text
from agentpool.requests import Caller
from agentpool.service import RunSegment
from agentpool_server.protocols.anthropic.request import MessagesRequest
from agentpool_server.shared.chat import Channel, StreamedChatConverter, WholeChatConverter
from agentpool_server.shared.streams import sse_frame
from agentpool_server.shared.web import NO_RETRY, encode_json, status_of

_STOP_REASONS: dict[StopReason, str] = {
    "finished": "end_turn",
    "max_tokens": "max_tokens",
    "refusal": "refusal",
    "client_calls": "tool_use",
}
_BLOCK_TYPES: dict[Channel, str] = {"text": "text", "reasoning": "thinking"}
_SIGNATURE = "agentpool"
"""Clients need a signature on each thinking block. A provider's own signature stays in the session."""
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


class WholeAnthropicReply(WholeChatConverter):
    def __init__(self, segment: RunSegment, caller: Caller, request: MessagesRequest, notice: str = "") -> None:
        super().__init__(segment, caller, notice)
        self.body = _empty_message(request.model)
        self._shows_thinking = request.shows_thinking

    def failure_response(self, failure: Failure, headers: Mapping[str, str]) -> Response:
        status = status_of(failure)
        return JSONResponse(_error_body(status, failure.message, failure.code), status, {**NO_RETRY, **headers})

    def _finish(self, reason: StopReason, calls: Sequence[ToolCall], used: Usage) -> None:
        blocks: list[dict[str, Any]] = []
        if self._shows_thinking and (thinking := self._written("reasoning")):
            blocks.append({"type": "thinking", "thinking": thinking, "signature": _SIGNATURE})
        if (text := self._written("text")) or not calls:
            blocks.append({"type": "text", "text": text})
        blocks += (_tool_use(call, call.arguments) for call in calls)
        self.body.update(content=blocks, stop_reason=_STOP_REASONS[reason], usage=_usage(used))
        self.body.update(_speaker_field(self._narrator.speaker))


class StreamedAnthropicReply(StreamedChatConverter):
    def __init__(self, segment: RunSegment, caller: Caller, request: MessagesRequest, notice: str = "") -> None:
        self._model = request.model
        self._shows_thinking = request.shows_thinking
        self._index = -1
        self._open_block: str | None = None
        self._delta_head = b""
        super().__init__(segment, caller, notice)

    def start(self) -> bytes:
        return _event("message_start", message=_empty_message(self._model))

    def _delta(self, channel: Channel, text: str) -> bytes:
        if channel == "reasoning" and not self._shows_thinking:
            return b""
        started = b""
        if (kind := _BLOCK_TYPES[channel]) != self._open_block:
            started = self._start_block({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
            self._delta_head = self._block_delta({"type": f"{kind}_delta", kind: None}).removesuffix(b"null}}\n\n")
        return b"%s%s%s}}\n\n" % (started, self._delta_head, encode_json(text))

    def _finish(self, reason: StopReason, calls: Sequence[ToolCall], used: Usage) -> None:
        if not (calls or "text" in self._passages):
            self._frames.append(self._start_block({"type": "text", "text": ""}))
        for call in calls:
            started = self._start_block(_tool_use(call, {}))
            self._frames += (
                started,
                self._block_delta({"type": "input_json_delta", "partial_json": as_text(call.arguments)}),
            )
        delta = {"stop_reason": _STOP_REASONS[reason], "stop_sequence": None, **_speaker_field(self._narrator.speaker)}
        self._frames += self._stop_block(), _event("message_delta", delta=delta, usage=_usage(used)), _MESSAGE_STOP

    def _fail(self, failure: Failure) -> None:
        self._frames.append(sse_frame(_error_body(status_of(failure), failure.message, failure.code), event="error"))

    def _start_block(self, block: dict[str, Any]) -> bytes:
        stopped = self._stop_block()
        self._index, self._open_block = self._index + 1, block["type"]
        return stopped + _event("content_block_start", index=self._index, content_block=block)

    def _block_delta(self, delta: dict[str, Any]) -> bytes:
        return _event("content_block_delta", index=self._index, delta=delta)

    def _stop_block(self) -> bytes:
        kind, self._open_block = self._open_block, None
        signed = self._block_delta({"type": "signature_delta", "signature": _SIGNATURE}) if kind == "thinking" else b""
        return signed + _event("content_block_stop", index=self._index) if kind else b""


def _event(kind: str, **fields: object) -> bytes:
    return sse_frame({"type": kind, **fields}, event=kind)


_MESSAGE_STOP = _event("message_stop")


def _empty_message(model: str) -> dict[str, Any]:
    ending = {"stop_reason": None, "stop_sequence": None, "usage": _usage(Usage())}
    return {"id": new_id("msg"), "type": "message", "role": "assistant", "model": model, "content": [], **ending}


def _speaker_field(speaker: str | None) -> dict[str, str]:
    """Who answered after a handoff, under the name that the field has in Chat Completions."""
    return {"name": speaker} if speaker else {}


def _usage(used: Usage) -> dict[str, int]:
    """Anthropic's `input_tokens` do not include those read from a cache."""
    return {
        "input_tokens": max(used.input_tokens - used.cached_tokens, 0),
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": used.cached_tokens,
        "output_tokens": used.output_tokens,
    }


def _tool_use(call: ToolCall, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def rejection(status: int, message: str, code: str | None = None) -> Response:
    """The response to a request that was not accepted. No run began, so a 429 or 503 may be retried."""
    return JSONResponse(_error_body(status, message, code), status, None if status in (429, 503) else NO_RETRY)


def _error_body(status: int, message: str, code: str | None) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message, **({"code": code} if code else {})}}
