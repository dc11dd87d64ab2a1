"""Converts a run's events into a chat completion, whole or streamed."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import Response

from agentpool.errors import Failure
from agentpool.ids import new_id
from agentpool.messages import StopReason, ToolCall, Usage
from agentpool.requests import Caller
from agentpool.service import RunSegment
from agentpool_server.protocols.openai.errors import OpenAiError
from agentpool_server.shared.chat import Channel, StreamedChatConverter, WholeChatConverter
from agentpool_server.shared.streams import DONE_FRAME, sse_frame
from agentpool_server.shared.web import encode_json

_FINISH_REASONS: dict[StopReason, str] = {
    "finished": "stop",
    "max_tokens": "length",
    "refusal": "content_filter",
    "client_calls": "tool_calls",
}


class WholeCompletion(WholeChatConverter):
    def __init__(self, segment: RunSegment, caller: Caller, model: str, notice: str = "") -> None:
        super().__init__(segment, caller, notice)
        self.body = _common_fields("chat.completion", model)

    def failure_response(self, failure: Failure, headers: Mapping[str, str]) -> Response:
        return OpenAiError.from_failure(failure).response(headers)

    def _finish(self, reason: StopReason, calls: Sequence[ToolCall], used: Usage) -> None:
        message: dict[str, Any] = {"role": "assistant", "refusal": None, "annotations": []}
        message["content"] = self._written("text") or (None if calls else "")
        if speaker := self._narrator.speaker:
            message["name"] = speaker
        if reasoning := self._written("reasoning"):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [_tool_call(call) for call in calls]
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _FINISH_REASONS[reason]}
        self.body.update(choices=[choice], usage=_usage(used))


class StreamedCompletion(StreamedChatConverter):
    def __init__(self, segment: RunSegment, caller: Caller, model: str, notice: str = "", *, with_usage: bool) -> None:
        self._with_usage = with_usage
        self._head = b'data: %s,"choices":' % encode_json(_common_fields("chat.completion.chunk", model))[:-1]
        self._tail = b',"usage":null}\n\n' if with_usage else b"}\n\n"
        before, _, after = self._chunk({"content": None}).rpartition(b'"content":null')
        self._around_text = before + b'"content":', after
        super().__init__(segment, caller, notice)

    def start(self) -> bytes:
        return self._chunk({"role": "assistant", "content": ""})

    def _delta(self, channel: Channel, text: str) -> bytes:
        if channel == "text":
            return encode_json(text).join(self._around_text)
        return self._chunk({"reasoning_content": text})

    def _finish(self, reason: StopReason, calls: Sequence[ToolCall], used: Usage) -> None:
        self._frames += (self._chunk({"tool_calls": [{"index": i, **_tool_call(c)}]}) for i, c in enumerate(calls))
        self._frames.append(self._chunk({}, encode_json(_FINISH_REASONS[reason])))
        if self._with_usage:
            self._frames.append(b'%s[],"usage":%s}\n\n' % (self._head, encode_json(_usage(used))))
        self._frames.append(DONE_FRAME)

    def _fail(self, failure: Failure) -> None:
        self._frames.append(sse_frame(OpenAiError.from_failure(failure).body))

    def _chunk(self, delta: dict[str, Any], reason: bytes = b"null") -> bytes:
        return b'%s[{"index":0,"delta":%s,"finish_reason":%s}]%s' % (self._head, encode_json(delta), reason, self._tail)


def _common_fields(kind: str, model: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{new_id('msg')[4:]}", "created": int(time.time()), "model": model, "object": kind}


def _usage(used: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": used.input_tokens,
        "completion_tokens": used.output_tokens,
        "total_tokens": used.total_tokens,
        "prompt_tokens_details": {"cached_tokens": used.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": used.reasoning_tokens},
    }


def _tool_call(call: ToolCall) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
